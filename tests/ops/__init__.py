"""The public functions, most of them through the op table in `support/records`."""

"""The public functions, grouped by family."""

"""The XLA pass and `install`."""

"""`explain`, the demo and the device check."""

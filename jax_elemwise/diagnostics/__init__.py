"""`explain` and the demo."""

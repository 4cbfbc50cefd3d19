"""The manual, the examples, the public names and the set-up."""

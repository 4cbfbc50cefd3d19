"""One folder for each of the package's, and `support` for what they share."""

"""Rows of the op table."""

ROWS = []

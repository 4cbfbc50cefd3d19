"""The analysis of array code."""

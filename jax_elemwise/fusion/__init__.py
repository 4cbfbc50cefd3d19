"""Whole functions on arrays as one kernel."""

"""Compiling for an absent GPU."""

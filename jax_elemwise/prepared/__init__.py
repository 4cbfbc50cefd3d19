"""Operators compiled ahead of time, and their recordings on disk."""

"""Scalar programs, the description of a kernel, and what a target must offer."""

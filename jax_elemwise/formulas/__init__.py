"""Scalar formulas, fitted to the precision of the result."""

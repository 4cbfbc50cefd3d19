"""Formulas that only some targets use."""

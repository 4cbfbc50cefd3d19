"""Prepared operators."""

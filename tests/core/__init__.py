"""Backends, the primitive and its lowering."""

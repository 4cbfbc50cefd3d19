"""Elementwise operations for JAX at the speed of a memory copy."""

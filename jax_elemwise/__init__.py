"""Elementwise operations for JAX at the speed of a memory copy."""

from jax_elemwise.backends import backend

__all__ = [
    "backend",
]

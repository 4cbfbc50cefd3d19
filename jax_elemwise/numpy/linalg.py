"""`jax.numpy.linalg`, unchanged."""

from jax.numpy.linalg import *  # noqa: F403

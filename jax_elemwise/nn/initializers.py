"""`jax.nn.initializers`, unchanged."""

from jax.nn.initializers import *  # noqa: F403

"""`jax.numpy.fft`, unchanged."""

from jax.numpy.fft import *  # noqa: F403

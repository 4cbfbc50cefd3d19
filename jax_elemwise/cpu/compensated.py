"""A running sum together with the sum of its rounding errors."""

import numpy as np

from jax_elemwise.cpu.builder import Value


def add(running: Value, error: Value, term: Value) -> tuple[Value, Value]:
    """The error is exact if the term is the smaller. Otherwise it is off by the term's last bit."""
    rounded = running + term
    return rounded, error + ((running - rounded) + term)


def total(running: Value, error: Value) -> Value:
    """The error of a sum that is not finite means nothing."""
    return (abs(error) < np.inf).select(running + error, running)

"""The operations from which JAX builds a static index, in NumPy, which no trace or mesh affects."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend import core


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    return np.expand_dims(x, tuple(i for i in range(len(shape)) if i not in broadcast_dimensions))


def _ignoring_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **_: function(*arrays)


RULES: dict[str, Callable[..., Any]] = {
    "add": _ignoring_parameters(np.add),
    "sub": _ignoring_parameters(np.subtract),
    "mul": _ignoring_parameters(np.multiply),
    "lt": _ignoring_parameters(np.less),
    **dict.fromkeys(("convert_element_type", "pvary", "stage"), _ignoring_parameters(np.asarray)),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "iota": lambda *, shape, dimension, **_: np.indices(shape, sparse=True)[dimension],
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
}


def folded(eqn: core.JaxprEqn, *operands: Any) -> np.ndarray:
    """The result of an equation that has one of the `RULES`."""
    aval: Any = eqn.outvars[0].aval
    result = RULES[eqn.primitive.name](*map(np.asarray, operands), **eqn.params)
    return np.broadcast_to(np.asarray(result).astype(aval.dtype), aval.shape)

"""Conversion between dtypes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_elemwise import compat
from jax_elemwise.ops.define import as_array, elementwise, op


def astype(
    x: ArrayLike, dtype: DTypeLike | None, /, *, copy: bool = False, device: Any = None
) -> Array:
    """Converts x to `dtype`. Floats are rounded to nearest, and truncated on the way to an integer.

    Args:
      x: The values.
      dtype: The new dtype, or `None` for the default float.
      copy: Whether the result must be a new buffer even if nothing changes.
      device: The device or sharding to commit the result to.

    Examples:
      >>> je.astype(jnp.array([1.7, -2.5]), jnp.int8)
      Array([ 1, -2], dtype=int8)
    """
    array = as_array("astype", x)
    target = compat.user_dtype(float if dtype is None else dtype, "astype")
    if array.dtype == target:
        return jnp.astype(array, target, copy=copy, device=device)
    result = _convert(array, target)
    return result if device is None else jnp.astype(result, target, device=device)


@op("dtype")
def _convert(x: Array, dtype: np.dtype) -> Array:
    return elementwise("astype", lambda x: jnp.astype(x, dtype), x)

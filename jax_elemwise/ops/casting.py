"""Conversion between dtypes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import narrowing, stochastic
from jax_elemwise.fusion import api
from jax_elemwise.ops.define import as_array, elementwise, op


def astype(
    x: ArrayLike,
    dtype: DTypeLike | None,
    /,
    *,
    copy: bool = False,
    device: Any = None,
    saturate: bool = False,
    key: ArrayLike | None = None,
) -> Array:
    """Converts x to `dtype`. Floats are rounded to nearest, and truncated on the way to an integer.

    Args:
      x: The values.
      dtype: The new dtype, or `None` for the default float.
      copy: Whether the result must be a new buffer even if nothing changes.
      device: The device or sharding to commit the result to.
      saturate: Whether to clamp to the finite range of `dtype`, and to round to nearest even for
        integers too. NaN stays NaN, or gives the integer 0.
      key: A PRNG key, for unbiased stochastic rounding. An element's draw depends only on the key
        and on its row-major position in x.

    Examples:
      >>> je.astype(jnp.array([1.7, -2.5]), jnp.int8)
      Array([ 1, -2], dtype=int8)
      >>> je.astype(jnp.array([1.7, -2.5, 300.0]), jnp.int8, saturate=True)
      Array([  2,  -2, 127], dtype=int8)
    """
    array = as_array("astype", x)
    target = compat.user_dtype(float if dtype is None else dtype, "astype")
    if saturate or key is not None:
        _check_ordered(array.dtype, target)
    if key is not None:
        result = _convert_at_random(array, _checked_key(key), target, bool(saturate))
    elif saturate:
        result = _saturate(array, target)
    elif array.dtype == target:
        return jnp.astype(array, target, copy=copy, device=device)
    else:
        result = _convert(array, target)
    return result if device is None else jnp.astype(result, target, device=device)


@op("dtype")
def _convert(x: Array, dtype: np.dtype) -> Array:
    return elementwise("astype", lambda x: jnp.astype(x, dtype), x)


@op("dtype")
def _saturate(x: Array, dtype: np.dtype) -> Array:
    formula, plain = (
        functools.partial(f, dtype=dtype) for f in (narrowing.saturate, narrowing.saturated)
    )
    return elementwise("astype", formula, x, like=plain)


@op("dtype", "saturate")
def _convert_at_random(x: Array, key: Array, dtype: np.dtype, saturate: bool) -> Array:
    if dtype == np.bool_ or (jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).min > 0):
        raise TypeError(f"astype: there is no stochastic rounding to {dtype}")

    def formula(x: Array, position: Array, *words: Array) -> Array:
        return stochastic.rounded(x, stochastic.noise(position, *words), dtype)

    def compute() -> Array:
        held = x if x.dtype.itemsize > 1 or x.dtype.kind in "biu" else _widened(x)
        on_grid = elementwise("astype", formula, held, _positions(x), *jax.random.key_data(key))
        return (_saturate if saturate else _convert)(on_grid, dtype)

    return api.apply("astype", compute, single_op=True)


def _widened(x: Array) -> Array:
    return x.astype(np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else np.int8)


def _positions(x: Array) -> Array:
    """Each element's number in the whole array, modulo 2^32."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return lax.iota(np.uint32, x.size).reshape(x.shape)
    # Built axis by axis, because a flat `arange` cannot always be sharded as x is.
    total: Any = np.uint32(0)
    for axis, n in enumerate(x.shape):
        index = lax.broadcasted_iota(np.uint32, x.shape, axis, out_sharding=sharding)
        total = total * np.uint32(n % 2**32) + index
    return total


def _check_ordered(*dtypes: Any) -> None:
    for dtype in dtypes:
        if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, np.bool_)):
            raise TypeError(f"astype: saturate and key are for real numbers, not {dtype}")


def _checked_key(key: Any) -> Any:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == np.uint32 and shape in ((2,), (4,))):
        given = type(key).__name__ if dtype is None else f"{dtype} of shape {shape}"
        raise TypeError(f"astype: key must be one PRNG key, as from jax.random.key, got {given}")
    return key

"""Position encodings, computed from each element's index and a short table of constants."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_elemwise._jax import compat
from jax_elemwise.core import primitive
from jax_elemwise.formulas import phases
from jax_elemwise.formulas.precision import working
from jax_elemwise.fusion import api
from jax_elemwise.ir import program
from jax_elemwise.ops.define import op


@op("seq_len", "num_heads", "dtype")
def alibi(seq_len: int, num_heads: int, dtype: DTypeLike = np.float32) -> Array:
    """ALiBi's attention bias: `-2 ** (-8 * (h + 1) / num_heads) * abs(i - j)` at `[h, i, j]`.

    >>> je.alibi(3, 8)[0]
    Array([[-0. , -0.5, -1. ],
           [-0.5, -0. , -0.5],
           [-1. , -0.5, -0. ]], dtype=float32)
    """
    length, heads = _sizes("alibi", seq_len=seq_len, num_heads=num_heads)
    result = _float_dtype("alibi", dtype)
    slopes = -np.exp2(-8 * np.arange(1, heads + 1) / heads).astype(working(result))

    def bias() -> Array:
        i, j = (lax.broadcasted_iota(np.int32, (1, length, length), axis) for axis in (1, 2))
        table = jnp.asarray(slopes[:, None, None], slopes.dtype)
        return (lax.abs(i - j).astype(slopes.dtype) * table).astype(result)

    return api.apply("alibi", bias, single_op=True)


@op("seq_len", "d_model", "dtype")
def sinusoidal(seq_len: int, d_model: int, dtype: DTypeLike = np.float32) -> Array:
    """The Transformer's position encoding, of shape `[seq_len, d_model]`.

    Even columns hold the sine, and odd ones the cosine, of
    `position / 10000 ** (2 * (column // 2) / d_model)`. The angle is never rounded to a float, so
    late positions are as accurate as early ones.

    >>> je.sinusoidal(2, 4, jnp.float16)
    Array([[0.    , 1.    , 0.    , 1.    ],
           [0.8413, 0.5405, 0.01  , 1.    ]], dtype=float16)
    """
    length, width = _sizes("sinusoidal", seq_len=seq_len, d_model=d_model)
    result = _float_dtype("sinusoidal", dtype)

    def encoding() -> Array:
        position = lax.broadcasted_iota(np.int32, (length, 1), 0)
        rates = [jnp.asarray(x[None], x.dtype) for x in phases.rates(width, result)]
        formula = functools.partial(phases.sine_and_cosine, dtype=result)
        code = program.trace("sinusoidal", formula, [position, *rates])
        pairs = jnp.stack(primitive.bind(code, position, *rates), axis=-1)
        return pairs.reshape(length, width + width % 2)[:, :width]

    return api.apply("sinusoidal", encoding, single_op=True)


def _sizes(name: str, **sizes: Any) -> list[int]:
    for key, size in sizes.items():
        if not isinstance(size, int | np.integer) or isinstance(size, bool):
            raise TypeError(f"{name}: {key} must be an integer, got {size!r}")
        if not 0 <= size < 2**31:
            raise ValueError(f"{name}: {key} must be from 0 to 2**31 - 1, got {size}")
    return [operator.index(size) for size in sizes.values()]


def _float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    result = compat.user_dtype(dtype, name)
    if not jnp.issubdtype(result, jnp.floating):
        raise TypeError(f"{name}: dtype must be a float type, got {result}")
    return result

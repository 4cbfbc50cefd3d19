"""Position encodings, computed from each element's index and a short table of constants."""

import decimal
import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_elemwise import compat, primitive, program
from jax_elemwise.fusion import api
from jax_elemwise.hardware import mad, recast
from jax_elemwise.ops.define import op, working

_TURN = 2**32  # phases are counted in these parts of a turn, so that integers wrap as angles do
_PI = decimal.Decimal("3.14159265358979323846264338327950288419716939937510")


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
        return (lax.abs(i - j).astype(slopes.dtype) * slopes[:, None, None]).astype(result)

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
    rates = [part[None] for part in _rates(width, result)]

    def encoding() -> Array:
        position = lax.broadcasted_iota(np.int32, (length, 1), 0)
        formula = functools.partial(_sine_and_cosine, dtype=result)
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


def _rates(width: int, dtype: np.dtype) -> list[np.ndarray]:
    """Each pair of columns' phase per position, as a whole number plus one or two fractions.

    The first of two has so few bits that its product with a position is exact.
    """
    grid = 2**8 if dtype.itemsize == 4 else 2**22
    rows = []
    with decimal.localcontext(decimal.Context(prec=50)):
        rate = _TURN / (2 * _PI)
        ratio = decimal.Decimal(10000) ** (decimal.Decimal(-2) / max(width, 1))
        for _ in range(-(-width // 2)):
            rest = rate - round(rate)
            coarse = decimal.Decimal(round(rest * grid)) / grid
            rows.append((round(rate), rest, coarse, rest - coarse))
            rate *= ratio
    whole, *fractions = np.array(rows, np.float64).reshape(-1, 4).T
    needed = fractions[:1] if dtype.itemsize < 4 else fractions[1:]
    return [whole.astype(np.int32), *(x.astype(working(dtype)) for x in needed)]


def _sine_and_cosine(
    position: Array, whole: Array, *fractions: Array, dtype: np.dtype
) -> list[Array]:
    """Splits the phase into quarter turns and at most an eighth, where Taylor series are short."""
    wide, quarter = working(dtype), _TURN // 4
    phase = position * whole
    # Shifting out the two bits that count quarter turns leaves the distance to the nearest one.
    distance = (phase << 2).astype(wide)
    for fraction in fractions:
        distance = mad(position.astype(wide) * 4, fraction, distance)
    angle = distance * (math.pi / 2 / _TURN)
    square = angle * angle
    sine = mad(angle * square, _series(square, 3, dtype), angle)
    cosine = mad(square, _series(square, 2, dtype), 1)
    turned = phase + quarter // 2
    swap = turned & quarter != 0
    first, second = lax.select(swap, cosine, sine), lax.select(swap, -sine, cosine)
    return [recast(lax.select(turned < 0, -y, y), dtype) for y in (first, second)]


def _series(square: Array, first: int, dtype: np.dtype) -> Array:
    """`-1/first! + square/(first + 2)! - ...`, until a term is under an eighth of a step."""
    orders = [first, first + 2]
    while (math.pi / 4) ** (n := orders[-1] + 2) / math.factorial(n) > jnp.finfo(dtype).eps / 16:
        orders.append(n)
    total: Any
    *others, total = ((-1) ** (n // 2) / math.factorial(n) for n in orders)
    for coefficient in reversed(others):
        total = mad(square, total, coefficient)
    return total

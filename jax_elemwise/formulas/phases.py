"""The sine and cosine of a position times a rate, without ever rounding the angle."""

import decimal
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.pairs import PI
from jax_elemwise.formulas.polynomials import horner
from jax_elemwise.formulas.precision import is_low_precision, working
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import mad, recast

_TURN = 2**32  # phases are counted in these parts of a turn, so that integers wrap as angles do


def rates(width: int, dtype: np.dtype) -> list[np.ndarray]:
    """Each pair of columns' phase per position, as a whole number plus one or two fractions.

    The first of two has so few bits that its product with a position is exact.
    """
    grid = 2**8 if dtype.itemsize == 4 else 2**22
    rows = []
    with decimal.localcontext(decimal.Context(prec=50)):
        rate = decimal.Decimal(_TURN * PI.denominator) / (2 * PI.numerator)
        ratio = decimal.Decimal(10000) ** (decimal.Decimal(-2) / max(width, 1))
        for _ in range(-(-width // 2)):
            rest = rate - round(rate)
            coarse = decimal.Decimal(round(rest * grid)) / grid
            rows.append((round(rate), rest, coarse, rest - coarse))
            rate *= ratio
    whole, *fractions = np.array(rows, np.float64).reshape(-1, 4).T
    needed = fractions[:1] if dtype.itemsize < 4 else fractions[1:]
    return [whole.astype(np.int32), *(x.astype(working(dtype)) for x in needed)]


def sine_and_cosine(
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
    if is_low_precision(dtype):
        # The instructions' error is absolute, so a small angle stands for its own sine.
        quick = jnp.where(abs(angle) < 2.0**-7, angle, intrinsics.approx_sin(angle))
        sine = if_feature(Feature.SPECIAL_FUNCTION_UNIT, then=quick, otherwise=sine)
        cosine = if_feature(
            Feature.SPECIAL_FUNCTION_UNIT, then=intrinsics.approx_cos(angle), otherwise=cosine
        )
    turned = phase + quarter // 2
    swap = turned & quarter != 0
    first, second = lax.select(swap, cosine, sine), lax.select(swap, -sine, cosine)
    return [recast(lax.select(turned < 0, -y, y), dtype) for y in (first, second)]


def _series(square: Array, first: int, dtype: np.dtype) -> Array:
    """`-1/first! + square/(first + 2)! - ...`, until a term is under an eighth of a step."""
    orders = [first, first + 2]
    while (math.pi / 4) ** (n := orders[-1] + 2) / math.factorial(n) > jnp.finfo(dtype).eps / 16:
        orders.append(n)
    return horner(square, [(-1) ** (n // 2) / math.factorial(n) for n in orders])

"""Payne and Hanek's reduction of a huge float64 angle, in integers.

The angle is m 2^e. The leading bits of 2/π contribute only whole turns to its product with that,
so m is multiplied by the next 192. No float64 comes closer to a quarter turn than 2^-62 of one.
"""

import itertools
import math

import numpy as np
from jax import Array, lax

from jax_elemwise.formulas.pairs import fast_two_sum
from jax_elemwise.formulas.vector import fits
from jax_elemwise.formulas.vector.words import select, shift_left, shift_right
from jax_elemwise.ir.intrinsics import high_product, mad

_HALF_PI_LOW = 6.123233995736766e-17


def reduced(a: Array) -> tuple[Array, Array, Array]:
    """For a = n π/2 + r from 2^24 on: a word that ends in n, and r as a sum."""
    bits = lax.bitcast_convert_type(a, np.uint64)
    m = bits & (2**52 - 1) | 2**52
    first, second, third = _window(shift_right(bits, 52) - 1013)
    product = m * second
    lower = product + high_product(m, third)
    upper = m * first + high_product(m, second) + (lower < product).astype(np.uint64)

    # Below the two bits of n comes a signed fraction, here in three exact pieces.
    signed = lambda word: lax.bitcast_convert_type(word, np.int64)
    pieces = (
        signed(shift_left(upper, 2)) >> 22,
        signed(shift_left(upper & (2**20 - 1), 23) | shift_right(lower, 41)),
        signed(lower & (2**41 - 1)),
    )
    f1, f2, f3 = (p.astype(a.dtype) * 2.0**-k for p, k in zip(pieces, (42, 85, 126), strict=True))
    partial, error = fast_two_sum(f1, f2)
    f, f_low = fast_two_sum(partial, error + f3)
    r = f * (math.pi / 2)
    r_low = mad(f_low, math.pi / 2, mad(f, _HALF_PI_LOW, mad(f, math.pi / 2, -r)))
    return signed(shift_right(upper + 2**61, 62)), mad(a, 0, r), r_low  # infinity gives NaN


def _window(start: Array) -> list[Array]:
    """Three words of 2/π from the bit `start` on. A vector has no lookup, so selects find them."""
    words = [lax.full_like(start, np.uint64(word)) for word in fits.TWO_OVER_PI]
    for step in (16, 8, 4, 2, 1):
        further = start & (64 * step) != 0
        moved = [select(further, b, a) for a, b in zip(words[: 3 + step], words[step:])]
        words = moved + words[len(moved) : 3 + step]
    shift = start & 63
    return [(a << shift) | (b >> (64 - shift)) for a, b in itertools.pairwise(words)]

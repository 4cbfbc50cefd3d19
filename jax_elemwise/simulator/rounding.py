"""IEEE arithmetic in all four rounding modes, built from NumPy's float64.

Narrow formats are computed in float64, rounded to odd where that is inexact, and then rounded once
more, which equals a single rounding. Float64 itself uses error-free transformations.
"""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from jax_elemwise.simulator.semantics import Lanes, bits

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}

limits = functools.cache(ml_dtypes.finfo)


def widen(x: Lanes) -> Lanes:
    return x.astype(np.float64, copy=False)


def narrow(x: Lanes, dtype: np.dtype[Any], mode: str = "rn") -> Lanes:
    """Rounds a float to a format that is no wider."""
    # ml_dtypes converts through float32, which would round a float64 twice.
    if x.dtype == dtype or (mode == "rn" and (dtype.char in "ef" or x.itemsize < 8)):
        return x.astype(dtype, copy=False)
    x, info = widen(x), limits(dtype)
    quantum = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(x, -quantum)), quantum)
    return _overflow(rounded, np.isfinite(x), float(info.max), mode).astype(dtype)


def _overflow(x: Lanes, finite: Lanes, largest: float, mode: str) -> Lanes:
    x = np.where(finite & (x > largest), np.inf if mode in ("rn", "rp") else largest, x)
    return np.where(finite & (x < -largest), -np.inf if mode in ("rn", "rm") else -largest, x)


def flush(x: Lanes) -> Lanes:
    """Replaces subnormals by zeros of the same sign."""
    sign = 1 << 8 * x.itemsize - 1
    subnormal = (bits(x) & sign - 1) < 1 << limits(x.dtype).nmant
    return np.where(subnormal, bits(x) & sign, bits(x)).view(x.dtype) if subnormal.any() else x


def canonical(x: Lanes) -> Lanes:
    """Below float64, every NaN that a GPU computes is positive with all other bits set."""
    if x.itemsize == 8 or not (nan := np.isnan(x)).any():
        return x
    return np.where(nan, (1 << 8 * x.itemsize - 1) - 1, bits(x)).view(x.dtype)


def _two_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _two_product(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """Dekker's exact product, for operands far from overflow and underflow."""

    def halves(x: Lanes) -> tuple[Lanes, Lanes]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product, (ah, al), (bh, bl) = a * b, halves(a), halves(b)
    return product, ((ah * bh - product) + ah * bl + al * bh) + al * bl


def _odd_sum(a: Lanes, b: Lanes) -> Lanes:
    """`a + b`, or when that is inexact, whichever neighbour has an odd last bit."""
    total, error = _two_sum(a, b)
    inexact = np.abs(error) > 0
    too_large = inexact & (np.signbit(error) != np.signbit(total))
    return ((bits(total) - too_large) | inexact).view(np.float64)


def _sum_for_zero(a: Lanes, b: Lanes, mode: str) -> Lanes:
    """`a + b`, with the sign that `mode` gives to an exact zero."""
    return -(-a - b) if mode == "rm" else a + b


def fma(a: Lanes, b: Lanes, c: Lanes, mode: str) -> Lanes:
    if a.itemsize == 8:
        return _fma64(a, b, c, mode)
    product, addend = np.multiply(a, b, dtype=np.float64), widen(c)
    total = _sum_for_zero(product, addend, mode)
    # A second rounding can go wrong only from a float64 whose low bits are all zero.
    doubtful = np.flatnonzero(bits(total).astype(np.uint32) << 4 == 0)
    if doubtful.size:
        x, y = (v[doubtful] if v.size > 1 else v for v in (product, addend))
        total[doubtful] = np.copysign(_odd_sum(x, y), total[doubtful])
    return narrow(total, a.dtype, mode)


def add(a: Lanes, b: Lanes, mode: str) -> Lanes:
    return a + b if mode == "rn" else fma(a, np.ones(1, a.dtype), b, mode)


def multiply(a: Lanes, b: Lanes, mode: str) -> Lanes:
    if mode == "rn" and a.itemsize > 2:
        return a * b
    if a.itemsize < 8:
        return narrow(widen(a) * widen(b), a.dtype, mode)
    return _fma64(a, b, np.array([0.0 if mode == "rm" else -0.0]), mode)


def divide(a: Lanes, b: Lanes, mode: str) -> Lanes:
    if mode == "rn":
        return a / b
    if a.itemsize < 8:
        return narrow(widen(a) / widen(b), a.dtype, mode)
    (x, x_exponent), (y, y_exponent) = np.frexp(a), np.frexp(b)
    high, low = _two_product(x / y, y)
    result = _scale(x / y, ((x - high) - low) / y, x_exponent - y_exponent, mode)
    return np.where(_ordinary(a) & _ordinary(b), result, a / b)


def sqrt(a: Lanes, mode: str) -> Lanes:
    if mode == "rn":
        return np.sqrt(a)
    if a.itemsize < 8:
        return narrow(np.sqrt(widen(a)), a.dtype, mode)
    half = np.frexp(a)[1] >> 1
    x = np.ldexp(a, -2 * half)
    high, low = _two_product(np.sqrt(x), np.sqrt(x))
    return np.where(_ordinary(a), _scale(np.sqrt(x), (x - high) - low, half, mode), np.sqrt(a))


def from_integer(x: Lanes, dtype: np.dtype[Any], mode: str) -> Lanes:
    if x.itemsize < 8:
        return narrow(widen(x), dtype, mode)
    high, low = widen(x >> 32) * 2.0**32, widen(x & 0xFFFFFFFF)
    if dtype.itemsize < 8:
        return narrow(_odd_sum(high, low), dtype, mode)
    return _direct(*_two_sum(high, low), mode)


def _ordinary(x: Lanes) -> Lanes:
    return np.isfinite(x) & (x != 0)


def _fma_parts(a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
    """Two terms whose sum rounds as `a * b + c` does (Boldo and Melquiond, 2008)."""
    product, product_error = _two_product(a, b)
    total, total_error = _two_sum(c, product)
    return total, _odd_sum(total_error, product_error)


def _fma64(a: Lanes, b: Lanes, c: Lanes, mode: str) -> Lanes:
    if mode != "rn":
        return _scaled_fma64(a, b, c, mode)
    # Overflow shows in the result. A product too small to split exactly matters only to a tiny sum.
    result = np.add(*_fma_parts(a, b, c))
    size = np.abs(result)
    doubtful = np.flatnonzero(~((size > 1e-200) & (size < np.inf)))
    if doubtful.size:
        x, y, z = (v[doubtful] if v.size > 1 else v for v in (a, b, c))
        result[doubtful] = _scaled_fma64(x, y, z, mode)
    return result


def _scaled_fma64(a: Lanes, b: Lanes, c: Lanes, mode: str) -> Lanes:
    (x, x_exponent), (y, y_exponent), (z, z_exponent) = np.frexp(a), np.frexp(b), np.frexp(c)
    xy_exponent = x_exponent + y_exponent
    exponent = np.where(c == 0, xy_exponent, np.maximum(xy_exponent, z_exponent))
    # A term 2^200 times smaller than the other contributes nothing but its sign.
    x = np.ldexp(x, np.maximum(xy_exponent - exponent, -200))
    z = np.ldexp(z, np.maximum(z_exponent - exponent, -200))
    nearest, residual = _two_sum(*_fma_parts(x, y, z))
    zero = -0.0 if mode == "rm" else 0.0
    result = np.where(nearest == 0, zero, _scale(nearest, residual, exponent, mode))
    nonzero_product = _ordinary(a) & _ordinary(b)
    special = np.where(nonzero_product, c, _sum_for_zero(a * b, c, mode))
    return np.where(nonzero_product & np.isfinite(c), result, special)


def _direct(nearest: Lanes, residual: Lanes, mode: str) -> Lanes:
    """Rounds `nearest + residual`, of which only the residual's sign is used."""
    if mode == "rn":
        return nearest
    toward = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}[mode]
    move = np.sign(residual) == np.sign(toward - nearest)
    return np.where(move, np.nextafter(nearest, toward), nearest)


def _scale(nearest: Lanes, residual: Lanes, exponent: Lanes, mode: str) -> Lanes:
    """Rounds `(nearest + residual) * 2**exponent`, which may be subnormal or overflow."""
    x = _direct(nearest, residual, mode)
    quantum = np.maximum(np.frexp(x)[1] - 53 + exponent, -1074)
    units = np.ldexp(x, np.maximum(exponent - quantum, -400))
    if mode == "rn":
        false_tie = (np.abs(units - np.trunc(units)) == 0.5) & (residual != 0)
        units = np.where(false_tie, np.copysign(units + np.copysign(0.5, residual), x), units)
    result = np.ldexp(TO_INTEGER[mode](units), quantum)
    return _overflow(result, np.isfinite(x), float(np.finfo(np.float64).max), mode)

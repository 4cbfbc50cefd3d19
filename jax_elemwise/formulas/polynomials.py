"""Evaluates fitted polynomials and their ratios."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ir.intrinsics import approx_reciprocal, mad


def horner(x: Array, coefficients: Sequence[float]) -> Array:
    """The polynomial with two or more `coefficients`, the constant first."""
    result: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = mad(x, result, coefficient)
    return result


def ratio(x: Array, fit: tuple[Sequence[float], Sequence[float]]) -> Array:
    """A fitted numerator over its denominator."""
    return rough_quotient(horner(x, fit[0]), horner(x, fit[1]))


def rough_quotient(above: Array | float, below: Array) -> Array:
    """Within 2 ULP, for a divisor far from the ends of the range."""
    if below.dtype.itemsize == 8:
        return above / below
    return if_feature(
        Feature.FAST_DIVISION, then=above / below, otherwise=above * approx_reciprocal(below)
    )


def odd_series(x: Array, tail: dict[int, tuple[float, ...]]) -> Array:
    """`x + x³ tail(x²)`. Adding x last hides the other roundings, but loses the sign of zero."""
    square = x * x
    return mad(x, square * horner(square, tail[x.dtype.itemsize]), x)

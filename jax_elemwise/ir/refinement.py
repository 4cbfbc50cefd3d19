"""Quotients and square roots within about half an ULP, for formulas that XLA compiles for a GPU.

XLA's own are up to 2 ULP off in float32 there, and a formula's bound counts on correct rounding.
HLO has no fused product to find their error with. So each estimate is rounded to 12 bits, which
makes its products exact, and the rest is added back.
For 1 / 3 that gives 0.33337402 - 0.00012207 / 3.
"""

from collections.abc import Callable

import numpy as np
from jax import Array, lax

from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.basic_block import Instruction

# A smaller operand is scaled up, so that the products do not underflow.
_SMALL, _SCALE = 2.0**-100, 2.0**50
# As an intrinsic it is not refined in turn.
_rough_divide = intrinsics.Intrinsic("rough_divide", lax.div, 2.0**-22)


def _leading_bits(x: Array) -> Array:
    """x rounded to 12 bits. A mask needs a bitcast, at which XLA may split the fusion."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=11)


def _scaled_if(small: Array, x: Array, factor: float) -> Array:
    return x * lax.select(small, np.float32(factor), np.float32(1))


def _corrected(rough: Array, correction: Array) -> Array:
    """Zeros, infinities and NaN fail the comparison, and so stay as they are."""
    return lax.select(abs(correction) < abs(rough), _leading_bits(rough) + correction, rough)


def _divide(x: Array, y: Array) -> Array:
    small = abs(x) < _SMALL
    x = _scaled_if(small, x, _SCALE)
    rough = _rough_divide(x, y)
    residual = (x - _leading_bits(rough) * _leading_bits(y)) - _leading_bits(rough) * (
        y - _leading_bits(y)
    )
    return _scaled_if(small, _corrected(rough, _rough_divide(residual, y)), 1 / _SCALE)


def _sqrt(x: Array) -> Array:
    small = x < _SMALL
    x = _scaled_if(small, x, _SCALE)
    rough = intrinsics.full_range_sqrt(x)
    residual = x - _leading_bits(rough) * _leading_bits(rough)
    correction = residual * intrinsics.approx_reciprocal(_leading_bits(rough) + rough)
    return _scaled_if(small, _corrected(rough, correction), _SCALE**-0.5)


def formula_for(inst: Instruction) -> Callable[..., Array] | None:
    formulas: dict[str, Callable[..., Array]] = {"div": _divide, "sqrt": _sqrt}
    return formulas.get(inst.name) if inst.result.dtype == np.float32 else None

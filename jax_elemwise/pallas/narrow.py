"""Primitives that have shorter forms for floats of 16 bits or fewer, with the same results.

A quotient or root of such floats is either exact or well away from a tie of their format. So it
need not be correctly rounded to float32, which takes a branch for each element.
"""

import functools
from collections.abc import Callable

import numpy as np
from jaxlib.mlir.dialects import arith

from jax_elemwise.ir.dtypes import BF16, F16, has_exact_reciprocal
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.convert import number_in

_ONE, _MAGNITUDE = 0x3F800000, 0x7FFFFFFF  # bits of a float32


def _instruction(mnemonic: str, *operands: Value) -> Value:
    return b.ptx(f"{mnemonic}.f32", operands[0].type, *operands)


def _times(x: Value, factor: float) -> Value:
    return _instruction("mul.rn", x, b.literal(x.type, factor))


def _newton_step(estimate: Value, factor: Value, product: Value, inverse: Value) -> Value:
    """Newton's step toward `estimate * factor = product`. Zeros and infinities need none."""
    residual = _instruction("fma.rn", arith.negf(estimate), factor, product)
    better = _instruction("fma.rn", residual, inverse, estimate)
    return arith.select(b.compare_floats("ONE", residual, 0.0), better, estimate)


def exact_reciprocal(y: Value) -> Value | None:
    """`1 / y`, if y is a constant power of two."""
    number = number_in(y) or 0.0
    return b.literal(y.type, 1 / number) if has_exact_reciprocal(number) else None


def _divide(dtype: np.dtype, x: Value, y: Value) -> Value:
    if (inverse := exact_reciprocal(y)) is not None:
        return arith.mulf(x, inverse)
    if number_in(x) == 1 and dtype != F16:
        # No reciprocal of these comes within the approximation's error of a tie.
        return _instruction("rcp.approx" if dtype == BF16 else "rcp.approx.ftz", y)
    if dtype == BF16:
        return _divide_over_the_whole_range(x, y)
    inverse = _instruction("rcp.approx.ftz", y)
    return _newton_step(arith.mulf(x, inverse), y, x, inverse)


def _divide_over_the_whole_range(x: Value, y: Value) -> Value:
    """For bfloat16, whose reciprocal can underflow float32, but which needs only 8 of its bits."""
    # A scale near |y|^(-1/4) keeps the reciprocal normal, and the product between x and x/y.
    number = functools.partial(b.integer, b.integer_type(32))
    flipped = arith.andi(arith.xori(b.bits_of(y), number(-1)), number(_MAGNITUDE))
    quarter = arith.shrui(flipped, number(2))
    scale = b.bitcast(y.type, arith.addi(quarter, number(_ONE - (_MAGNITUDE - _ONE) // 4)))
    product = arith.mulf(x, _instruction("rcp.approx.ftz", _instruction("mul.rn", y, scale)))
    # Only a subnormal quotient can be a tie. Underflow by five more bits rounds the error away.
    return _times(_instruction("mul.rn", product, _times(scale, 2.0**-5)), 2.0**5)


def _square_root(dtype: np.dtype, x: Value) -> Value:
    if dtype != F16:
        return _instruction("sqrt.approx" if dtype == BF16 else "sqrt.approx.ftz", x)
    inverse = _instruction("rsqrt.approx.ftz", x)
    root = _instruction("sqrt.approx.ftz", x)
    return _newton_step(root, root, x, _times(inverse, 0.5))


def _masked(operation: Callable[[Value, Value], Value], offset: int, x: Value) -> Value:
    bits = b.bits_of(x)
    mask = b.integer(bits.type, (1 << (bits.type.width - 1)) + offset)
    return b.bitcast(x.type, operation(bits, mask))


# These take the operands as they are stored.
ON_BITS: dict[str, Callable[[Value], Value]] = {
    "neg": lambda x: _masked(arith.xori, 0, x),
    "abs": lambda x: _masked(arith.andi, -1, x),
}
# These take the narrow dtype and widened operands, and their result is then rounded.
IN_FLOAT32: dict[str, Callable[..., Value]] = {"div": _divide, "sqrt": _square_root}

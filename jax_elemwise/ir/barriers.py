"""Operations that change no value, and that XLA's simplifier cannot see through.

XLA fuses them as it does any cheap operation, and LLVM compiles all but one to nothing.
`lax.optimization_barrier` would end a fusion.
"""

import numpy as np
from jax import Array, lax

from jax_elemwise.ir import dtypes

# Wider than float64, as XLA removes a rounding to exactly the operand's own format.
EXPONENT_BITS, MANTISSA_BITS = 12, 53


def through_rounding(x: Array, scope: int = 0) -> Array:
    """Returns the float `x`. XLA shares no work between users of barriers of different scopes."""
    return lax.reduce_precision(x, EXPONENT_BITS, MANTISSA_BITS + scope)


def through_bits(x: Array, scope: int = 0) -> Array:
    """As `through_rounding`, but it also rounds `x` where XLA computes in a wider dtype."""
    bits = lax.bitcast_convert_type(x, dtypes.unsigned(x.dtype))
    unused = lax.full_like(bits, scope % 256**x.dtype.itemsize)
    return lax.bitcast_convert_type(lax.select(never(x), unused, bits), x.dtype)


def through_sum(x: Array) -> Array:
    """Returns the float `x`, in two instructions. LLVM cannot contract its product with a sum."""
    unsigned = dtypes.unsigned(x.dtype)
    sign = lax.bitcast_convert_type(x, unsigned) & np.array(-0.0, x.dtype).view(unsigned)
    return through_rounding(x + lax.bitcast_convert_type(sign, x.dtype))


def tied(x: Array, y: Array) -> tuple[Array, Array]:
    """Returns x and y, each made to depend on the other, so neither alone looks constant.

    They are floats of one shape.
    """
    swapped = never(lax.min(x, y))
    return lax.select(swapped, y, x), lax.select(swapped, x, y)


def never(x: Array) -> Array:
    """False, computed from the float `x`. LLVM knows the result, and XLA does not."""
    wide = x if x.dtype.itemsize >= 4 else lax.convert_element_type(x, np.float32)
    return lax.lt(wide, np.array(-np.inf, wide.dtype))

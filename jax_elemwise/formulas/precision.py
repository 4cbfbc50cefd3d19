"""The working precision, and the two precisions in which formulas come.

A result of 16 bits or fewer is under 1 ULP if its float32 value is within 2^-12, relatively. A
*low-precision* formula aims at 2^-14, which approximate instructions and a few fitted terms reach.
A float32 or float64 result has no bits to spare. It comes from the target's math library or from
XLA, or from a formula that carries its rounding errors where those are not enough.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_elemwise.ir import intrinsics


def is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def working(dtype: DTypeLike) -> np.dtype:
    """The dtype in which a result of the float type `dtype` is computed."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def widen(x: Array) -> Array:
    """A float in its working precision."""
    return intrinsics.recast(x, working(x.dtype))


def is_low_precision(dtype: np.dtype) -> bool:
    return dtype.itemsize < 4


def bits(x: Array) -> int:
    return 8 * x.dtype.itemsize


def digits(x: Array) -> int:
    return int(jnp.finfo(x.dtype).nmant) + 1


def rounder(dtype: DTypeLike) -> float:
    """Floats near this one are spaced by 1.

    Adding it rounds a small number to an integer, which then sits in the low bits of the sum. In
    float32 it is 0x4B400000, and adding 2.7 gives 0x4B400003.
    """
    return 1.5 * 2.0 ** jnp.finfo(dtype).nmant


ROUNDER = rounder(np.float32)

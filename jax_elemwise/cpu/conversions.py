"""How each dtype is held in a register, and conversions between dtypes with XLA's meaning.

A bfloat16 is held as the float32 of the same value. A float16 or a float8 is held as its bits, and
a boolean as a mask.
"""

import jax.numpy as jnp
import numpy as np

from jax_elemwise.cpu.builder import I32, U8, U16, U32, Function, Value
from jax_elemwise.ir.casts import round_to_odd
from jax_elemwise.ir.dtypes import BF16, BOOL, F16, F32, F64, FLOAT8, FLOATS, unsigned

_E5M2 = np.dtype(jnp.float8_e5m2)
_UPPER_HALF = 0xFFFF0000
_QUIET = 1 << 22


def register_dtype(dtype: np.dtype) -> np.dtype:
    return F32 if dtype == BF16 else memory_dtype(dtype) if dtype in FLOATS else dtype


def memory_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind in "iu" or dtype in (F32, F64) else unsigned(dtype)


def from_memory(x: Value, dtype: np.dtype) -> Value:
    if dtype == BF16:
        return (x.bits.cast(U32) << 16).view(F32)
    return x.ne(0) if dtype == BOOL else x.view(register_dtype(dtype))


def to_memory(x: Value, dtype: np.dtype) -> Value:
    if dtype == BF16:
        return (x.bits >> 16).cast(U16)
    return x.cast(U8) if dtype == BOOL else x


def split_bfloat16(words: Value) -> list[Value]:
    """The even and the odd elements of a vector of pairs, which takes no shuffle."""
    return [(words << 16).view(F32), (words & _UPPER_HALF).view(F32)]


def join_bfloat16(even: Value, odd: Value) -> Value:
    lanes = 2 * even.lanes
    picks = [i + lanes * (i % 2) for i in range(lanes)]
    return (even.bits >> 16).view(U16).shuffle(picks, odd.view(U16)).view(U32)


def rounded_pairs(even: Value, odd: Value, intrinsic: str) -> Value:
    """As `join_bfloat16` of their roundings, but a subnormal becomes zero."""
    halves = even.function.call(intrinsic, odd, even, result=BF16, lanes=2 * even.lanes).view(U16)
    return halves.shuffle([i // 2 + even.lanes * (i % 2) for i in range(halves.lanes)]).view(U32)


def constant(function: Function, value: np.ndarray, lanes: int) -> Value:
    held = register_dtype(value.dtype)
    number = value.astype(F32) if value.dtype == BF16 else value.view(held)
    return function.constant(number[()], held, lanes)


def widened(x: Value, dtype: np.dtype) -> Value:
    """A float as a float32, or as the float64 that it is."""
    if dtype != F16 and dtype not in FLOAT8:
        return x
    if x.number is not None:
        return constant(x.function, np.asarray(x.number, x.dtype).view(dtype).astype(F32), x.lanes)
    if dtype == F16:
        return x.view(F16).cast(F32) if x.wide is None else x.wide
    if dtype == _E5M2:
        return widened(x.cast(U16) << 8, F16)
    # Under float16's wider exponent, the bits of an e4m3 stand for 2^-8 of its value.
    half = (x.view(np.dtype("i1")).cast(U16) << 7) & 0xBF80
    return widened((half & 0x3F80).eq(0x3F80).select(half | 0x7E00, half), F16) * 256.0


def narrowed(x: Value, dtype: np.dtype, *, exact: bool = False) -> Value:
    """The inverse of `widened`, which rounds to nearest even unless `x` is `exact` in `dtype`."""
    if dtype == BF16:
        return x if exact else rounded_bfloat16(x, x.eq(x))
    if dtype == F16:
        half = x.cast(F16).bits
        half.wide = x if exact else None
        return half
    return _to_float8(x, dtype) if dtype in FLOAT8 else x


def rounded_bfloat16(x: Value, is_number: Value | None = None) -> Value:
    """A NaN is cut short instead, so it must be quiet or come from a bfloat16.

    That takes `is_number`, unless the lower half of every NaN is zero.
    """
    bias = _bias(x) if is_number is None else is_number.select(_bias(x), 0)
    return _upper_half(x.bits + bias, x)


def _bias(x: Value) -> Value:
    return ((x.bits >> 16) & 1) + 0x7FFF


def _upper_half(bits: Value, unrounded: Value) -> Value:
    rounded = (bits & _UPPER_HALF).view(F32)
    rounded.wide = unrounded
    return rounded


def convert(x: Value, source: np.dtype, target: np.dtype) -> Value:
    """Rounds to nearest even. A float saturates to an integer's range, and NaN gives 0."""
    if source == target:
        return x
    if source in FLOATS:
        x = widened(x, source)
    if target == BOOL:
        return x.ne(0)
    if target not in FLOATS:
        return _saturated(x, target) if source in FLOATS else x.cast(target)
    if source == BOOL:
        return x.select(constant(x.function, np.ones((), target), x.lanes), 0)
    if target in (F32, F64):
        return x.cast(target)
    if source not in FLOATS:
        # float32 is exact wherever float16 or float8 does not overflow.
        x = _as_odd_float64(x) if target == BF16 and source.itemsize > 2 else x.cast(F32)
    if x.dtype == F64:
        x = _as_odd_float32(x)
    elif target == BF16 and source == F32:
        return _upper_half(x.eq(x).select(x.bits + _bias(x), x.bits | _QUIET), x)
    return narrowed(x, target)


def _saturated(x: Value, dtype: np.dtype) -> Value:
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    x = x.eq(x).select(x, 0.0).at_least(float(low))
    if dtype.itemsize < x.dtype.itemsize:  # the float holds `high` exactly
        return x.at_most(float(high)).cast(I32 if dtype.itemsize < 4 else dtype).cast(dtype)
    return (x >= float(high + 1)).select(high, x.cast(dtype))


# Rounding to odd sets the last bit of an inexact result. Any type of two digits fewer then rounds
# that as it would have rounded the original.


def _as_odd_float64(x: Value) -> Value:
    if x.dtype.itemsize == 8:
        x = (abs(x).bits >> 53).ne(0).select(round_to_odd(x, 11), x)
    return x.cast(F64)


def _as_odd_float32(x: Value) -> Value:
    nearest = x.cast(F32)
    size, original = abs(nearest.cast(F64)), abs(x)
    truncated = nearest.bits - (size > original).cast(U32)
    return (truncated | size.ne(original).cast(U32)).view(F32)


def _to_float8(x: Value, dtype: np.dtype) -> Value:
    info = jnp.finfo(dtype)
    dropped, size = 23 - info.nmant, abs(x)
    rebias = (126 + info.minexp) << 23
    normal = (
        size.bits + ((size.bits >> dropped) & 1) + ((1 << dropped - 1) - 1 - rebias)
    ) >> dropped
    # Adding this leaves the number of subnormal steps, rounded, in the last bits.
    magic = size.like(2.0 ** (info.minexp + dropped))
    code = (size < 2.0**info.minexp).select((size + magic).bits - magic.bits, normal)
    # The code after the largest number is infinity in e5m2, and NaN in e4m3.
    code = code.at_most(int(np.asarray(info.max, dtype).view(U8)) + 1)
    if dtype == _E5M2:
        code = x.ne(x).select(0x7E, code)
    return (code | ((x.bits >> 24) & 0x80)).cast(U8)

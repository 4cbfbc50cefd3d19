"""Conversions between dtypes, with XLA's meaning."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import math as mlir_math

from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.builder import BF16, BOOL, F16, F32, F64, Value
from jax_elemwise.pallas.support import FLOAT8

_E5M2 = np.dtype(jnp.float8_e5m2)


def convert(x: Value, source: np.dtype, target: np.dtype) -> Value:
    """Rounds to nearest even. A float saturates to an integer's range, and NaN gives 0."""
    if source == target:
        return x
    result = b.register_type(target)
    if not b.is_float(source):
        if target == BOOL:
            return b.compare("ne", x, 0)
        if not b.is_float(target):
            return b.resize(result, x, signed=source.kind == "i")
        # Going through float32 is exact wherever float16 or float8 does not overflow.
        direct = target == F64 or (target == BF16 and source.itemsize > 2)
        first = target if direct else F32
        to_float = arith.sitofp if source.kind == "i" else arith.uitofp
        return convert(to_float(b.register_type(first), x), first, target)
    if source == BF16:
        return convert(_from_bfloat16(x), F32, target)
    if source.itemsize < 4:
        half = _from_float8(x, source) if source in FLOAT8 else x
        return convert(arith.extf(b.register_type(F32), half), F32, target)
    if target == BOOL:
        return b.compare_floats("UNE", x, 0.0)
    if not b.is_float(target):
        return b.intrinsic("fptosi.sat" if target.kind == "i" else "fptoui.sat", result, x)
    if target in FLOAT8:
        return _to_float8(_round_to_odd(x) if source == F64 else x, target)
    return (arith.extf if target == F64 else arith.truncf)(result, x)


def rounded_in_pairs(values: Sequence[Value]) -> list[Value] | None:
    """16-bit floats as packed words, if all of them were just rounded from float32.

    Left to itself, LLVM moves a rounding into the arms of a select, where it cannot be paired and
    runs on the special-function unit.
    """
    sources = [_operand_of(x, "arith.truncf") for x in values]
    if not all(x is not None and x.type == b.register_type(F32) for x in sources):
        return None
    mnemonic = f"cvt.rn.{values[0].type}x2.f32"
    pairs = zip(sources[::2], sources[1::2], strict=True)
    return [b.ptx(mnemonic, b.integer_type(32), high, low) for low, high in pairs]


def _from_bfloat16(x: Value) -> Value:
    """The upper lane of a loaded word needs only a mask, where `cvt` would take two steps."""
    lanes = _operand_of(x, "vector.extract")
    words = None if lanes is None else _operand_of(lanes, "llvm.bitcast")
    if words is None:
        return arith.extf(b.register_type(F32), x)
    index, upper = divmod(x.owner.attributes["static_position"][0], 2)
    word = words if words.type == b.integer_type(32) else vector.extract(words, [], [index])
    mnemonic, amount = ("and.b32", 0xFFFF0000) if upper else ("shl.b32", 16)
    return b.bitcast(
        b.register_type(F32), b.ptx(mnemonic, word.type, word, b.integer(word.type, amount))
    )


def _operand_of(x: Value, operation: str) -> Value | None:
    """The operand that `x` was made from, if it was made by this operation."""
    maker = b.maker_of(x, operation)
    return None if maker is None else maker.operands[0]


def _from_float8(x: Value, dtype: np.dtype) -> Value:
    """The same number as a float16, of which e5m2 is the upper byte."""
    bits = arith.extui(b.integer_type(16), x)
    if dtype == _E5M2:
        bits = arith.shli(bits, b.integer(bits.type, 8))
    else:
        bits = arith.trunci(bits.type, b.ptx("cvt.rn.f16x2.e4m3x2", b.integer_type(32), bits))
    return b.bitcast(b.register_type(F16), bits)


def _to_float8(x: Value, dtype: np.dtype) -> Value:
    """The hardware only saturates. The next code up is what overflow gives: infinity, or NaN."""
    name, overflows, limit = ("e5m2", "OGE", 61440.0) if dtype == _E5M2 else ("e4m3", "OGT", 464.0)
    pair = b.ptx(f"cvt.rn.satfinite.{name}x2.f32", b.integer_type(16), x, x)
    code = arith.trunci(b.integer_type(8), pair)
    overflow = b.compare_floats(overflows, mlir_math.absf(x), limit)
    return arith.addi(code, arith.extui(code.type, overflow))


def _round_to_odd(x: Value) -> Value:
    """A float64 as a float32 that any narrower type rounds as it would the original."""
    truncated = b.ptx("cvt.rz.f32.f64", b.register_type(F32), x)
    inexact = b.compare_floats("ONE", arith.extf(x.type, truncated), x)
    bits = b.bits_of(truncated)
    return b.bitcast(truncated.type, arith.ori(bits, arith.extui(bits.type, inexact)))

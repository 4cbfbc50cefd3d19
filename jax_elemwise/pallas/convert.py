"""Conversions between dtypes, with XLA's meaning."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import math as mlir_math

from jax_elemwise.ir.dtypes import BF16, BOOL, F16, F32, F64, FLOAT8, FLOATS
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.builder import Value

_OVERFLOW_MARK = "float8_overflow"


class Float8(NamedTuple):
    """A float8 format. The hardware saturates at the code `largest`; overflow is the next code."""

    name: str
    largest: int
    overflow: tuple[str, float]

    @property
    def mnemonic(self) -> str:
        return f"cvt.rn.satfinite.{self.name}x2.f32"

    def saturated(self, high: Value, low: Value) -> Value:
        return b.ptx(self.mnemonic, b.integer_type(16), high, low)

    def overflows(self, x: Value) -> Value:
        return b.compare_floats(self.overflow[0], mlir_math.absf(x), self.overflow[1])


_FORMATS = {
    np.dtype(jnp.float8_e4m3fn): Float8("e4m3", 0x7E, ("OGT", 464.0)),
    np.dtype(jnp.float8_e5m2): Float8("e5m2", 0x7B, ("OGE", 61440.0)),
}


def convert(x: Value, source: np.dtype, target: np.dtype) -> Value:
    """Rounds to nearest even. A float saturates to an integer's range, and NaN gives 0."""
    if source == target:
        return x
    result = b.register_type(target)
    if source not in FLOATS:
        if target == BOOL:
            return b.compare("ne", x, 0)
        if target not in FLOATS:
            return b.resize(result, x, signed=source.kind == "i")
        # Going through float32 is exact wherever float16 or float8 does not overflow.
        direct = target == F64 or (target == BF16 and source.itemsize > 2)
        first = target if direct else F32
        to_float = arith.sitofp if source.kind == "i" else arith.uitofp
        return convert(to_float(b.register_type(first), x), first, target)
    if source == BF16:
        return convert(_from_bfloat16(x), F32, target)
    if source == F16:
        return convert(arith.extf(b.register_type(F32), x), F32, target)
    if source in FLOAT8:
        # Inline PTX, because LLVM would turn masks on the result into longer 16-bit code.
        wide = b.ptx("cvt.f32.f16", b.register_type(F32), _from_float8(x, source))
        return convert(wide, F32, target)
    if target == BOOL:
        return b.compare_floats("UNE", x, 0.0)
    if target not in FLOATS:
        if source == F32 and target.itemsize == 1:
            return _to_byte(x, target)
        return b.intrinsic("fptosi.sat" if target.kind == "i" else "fptoui.sat", result, x)
    if target in FLOAT8:
        return _to_float8(_round_to_odd(x) if source == F64 else x, target)
    return (arith.extf if target == F64 else arith.truncf)(result, x)


def operand_of(x: Value, operation: str) -> Value | None:
    """The operand that `x` was made from, if it was made by this operation."""
    maker = b.maker_of(x, operation)
    return None if maker is None else maker.operands[0]


def number_in(x: Value) -> float | None:
    """The value of a constant."""
    maker = b.maker_of(x, "arith.constant")
    return None if maker is None else maker.attributes["value"].value


def instruction_of(x: Value | None) -> tuple[str, list[Value]]:
    """The mnemonic and operands of the PTX instruction that made x, or nothing."""
    maker = None if x is None else b.maker_of(x, "llvm.inline_asm")
    if maker is None:
        return "", []
    return maker.attributes["asm_string"].value.split()[0], list(maker.operands)


class Place(NamedTuple):
    """Where a narrow value lies in the result of a load."""

    loaded: Value
    word_number: int
    lane: int

    def word(self) -> Value:
        single = self.loaded.type == b.integer_type(32)
        return self.loaded if single else vector.extract(self.loaded, [], [self.word_number])


def place_of(x: Value) -> Place | None:
    """`None` unless x is a lane of a load of whole words."""
    lanes = operand_of(x, "vector.extract")
    loaded = None if lanes is None else operand_of(lanes, "llvm.bitcast")
    if loaded is None or loaded.type == b.integer_type(16):
        return None
    return Place(loaded, *divmod(x.owner.attributes["static_position"][0], 32 // x.type.width))


def _from_bfloat16(x: Value) -> Value:
    """The upper lane of a loaded word needs only a mask, where `cvt` would take two steps."""
    if (place := place_of(x)) is None:
        return arith.extf(b.register_type(F32), x)
    word = place.word()
    mnemonic, amount = ("and.b32", 0xFFFF0000) if place.lane else ("shl.b32", 16)
    return b.bitcast(
        b.register_type(F32), b.ptx(mnemonic, word.type, word, b.integer(word.type, amount))
    )


def _from_float8(x: Value, dtype: np.dtype) -> Value:
    """The same number as a float16. Two neighbours in a loaded word share one instruction."""
    if (place := place_of(x)) is None:
        pair, lane = arith.extui(b.integer_type(16), x), 0
    else:
        pair, lane = _half(place.word(), b.integer_type(16), place.lane // 2), place.lane % 2
    both = b.ptx(f"cvt.rn.f16x2.{_FORMATS[dtype].name}x2", b.integer_type(32), pair)
    return _half(both, b.register_type(F16), lane)


def _half(word: Value, type_: ir.Type, which: int) -> Value:
    return vector.extract(b.bitcast(ir.VectorType.get([2], type_), word), [], [which])


def _to_float8(x: Value, dtype: np.dtype) -> Value:
    code = arith.trunci(b.integer_type(8), _FORMATS[dtype].saturated(x, x))
    result = arith.addi(code, arith.extui(code.type, _FORMATS[dtype].overflows(x)))
    result.owner.attributes[_OVERFLOW_MARK] = ir.UnitAttr.get()
    return result


class Float8Rounding(NamedTuple):
    source: Value
    format: Float8
    saturates: bool


def float8_rounding(x: Value) -> Float8Rounding | None:
    """How a byte was made, if by `convert` from float32 or by the saturating instruction."""
    total = b.maker_of(x, "arith.addi")
    saturates = total is None or _OVERFLOW_MARK not in total.attributes
    code = x if saturates else total.operands[0]
    mnemonic, operands = instruction_of(operand_of(code, "arith.trunci"))
    format_ = next((each for each in _FORMATS.values() if each.mnemonic == mnemonic), None)
    return None if format_ is None else Float8Rounding(operands[1], format_, saturates)


def _to_byte(x: Value, dtype: np.dtype) -> Value:
    """From Hopper on, ptxas joins the conversion and the packing into one ALU instruction."""
    word, (mnemonic, operands) = b.integer_type(32), instruction_of(x)
    mode, source = ("rni", operands[0]) if mnemonic == "cvt.rni.f32.f32" else ("rzi", x)
    whole = b.ptx(f"cvt.{mode}.s32.f32", word, source)
    pack = f"cvt.pack.sat.{'s' if dtype.kind == 'i' else 'u'}8.s32.b32"
    # They are joined only if both lanes come from floats, so the unused one repeats the other.
    packed = b.ptx(pack, word, whole, whole, b.integer(word, 0))
    return arith.trunci(b.integer_type(8), packed)


def _round_to_odd(x: Value) -> Value:
    """A float64 as a float32 that any narrower type rounds as it would the original."""
    truncated = b.ptx("cvt.rz.f32.f64", b.register_type(F32), x)
    inexact = b.compare_floats("ONE", arith.extf(x.type, truncated), x)
    bits = b.bits_of(truncated)
    return b.bitcast(truncated.type, arith.ori(bits, arith.extui(bits.type, inexact)))

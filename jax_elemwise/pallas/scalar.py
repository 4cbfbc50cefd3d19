"""Emits a scalar program for one thread: each `lax` primitive, with XLA's meaning."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jaxlib.mlir.dialects import arith
from jaxlib.mlir.dialects import math as mlir_math

from jax_elemwise.ir import composites
from jax_elemwise.ir.basic_block import BasicBlock, Constant, Instruction, Operand
from jax_elemwise.ir.composites import SELECTING, Basics, Rule
from jax_elemwise.ir.dtypes import BOOL, F32, F64, FLOATS
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas import integers, intrinsics, narrow
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.convert import convert


class Emitter:
    """Emits a scalar program once for each lane of a thread, as straight-line code.

    An instruction whose operands are those of an earlier lane is not emitted again, so whatever
    depends only on broadcast operands is computed once.
    """

    def __init__(self, code: BasicBlock) -> None:
        self._code = code
        self._constants: dict[Constant, Value] = {}
        self._emitted: dict[tuple[Any, ...], Value] = {}
        self._unrounded: dict[Value, Value] = {}  # narrow floats that are at hand in float32

    def __call__(self, inputs: dict[int, Value]) -> list[Value]:
        values = dict(inputs)

        def read(operand: Operand) -> Value:
            if not isinstance(operand, Constant):
                return values[operand.index]
            if operand not in self._constants:
                self._constants[operand] = b.constant(operand.dtype, operand.value)
            return self._constants[operand]

        for inst in self._code.instructions:
            operands = [read(x) for x in inst.operands]
            key = (inst.result.index, *operands)
            if key not in self._emitted:
                self._emitted[key] = self._emit(inst, operands)
            values[inst.result.index] = self._emitted[key]
        return [read(x) for x in self._code.outputs]

    def _emit(self, inst: Instruction, operands: Sequence[Value]) -> Value:
        name, dtype = inst.primitive.name, inst.operands[0].dtype
        if name in _ANY_DTYPE:
            return _ANY_DTYPE[name](inst, *operands)
        rule = functools.partial(_rules(dtype)[name], *inst.static_arguments)
        if dtype not in FLOATS or (dtype.itemsize == 2 and name in _IN_16_BITS):
            return rule(*operands)
        if dtype.itemsize < 4 and name in narrow.ON_BITS:
            return narrow.ON_BITS[name](*operands)
        if dtype.itemsize < 4 and name in narrow.IN_FLOAT32:
            rule = functools.partial(narrow.IN_FLOAT32[name], dtype)
        wide = F64 if dtype == F64 else F32
        pairs = zip(inst.operands, operands, strict=True)
        result = rule(*(self._widened(operand, x, wide) for operand, x in pairs))
        if inst.result.dtype == BOOL:
            return result
        rounded = convert(result, wide, dtype)
        if name in SELECTING:
            self._unrounded[rounded] = result
        return rounded

    def _widened(self, operand: Operand, x: Value, wide: np.dtype) -> Value:
        if isinstance(operand, Constant):
            return b.constant(wide, operand.value)
        return self._unrounded[x] if x in self._unrounded else convert(x, operand.dtype, wide)


def covers(inst: Instruction) -> bool:
    name = inst.primitive.name
    return name in _ANY_DTYPE or name in _rules(inst.operands[0].dtype)


def _rules(dtype: np.dtype) -> dict[str, Rule]:
    return _FLOAT if dtype in FLOATS else integers.rules(dtype)


def _select(inst: Instruction, which: Value, *cases: Value) -> Value:
    if inst.operands[0].dtype == BOOL:
        if inst.result.dtype == BOOL:  # as logic, which can be packed
            differs = arith.xori(cases[0], cases[-1])
            return arith.xori(cases[0], arith.andi(which, differs))
        return arith.select(which, cases[-1], cases[0])
    return composites.select_by_index(integers.basics(inst.operands[0].dtype), which, cases)


def _intrinsic(inst: Instruction, *operands: Value) -> Value:
    name = intrinsics.instruction(dict(inst.params)["intrinsic"], inst.operands[0].dtype)
    call = b.libdevice if name.startswith("__nv_") else b.ptx
    return call(name, b.register_type(inst.result.dtype), *operands)


def _like(x: Value, number: float) -> Value:
    return b.literal(x.type, float(number))


def _library(name: str) -> Rule:
    def call(*operands: Value) -> Value:
        type_ = operands[0].type
        return b.libdevice(f"__nv_{name}{'f' * (type_.width == 32)}", type_, *operands)

    return call


def _rounding(mode: str) -> Rule:
    return lambda x: b.ptx(f"cvt.{mode}.{x.type}.{x.type}", x.type, x)


def _round(method: lax.RoundingMethod, x: Value) -> Value:
    even = method == lax.RoundingMethod.TO_NEAREST_EVEN
    return (_rounding("rni") if even else _library("round"))(x)


def _divide(x: Value, y: Value) -> Value:
    if (inverse := narrow.exact_reciprocal(y)) is not None:
        return arith.mulf(x, inverse)
    # Mosaic turns a plain float32 division into `div.full`, which may be 2 ULP off.
    return b.ptx(f"div.rn.{x.type}", x.type, x, y)


def _extreme(which: str, x: Value, y: Value) -> Value:
    """Keeps NaN, and orders the zeros, which the LLVM in JAX 0.10 does not."""
    if x.type.width < 64:
        return b.ptx(f"{which}.NaN.{x.type}", x.type, x, y)
    result = b.ptx(f"{which}.f64", x.type, x, y)
    return arith.select(b.compare_floats("UNO", x, y), _like(x, np.nan), result)


def _logistic(x: Value) -> Value:
    # With e = exp(-|x|) neither tail overflows.
    e = _library("exp")(arith.negf(mlir_math.absf(x)))
    numerator = arith.select(b.compare_floats("OLT", x, 0.0), e, _like(x, 1.0))
    return _divide(numerator, arith.addf(e, _like(x, 1.0)))


def _convert(inst: Instruction, x: Value) -> Value:
    return convert(x, inst.operands[0].dtype, inst.result.dtype)


_ANY_DTYPE: dict[str, Rule] = {
    "convert_element_type": _convert,
    "recast": _convert,
    "bitcast_convert_type": lambda inst, x: b.bitcast(b.register_type(inst.result.dtype), x),
    "select_n": _select,
    "rare": lambda _, condition, cold, hot: arith.select(condition, cold, hot),
    "intrinsic": _intrinsic,
}
_SAME_IN_LIBDEVICE = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf"),
    *("erfc", "exp", "exp2", "expm1", "lgamma", "log", "log1p", "log2", "pow", "rsqrt", "sin"),
    *("sinh", "tan", "tanh"),
)
_COMPARISONS = {"eq": "OEQ", "ne": "UNE", "lt": "OLT", "le": "OLE", "gt": "OGT", "ge": "OGE"}
# The hardware has these for float16 and bfloat16, two lanes at a time.
_IN_16_BITS = {"add", "add_any", "sub", "mul", "max", "min", "clamp", "square", *_COMPARISONS}
_OWN_FLOAT: dict[str, Rule] = {
    **{name: _library(name) for name in _SAME_IN_LIBDEVICE},
    **{name: functools.partial(b.compare_floats, p) for name, p in _COMPARISONS.items()},
    "add": arith.addf,
    "sub": arith.subf,
    "mul": arith.mulf,
    "div": _divide,
    "rem": _library("fmod"),
    "neg": arith.negf,
    "abs": mlir_math.absf,
    "max": functools.partial(_extreme, "max"),
    "min": functools.partial(_extreme, "min"),
    "sqrt": lambda x: b.ptx(f"sqrt.rn.{x.type}", x.type, x),
    "logistic": _logistic,
    "erf_inv": _library("erfinv"),
    "floor": _rounding("rmi"),
    "ceil": _rounding("rpi"),
    "round": _round,
}
_FLOAT = composites.float_rules(Basics(_OWN_FLOAT, _like, arith.select), mlir_math.copysign)

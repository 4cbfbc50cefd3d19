"""Small conveniences over MLIR's Python bindings: types, constants, branches and calls."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from jax_elemwise.ir.dtypes import BF16, BOOL, F16, F32, F64

Value = Any  # an `ir.Value`; the bindings' stubs differ between JAX versions

# The stubs describe the generated classes, not the wrappers that replace them.
literal: Callable[[Any, float], Value] = cast(Any, arith.constant)
_If, _For = cast(Any, scf.IfOp), cast(Any, scf.ForOp)

_FLOAT_TYPES: dict[np.dtype, Any] = {
    F16: ir.F16Type,
    BF16: ir.BF16Type,
    F32: ir.F32Type,
    F64: ir.F64Type,
}
_REGISTER_CLASS = {"f32": "f", "f64": "d", "i1": "b", "i32": "r", "i64": "l"}


def integer_type(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def register_type(dtype: np.dtype) -> Any:
    """The type of a value in a register. A float8 is held as its bits."""
    if dtype in _FLOAT_TYPES:
        return _FLOAT_TYPES[dtype].get()
    return integer_type(1 if dtype == BOOL else 8 * dtype.itemsize)


def memory_type(dtype: np.dtype) -> Any:
    return integer_type(8) if dtype == BOOL else register_type(dtype)


def integer(type_: Any, n: int) -> Value:
    """`n` modulo the type's range."""
    half = 1 << (type_.width - 1)
    return literal(type_, (n + half) % (2 * half) - half)


def constant(dtype: np.dtype, number: Any) -> Value:
    array = np.asarray(number).astype(dtype)
    if dtype in _FLOAT_TYPES:
        return literal(register_type(dtype), float(array))
    return integer(register_type(dtype), int.from_bytes(array.tobytes(), "little"))


def maker_of(x: Value, name: str) -> Any:
    """The operation that made `x`, if it has this name."""
    owner = getattr(x.owner, "operation", None)
    return owner if owner is not None and owner.name == name else None


def bitcast(type_: Any, x: Value) -> Value:
    return x if x.type == type_ else llvm.bitcast(type_, x)


def bits_of(x: Value) -> Value:
    return bitcast(integer_type(x.type.width), x)


def resize(type_: Any, x: Value, *, signed: bool) -> Value:
    if type_.width < x.type.width:
        return arith.trunci(type_, x)
    return x if x.type == type_ else (arith.extsi if signed else arith.extui)(type_, x)


def compare(predicate: str, x: Value, y: Value | int) -> Value:
    """An integer comparison, such as `eq`, `slt` or `uge`."""
    y = integer(x.type, y) if isinstance(y, int) else y
    return arith.cmpi(getattr(arith.CmpIPredicate, predicate), x, y)


def compare_floats(predicate: str, x: Value, y: Value | float) -> Value:
    """A float comparison, such as `OLT` (false for NaN) or `UNE` (true for NaN)."""
    y = literal(x.type, y) if isinstance(y, float) else y
    return arith.cmpf(getattr(arith.CmpFPredicate, predicate), x, y)


def ptx(mnemonic: str, result: Any, *operands: Value) -> Value:
    """One PTX instruction. 16-bit values of any type travel in `.b16` registers."""
    inputs = [bits_of(x) if x.type.width == 16 else x for x in operands]
    output = integer_type(16) if result.width == 16 else result
    classes = [_REGISTER_CLASS.get(str(t), "h") for t in (output, *(x.type for x in inputs))]
    text = f"{mnemonic} {', '.join(f'${i}' for i in range(len(classes)))};"
    return bitcast(result, llvm.inline_asm(output, inputs, text, "=" + ",".join(classes)))


def intrinsic(name: str, result: Any, *operands: Value) -> Value:
    return llvm.call_intrinsic(result, f"llvm.{name}", list(operands), [], [])


def comment(text: str, *pointers: Value) -> None:
    """A line of PTX that costs no instruction, but that LLVM must keep, with its `$0` operands."""
    void, constraints = ir.Type.parse("!llvm.void"), ",".join("l" * len(pointers))
    llvm.inline_asm(void, pointers, f"// {text}", constraints, has_side_effects=True)


def libdevice(name: str, result: Any, *operands: Value) -> Value:
    """Calls a function of CUDA's math library, which Mosaic links in, declaring it if need be."""
    module: Any = ir.InsertionPoint.current.block.owner.operation
    while module.name != "builtin.module":
        module = module.parent
    if name not in ir.SymbolTable(module):
        arguments = ", ".join(str(x.type) for x in operands)
        signature = ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<{result} ({arguments})>"))
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(name, signature, sym_visibility="private")
    return llvm.call(result, list(operands), [], [], callee=name)


@contextlib.contextmanager
def when(condition: Value | None) -> Iterator[None]:
    """Emits the body under a condition; `None` is one that always holds."""
    if condition is None:
        yield
        return
    with ir.InsertionPoint(_If(condition).then_block):
        yield
        scf.yield_([])


def either(condition: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    branch: Any = _If(condition, has_else=True)
    for block, emit in ((branch.then_block, then), (branch.else_block, otherwise)):
        with ir.InsertionPoint(block):
            emit()
            scf.yield_([])


def loop(
    type_: Any,
    stop: int | Value,
    step: int,
    body: Callable[[Value, Sequence[Value]], Sequence[Value]],
    carried: Sequence[Value] = (),
) -> Sequence[Value]:
    """`for i in range(0, stop, step): carried = body(i, carried)`."""
    end = integer(type_, stop) if isinstance(stop, int) else stop
    op: Any = _For(integer(type_, 0), end, integer(type_, step), carried)
    with ir.InsertionPoint(op.body):
        scf.yield_(list(body(op.induction_variable, list(op.inner_iter_args))))
    return list(op.results)

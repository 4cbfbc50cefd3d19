"""A scalar jaxpr as one basic block in SSA form, which every code generator translates.

Calls are inlined, equal instructions are merged and dead ones are dropped. So `exp(x) / (1 +
exp(x))` becomes `v1 = exp v0; v2 = add 1, v1; v3 = div v1, v2`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Reversible, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.ir import features, intrinsics, jaxprs
from jax_elemwise.ir.features import Feature

T = TypeVar("T")

# On scalars these only return their operand.
_IDENTITIES = {"copy", "stop_gradient", "name", "broadcast_in_dim", "reshape", "reduce_sum"}
_STATIC_ARGUMENTS = {
    "integer_pow": ("y",),
    "round": ("rounding_method",),
    "reduce_precision": ("exponent_bits", "mantissa_bits"),
}


@dataclasses.dataclass(frozen=True)
class Constant:
    """Held as bytes, so that a NaN equals itself and the two zeros differ."""

    dtype: np.dtype
    data: bytes

    @classmethod
    def of(cls, value: Any, dtype: np.dtype) -> "Constant":
        with np.errstate(over="ignore"):
            return cls(dtype, np.asarray(value).astype(dtype).tobytes())

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(())


@dataclasses.dataclass(frozen=True)
class Var:
    """An SSA value: an input or the result of an instruction. Inputs are numbered first."""

    dtype: np.dtype
    index: int

    def __hash__(self) -> int:  # the default, which hashes the dtype too, slows every pass
        return self.index


Operand = Var | Constant


@dataclasses.dataclass(frozen=True)
class Instruction:
    primitive: core.Primitive
    operands: tuple[Operand, ...]
    params: tuple[tuple[str, Any], ...]
    result: Var

    @property
    def intrinsic(self) -> intrinsics.Intrinsic | None:
        return self.params[0][1] if self.primitive is intrinsics.intrinsic_p else None

    @property
    def name(self) -> str:
        """The name of its intrinsic, or else of its primitive."""
        return (self.intrinsic or self.primitive).name

    @property
    def static_arguments(self) -> list[Any]:
        """The parameters that a code generator's rule takes before the operands."""
        return [dict(self.params)[key] for key in _STATIC_ARGUMENTS.get(self.name, ())]


@dataclasses.dataclass(frozen=True)
class BasicBlock:
    """Instructions without calls, repeats or dead code. Equal blocks compute the same bits."""

    inputs: tuple[Var, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Operand, ...]

    def reads(self) -> list[bool]:
        """Whether each input is used."""
        used = {*self.outputs, *(x for inst in self.instructions for x in inst.operands)}
        return [var in used for var in self.inputs]

    def downstream(self, sources: Iterable[Var]) -> set[Operand]:
        """The sources, and all that depends on them."""
        found: set[Operand] = set(sources)
        for inst in self.instructions:
            if not found.isdisjoint(inst.operands):
                found.add(inst.result)
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class Dialect:
    """What a code generator offers: its features, and formulas for the operations that it lacks.

    `formula_for(inst)` returns a function of the instruction's operands to inline in its place, or
    `None` to keep it. Traced formulas are cached by the function's identity.
    """

    features: frozenset[Feature]
    formula_for: Callable[[Instruction], Callable[..., Any] | None] = lambda inst: None


def flatten(closed: core.ClosedJaxpr, dialect: Dialect | None) -> BasicBlock:
    """The jaxpr as a basic block. With no dialect, `if_feature` keeps both of its operands."""
    inputs = tuple(Var(np.dtype(aval.dtype), i) for i, aval in enumerate(closed.in_avals))
    builder = _Builder(len(inputs), dialect)
    outputs: list[Operand] = jaxprs.interpret(
        closed, inputs, builder.equation, lambda x, aval: Constant.of(x, np.dtype(aval.dtype))
    )
    code = builder.finish(inputs, outputs)
    return code if dialect is None else expand(code, dialect)


def expand(code: BasicBlock, dialect: Dialect) -> BasicBlock:
    """Inlines the formula of each `variant`, and of each operation that the dialect lacks."""

    def formula_for(inst: Instruction) -> tuple[Callable[..., Any] | None, int]:
        if inst.primitive is features.variant_p:
            return dict(inst.params)["formula"], 1
        return dialect.formula_for(inst), 0

    if not any(formula_for(inst)[0] for inst in code.instructions):
        return code
    builder = _Builder(len(code.inputs))

    def replace(inst: Instruction, operands: tuple[Operand, ...]) -> Operand:
        formula, first = formula_for(inst)
        if formula is None:
            return builder.copy(inst, operands)
        given = operands[first:]
        inner = _traced_formula(formula, tuple(x.dtype for x in given), inst.result.dtype, dialect)
        return replay(inner, given, builder.copy)[0]

    return builder.finish(code.inputs, replay(code, code.inputs, replace))


@functools.lru_cache(maxsize=512)
def _traced_formula(
    formula: Callable[..., Any], operands: tuple[np.dtype, ...], result: np.dtype, dialect: Dialect
) -> BasicBlock:
    with compat.neutral_settings(), jax.enable_x64(True):
        scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in operands]
        closed = jax.make_jaxpr(lambda *xs: compat.convert(formula(*xs), result))(*scalars)
    return flatten(closed, dialect)


def hot_path(code: BasicBlock) -> BasicBlock:
    """The block without its cold paths, and with one more output: true if one was needed.

    `rare(x > 100, cold=f(x), hot=g(x))` becomes the outputs `g(x)` and `x > 100`. Where the last is
    true, the kernel runs the whole block again.
    """
    builder = _Builder(len(code.inputs))
    conditions: list[tuple[Operand, Operand]] = []

    def keep_hot(inst: Instruction, operands: tuple[Operand, ...]) -> Operand:
        if inst.primitive is not intrinsics.rare_p:
            return builder.copy(inst, operands)
        conditions.append((operands[0], operands[2]))
        return operands[2]

    outputs: list[Operand] = replay(code, code.inputs, keep_hot)
    return builder.finish(code.inputs, [*outputs, builder.any_condition(outputs, conditions)])


def needed(
    instructions: Reversible[Instruction],
    outputs: Iterable[Operand],
    known: Collection[Operand] = (),
    *,
    hot: bool = False,
) -> tuple[Instruction, ...]:
    """Those that compute `outputs` from `known` values. If `hot`, the cold paths are left out."""
    missing, found = set(outputs), []
    for inst in reversed(instructions):
        if inst.result in missing and inst.result not in known:
            missing.update(inst.operands[::2] if hot and inst.name == "rare" else inst.operands)
            found.append(inst)
    return tuple(reversed(found))


def part(
    code: BasicBlock, known: Sequence[Var], outputs: Sequence[Operand]
) -> tuple[BasicBlock, tuple[Var, ...]]:
    """The sub-block that computes `outputs` from `known` values, and which of those it takes."""
    insts = needed(code.instructions, outputs, set(known))
    used = {*outputs, *(x for inst in insts for x in inst.operands)}
    read = tuple(x for x in known if x in used)
    inputs = tuple(Var(x.dtype, i) for i, x in enumerate(read))
    builder = _Builder(len(inputs))
    cut = BasicBlock(read, insts, tuple(outputs))
    return builder.finish(inputs, replay(cut, inputs, builder.copy)), read


def replay(
    code: BasicBlock,
    arguments: Sequence[T],
    apply: Callable[[Instruction, tuple[T, ...]], T],
    constant: Callable[[Constant], Any] = lambda x: x,
) -> list[T]:
    """Calls `apply` on each instruction with its new operands, and returns the new outputs."""
    values: dict[Operand, T] = dict(zip(code.inputs, arguments, strict=True))

    def read(x: Operand) -> T:
        return constant(x) if isinstance(x, Constant) else values[x]

    for inst in code.instructions:
        values[inst.result] = apply(inst, tuple(map(read, inst.operands)))
    return list(map(read, code.outputs))


class _Builder:
    def __init__(self, first_index: int, dialect: Dialect | None = None) -> None:
        self._dialect = dialect
        self._first_index = first_index
        self._instructions: dict[tuple[Any, ...], Instruction] = {}

    def copy(self, inst: Instruction, operands: tuple[Operand, ...]) -> Var:
        return self._instruction(inst.primitive, operands, inst.params, inst.result.dtype)

    def finish(self, inputs: tuple[Var, ...], outputs: Sequence[Operand]) -> BasicBlock:
        return BasicBlock(inputs, self.needed_by(outputs), tuple(outputs))

    def equation(self, eqn: core.JaxprEqn, operands: Sequence[Operand]) -> Sequence[Operand]:
        primitive, name = eqn.primitive, eqn.primitive.name
        aval: Any = eqn.outvars[0].aval
        if primitive.multiple_results or aval.shape:
            raise TypeError(f"a scalar program cannot hold the operation {name!r}")
        dtype = np.dtype(aval.dtype)
        if name in _IDENTITIES:
            return operands[:1]
        if name == "convert_element_type":
            if operands[0].dtype == dtype:
                return operands
            if isinstance(operands[0], Constant) and _folds(operands[0].dtype, dtype):
                return [Constant.of(operands[0].value, dtype)]
        if self._dialect and primitive in (features.choice_p, features.variant_p):
            if eqn.params["features"].isdisjoint(self._dialect.features):
                return operands[:1]
            if primitive is features.choice_p:
                return operands[1:]
        params = tuple(sorted(eqn.params.items()))
        return [self._instruction(primitive, tuple(operands), params, dtype)]

    def _instruction(
        self, primitive: core.Primitive, operands: tuple[Operand, ...], params: Any, dtype: np.dtype
    ) -> Var:
        key = (primitive, operands, params)
        if key not in self._instructions:
            result = Var(dtype, self._first_index + len(self._instructions))
            self._instructions[key] = Instruction(primitive, operands, params, result)
        return self._instructions[key].result

    def any_condition(
        self, outputs: Sequence[Operand], conditions: Sequence[tuple[Operand, Operand]]
    ) -> Operand:
        """The `or` of the (condition, hot value) pairs' conditions, for the live hot values."""
        flags: dict[Operand, None] = {}
        while True:  # a condition may itself depend on a hot value
            roots = [*outputs, *flags]
            live = {*roots, *(x for inst in self.needed_by(roots) for x in inst.operands)}
            found = dict.fromkeys(flag for flag, hot in conditions if hot in live)
            if len(found) == len(flags):
                break
            flags = found
        first, *others = flags or [Constant.of(False, np.dtype(bool))]
        for flag in others:
            first = self._instruction(core.primitives.or_p, (first, flag), (), first.dtype)
        return first

    def needed_by(self, outputs: Sequence[Operand]) -> tuple[Instruction, ...]:
        return needed(self._instructions.values(), outputs)


def _folds(source: np.dtype, target: np.dtype) -> bool:
    """Whether NumPy casts as XLA does. They differ on floats outside an integer's range."""
    return source.kind != "c" and (source.kind in "biu" or target.kind not in "iu")

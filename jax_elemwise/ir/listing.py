"""A scalar jaxpr as straight-line code, which is what every route translates."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.ir import features, intrinsics
from jax_elemwise.ir.features import Feature

T = TypeVar("T")

_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
}
# On scalars these only return their operand.
_IDENTITIES = {"copy", "stop_gradient", "name", "broadcast_in_dim", "reshape", "reduce_sum"}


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
class Slot:
    """An input or a step's result. Inputs are numbered first."""

    dtype: np.dtype
    index: int

    def __hash__(self) -> int:  # every walk over a listing looks slots up
        return self.index


Operand = Slot | Constant


@dataclasses.dataclass(frozen=True)
class Step:
    primitive: core.Primitive
    operands: tuple[Operand, ...]
    params: tuple[tuple[str, Any], ...]
    result: Slot

    @property
    def intrinsic(self) -> intrinsics.Intrinsic | None:
        return self.params[0][1] if self.primitive is intrinsics.intrinsic_p else None

    @property
    def name(self) -> str:
        """The name of its intrinsic, or else of its primitive."""
        return (self.intrinsic or self.primitive).name


@dataclasses.dataclass(frozen=True)
class Listing:
    """Steps without calls, repeats or dead code. Equal listings compute the same bits."""

    inputs: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...]

    def reads(self) -> list[bool]:
        """Whether each input is used."""
        used = {*self.outputs, *(x for step in self.steps for x in step.operands)}
        return [slot in used for slot in self.inputs]


@dataclasses.dataclass(frozen=True, eq=False)
class Dialect:
    """The operations that a route translates.

    `formula_for(step)` may give a formula to stand in for the step. It takes the step's operands,
    and is cached by its identity.
    """

    features: frozenset[Feature]
    formula_for: Callable[[Step], Callable[..., Any] | None] = lambda step: None


def flatten(closed: core.ClosedJaxpr, dialect: Dialect | None) -> Listing:
    """Without a dialect, every choice keeps both of its forms."""
    inputs = tuple(Slot(np.dtype(aval.dtype), i) for i, aval in enumerate(closed.in_avals))
    builder = _Builder(len(inputs), dialect)
    code = builder.finish(inputs, builder.inline(closed, inputs))
    return code if dialect is None else expand(code, dialect)


def expand(code: Listing, dialect: Dialect) -> Listing:
    """Puts formulas in the place of variants, and of the steps that the dialect lacks."""

    def formula_for(step: Step) -> tuple[Callable[..., Any] | None, int]:
        if step.primitive is features.variant_p:
            return dict(step.params)["formula"], 1
        return dialect.formula_for(step), 0

    if not any(formula_for(step)[0] for step in code.steps):
        return code
    builder = _Builder(len(code.inputs))

    def replace(step: Step, operands: tuple[Operand, ...]) -> Operand:
        formula, first = formula_for(step)
        if formula is None:
            return builder.copy(step, operands)
        given = operands[first:]
        inner = _of_formula(formula, tuple(x.dtype for x in given), step.result.dtype, dialect)
        return _replay(inner, given, builder.copy)[0]

    return builder.finish(code.inputs, _replay(code, code.inputs, replace))


@functools.lru_cache(maxsize=512)
def _of_formula(
    formula: Callable[..., Any], operands: tuple[np.dtype, ...], result: np.dtype, dialect: Dialect
) -> Listing:
    with compat.neutral_settings(), jax.enable_x64(True):
        scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in operands]
        closed = jax.make_jaxpr(lambda *xs: compat.convert(formula(*xs), result))(*scalars)
    return flatten(closed, dialect)


def hot_path(code: Listing) -> Listing:
    """The listing without cold formulas, and with one more output: true if one was needed."""
    builder = _Builder(len(code.inputs))
    conditions: list[tuple[Operand, Operand]] = []

    def keep_hot(step: Step, operands: tuple[Operand, ...]) -> Operand:
        if step.primitive is not intrinsics.rare_p:
            return builder.copy(step, operands)
        conditions.append((operands[0], operands[2]))
        return operands[2]

    outputs = _replay(code, code.inputs, keep_hot)
    return builder.finish(code.inputs, [*outputs, builder.any_behind(outputs, conditions)])


def part(
    code: Listing, known: Sequence[Slot], outputs: Sequence[Operand]
) -> tuple[Listing, tuple[Slot, ...]]:
    """The steps that lead from known values to `outputs`, and the values that they read."""
    have, missing, steps = set(known), set(outputs), []
    for step in reversed(code.steps):
        if step.result in missing and step.result not in have:
            missing.update(step.operands)
            steps.append(step)
    read = tuple(x for x in known if x in missing)
    inputs = tuple(Slot(x.dtype, i) for i, x in enumerate(read))
    builder = _Builder(len(inputs))
    cut = Listing(read, tuple(reversed(steps)), tuple(outputs))
    return builder.finish(inputs, _replay(cut, inputs, builder.copy)), read


def by_squaring(x: T, exponent: int, multiply: Callable[[T, T], T], one: T) -> T:
    """A power by the same products as `lax.integer_pow`, for a code generator."""
    result = None
    while exponent:
        if exponent & 1:
            result = x if result is None else multiply(result, x)
        exponent >>= 1
        x = multiply(x, x)
    return one if result is None else result


def _replay(
    code: Listing,
    arguments: Sequence[Operand],
    apply: Callable[[Step, tuple[Operand, ...]], Operand],
) -> list[Operand]:
    values: dict[Operand, Operand] = dict(zip(code.inputs, arguments, strict=True))
    for step in code.steps:
        values[step.result] = apply(step, tuple(values.get(x, x) for x in step.operands))
    return [values.get(x, x) for x in code.outputs]


class _Builder:
    def __init__(self, first_index: int, dialect: Dialect | None = None) -> None:
        self._dialect = dialect
        self._first_index = first_index
        self._steps: dict[tuple[Any, ...], Step] = {}

    def copy(self, step: Step, operands: tuple[Operand, ...]) -> Slot:
        return self._step(step.primitive, operands, step.params, step.result.dtype)

    def finish(self, inputs: tuple[Slot, ...], outputs: Sequence[Operand]) -> Listing:
        return Listing(inputs, self.needed_by(outputs), tuple(outputs))

    def inline(self, closed: Any, arguments: Sequence[Operand]) -> list[Operand]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values: dict[Any, Operand] = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            values[var] = Constant.of(const, var.aval.dtype)

        def read(atom: Any) -> Operand:
            if isinstance(atom, core.Literal):
                return Constant.of(atom.val, np.dtype(cast(Any, atom.aval).dtype))
            return values[atom]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, tuple(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: core.JaxprEqn, operands: tuple[Operand, ...]) -> Sequence[Operand]:
        primitive, name = eqn.primitive, eqn.primitive.name
        if name in _CALLS:
            return self.inline(eqn.params[_CALLS[name]], operands)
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
            if eqn.params["feature"] not in self._dialect.features:
                return operands[:1]
            if primitive is features.choice_p:
                return operands[1:]
        return [self._step(primitive, operands, tuple(sorted(eqn.params.items())), dtype)]

    def _step(
        self, primitive: core.Primitive, operands: tuple[Operand, ...], params: Any, dtype: np.dtype
    ) -> Slot:
        key = (primitive, operands, params)
        if key not in self._steps:
            result = Slot(dtype, self._first_index + len(self._steps))
            self._steps[key] = Step(primitive, operands, params, result)
        return self._steps[key].result

    def any_behind(
        self, outputs: Sequence[Operand], conditions: Sequence[tuple[Operand, Operand]]
    ) -> Operand:
        """The `or` of the conditions of the hot values that `outputs` depend on."""
        flags: dict[Operand, None] = {}
        while True:  # a condition may itself depend on a hot value
            roots = [*outputs, *flags]
            live = {*roots, *(x for step in self.needed_by(roots) for x in step.operands)}
            found = dict.fromkeys(flag for flag, hot in conditions if hot in live)
            if len(found) == len(flags):
                break
            flags = found
        first, *others = flags or [Constant.of(False, np.dtype(bool))]
        for flag in others:
            first = self._step(core.primitives.or_p, (first, flag), (), first.dtype)
        return first

    def needed_by(self, outputs: Sequence[Operand]) -> tuple[Step, ...]:
        live, kept = set(outputs), []
        for step in reversed(self._steps.values()):
            if step.result in live:
                live.update(step.operands)
                kept.append(step)
        return tuple(reversed(kept))


def _folds(source: np.dtype, target: np.dtype) -> bool:
    """Whether NumPy casts as XLA does. They differ on floats outside an integer's range."""
    return source.kind != "c" and (source.kind in "biu" or target.kind not in "iu")

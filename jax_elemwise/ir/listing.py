"""A scalar jaxpr as straight-line code, which is what both routes translate."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np
from jax.extend import core

from jax_elemwise.ir import hardware

# "hot" is the kernel's main path: no cold formulas, and one more output, true if one was needed.
Route = Literal["xla", "kernel", "hot"]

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


Operand = Slot | Constant


@dataclasses.dataclass(frozen=True)
class Step:
    primitive: core.Primitive
    operands: tuple[Operand, ...]
    params: tuple[tuple[str, Any], ...]
    result: Slot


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


def flatten(closed: core.ClosedJaxpr, route: Route) -> Listing:
    inputs = tuple(Slot(np.dtype(aval.dtype), i) for i, aval in enumerate(closed.in_avals))
    builder = _Builder(route, len(inputs))
    outputs = builder.inline(closed, inputs)
    if route == "hot":
        outputs.append(builder.any_condition_behind(outputs))
    return Listing(inputs, builder.needed_by(outputs), tuple(outputs))


class _Builder:
    def __init__(self, route: Route, first_index: int) -> None:
        self._route = route
        self._first_index = first_index
        self._steps: dict[tuple[Any, ...], Step] = {}
        self._conditions: list[tuple[Operand, Operand]] = []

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
        if primitive is hardware.routed_p:
            return [operands[self._route == "xla"]]
        if primitive is hardware.rare_p and self._route == "hot":
            self._conditions.append((operands[0], operands[2]))
            return operands[2:]
        return [self._step(primitive, operands, tuple(sorted(eqn.params.items())), dtype)]

    def _step(
        self, primitive: core.Primitive, operands: tuple[Operand, ...], params: Any, dtype: np.dtype
    ) -> Slot:
        key = (primitive, operands, params)
        if key not in self._steps:
            result = Slot(dtype, self._first_index + len(self._steps))
            self._steps[key] = Step(primitive, operands, params, result)
        return self._steps[key].result

    def any_condition_behind(self, outputs: Sequence[Operand]) -> Operand:
        """The `or` of the conditions of the hot values that `outputs` depend on."""
        flags: dict[Operand, None] = {}
        while True:  # a condition may itself depend on a hot value
            roots = [*outputs, *flags]
            live = {*roots, *(x for step in self.needed_by(roots) for x in step.operands)}
            found = dict.fromkeys(flag for flag, hot in self._conditions if hot in live)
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

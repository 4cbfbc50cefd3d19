"""The running total of a row, in registers. It takes a block of terms at a time, as vectors.

A sum has one partial sum for each element of a block, so every instruction set adds in one order.
Blocks come in runs: a total opens the state of a run, updates it with each block, and closes it.
"""

import abc
import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from jax_elemwise.cpu import compensated
from jax_elemwise.cpu.builder import Value
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir.dtypes import signed
from jax_elemwise.ir.spec import Reduction

# The blocks of a run. Four equal terms still add up exactly, and more would not.
RUN = 4
# For rows that are read and written as bfloat16. XLA's own runs are as long.
BFLOAT16_RUN = 32


class Total(abc.ABC):
    identity = 0.0

    @abc.abstractmethod
    def start(self, identities: Sequence[Value]) -> list[Value]: ...

    @abc.abstractmethod
    def update(self, run: Sequence[Value], terms: Sequence[Value]) -> list[Value]: ...

    @abc.abstractmethod
    def finish(self, state: Sequence[Value]) -> Value: ...

    def open(self, state: Sequence[Value]) -> list[Value]:
        return list(state)

    def close(self, state: Sequence[Value], run: Sequence[Value]) -> list[Value]:
        return list(run)


class Sum(Total):
    def start(self, identities: Sequence[Value]) -> list[Value]:
        return list(identities)

    def update(self, run: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
        return list(map(operator.add, run, terms))

    def finish(self, state: Sequence[Value]) -> Value:
        return _across(operator.add, _halved(operator.add, state))


class CompensatedSum(Sum):
    """Adds each run from zero, and keeps the rounding errors of adding up the runs.

    So its error does not grow with the row, as it would for equal terms or a softmax's long tail.
    """

    def start(self, identities: Sequence[Value]) -> list[Value]:
        return [*identities, *identities]

    def open(self, state: Sequence[Value]) -> list[Value]:
        return [x.like(0) for x in state[::2]]

    def close(self, state: Sequence[Value], run: Sequence[Value]) -> list[Value]:
        return [x for pair in map(compensated.add, state[::2], state[1::2], run) for x in pair]

    def finish(self, state: Sequence[Value]) -> Value:
        return super().finish(list(map(compensated.total, state[::2], state[1::2])))


class Extremum(Total):
    """x86's own instruction loses NaN and the sign of a zero, so those are gathered beside it."""

    def __init__(self, largest: bool, isa: InstructionSet) -> None:
        self.identity = -np.inf if largest else np.inf
        self._pick: Callable[[Value, Value], Value] = Value.at_least if largest else Value.at_most
        if isa.ieee_extrema:
            self._pick = lambda x, y: x.intrinsic("maximum" if largest else "minimum", y)
        # A maximum is negative if all terms are, and a minimum if any is.
        self._merge_signs = operator.and_ if largest else operator.or_

    def start(self, identities: Sequence[Value]) -> list[Value]:
        x = identities[0]
        return [x, x.bits, x.function.constant(0, signed(x.dtype), x.lanes)]

    def update(self, run: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
        best, signs, nans = run
        for x, y in zip(terms[::2], terms[1::2], strict=True):
            nans |= (x.ne(x) | y.ne(y)).select(nans.like(-1), 0)
        signs = functools.reduce(self._merge_signs, (x.bits for x in terms), signs)
        return [self._pick(best, _halved(self._pick, terms)), signs, nans]

    def finish(self, state: Sequence[Value]) -> Value:
        best, signs, nans = state
        sign = _across(self._merge_signs, signs).view(best.dtype)
        return (
            (nans < 0).any().select(np.nan, _across(self._pick, best).intrinsic("copysign", sign))
        )


def of(kind: Reduction, isa: InstructionSet, keeps_errors: bool) -> Total:
    if kind != "add":
        return Extremum(kind == "max", isa)
    return CompensatedSum() if keeps_errors else Sum()


def _halved(combine: Callable[[Value, Value], Value], vectors: Sequence[Value]) -> Value:
    while half := len(vectors) // 2:
        vectors = list(map(combine, vectors[:half], vectors[half:]))
    return vectors[0]


def _across(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    while half := x.lanes // 2:
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return x.lane(0)

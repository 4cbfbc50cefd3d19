"""Run-time arithmetic on element numbers."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jaxlib.mlir.dialects import arith

from jax_elemwise.ir.axes import Axis
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.builder import Value


class Index:
    """An element number or offset. It never overflows, and is divided only when not negative."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def _operand(self, other: "Index | int") -> Value:
        return other.value if isinstance(other, Index) else b.integer(self.value.type, other)

    def constant(self, n: int) -> "Index":
        """A number of the same width."""
        return Index(self._operand(n))

    def _exact(self, operation: Any, other: "Index | int") -> "Index":
        flags = arith.IntegerOverflowFlags.nsw
        return Index(operation(self.value, self._operand(other), overflow_flags=flags))

    def __add__(self, other: "Index | int") -> "Index":
        return self if other == 0 else self._exact(arith.addi, other)

    def __mul__(self, other: "Index | int") -> "Index":
        return self if other == 1 else self._exact(arith.muli, other)

    def __floordiv__(self, n: int) -> "Index":
        return self if n == 1 else Index(arith.divui(self.value, self._operand(n)))

    def __mod__(self, n: int) -> "Index":
        return Index(arith.remui(self.value, self._operand(n)))

    def below(self, other: "Index | int") -> Value:
        return b.compare("ult", self.value, self._operand(other))

    def at_most(self, other: "Index | int") -> "Index":
        return Index(arith.minui(self.value, self._operand(other)))

    def at_least(self, other: "Index") -> "Index":
        return Index(arith.maxui(self.value, other.value))

    def rounded_down(self, n: int) -> "Index":
        return self // n * n

    def rounded_up(self, n: int) -> "Index":
        return (self + (n - 1)).rounded_down(n)

    def unravel(self, shape: Sequence[int]) -> list["Index"]:
        """The coordinates of this point of a row-major space."""
        coordinates = []
        for i, extent in enumerate(shape):
            at = self // math.prod(shape[i + 1 :])
            coordinates.append(at % extent if extent == 1 or math.prod(shape[:i]) > 1 else at)
        return coordinates

    def along(self, axes: Sequence[Axis]) -> "Index":
        """The offset of this point of a row-major space whose axes have these strides."""
        return Coordinates(self.unravel([axis.extent for axis in axes]), self).along(axes)


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """A point that is known by its place along each axis. `like` has the width of its offsets."""

    places: Sequence[Index]
    like: Index

    def along(self, axes: Sequence[Axis]) -> Index:
        pairs = zip(self.places, axes, strict=True)
        return sum(
            (at * x.stride for at, x in reversed([*pairs]) if x.stride), self.like.constant(0)
        )


def all_of(conditions: Iterable[Value]) -> Value | None:
    """Their conjunction, or `None` if there are none."""
    first, *others = [*conditions] or [None]
    return functools.reduce(arith.andi, others, first)

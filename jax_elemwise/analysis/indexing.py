"""Element numbers as affine functions over an iteration space.

A kernel can only address `offset + sum(point * strides)`. A quotient, a remainder or a comparison
of such an index may not have that form on the whole space. The function then raises `SplitAxis` or
`SplitRange` to say how the space should be split, and the caller tries again on the parts.

For example, take the index `i` on a space of 14 points, divided by 4. The quotient grows at every
fourth point, and 14 is no multiple of 4, so `divide` raises `SplitRange(axis=0, at=12)`. On the
first 12 points it raises `SplitAxis(axis=0, inner=4)`. On that 3 x 4 space the index is `4 j + k`,
with quotient `j` and remainder `k`. On the last 2 points it is `12 + k`, which gives 3 and `k`.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from jax_elemwise.ir.errors import UnsupportedError

Shape = tuple[int, ...]


class SplitAxis(Exception):
    """Asks for `axis` to become two, the inner one of extent `inner`."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class SplitRange(Exception):
    """Asks for the points before and from `at` on `axis` to become two spaces."""

    def __init__(self, axis: int, at: int) -> None:
        self.axis, self.at = axis, at


@dataclasses.dataclass(frozen=True)
class Start:
    """A number in `[0, limit]` that is known only at run time."""

    source: Any
    limit: int


@dataclasses.dataclass(frozen=True)
class Index:
    """`offset + sum(point * strides)`, plus `start * stride` for each of `dynamic_offsets`."""

    offset: int
    strides: tuple[int, ...]
    dynamic_offsets: tuple[tuple[Start, int], ...] = ()

    def plus(self, other: "Index", times: int = 1) -> "Index":
        pairs = zip(self.strides, other.strides, strict=True)
        moved = Index(self.offset + times * other.offset, tuple(a + times * b for a, b in pairs))
        scaled = ((start, times * stride) for start, stride in other.dynamic_offsets)
        return (
            moved.shifted(0, (*self.dynamic_offsets, *scaled))
            if self.dynamic_offsets or other.dynamic_offsets
            else moved
        )

    def shifted(self, offset: int, dynamic_offsets: Iterable[tuple[Start, int]] = ()) -> "Index":
        total = dict(self.dynamic_offsets)
        for start, stride in dynamic_offsets:
            total[start] = total.get(start, 0) + stride
        return Index(self.offset + offset, self.strides, tuple(x for x in total.items() if x[1]))

    def bounds(self, shape: Shape) -> tuple[int, int]:
        """The least and greatest value."""
        spans = [stride * (n - 1) for stride, n in zip(self.strides, shape, strict=True)]
        spans += [stride * start.limit for start, stride in self.dynamic_offsets]
        low, high = sum(x for x in spans if x < 0), sum(x for x in spans if x > 0)
        return self.offset + low, self.offset + high

    def split_axis(self, axis: int, first: int, steps: Sequence[int]) -> "Index":
        """On a space whose `axis` is replaced by axes that start at `first` and move by `steps`."""
        stride = self.strides[axis]
        strides = (*self.strides[:axis], *(stride * k for k in steps), *self.strides[axis + 1 :])
        return Index(self.offset + first * stride, strides, self.dynamic_offsets)


def zero(shape: Shape) -> Index:
    return Index(0, (0,) * len(shape))


def divide(index: Index, divisor: int, shape: Shape) -> tuple[Index, Index]:
    """The quotient and remainder."""
    first, rest = divmod(index.offset, divisor)
    # If the remainder is affine, then one step from the origin along each axis determines it.
    strides = [(rest + stride) // divisor for stride in index.strides]
    dynamic_offsets = [
        (start, (rest + stride) // divisor) for start, stride in index.dynamic_offsets
    ]
    quotient = Index(first, tuple(strides)).shifted(0, dynamic_offsets)
    remainder = index.plus(quotient, -divisor)
    low, high = remainder.bounds(shape)
    if low >= 0 and high < divisor:
        return quotient, remainder
    for axis, (stride, n) in enumerate(zip(index.strides, shape, strict=True)):
        period = divisor // math.gcd(divisor, stride)
        if 1 < period < n:
            raise SplitRange(axis, n - n % period) if n % period else SplitAxis(axis, period)
    _separate(remainder, divisor if high >= divisor else 0, shape)


def digits(index: Index, extents: Sequence[int], shape: Shape) -> list[Index]:
    """The coordinates of an element of a row-major array with these extents."""
    found = []
    for extent in reversed(extents[1:]):
        index, digit = divide(index, extent, shape)
        found.append(digit)
    return [index, *reversed(found)] if extents else []


def is_below(index: Index, boundary: int, shape: Shape) -> bool:
    """Whether `index < boundary`, which must be the same at every point."""
    low, high = index.bounds(shape)
    if low < boundary <= high:
        _separate(index, boundary, shape)
    return high < boundary


def _separate(index: Index, boundary: int, shape: Shape) -> NoReturn:
    """Splits the axis with the largest stride where the index first crosses `boundary`."""
    if not any(index.strides):
        raise UnsupportedError("a dynamic slice straddles the parts of a joined or tiled array")
    axis = max(range(len(shape)), key=lambda i: abs(index.strides[i]))
    stride = index.strides[axis]
    low, high = index.bounds((*shape[:axis], 1, *shape[axis + 1 :]))
    room = boundary - 1 - high if stride > 0 else low - boundary
    raise SplitRange(axis, min(max(room // abs(stride) + 1, 1), shape[axis] - 1))

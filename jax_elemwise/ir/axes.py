"""Merges axes, so that a schedule sees as few and as long ones as it can."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_elemwise.ir.spec import LoopNest


class Axis(NamedTuple):
    extent: int
    stride: int


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def broadcast_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a row-major array, with 0 along an axis of one element."""
    return tuple(stride * (n != 1) for stride, n in zip(row_major(shape), shape, strict=True))


def coalesced(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes of one view, outermost first, with each merged into the one that it continues."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].stride == axis.extent * axis.stride:
            result[-1] = Axis(result[-1].extent * axis.extent, axis.stride)
        else:
            result.append(axis)
    return tuple(result)


def merged(nest: LoopNest) -> list[tuple[int, int]]:
    """The axes in the memory order of the first write, outermost first, without a summed one.

    Each is its extent, and the loop nest's axis that gives it its strides. Two axes merge where one
    continues the other in every view: `[4, 8]` with strides `(8, 1)` is `[32]` with stride 1.
    """
    views = (*nest.writes, *nest.reads)
    kept = [i for i, n in enumerate(nest.shape) if n > 1 and (i or not nest.summed)]
    kept.sort(key=lambda i: -abs(views[0].strides[i]))
    axes: list[tuple[int, int]] = []
    for i in kept:
        n = nest.shape[i]
        if axes and all(v.strides[axes[-1][1]] == v.strides[i] * n for v in views):
            axes[-1] = (axes[-1][0] * n, i)
        else:
            axes.append((n, i))
    return axes

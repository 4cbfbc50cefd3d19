"""What a kernel does, stated without reference to threads or instructions."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import numpy as np

from jax_elemwise.ir.program import Program

# Kernel parameters are limited to 4 KiB, and Mosaic's compile time grows faster than their number.
MAX_BUFFERS = 256

T = TypeVar("T")
U = TypeVar("U")
Reduction = Literal["add", "max", "min"]


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in device memory, as a flat run of elements."""

    size: int
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class View:
    """Maps a point of an iteration space to the element `offset + sum(point * strides)`.

    `buffer` indexes the kernel's operands for a read, and its results for a write. A read with no
    buffer yields the element number itself, which is how `iota` is computed. A stride may be zero
    (a broadcast) or negative (a reversal). `dynamic_offsets` add offsets known only at run time.

    For a loop nest of shape (4, 3), an array of that shape has the strides (3, 1), a row that is
    broadcast (0, 1), a column (1, 0), and a transposed array (1, 4).
    """

    buffer: int | None
    strides: tuple[int, ...]
    offset: int = 0
    dynamic_offsets: tuple["DynamicOffset", ...] = ()


@dataclasses.dataclass(frozen=True)
class DynamicOffset:
    """The run-time offset `clip(program(*reads), 0, limit) * stride`, as in a dynamic slice.

    The program yields one integer. Its reads are single elements, so they have no strides.
    """

    program: Program
    reads: tuple[View, ...]
    limit: int
    stride: int

    def emit(
        self, read: Callable[[View, list[T], np.dtype], U], run: Callable[[Program, list[U]], T]
    ) -> T:
        """Has a code generator compute it.

        `read` gets a view, the values of its own dynamic offsets, and its dtype. `run` gets a
        program with its inputs, and returns the result, which is not negative, as an index.
        """
        inputs = [
            read(view, [inner.emit(read, run) for inner in view.dynamic_offsets], aval.dtype)
            for view, aval in zip(self.reads, self.program.inputs, strict=True)
        ]
        start: Any = run(self.program.clamped(self.limit), inputs)
        return start * self.stride


@dataclasses.dataclass(frozen=True)
class LoopNest:
    """`writes = program(*reads)` at every point of `shape`.

    `summed` names writes, by position, that receive the sum over the first axis. They have stride
    0 on that axis, and are float32 or float64 until rounded to their buffer's dtype. One thread
    walks the axis in order, so the sum is deterministic and the axis should be short: tens of
    points, leaving partial sums.

    Each of `reductions` runs along the last axis. For each, the program has one more output, the
    terms, and one more input, their row's total. A write may then have stride 0 on that axis.
    """

    shape: tuple[int, ...]
    program: Program
    reads: tuple[View, ...]
    writes: tuple[View, ...]
    summed: frozenset[int] = frozenset()
    reductions: tuple[Reduction, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch: loop nests that run side by side and write no element twice.

    An `(operand, result)` pair in `aliases` shares one buffer of the same size and dtype. Such a
    result may be written in part; any other is written whole. An element of an aliased operand
    that is overwritten may be read only at the point, of the loop nest, that writes it.
    """

    name: str
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    nests: tuple[LoopNest, ...]
    aliases: tuple[tuple[int, int], ...] = ()

    @property
    def programs(self) -> list[Program]:
        """The programs of its loop nests, and those that compute their dynamic offsets."""
        found = [nest.program for nest in self.nests]
        views = [view for nest in self.nests for view in nest.reads + nest.writes]
        for view in views:
            found += (dynamic.program for dynamic in view.dynamic_offsets)
            views += (read for dynamic in view.dynamic_offsets for read in dynamic.reads)
        return found

    @property
    def dtypes(self) -> set[np.dtype]:
        """The dtypes of its buffers and of its intermediate values."""
        insts = (inst for program in self.programs for inst in program.basic_block().instructions)
        values = (x for inst in insts for x in (*inst.operands, inst.result))
        return {x.dtype for x in values} | {x.dtype for x in (*self.operands, *self.results)}


def traffic(kernel: Kernel) -> int:
    """The bytes that it reads and writes, counting no more of a buffer than there is."""
    total = 0
    for side, buffers in (("reads", kernel.operands), ("writes", kernel.results)):
        touched = [0] * len(buffers)
        for nest in kernel.nests:
            for view in set(getattr(nest, side)):
                if view.buffer is not None:
                    touched[view.buffer] += footprint(zip(nest.shape, view.strides, strict=True))
        total += sum(
            min(n, b.size) * b.dtype.itemsize for n, b in zip(touched, buffers, strict=True)
        )
    return total


def footprint(axes: Iterable[tuple[int, int]]) -> int:
    """How many distinct elements a view touches, given each axis's extent and stride."""
    return math.prod(extent for extent, stride in axes if stride)

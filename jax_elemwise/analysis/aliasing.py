"""Proves that a kernel may write a result over an operand.

Threads run in no fixed order. So each read of the operand must be of the element that the same
point writes, as in `2 * x`, or of elements that nothing writes, as in `x.at[:4].set(x[4:8])`. In
`x[::-1]` it is neither.
"""

from collections.abc import Iterator, Sequence

from jax_elemwise.analysis import indexing
from jax_elemwise.analysis.indexing import Index, Shape, Start
from jax_elemwise.ir import spec
from jax_elemwise.ir.errors import UnsupportedError


class UnsafeAliasError(UnsupportedError):
    """`aliases` would let one thread overwrite an element that another has yet to read."""

    def __init__(self, aliases: Sequence[tuple[int, int]]) -> None:
        self.aliases = tuple(aliases)
        operand, result = aliases[0]
        super().__init__(
            f"result {result} cannot overwrite operand {operand}, whose elements are also needed"
            " at other positions"
        )


def check(kernel: spec.Kernel) -> None:
    """Raises unless every alias is as `spec.Kernel` demands."""
    if unsafe := [pair for pair in kernel.aliases if not _is_safe(kernel, *pair)]:
        raise UnsafeAliasError(unsafe)


def _is_safe(kernel: spec.Kernel, operand: int, result: int) -> bool:
    writes = [(w, s.shape) for s in kernel.nests for w in s.writes if w.buffer == result]
    for nest in kernel.nests:
        # Reading an element at the point that overwrites it is safe, as no other point writes it.
        own = {
            _index(view, nest.shape)
            for i, view in enumerate(nest.writes)
            if view.buffer == result and i not in nest.summed
        }
        direct = [view for view in nest.reads if _index(view, nest.shape) not in own]
        for read in (*direct, *_reads_for_offsets((*nest.reads, *nest.writes))):
            if read.buffer == operand and not all(_disjoint(read, nest.shape, *w) for w in writes):
                return False
    return True


def _reads_for_offsets(views: Sequence[spec.View]) -> Iterator[spec.View]:
    for dynamic in (dynamic for view in views for dynamic in view.dynamic_offsets):
        yield from dynamic.reads
        yield from _reads_for_offsets(dynamic.reads)


def _index(view: spec.View, shape: Shape) -> Index:
    dynamic_offsets = tuple(
        (Start((s.program, s.reads), s.limit), s.stride) for s in view.dynamic_offsets
    )
    return Index(view.offset, view.strides or (0,) * len(shape), dynamic_offsets)


def _disjoint(a: spec.View, a_shape: Shape, b: spec.View, b_shape: Shape) -> bool:
    """Whether two views lie in separate ranges of the buffer, or of each of its rows."""
    sides = [(_index(a, a_shape), a_shape), (_index(b, b_shape), b_shape)]
    beyond = 1 + max(index.bounds(shape)[1] for index, shape in sides)
    for row in {beyond, *map(abs, a.strides + b.strides)} - {0}:
        try:
            (low, high), (first, last) = (indexing.divide(i, row, s)[1].bounds(s) for i, s in sides)
        except (indexing.SplitRange, indexing.SplitAxis, UnsupportedError):
            continue  # a view wraps around rows of this length, which proves nothing
        if high < first or last < low:
            return True
    return False

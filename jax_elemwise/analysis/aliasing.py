"""Proves that a kernel may write a result over an operand."""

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
    writes = [(w, s.shape) for s in kernel.sections for w in s.writes if w.buffer == result]
    for section in kernel.sections:
        # No element is written twice, so a read of what its own point writes meets no other write.
        own = {
            _index(view, section.shape)
            for i, view in enumerate(section.writes)
            if view.buffer == result and i not in section.summed
        }
        direct = [view for view in section.reads if _index(view, section.shape) not in own]
        for read in (*direct, *_reads_for_shifts((*section.reads, *section.writes))):
            if read.buffer == operand and not all(_apart(read, section.shape, *w) for w in writes):
                return False
    return True


def _reads_for_shifts(views: Sequence[spec.View]) -> Iterator[spec.View]:
    for shift in (shift for view in views for shift in view.shifts):
        yield from shift.reads
        yield from _reads_for_shifts(shift.reads)


def _index(view: spec.View, shape: Shape) -> Index:
    shifts = tuple((Start((s.program, s.reads), s.limit), s.stride) for s in view.shifts)
    return Index(view.offset, view.strides or (0,) * len(shape), shifts)


def _apart(a: spec.View, a_shape: Shape, b: spec.View, b_shape: Shape) -> bool:
    """Whether two views lie in separate ranges of the buffer, or of each of its rows."""
    sides = [(_index(a, a_shape), a_shape), (_index(b, b_shape), b_shape)]
    beyond = 1 + max(index.bounds(shape)[1] for index, shape in sides)
    for row in {beyond, *map(abs, a.strides + b.strides)} - {0}:
        try:
            (low, high), (first, last) = (indexing.divide(i, row, s)[1].bounds(s) for i, s in sides)
        except (indexing.Cut, indexing.Refine, UnsupportedError):
            continue  # a view wraps around rows of this length, which proves nothing
        if high < first or last < low:
            return True
    return False

"""Emits the copies of a patch's windows between global and shared memory."""

import dataclasses
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm

from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.access import THREADS, VECTOR_BYTES
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.indices import Index, all_of
from jax_elemwise.pallas.memory import Memory, address, raw_type
from jax_elemwise.pallas.patches import Patches
from jax_elemwise.pallas.windows import Window


def share_out(total: int, thread: Index, work: Callable[[Index], None]) -> None:
    """Has the block's threads take the numbers below `total` in turn."""

    def turn(first: Value, _: Sequence[Value]) -> Sequence[Value]:
        number = Index(first) + thread
        with b.when(number.below(total) if total % THREADS else None):
            work(number)
        return ()

    b.loop(thread.value.type, total, THREADS, turn)


@dataclasses.dataclass(frozen=True)
class _Row:
    """The elements of a buffer from `first` up to `end`, and the first's place in shared memory."""

    first: Index
    end: Index
    home: Index


class Patch:
    """One block's patch. `place` holds the coordinates that all its points have in common."""

    def __init__(self, patches: Patches, memory: Memory, block: Index, thread: Index) -> None:
        self._patches, self._memory, self._thread = patches, memory, thread
        position = block.unravel(patches.grid)
        corner = [at * n for at, n in zip(position, patches.counts, strict=True)]
        # How many points the patch has along each axis on which the last patch has fewer.
        self.limits = {
            i: (corner[i] * -1 + extent).at_most(n)
            for i, (extent, n) in enumerate(zip(patches.extents, patches.counts, strict=True))
            if extent % n
        }
        self._bases = {}
        for window in patches.windows:
            footprint = window.footprint
            base = memory.shifted(thread.constant(footprint.origin), footprint.dynamic_offsets)
            self._bases[window] = sum(map(Index.__mul__, corner, footprint.strides), base)
        phases = [base % x.footprint.vector // x.step for x, base in self._bases.items()]
        self.place = (*position, *phases)

    def load(self) -> None:
        for window in self._patches.windows:
            if not window.footprint.written:
                self._copy(window)
        _instruction("cp.async.wait_all;")
        gpu.barrier()

    def store(self) -> None:
        gpu.barrier()
        for window in self._patches.windows:
            if window.footprint.written:
                self._copy(window)

    def _copy(self, window: Window) -> None:
        vector, sector = window.footprint.vector, window.footprint.sector
        # No vector may reach past the buffer's end, so the elements there go one at a time.
        whole, rest = divmod(window.footprint.size, vector)
        tail = whole * vector if rest and window.grain < vector else None

        def inner_vector(row: _Row, slot: Index) -> None:
            at = row.first.rounded_up(sector) + slot * vector
            self._move(window, row, at, vector, at.below(row.end.rounded_down(sector)))

        def edges(row: _Row, slot: Index) -> None:
            inside, offset = row.first.rounded_up(sector), slot * window.grain
            if window.alignment < sector:
                at = row.first + offset
                self._move(window, row, at, window.grain, at.below(inside.at_most(row.end)))
            at = row.end.rounded_down(sector).at_least(inside) + offset
            self._move(window, row, at, window.grain, at.below(row.end))

        def any_vector(row: _Row, slot: Index) -> None:
            at = row.first.rounded_down(sector) + slot * vector
            wanted = [at.below(row.end if tail is None else row.end.at_most(tail))]
            if window.alignment < sector:
                wanted.append(row.first.below(at + vector))
            self._move(window, row, at, vector, all_of(wanted))

        def last_elements(row: _Row, slot: Index) -> None:
            at = slot + whole * vector
            self._move(window, row, at, 1, all_of([row.first.below(at + 1), at.below(row.end)]))

        if window.has_edges:
            self._each_row(window, window.vectors, inner_vector)
            self._each_row(window, window.grains, edges)
            return
        self._each_row(window, window.vectors, any_vector)
        if tail is not None:
            reach = window.length + sum(max(0, (x.count - 1) * x.stride) for x in window.across)
            with b.when(self._thread.constant(max(0, tail - reach)).below(self._bases[window] + 1)):
                self._each_row(window, rest, last_elements)

    def _each_row(self, window: Window, slots: int, work: Callable[[_Row, Index], None]) -> None:
        """Gives each row of the window to so many neighbouring threads."""
        base, across, limits = self._bases[window], window.across[::-1], self.limits
        length = base.constant(window.length)
        for side in window.along:
            if side.axis in limits:
                length += (limits[side.axis] + -side.count) * side.stride

        def one(number: Index) -> None:
            *row, slot = number.unravel([*(side.count for side in across), slots])
            first, home = base, base % window.footprint.vector + window.start
            pairs = list(zip(row, across, strict=True))
            with b.when(all_of(at.below(limits[x.axis]) for at, x in pairs if x.axis in limits)):
                for at, side in pairs:
                    first, home = first + at * side.stride, home + at * side.pitch
                work(_Row(first, first + length, home), slot)

        if slots:
            share_out(window.rows * slots, self._thread, one)

    def _move(self, window: Window, row: _Row, at: Index, width: int, wanted: Value) -> None:
        footprint, size = window.footprint, width * window.footprint.itemsize
        element = b.integer_type(8 * footprint.itemsize)
        with b.when(wanted):
            far = address(self._memory.pointer(footprint.written, footprint.buffer), element, at)
            near = address(self._memory.shared, element, row.home + (at + row.first * -1))
            if size == VECTOR_BYTES and not footprint.written:
                # This copy holds no register, so all of a thread's loads are in flight at once.
                target = llvm.ptrtoint(b.integer_type(32), near)
                _instruction(f"cp.async.cg.shared.global [$0], [$1], {size};", "r,l,", target, far)
            else:
                source, target = (near, far) if footprint.written else (far, near)
                llvm.store(
                    llvm.load(raw_type(size), source, alignment=size), target, alignment=size
                )


def _instruction(text: str, classes: str = "", *operands: Value) -> None:
    void = ir.Type.parse("!llvm.void")
    llvm.inline_asm(void, list(operands), text, classes + "~{memory}", has_side_effects=True)

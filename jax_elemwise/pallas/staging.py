"""Emits the copies of a block's tiles between global and shared memory."""

import dataclasses
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm

from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas.access import THREADS, VECTOR_BYTES
from jax_elemwise.pallas.block_tiling import BlockTiling
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.indices import Index, all_of
from jax_elemwise.pallas.memory import Memory, address, raw_type
from jax_elemwise.pallas.shared_tiles import SharedTile


def distribute(total: int, thread: Index, work: Callable[[Index], None]) -> None:
    """Runs `work` on each number below `total`: thread t takes t, t + THREADS, and so on."""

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


class BlockTile:
    """One block's tile. `place` holds the coordinates that all its points have in common."""

    def __init__(self, tiling: BlockTiling, memory: Memory, block: Index, thread: Index) -> None:
        self._tiling, self._memory, self._thread = tiling, memory, thread
        position = block.unravel(tiling.grid)
        corner = [at * n for at, n in zip(position, tiling.counts, strict=True)]
        # How many points this tile has along each axis on which the last tile is partial.
        self.limits = {
            i: (corner[i] * -1 + extent).at_most(n)
            for i, (extent, n) in enumerate(zip(tiling.extents, tiling.counts, strict=True))
            if extent % n
        }
        self._bases = {}
        for staged in tiling.shared_tiles:
            footprint = staged.footprint
            base = memory.shifted(thread.constant(footprint.origin), footprint.dynamic_offsets)
            self._bases[staged] = sum(map(Index.__mul__, corner, footprint.strides), base)
        phases = [base % x.footprint.vector // x.step for x, base in self._bases.items()]
        self.place = (*position, *phases)

    def load(self) -> None:
        for staged in self._tiling.shared_tiles:
            if not staged.footprint.written:
                self._copy(staged)
        _instruction("cp.async.wait_all;")
        gpu.barrier()

    def store(self) -> None:
        gpu.barrier()
        for staged in self._tiling.shared_tiles:
            if staged.footprint.written:
                self._copy(staged)

    def _copy(self, staged: SharedTile) -> None:
        vector, sector = staged.footprint.vector, staged.footprint.sector
        # No vector may reach past the buffer's end, so the elements there go one at a time.
        whole, rest = divmod(staged.footprint.size, vector)
        tail = whole * vector if rest and staged.grain < vector else None

        def inner_vector(row: _Row, slot: Index) -> None:
            at = row.first.rounded_up(sector) + slot * vector
            self._move(staged, row, at, vector, at.below(row.end.rounded_down(sector)))

        def edges(row: _Row, slot: Index) -> None:
            inside, offset = row.first.rounded_up(sector), slot * staged.grain
            if staged.alignment < sector:
                at = row.first + offset
                self._move(staged, row, at, staged.grain, at.below(inside.at_most(row.end)))
            at = row.end.rounded_down(sector).at_least(inside) + offset
            self._move(staged, row, at, staged.grain, at.below(row.end))

        def any_vector(row: _Row, slot: Index) -> None:
            at = row.first.rounded_down(sector) + slot * vector
            wanted = [at.below(row.end if tail is None else row.end.at_most(tail))]
            if staged.alignment < sector:
                wanted.append(row.first.below(at + vector))
            self._move(staged, row, at, vector, all_of(wanted))

        def last_elements(row: _Row, slot: Index) -> None:
            at = slot + whole * vector
            self._move(staged, row, at, 1, all_of([row.first.below(at + 1), at.below(row.end)]))

        if staged.has_edges:
            self._each_row(staged, staged.vectors, inner_vector)
            self._each_row(staged, staged.grains, edges)
            return
        self._each_row(staged, staged.vectors, any_vector)
        if tail is not None:
            reach = staged.length + sum(max(0, (x.count - 1) * x.stride) for x in staged.across)
            with b.when(self._thread.constant(max(0, tail - reach)).below(self._bases[staged] + 1)):
                self._each_row(staged, rest, last_elements)

    def _each_row(
        self, staged: SharedTile, slots: int, work: Callable[[_Row, Index], None]
    ) -> None:
        """Gives each row of the shared tile to `slots` neighbouring threads."""
        base, across, limits = self._bases[staged], staged.across[::-1], self.limits
        length = base.constant(staged.length)
        for side in staged.along:
            if side.axis in limits:
                length += (limits[side.axis] + -side.count) * side.stride

        def one(number: Index) -> None:
            *row, slot = number.unravel([*(side.count for side in across), slots])
            first, home = base, base % staged.footprint.vector + staged.start
            pairs = list(zip(row, across, strict=True))
            with b.when(all_of(at.below(limits[x.axis]) for at, x in pairs if x.axis in limits)):
                for at, side in pairs:
                    first, home = first + at * side.stride, home + at * side.pitch
                work(_Row(first, first + length, home), slot)

        if slots:
            distribute(staged.rows * slots, self._thread, one)

    def _move(self, staged: SharedTile, row: _Row, at: Index, width: int, wanted: Value) -> None:
        footprint, size = staged.footprint, width * staged.footprint.itemsize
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

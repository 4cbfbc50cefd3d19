"""Plans loop nests whose operands disagree on the innermost axis, and so go through shared memory.

A block takes one *patch* of the iteration space. It copies the patch's rows of each operand to
shared memory, computes there, and copies the rows of each result out. Every buffer is thus walked
in its own order. Nests that share rows, as when a block of channels is not full, share patches.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_elemwise.pallas import boxes, windows
from jax_elemwise.pallas.access import SECTOR_BYTES, THREADS, VECTOR_BYTES, WARP, Axis, Walk, merged
from jax_elemwise.pallas.boxes import Boxes
from jax_elemwise.pallas.space import Space, Use
from jax_elemwise.pallas.windows import Footprint, Window

# Misaligned loads lose little in runs of the first length, and in the order of memory the second.
_LONG_RUN_BYTES, _LINE_BYTES = 512, 128
# A broadcast operand of this size comes from the cache, but a line at a time if it is scattered.
_LARGE_BYTES = 4096
# Enough for 128 by 128 bytes in and out with their padding. An H100's multiprocessor fits five.
_MAX_SHARED_BYTES = 40 * 1024
_MAX_NESTS, _MAX_INNER_POINTS = 8, 2048
_MINOR_SHARE = 16
_BEAM = 4
# Estimates in one thread's instructions, of which a copy's speed leaves time for 7 a byte.
_SECTOR_COST = 7 * SECTOR_BYTES
_VECTOR_COST, _GRAIN_COST, _BLOCK_COST, _WINDOW_COST = 16, 36, 30, 15
# A block that holds this much shared memory is taken to run at half speed.
_CROWDING_BYTES = 128 * 1024


@dataclasses.dataclass(frozen=True)
class Patches:
    """Each block takes `counts` points along the axes of `extents`, or what is left of them.

    A point's coordinates are its patch's along each of these axes, then the place of each window's
    first element within a vector (in units of `Window.step`), then its own within the patch.
    """

    extents: tuple[int, ...]
    counts: tuple[int, ...]
    windows: tuple[Window, ...]
    boxes: tuple[Boxes, ...]

    @property
    def grid(self) -> tuple[int, ...]:
        return _grid(self.extents, self.counts)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def shared_bytes(self) -> int:
        return _shared_bytes(self.windows)


def choose(spaces: Sequence[Space]) -> list[Patches]:
    """Patches for the loop nests that need them. The others are left to runs of points."""
    pending = sorted(filter(_scattered_uses, spaces), key=lambda space: -space.size)
    # Shared memory is reserved for every block of a kernel, and leaves room for fewer of them.
    if _MINOR_SHARE * sum(map(_elements, pending)) < sum(map(_elements, spaces)):
        return []
    chosen = []
    while pending:
        group = _neighbours(pending)
        pending = [space for space in pending if all(space is not x.space for x in group)]
        options = [[_Search([_Member(x.space, range(len(x.space.shape)))]) for x in group]]
        options += [[_Search(group)]] * (len(group) > 1)
        best = min(options, key=lambda searches: sum(search.cost for search in searches))
        chosen += [search.patches() for search in best if search.gathers()]
    return chosen


def _elements(space: Space) -> int:
    return space.nest.size * len(space.writes)


def _large(space: Space) -> list[Use]:
    cached = [x for x in space.loaded if x.footprint * x.itemsize >= _LARGE_BYTES]
    return list(dict.fromkeys((*space.written, *space.streamed, *cached)))


def _run(walk: Walk) -> tuple[int, list[int]]:
    """How many elements are adjacent in the order of iteration, and the strides beyond them."""
    axes = [axis for axis in merged(walk.axes) if axis.stride]
    length = axes.pop().extent if axes and abs(axes[-1].stride) == 1 else 1
    return length, [abs(axis.stride) for axis in axes]


def _scattered_uses(space: Space) -> list[Use]:
    """The views of which a warp that takes consecutive points would use only parts of sectors."""
    if space.nest.summed:
        return []
    uses = _large(space)
    runs = {use: _run(use.walk) for use in uses}
    disagree = any(strides != sorted(strides, reverse=True) for _, strides in runs.values())
    # A wider operand beside a narrower result is loaded in two halves.
    narrowing = max(x.itemsize for x in uses) > max(x.itemsize for x in space.written)
    sharing = collections.Counter((x.written, x.walk.view.buffer, x.walk.axes) for x in uses)

    def scattered(use: Use) -> bool:
        (length, strides), view = runs[use], use.walk.view
        if not strides:
            return False
        aligned = math.gcd(length, view.offset, *strides, *(x.stride for x in view.dynamic_offsets))
        splits = narrowing or aligned * use.itemsize % SECTOR_BYTES != 0
        if disagree:
            return splits and (use.written or length * use.itemsize < _LONG_RUN_BYTES)
        if length * use.itemsize >= _LINE_BYTES:
            return False
        if length == 1 and strides[-1] in (2, 4) and use.itemsize * strides[-1] <= VECTOR_BYTES:
            return False  # interleaved views share vectors
        if sharing[use.written, view.buffer, use.walk.axes] * length == strides[-1]:
            return aligned * use.itemsize % VECTOR_BYTES != 0  # the views fill each other's gaps
        return splits

    return list(filter(scattered, uses))


class _Member(NamedTuple):
    """A loop nest, and those of its axes that patches cut. A patch takes the others whole."""

    space: Space
    cut: Sequence[int]

    @property
    def inner(self) -> list[int]:
        return [i for i in range(len(self.space.shape)) if i not in self.cut]


def _neighbours(spaces: Sequence[Space]) -> list[_Member]:
    """The first loop nest and those that step through one of its buffers as it does."""
    first, *others = spaces
    best = [_Member(first, ())]
    for use in _large(first):
        common = [axis for axis in dict.fromkeys(use.walk.axes) if axis.stride]
        found = [(first, use.walk.axes)]
        for space in others[: _MAX_NESTS - 1]:
            for other in _large(space):
                same = (other.written, other.walk.view.buffer) == (
                    use.written,
                    use.walk.view.buffer,
                )
                both = [axis for axis in common if axis in other.walk.axes]
                most = _MAX_INNER_POINTS * math.prod(axis.extent for axis in both)
                if same and both and first.size <= most:
                    common = both
                    found.append((space, other.walk.axes))
                    break
        group = [_Member(space, [axes.index(axis) for axis in common]) for space, axes in found]
        if (len(group), len(common)) > (len(best), len(best[0].cut)):
            best = group
    return best


class _Placed(NamedTuple):
    """A member's view, in coordinates along a footprint's inner axes."""

    member: int
    use: Use
    first: np.ndarray
    steps: np.ndarray  # for each of the member's inner axes


def _footprints(members: Sequence[_Member]) -> dict[Footprint, list[_Placed]]:
    groups = collections.defaultdict(list)
    for number, member in enumerate(members):
        for use in _large(member.space):
            view, strides = use.walk.view, tuple(use.walk.axes[i].stride for i in member.cut)
            groups[use.written, view.buffer, view.dynamic_offsets, strides].append((number, use))
    overwritten = dict(members[0].space.kernel.aliases)
    found = {}
    for (written, buffer, dynamic_offsets, strides), uses in groups.items():
        points, offsets = [], []
        for number, use in uses:
            axes = [use.walk.axes[i] for i in members[number].inner]
            points.append(np.array([*np.ndindex(*(axis.extent for axis in axes))], int))
            offsets.append(use.walk.view.offset + points[-1] @ np.array([x[1] for x in axes], int))
        exact, every = written or buffer in overwritten, np.concatenate(offsets)
        if (hull := windows.lattice(every, exact)) is None:
            continue
        inner, coordinates = hull
        placed = []
        ends = np.cumsum([len(x) for x in points])
        for (number, use), point, own in zip(uses, points, np.split(coordinates, ends)):
            steps = own[np.argmax(point == 1, axis=0)] - own[0]
            if np.array_equal(own, own[0] + point @ steps):
                placed.append(_Placed(number, use, own[0], steps))
        origin, stored = int(every.min()), uses[0][1].buffer
        extents = [members[0].space.shape[i] for i in members[0].cut]
        reaches = [(n - 1) * stride for n, stride in (*zip(extents, strides), *inner)]
        reaches += [dynamic.limit * dynamic.stride for dynamic in dynamic_offsets]
        if len(placed) == len(uses) and origin + sum(max(x, 0) for x in reaches) < stored.size:
            description = (
                stored.size,
                stored.dtype.itemsize,
                exact,
                origin,
                dynamic_offsets,
                strides,
            )
            found[Footprint(written, buffer or 0, *description, inner)] = placed
    return found


class _Search:
    """Finds the patch with which some loop nests move the fewest sectors and instructions."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self.members = members
        self.extents = tuple(members[0].space.shape[i] for i in members[0].cut)
        self.footprints = _footprints(members)
        self.cost, self.counts = math.inf, (1,) * len(self.extents)
        frontier = {self.counts}
        while ranked := sorted(x for n in frontier if (x := (self._cost(n), n))[0] < math.inf):
            self.cost, self.counts = min((self.cost, self.counts), ranked[0])
            frontier = {larger for _, counts in ranked[:_BEAM] for larger in self._grown(counts)}

    def _grown(self, counts: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for i, (n, extent) in enumerate(zip(counts, self.extents, strict=True)):
            if n < extent:
                yield (*counts[:i], min(2 * n, extent), *counts[i + 1 :])

    def _windows(self, counts: Sequence[int]) -> list[Window]:
        return [windows.window(x, counts, self.extents) for x in self.footprints]

    def _cost(self, counts: tuple[int, ...]) -> float:
        held = self._windows(counts)
        if (size := _shared_bytes(held)) > _MAX_SHARED_BYTES:
            return math.inf
        blocks = math.prod(_grid(self.extents, counts))
        full = math.prod(self.extents) / (blocks * math.prod(counts))
        total: float = THREADS * (_BLOCK_COST + _WINDOW_COST * len(held))
        for x in held:
            sector = x.footprint.sector
            # A row's ends cost the rest of their sectors, and a jump in DRAM about one more.
            moved = full * x.length + sector - math.gcd(x.alignment, x.length)
            total += _SECTOR_COST * (x.rows * moved / sector + x.stretches)
            for threads, cost in ((x.vectors, _VECTOR_COST), (x.grains, _GRAIN_COST)):
                total += -(-x.rows * threads // WARP) * WARP * cost
        return blocks * total * (1 + size / _CROWDING_BYTES)

    def gathers(self) -> bool:
        """Whether a scattered view gains longer rows, in more work than a few warps would do."""
        if self.cost == math.inf or sum(_elements(x.space) for x in self.members) < WARP:
            return False
        scattered = [_scattered_uses(member.space) for member in self.members]
        # A short row that is read is still gained as one vector, where runs would take it apart.
        return any(
            x.use in scattered[x.member]
            and window.length
            > (min(_run(x.use.walk)[0], _LINE_BYTES // x.use.itemsize) if x.use.written else 1)
            for window in self._windows(self.counts)
            for x in self.footprints[window.footprint]
        )

    def patches(self) -> Patches:
        held: list[Window] = []
        for window in self._windows(self.counts):
            if window.length > 1:
                start = _shared_bytes(held) // window.footprint.itemsize
                held.append(dataclasses.replace(window, start=start))
        shares = (self._boxes(number, held) for number in range(len(self.members)))
        return Patches(self.extents, self.counts, tuple(held), tuple(shares))

    def _boxes(self, number: int, held: Sequence[Window]) -> Boxes:
        """Restates a member's walks on the coordinates of `Patches`, and shares out its points."""
        member, grid = self.members[number], _grid(self.extents, self.counts)
        space, order = member.space, [*member.cut, *member.inner]
        shape = [*self.counts, *(space.shape[i] for i in member.inner)]

        def direct(walk: Walk) -> Walk:
            strides = [walk.axes[i].stride for i in order]
            moves = [Axis(n, count * stride) for n, count, stride in zip(grid, shape, strides)]
            axes = (*moves, *[Axis(1, 0)] * len(held), *map(Axis, shape, strides))
            return dataclasses.replace(walk, axes=axes)

        reads, writes = ({i: direct(x) for i, x in g.items()} for g in (space.reads, space.writes))
        for k, window in enumerate(held):
            footprint, step = window.footprint, min(window.step, window.footprint.vector)
            pitches = np.zeros(len(grid) + len(footprint.inner), int)
            for side in (*window.along, *window.across):
                pitches[side.axis] = side.pitch
            cut, inner = np.split(pitches, [len(grid)])
            outer = [Axis(1, 0)] * (len(grid) + len(held))
            if step < footprint.vector:
                outer[len(grid) + k] = Axis(footprint.vector // step, step)
            for x in (x for x in self.footprints[footprint] if x.member == number):
                offset = window.start + footprint.origin % step + int(x.first @ inner)
                view = dataclasses.replace(x.use.walk.view, offset=offset, dynamic_offsets=())
                axes = (*outer, *map(Axis, shape, [*cut.tolist(), *(x.steps @ inner).tolist()]))
                (writes if x.use.written else reads)[x.use.position] = Walk(view, axes, 0, True)
        return boxes.choose(space, reads, writes, shape, [space.shape[i] for i in order])


def _grid(extents: Sequence[int], counts: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-extent // n) for extent, n in zip(extents, counts, strict=True))


def _shared_bytes(held: Sequence[Window]) -> int:
    return sum(window.size * window.footprint.itemsize for window in held)

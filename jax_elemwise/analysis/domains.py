"""Follows each result back to the operands, splitting its domain until every access is affine.

A domain is a box of loop indices. Each result starts as one flat loop over its elements. Take
`concatenate([a, b], 1)` with a of shape [3, 2] and b of shape [3, 4], which has 18 elements:

1. Which source holds element `i` depends on `i % 6`, so the loop is split into 3 x 6.
2. Columns below 2 come from a and the others from b, so that is split into 3 x 2 and 3 x 4.
3. At point (r, c), the first domain stores `a[2 r + c]` at `6 r + c`, and the second stores
   `b[4 r + c]` at `6 r + c + 2`. Every access is now affine, and each domain becomes a loop nest.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from jax_elemwise.analysis import graph
from jax_elemwise.analysis.graph import Node
from jax_elemwise.analysis.indexing import Index, Shape, SplitAxis, SplitRange
from jax_elemwise.ir.axes import row_major
from jax_elemwise.ir.errors import UnsupportedError

MAX_DOMAINS = 256
# Nothing is stored between stencils, so a stencil of stencils multiplies the reads for an element.
MAX_READS = 512
_MAX_STATES = 2**18

Element = tuple[Node, Index]


@dataclasses.dataclass(frozen=True)
class Store:
    """The element `index` of `node` goes to the element `target` of a result, or of its `window`.

    Each target receives the sum of `terms` elements.
    """

    result: int
    node: Node
    index: Index
    target: Index
    window: graph.Strided | None = None
    terms: int = 1


@dataclasses.dataclass(frozen=True)
class Domain:
    """Stores made at every point of `shape`, which has no axis of extent 1."""

    shape: Shape
    stores: tuple[Store, ...]

    def split_axis(self, axis: int, first: int, extents: Sequence[int]) -> "Domain":
        """Keeps `prod(extents)` points of `axis` from `first` on, as axes of these extents."""
        steps = [math.prod(extents[i + 1 :]) for i, n in enumerate(extents) if n != 1]
        stores = [
            dataclasses.replace(
                store,
                index=store.index.split_axis(axis, first, steps),
                target=store.target.split_axis(axis, first, steps),
            )
            for store in self.stores
        ]
        kept = [n for n in extents if n != 1]
        return Domain((*self.shape[:axis], *kept, *self.shape[axis + 1 :]), tuple(stores))

    def summed_axis(self) -> int | None:
        """The axis along which the sums run. Raises unless each lies whole on that one axis."""
        found = set()
        for store in self.stores:
            axes = [i for i, stride in enumerate(store.target.strides) if not stride]
            found.update(axes)
            if math.prod(self.shape[i] for i in axes) != store.terms or len(found) > 1:
                raise UnsupportedError("a sum runs across the parts of a joined or tiled array")
        return found.pop() if found else None


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A domain with what it computes at one point.

    `steps` gives the operands of each constant and operation, in the order of evaluation.
    `values` and `targets` are those of the domain's stores.
    """

    domain: Domain
    reads: tuple[tuple[graph.Input, Index], ...]
    steps: dict[Element, list[Element]]
    values: tuple[Element, ...]
    targets: tuple[Index, ...]


def whole(shape: Shape, stores: Sequence[Store]) -> Domain:
    """A domain from a shape that may have unit axes."""
    domain = Domain(shape, tuple(stores))
    for axis in reversed(range(len(shape))):
        domain = domain.split_axis(axis, 0, shape[axis : axis + 1])
    return domain


def divided(domain: Domain) -> list[Resolved]:
    """Splits a domain, as `indexing` asks, until each part can be resolved."""
    done: list[Resolved] = []
    pending = [domain]
    while pending:
        domain = pending.pop()
        try:
            done.append(resolve(domain))
            domain.summed_axis()  # raises if a split has cut a sum in two
        except SplitAxis as ask:
            outer = domain.shape[ask.axis] // ask.inner
            pending.append(domain.split_axis(ask.axis, 0, (outer, ask.inner)))
        except SplitRange as ask:
            pending.append(domain.split_axis(ask.axis, ask.at, (domain.shape[ask.axis] - ask.at,)))
            pending.append(domain.split_axis(ask.axis, 0, (ask.at,)))
        if len(done) + len(pending) > MAX_DOMAINS:
            raise UnsupportedError(
                f"its slices, joins and reshapes cut a result into over {MAX_DOMAINS} strided parts"
            )
    return done


def resolve(domain: Domain) -> Resolved:
    """Visits each element that the stores need once, without recursion."""
    shape = domain.shape
    targets = [s.window.locate(s.target, shape)[1] if s.window else s.target for s in domain.stores]
    values = [_origin(store.node, store.index, shape) for store in domain.stores]
    reads: dict[tuple[graph.Input, Index], None] = {}
    steps: dict[Element, list[Element]] = {}
    stack: list[tuple[Element, list[Element] | None]] = [(x, None) for x in reversed(values)]
    while stack:
        element, operands = stack.pop()
        node, index = element
        if operands is not None:
            steps[element] = operands
        elif isinstance(node, graph.Input):
            reads[node, index] = None
        elif element not in steps:
            operands = [_origin(source, index, shape) for source in node.sources]
            stack.append((element, operands))
            stack.extend((x, None) for x in reversed(operands))
        if len(reads) > MAX_READS or len(steps) > _MAX_STATES:
            raise UnsupportedError(f"one element of a result needs over {MAX_READS} reads")
    return Resolved(domain, tuple(reads), steps, tuple(values), tuple(targets))


def _origin(node: Node, index: Index, shape: Shape) -> Element:
    """Follows views to where an element is read or computed."""
    while isinstance(node, graph.Moved):
        node, index = node.locate(index, shape)
    match node:
        case graph.Unsupported(reason=reason):
            raise UnsupportedError(reason)
        case graph.Updated():
            raise UnsupportedError(
                "dynamic_update_slice at a run-time index must be a result that overwrites its"
                " operand"
            )
        case graph.Summed():
            raise UnsupportedError("a sum can only be a result, not an intermediate")
    return node, index


def merged(parts: Sequence[Resolved]) -> list[Resolved]:
    """Joins parts of equal size that read the same elements, or write interleaved ones."""
    groups: list[list[Resolved]] = []
    for part in parts:
        for group in groups:
            if _gains(group[0], part) and _joined([p.domain for p in (*group, part)]):
                group.append(part)
                break
        else:
            groups.append([part])
    together = [_joined([p.domain for p in group]) if group[1:] else None for group in groups]
    return [resolve(both) if both else g[0] for both, g in zip(together, groups, strict=True)]


def _gains(a: Resolved, b: Resolved) -> bool:
    shape = _common_shape([a.domain.shape, b.domain.shape])
    return shape is not None and not set(_traffic(a, shape)).isdisjoint(_traffic(b, shape))


def _traffic(part: Resolved, shape: Shape) -> Iterator[object]:
    """Keys for the part's reads and strided writes. Parts that share a key share memory."""

    def refined(index: Index) -> Index:
        for axis, extents in reversed(list(enumerate(_factors(part.domain.shape, shape)))):
            index = index.split_axis(axis, 0, row_major(extents))
        return index

    for node, index in part.reads:
        if not node.is_iota and any(index.strides):
            yield node, refined(index)
    for store, target in zip(part.domain.stores, part.targets, strict=True):
        gap = min((abs(stride) for stride in target.strides if stride), default=1)
        if gap > 1:
            yield store.result, refined(target).strides, target.offset // gap


def _common_shape(shapes: Sequence[Shape]) -> Shape | None:
    """The shape of fewest axes into which all can be split: (2, 2, 3) for (4, 3) and (2, 6)."""
    if len(set(map(math.prod, shapes))) > 1:
        return None
    ends = sorted({1, *(n for s in shapes for n in itertools.accumulate(s, operator.mul))})
    pairs = list(itertools.pairwise(ends))
    return None if any(b % a for a, b in pairs) else tuple(b // a for a, b in pairs)


def _factors(coarse: Shape, fine: Shape) -> list[list[int]]:
    """The axes of `fine` that make up each axis of `coarse`."""
    extents = iter(fine)
    found: list[list[int]] = [[] for _ in coarse]
    for n, factors in zip(coarse, found, strict=True):
        while math.prod(factors) < n:
            factors.append(next(extents))
    return found


def _joined(domains: Sequence[Domain]) -> Domain | None:
    shape = _common_shape([domain.shape for domain in domains])
    # One thread holds all the values of a point, so very many would spill its registers.
    if shape is None or len(domains) > 16:
        return None
    stores: list[Store] = []
    for domain in domains:
        refined = domain
        for axis, extents in reversed(list(enumerate(_factors(domain.shape, shape)))):
            refined = refined.split_axis(axis, 0, extents)
        stores += refined.stores
    both = Domain(shape, tuple(stores))
    try:
        both.summed_axis()
    except UnsupportedError:
        return None
    return both

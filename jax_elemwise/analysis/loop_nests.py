"""Describes an array-level jaxpr as one kernel. Pure analysis: nothing is lowered or run.

`graph` turns the jaxpr into nodes, `domains` splits the results' loops until accesses are affine,
and this module writes each domain as a loop nest with a scalar program.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jax_elemwise.analysis import aliasing, domains, graph, sums
from jax_elemwise.analysis.domains import Domain, Resolved, Store
from jax_elemwise.analysis.graph import Node
from jax_elemwise.analysis.indexing import Index, Start
from jax_elemwise.ir import program, spec
from jax_elemwise.ir.errors import UnsupportedError

Aliases = Sequence[tuple[int, int]]


def describe(
    name: str, closed: core.ClosedJaxpr, *, aliases: Aliases = (), together: int | None = None
) -> spec.Kernel:
    """The kernel whose operands and results are the jaxpr's, in order, flat and row-major.

    The jaxpr holds elementwise operations, views (see `jaxprs`) and calls, and its roundings are
    kept. A result may also be a `sums.partial_sum`, or a float32 sum along one short axis. For each
    `(operand, result)` in `aliases`, only the elements that change are written. Results that
    are made from `together` elements share their loop nests, even if they share no array.

    Raises:
      UnsupportedError: with the reason why there is no such kernel. It is an
        `aliasing.UnsafeAliasError` if there is one without some of the aliases.
    """
    operands, results = _buffers(closed.in_avals), _buffers(closed.out_avals)
    if (count := len(operands) + len(results)) > spec.MAX_BUFFERS:
        raise UnsupportedError(
            f"it has {count} operands and results, and a kernel takes at most {spec.MAX_BUFFERS}"
        )
    _validate(aliases, operands, results)
    overwritten = {result: operand for operand, result in aliases}
    nodes = graph.build(closed)
    roots = [_root(i, x, results[i].size, overwritten.get(i)) for i, x in enumerate(nodes)]
    groups = _related([r for r in roots if r.size not in (0, together)])
    groups += filter(None, [[r for r in roots if r.size == together]])
    parts = [part for group in groups for part in _parts(group)]
    changed = [kept for part in parts if (kept := _without_copies(part, overwritten))]
    writer = _Writer(name)
    nests = tuple(writer.nest(part) for part in domains.merged(changed))
    kernel = spec.Kernel(name, operands, results, nests, tuple(aliases))
    aliasing.check(kernel)
    return kernel


def _buffers(avals: Sequence[Any]) -> tuple[spec.Buffer, ...]:
    for aval in avals:
        if not all(isinstance(n, int | np.integer) for n in aval.shape):
            raise UnsupportedError(f"the shape {aval.shape} is symbolic")
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
            raise UnsupportedError(f"kernels do not cover the dtype {aval.dtype}")
    return tuple(spec.Buffer(int(math.prod(a.shape)), np.dtype(a.dtype)) for a in avals)


def _validate(
    aliases: Aliases, operands: Sequence[spec.Buffer], results: Sequence[spec.Buffer]
) -> None:
    if any(len(set(side)) < len(aliases) for side in zip(*aliases, strict=True)):
        raise ValueError(f"the aliases {aliases} name a buffer twice")
    for i, j in aliases:
        if operands[i] != results[j]:
            raise ValueError(f"operand {i}, {operands[i]}, cannot hold result {j}, {results[j]}")


@dataclasses.dataclass(frozen=True)
class _Root:
    """A result, which is made from the `size` elements of `node`."""

    result: int
    node: Node
    size: int
    window: graph.Strided | None = None
    layout: sums.Layout | None = None


def _root(result: int, node: Node, size: int, overwritten: int | None) -> _Root:
    if isinstance(node, graph.Summed):
        return _Root(result, node.sources[0], node.layout.size, layout=node.layout)
    if isinstance(node, graph.Updated) and _is_operand(node.sources[0], overwritten):
        return _Root(result, node.sources[1], node.size, window=node.window)
    return _Root(result, node, size)


def _is_operand(node: Node, position: int | None) -> bool:
    return isinstance(node, graph.Input) and position is not None and node.position == position


def _related(roots: Sequence[_Root]) -> list[list[_Root]]:
    """Groups results of one size that share an array, so that their loops are split alike."""
    leader = list(range(len(roots)))
    owners: dict[tuple[Node, int], int] = {}
    for i, root in enumerate(roots):
        stack = [root.node]
        while stack:
            node = stack.pop()
            if (node, root.size) in owners:
                if (other := leader[owners[node, root.size]]) != i:
                    leader = [i if k == other else k for k in leader]
            elif _is_array(node):
                owners[node, root.size] = i
                stack.extend(node.sources)
    return [[r for r, k in zip(roots, leader, strict=True) if k == i] for i in sorted(set(leader))]


def _is_array(node: Node) -> bool:
    """Whether sharing it saves anything: it is neither one value nor the element numbers."""
    if isinstance(node, graph.Input):
        return not node.is_iota
    if isinstance(node, graph.Strided):
        return any(node.strides)
    return not isinstance(node, graph.Constant)


def _parts(group: Sequence[_Root]) -> list[Resolved]:
    # A loop nest sums along one axis. The results that are not sums go with the first layout.
    first, *others = dict.fromkeys(root.layout for root in group if root.layout) or [None]
    batches = [[root for root in group if root.layout in (first, None)]]
    batches += [[root for root in group if root.layout == layout] for layout in others]
    try:
        return [part for batch in batches for p in _covering(batch) for part in domains.divided(p)]
    except UnsupportedError:
        if len(group) == 1:
            raise
        return [part for root in group for part in _parts([root])]  # their reshapes may conflict


def _covering(roots: Sequence[_Root]) -> list[Domain]:
    """The whole space: one axis, or for sums the full runs, the shorter last one and the tail."""
    layout = next((r.layout for r in roots if r.layout), sums.Layout(1, 1, roots[0].size, 1))
    outer, rows, inner, run, tail = dataclasses.astuple(layout)
    full, rest = divmod(rows, run)
    found = []
    # Each part has a first row, a first partial sum, a number of runs, their length and a width.
    parts = [(0, 0, full, run, inner), (full * run, full, 1, rest, inner)]
    for row, first, count, terms, width in (*parts, (rows, layout.runs, 1, 1, tail)):
        index = Index(row * inner, (rows * inner, run * inner, inner, 1))
        partial = Index(first * inner, (layout.runs * inner, inner, 0, 1))
        stores = [
            Store(r.result, r.node, index, partial, terms=terms)
            if r.layout
            else Store(r.result, r.node, index, index, r.window)
            for r in roots
        ]
        if count and terms and width:
            found.append(domains.whole((outer, count, terms, width), stores))
    return found


def _without_copies(part: Resolved, overwritten: dict[int, int]) -> Resolved | None:
    """Drops the stores of elements that are already in place."""
    needed = tuple(
        store
        for store, (node, index), target in zip(
            part.domain.stores, part.values, part.targets, strict=True
        )
        if not (_is_operand(node, overwritten.get(store.result)) and index == target)
    )
    if len(needed) == len(part.domain.stores):
        return part
    return domains.resolve(Domain(part.domain.shape, needed)) if needed else None


class _Writer:
    """Turns resolved domains into loop nests. Equal start indices share one program."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._starts: dict[Any, tuple[program.Program, tuple[spec.View, ...]]] = {}

    def nest(self, part: Resolved) -> spec.LoopNest:
        shape, stores, summed = part.domain.shape, part.domain.stores, part.domain.summed_axis()
        order = sorted(range(len(shape)), key=lambda axis: axis != summed)
        targets = zip(stores, part.targets, strict=True)
        return spec.LoopNest(
            tuple(shape[axis] for axis in order),
            self._program(part),
            self._reads(part, order),
            tuple(self._view(store.result, target, order) for store, target in targets),
            frozenset(i for i, store in enumerate(stores) if store.terms > 1),
        )

    def _reads(self, part: Resolved, order: Sequence[int]) -> tuple[spec.View, ...]:
        return tuple(self._view(node.position, index, order) for node, index in part.reads)

    def _view(self, buffer: int | None, index: Index, order: Sequence[int]) -> spec.View:
        dynamic_offsets = tuple(
            self._dynamic_offset(start, stride) for start, stride in index.dynamic_offsets
        )
        return spec.View(
            buffer, tuple(index.strides[i] for i in order), index.offset, dynamic_offsets
        )

    def _dynamic_offset(self, start: Start, stride: int) -> spec.DynamicOffset:
        if start.source not in self._starts:
            origin = Index(0, ())
            (part,) = domains.divided(Domain((), (Store(0, start.source, origin, origin),)))
            code, reads = self._program(part), self._reads(part, ())
            key = (code.basic_block(), reads)
            self._starts[start.source] = self._starts.setdefault(key, (code, reads))
        return spec.DynamicOffset(*self._starts[start.source], start.limit, stride)

    def _program(self, part: Resolved) -> program.Program:
        def compute(*scalars: Any) -> list[Any]:
            values: dict[Any, Any] = dict(zip(part.reads, scalars, strict=True))
            for element, operands in part.steps.items():
                values[element] = _evaluate(element[0], [values[x] for x in operands])
            return [values[x] for x in part.values]

        # The jaxpr may hold 64-bit types even if x64 is off by now.
        with jax.enable_x64(True):
            return program.trace(self._name, compute, [node for node, _ in part.reads])


def _evaluate(node: Node, operands: Sequence[Any]) -> Any:
    if isinstance(node, graph.Constant):
        return node.value
    if isinstance(node, graph.Picked):
        return operands[0][node.position]
    assert isinstance(node, graph.Mapped)
    if node.primitive.name == "elementwise":
        return node.params["program"](*operands)
    return node.primitive.bind(*operands, **node.params)

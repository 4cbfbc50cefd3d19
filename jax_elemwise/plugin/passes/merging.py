"""Merges fusions that pass over the same large array, where that is safe and takes no memory.

The backward pass of a gated layer may run `da = f(a, b, g)` and later `db = h(a, g)`. Merged, they
read `a` and `g` once, and move 5 arrays in place of 7. Either the second is hoisted to the first,
or the first is sunk to the second.

XLA merges such siblings too, but it prices our formulas by their long portable forms, and it does
not look for siblings behind a Triton product.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo import buffers
from jax_elemwise.plugin.hlo.proto import Message
from jax_elemwise.plugin.passes import joining

# How many of an array's later readers are tried. It bounds the work where every layer reads one.
_REACH = 3

# What runs before the merged fusion and what runs after it, of all that ran between its parts.
Order = tuple[list[Message], list[Message]]


def changes(graph: hlo.Graph, criteria: joining.Criteria) -> Iterator[joining.Change]:
    """The merges that gain, nearest first."""
    spans, pairs = joining.Spans(graph), _neighbours(joining.candidates(graph, criteria), criteria)
    for first, second in sorted(pairs, key=lambda x: len(spans.span(*x))):
        between = spans.between(first, second)
        if between is not None and (order := _order(first, second, between, criteria)):
            joined = _union(first, second)
            if criteria.gains([joined.fusion], joined.parts):
                spans.take(first, second)
                yield joining.Change(joined, f"does the work of {second.instruction.name}", *order)


def _union(first: hlo.Fusion, second: hlo.Fusion) -> joining.Joined:
    """A result of `first` that only `second` reads is no longer stored."""
    readers = first.graph.readers(first.computation)
    stored = [x for x in first.origins if readers[x] != {second.instruction.id}]
    return joining.join([first, second], [*stored, *second.origins], replaces_all=True)


def _order(
    first: hlo.Fusion, second: hlo.Fusion, between: Sequence[Message], criteria: joining.Criteria
) -> Order | None:
    """Moves `second` up to `first`, or else `first` down to `second`."""
    if any(x.opcode.endswith(("-start", "-done")) for x in between):
        return None  # XLA has chosen what overlaps with communication
    following, needed = {first.instruction.id}, set(_inputs(second.instruction))
    for x in between:
        if not following.isdisjoint(_inputs(x)):
            following.add(x.id)
    for x in reversed(between):
        if x.id in needed:
            needed.update(_inputs(x))
    kernels = {x.id for x in between if x.opcode not in joining.FREE}
    if kernels.isdisjoint(needed) and _may_hoist(first, second, between, criteria):
        early = needed - following
    elif kernels.isdisjoint(following) and _may_sink(first, second, between, criteria):
        early = {x.id for x in between} - following
    else:
        return None
    return [x for x in between if x.id in early], [x for x in between if x.id not in early]


def _may_hoist(
    first: hlo.Fusion, second: hlo.Fusion, between: Sequence[Message], criteria: joining.Criteria
) -> bool:
    """Hoisting `second` defines its results sooner, and may free its operands sooner."""
    if not buffers.of(first.graph).may_write_at(second, first):
        return False
    freed = buffers.of(first.graph).freed_sooner(second, first)
    return hlo.nbytes(second.instruction.shape) <= freed or _allocates_little(between, criteria)


def _may_sink(
    first: hlo.Fusion, second: hlo.Fusion, between: Sequence[Message], criteria: joining.Criteria
) -> bool:
    """Sinking `first` keeps its operands live longer, and defines its results later."""
    if not buffers.of(first.graph).may_read_at(first, second):
        return False
    held = buffers.of(first.graph).held_longer(first, second)
    return held <= hlo.nbytes(first.instruction.shape) or _allocates_little(between, criteria)


def _neighbours(
    fusions: Sequence[hlo.Fusion], criteria: joining.Criteria
) -> list[tuple[hlo.Fusion, hlo.Fusion]]:
    """The pairs, each in order, that both read a large array, or of which the first writes it."""
    touching: dict[tuple[int, hlo.Origin], dict[hlo.Fusion, None]] = collections.defaultdict(dict)
    for fusion in fusions:
        for origin, nbytes in fusion.sizes.items():
            if not criteria.too_small(2 * nbytes):
                touching[fusion.computation.id, origin][fusion] = None
    groups = map(list, touching.values())
    pairs = ((a, b) for x in groups for n, a in enumerate(x) for b in x[n + 1 : n + 1 + _REACH])
    return list(dict.fromkeys((a, b) for a, b in pairs if a.tags or b.tags))


def _inputs(instruction: Message) -> Iterator[int]:
    return itertools.chain(instruction.operand_ids, instruction.control_predecessor_ids)


def _allocates_little(between: Sequence[Message], criteria: joining.Criteria) -> bool:
    """Whether all that runs in between makes too little to raise the peak of memory."""
    made = sum(hlo.nbytes(x.shape) for x in between if x.opcode not in joining.FREE)
    straight = all(x.opcode not in hlo.CONTROL_FLOW for x in between)
    return straight and made < criteria.target.spare_bytes

"""Moves a fusion of our ops into the only one that reads it, where that one stays XLA's.

XLA stores a costly result that has two readers, and may later merge those readers into one fusion
with several results. The store then serves nothing. This is the producer-consumer fusion that XLA
would now make, so its own emitters take the result.
"""

import math
from collections.abc import Iterator, Sequence

from jax_elemwise._jax import compat
from jax_elemwise.ir.errors import UnsupportedError
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo import buffers
from jax_elemwise.plugin.hlo.proto import Message
from jax_elemwise.plugin.passes import joining, screening, translate

# With only these, an array as large as a result is read at the index written. So a result that
# may overwrite an operand still may.
_SAME_INDEX = {*translate.ELEMENTWISE, *screening.IDLE, "iota", "reduce"} - {"copy"}
_SAME_INDEX |= {"bitcast-convert", "compare", "convert", "reduce-precision"}

# A longer formula is bound by arithmetic, so it gains more as a kernel of ours than by the move.
_LONGEST_SWAPPED = 128


def run(serialized: bytes, kept: Sequence[hlo.Fusion]) -> bytes | None:
    """The module after such moves into the namesakes of the `kept` fusions, if there are any."""
    if all(len(x.results) == 1 for x in kept):
        return None
    graph = hlo.Graph(serialized)
    try:
        changes = list(_changes(graph, {x.instruction.name for x in kept}))
    except UnsupportedError:  # the program's buffers cannot be analysed
        return None
    if not changes:
        return None
    edited = bytes(joining.applied(graph, changes).module.SerializeToString())
    compat.parse_hlo_module(edited)
    return edited


def _changes(graph: hlo.Graph, kept: set[str]) -> Iterator[joining.Change]:
    """None overlap in the schedule."""
    free = {(x.computation.id, x.instruction.id): x for x in graph.fusions() if _is_ordinary(x)}
    taken: set[tuple[int, int]] = set()
    for (where, own), producer in free.items():
        readers = graph.readers(producer.computation)
        reader, *others = {i for x in producer.origins for i in readers[x]} or [None]
        consumer = None if others or reader is None else free.get((where, reader))
        if not (consumer and producer.tags and _is_computed_once(producer, consumer)):
            continue
        gains = producer.instruction.name in kept or screening.length(producer) <= _LONGEST_SWAPPED
        if not gains or consumer.instruction.name not in kept:
            continue
        order = list(graph.schedules[where])
        first, last = order.index(own), order.index(consumer.instruction.id)
        between = graph.scheduled(producer.computation)[first + 1 : last]
        span = {(where, n) for n in range(first, last + 1)}
        if taken.isdisjoint(span) and _may_wait(producer, consumer, between):
            taken |= span
            joined = joining.join([producer, consumer], consumer.origins, replaces_all=True)
            joined.fusion.instruction.backend_config = graph.backend_config(consumer.instruction)
            yield joining.Change(joined, "", before=between)


def _size(shape: Message) -> int:
    return math.prod(shape.dimensions)


def _is_ordinary(fusion: hlo.Fusion) -> bool:
    if fusion.instruction.fusion_kind == "kCustom" or screening.special_reason(fusion):
        return False
    inside, written = fusion.graph.instructions(fusion.body), {_size(x) for _, x in fusion.results}

    def reads_in_step(x: Message) -> bool:
        if x.opcode == "slice":  # as of a PRNG key
            return _size(inside[x.operand_ids[0]].shape) < min(written)
        return x.opcode in _SAME_INDEX

    is_root = fusion.instruction.id == fusion.computation.root_id
    return (is_root or joining.is_plain(fusion)) and all(map(reads_in_step, inside.values()))


def _is_computed_once(producer: hlo.Fusion, consumer: hlo.Fusion) -> bool:
    """Whether the consumer has several results, and broadcasts none of the producer's."""
    largest = max(_size(x.shape) for x in consumer.body.instructions)
    whole = all(_size(shape) == largest for _, shape in producer.results)
    return whole and producer.instruction.fusion_kind == "kLoop" and len(consumer.results) > 1


def _may_wait(producer: hlo.Fusion, consumer: hlo.Fusion, between: Sequence[Message]) -> bool:
    """Whether the producer's operands are intact while the consumer runs, and no order is lost."""
    if any(producer.instruction.id in x.control_predecessor_ids for x in between):
        return False
    extra = {hlo.nbytes(x.shape) for x in producer.arrays if hlo.origin(x) not in consumer.sources}
    if extra and any(x.opcode not in joining.FREE for x in between):
        return False  # they would take memory for longer
    # Only a result of its own size could be given an operand's buffer.
    distinct = extra.isdisjoint(hlo.nbytes(shape) for _, shape in consumer.results)
    return distinct or buffers.of(producer.graph).may_read_at(producer, consumer)

"""Builds one fusion from the bodies of several of XLA's, and puts it in their place."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from jax_elemwise.ir.target import Site, Target
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo import proto
from jax_elemwise.plugin.hlo.proto import Message
from jax_elemwise.plugin.passes import screening

_GONE = -1
# These launch nothing, so they can run anywhere between their operands and their users.
FREE = (*hlo.VIEWS, "constant", "parameter")


@dataclasses.dataclass(frozen=True)
class Criteria:
    """`gains(new, old)` says whether some fusions are better than those that they would replace.

    If `installed`, fusions that hold none of our ops may be swapped too.
    """

    target: Target
    installed: bool
    gains: Callable[[Sequence[hlo.Fusion], Sequence[hlo.Fusion]], bool]

    def too_small(self, nbytes: int) -> bool:
        return bool(self.target.screen(nbytes, Site("fusion")))

    def may_swap(self, fusion: hlo.Fusion) -> bool:
        """Whether the pass would consider it as it is."""
        return bool(self.installed or fusion.tags) and not screening.screen_reason(
            fusion, self.target
        )


@dataclasses.dataclass(frozen=True)
class Joined:
    """`fusion` is not yet in the module, where it would replace its `parts`.

    Its result `k` is `origins[k]`.
    """

    fusion: hlo.Fusion
    parts: tuple[hlo.Fusion, ...]
    origins: tuple[hlo.Origin, ...]


@dataclasses.dataclass(frozen=True)
class Change:
    """What ran between the parts is to run `before` or `after` their union."""

    joined: Joined
    note: str
    before: Sequence[Message] = ()
    after: Sequence[Message] = ()


def has_own_results(fusion: hlo.Fusion) -> bool:
    """Whether each result is an instruction of its own. Those of an `argmax` are not."""
    root = fusion.graph.instructions(fusion.body)[fusion.body.root_id]
    return bool(root.opcode == "tuple" or not root.shape.tuple_shapes)


def is_plain(fusion: hlo.Fusion) -> bool:
    """Whether it updates nothing, and its results are taken one by one."""
    opcodes = {x.opcode for x in fusion.body.instructions}
    whole = fusion.graph.readers(fusion.computation)[fusion.instruction.id, hlo.WHOLE]
    simple = opcodes.isdisjoint(("dynamic-update-slice", "get-tuple-element"))
    return simple and not whole and has_own_results(fusion)


def candidates(graph: hlo.Graph, criteria: Criteria) -> list[hlo.Fusion]:
    """The ordinary, plain fusions. Small ones are left out, unless they are the whole program."""
    sized = (x for x in graph.fusions() if graph.is_one_op or not criteria.too_small(x.nbytes))
    return [x for x in sized if not screening.special_reason(x) and is_plain(x)]


def sole_reader(
    producer: hlo.Fusion, results: Iterable[hlo.Origin], among: Mapping[tuple[int, int], hlo.Fusion]
) -> hlo.Fusion | None:
    """The fusion that reads these results, if nothing else does. `among` is by `Fusion.key`."""
    readers = producer.graph.readers(producer.computation)
    reader, *others = {i for x in results for i in readers[x]} or [None]
    return None if others or reader is None else among.get((producer.computation.id, reader))


class Spans:
    """The ranges of the schedule that planned changes will reorder.

    Liveness is computed once, so no second change may rely on it inside such a range.
    """

    def __init__(self, graph: hlo.Graph) -> None:
        self._graph, self._taken = graph, set[tuple[int, int]]()

    @functools.cached_property
    def _places(self) -> dict[tuple[int, int], int]:
        return {(c, i): n for c, ids in self._graph.schedules.items() for n, i in enumerate(ids)}

    def span(self, first: hlo.Fusion, last: hlo.Fusion) -> range:
        return range(self._places[first.key], self._places[last.key] + 1)

    def between(self, first: hlo.Fusion, last: hlo.Fusion) -> list[Message] | None:
        """What runs between two fusions of a computation, unless a part of their span is taken."""
        where, span = first.computation, self.span(first, last)
        if any((where.id, n) in self._taken for n in span):
            return None
        inside, schedule = self._graph.instructions(where), self._graph.schedules[where.id]
        return [inside[schedule[n]] for n in span[1:-1]]

    def take(self, first: hlo.Fusion, last: hlo.Fusion) -> None:
        self._taken.update((first.computation.id, n) for n in self.span(first, last))


def join(
    fusions: Sequence[hlo.Fusion], results: Sequence[hlo.Origin], *, replaces_all: bool = False
) -> Joined:
    """One fusion for some of the results of several, each of which may read the earlier ones.

    It replaces all of them or only the last, and has the name and metadata of the first replaced.
    """
    graph, where = fusions[0].graph, fusions[0].computation
    body = _Body(graph, where)
    read = {x for fusion in fusions for x in fusion.sources}
    for fusion in fusions:
        body.inline(fusion, {*results, *read})
    outputs = [body.arrays[x] for x in results]
    shape = proto.Shape(element_type=hlo.TUPLE, tuple_shapes=[x.shape for x in outputs])
    body.proto.root_id = body.add("tuple", shape, outputs).id
    graph.computations[body.proto.id] = body.proto

    parts = tuple(fusions if replaces_all else fusions[-1:])
    loops = all(x.instruction.fusion_kind == "kLoop" for x in fusions)
    instruction = proto.Instruction(
        name=parts[0].instruction.name,
        opcode="fusion",
        fusion_kind="kLoop" if loops else "kInput",
        shape=shape,
        metadata=parts[0].instruction.metadata,
        operand_ids=body.operands,
        called_computation_ids=[body.proto.id],
    )
    return Joined(hlo.Fusion(graph, where, instruction, in_order=True), parts, tuple(results))


class _Body:
    """The joined computation. It takes each array once, under whatever shapes it is read."""

    def __init__(self, graph: hlo.Graph, where: Message) -> None:
        number = max(graph.computations) + 1
        self.proto = proto.Computation(
            name=f"elemwise_joined.{number}", id=number, is_fusion_computation=True
        )
        self.operands: list[int] = []
        self._graph, self._where = graph, where
        self.arrays: dict[hlo.Origin, Message] = {}

    def add(self, opcode: str, shape: Message, operands: Sequence[Message] = ()) -> Message:
        return self._append(proto.Instruction(opcode=opcode, shape=shape), operands)

    def _append(self, instruction: Message, operands: Sequence[Message]) -> Message:
        added = self.proto.instructions.add()
        added.CopyFrom(instruction)
        added.name = f"{self.proto.name}.{len(self.proto.instructions)}"
        # XLA's ids hold the computation's in their upper half.
        added.id = (self.proto.id << 32) + len(self.proto.instructions)
        added.operand_ids[:] = [x.id for x in operands]
        return added

    def inline(self, fusion: hlo.Fusion, wanted: Collection[hlo.Origin]) -> None:
        """Copies the instructions that compute a fusion's `wanted` results."""
        inside, copies = self._graph.instructions(fusion.body), dict[int, Message]()
        root = inside[fusion.body.root_id]
        outputs = root.operand_ids if root.opcode == "tuple" else [root.id]
        results = {x: i for x, i in zip(fusion.origins, outputs, strict=True) if x in wanted}
        needed = hlo.live_ids(list(inside.values()), results.values())
        for inst in (x for x in inside.values() if x.id in needed):
            if inst.opcode == "parameter":
                copies[inst.id] = self._read(fusion.operands[inst.parameter_number])
            else:
                copies[inst.id] = self._append(inst, [copies[i] for i in inst.operand_ids])
        self.arrays |= {origin: copies[i] for origin, i in results.items()}

    def _read(self, operand: Message) -> Message:
        array = self._graph.uncast(self._where, operand)
        origin = hlo.origin(array)
        if origin not in self.arrays:
            self.arrays[origin] = parameter = self.add("parameter", array.shape)
            parameter.parameter_number = len(self.operands)
            self.operands.append(array.id)
        value = self.arrays[origin]
        return (
            value if value.shape == operand.shape else self.add("bitcast", operand.shape, [value])
        )


def applied(graph: hlo.Graph, changes: Sequence[Change]) -> hlo.Graph:
    """The module after changes that do not overlap in the schedule. `graph` is then invalid."""
    replaced = {part.body.id for change in changes for part in change.joined.parts}
    for change in changes:
        _commit(change.joined, change.before, change.after)
    return _rebuilt(graph, [change.joined.fusion for change in changes], replaced)


def _commit(joined: Joined, before: Sequence[Message], after: Sequence[Message]) -> None:
    fusion, graph, where = joined.fusion, joined.fusion.graph, joined.fusion.computation
    inside, schedule = graph.instructions(where), graph.schedules[where.id]
    union, parts = fusion.instruction, [x.instruction for x in joined.parts]
    union.id = max(inside) + 1
    old = {x.id for x in parts}
    own = old | {x.id for x in after}  # the parts, and the views of the first one's results
    awaited = (i for x in parts for i in x.control_predecessor_ids if i not in own)
    union.control_predecessor_ids[:] = dict.fromkeys(awaited)
    inside[union.id] = union
    for x in inside.values():
        if not old.isdisjoint(x.control_predecessor_ids):
            waits = (union.id if i in old else i for i in x.control_predecessor_ids)
            x.control_predecessor_ids[:] = dict.fromkeys(waits)
        if x.opcode == "get-tuple-element" and x.operand_ids[0] in old:
            _point_at(x, joined, hlo.origin(x))
    if any(x.id == where.root_id and x.shape.tuple_shapes for x in parts):
        where.root_id = union.id  # which has the same results
    stand_ins = [x for x in parts if not x.shape.tuple_shapes]
    for x in stand_ins:
        x.CopyFrom(proto.Instruction(name=f"{x.name}.result", id=x.id, shape=x.shape))
        _point_at(x, joined, (x.id, 0))
    start, stop = (list(schedule).index(x.id) for x in (parts[0], parts[-1]))
    schedule[start : stop + 1] = [x.id for x in (*before, union, *stand_ins, *after)]


def _point_at(instruction: Message, joined: Joined, origin: hlo.Origin) -> None:
    """Makes the instruction take a result of the joined fusion, or marks it as dead."""
    instruction.opcode = "get-tuple-element"
    instruction.operand_ids[:] = [joined.fusion.instruction.id]
    instruction.tuple_index = joined.origins.index(origin) if origin in joined.origins else _GONE


def _rebuilt(graph: hlo.Graph, added: Sequence[hlo.Fusion], replaced: set[int]) -> hlo.Graph:
    """The edited module without dead code, with definitions before uses as XLA needs them."""
    edited = {x.computation.id for x in added}
    module = proto.Module()
    module.CopyFrom(graph.module)
    del module.computations[:]
    del module.schedule.sequences[:]
    for computation in graph.module.computations:
        if computation.id in replaced:
            continue
        module.computations.extend(x.body for x in added if x.computation.id == computation.id)
        copy = module.computations.add()
        copy.CopyFrom(computation)
        order = graph.schedules.get(computation.id)
        if computation.id in edited:
            del copy.instructions[:]
            copy.instructions.extend(_used(graph.scheduled(computation), computation.root_id))
            order = [x.id for x in copy.instructions]
        if order is not None:
            module.schedule.sequences.add(key=computation.id).value.instruction_ids.extend(order)
    return hlo.Graph(module.SerializeToString())


def _used(scheduled: Sequence[Message], root: int) -> list[Message]:
    used, kept = {root}, []
    for x in reversed(scheduled):
        if x.id in used or x.opcode not in hlo.VIEWS:
            # XLA checks shapes only after the pass, where a mistake would fail the user's compile.
            if x.tuple_index == _GONE:
                raise RuntimeError(f"{x.name} needs a result that is no longer stored")
            used.update(x.operand_ids, x.control_predecessor_ids)
            kept.append(x)
    return kept[::-1]

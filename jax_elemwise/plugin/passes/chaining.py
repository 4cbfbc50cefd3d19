"""Joins a run of consecutive fusions over arrays of one size into one fusion.

On a CPU, XLA makes no fusion with several results, and stores whatever is costly and read twice. So
an option's price with its Greeks is 25 passes over memory, where one would do.
"""

import math
from collections.abc import Iterator, Sequence

from jax_elemwise.ir import spec
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo import buffers
from jax_elemwise.plugin.hlo.proto import Message
from jax_elemwise.plugin.passes import joining, screening

# A longer kernel would take seconds to compile.
_MOST_INSTRUCTIONS = 2000


def changes(graph: hlo.Graph, criteria: joining.Criteria) -> Iterator[joining.Change]:
    if not criteria.target.chains_fusions:
        return
    finder = _Finder(graph, criteria)
    for run in finder.runs():
        if len(run.parts) > 1 and any(map(criteria.may_swap, run.parts)):
            joined = joining.join(run.parts, _stored(run.parts), replaces_all=True)
            if _takes_no_memory(joined) and criteria.gains([joined.fusion], joined.parts):
                note = f"does the work of {len(run.parts)} of XLA's fusions"
                yield joining.Change(joined, note, *run.between())


class _Run:
    """Fusions that can all run when the first does, and what is scheduled among them."""

    def __init__(self, first: hlo.Fusion) -> None:
        self.parts, self.others = [first], list[Message]()
        self.dependent = {first.instruction.id}
        self._passed = 0

    def add(self, part: hlo.Fusion) -> None:
        self.parts.append(part)
        self.dependent.add(part.instruction.id)
        self._passed = len(self.others)

    def between(self) -> tuple[list[Message], list[Message]]:
        """What is to run before the union, and the views of its results."""
        passed = self.others[: self._passed]
        before = [x for x in passed if x.id not in self.dependent]
        return before, [x for x in passed if x.id in self.dependent]


class _Finder:
    def __init__(self, graph: hlo.Graph, criteria: joining.Criteria) -> None:
        self._graph, self._criteria = graph, criteria
        self._fusions = {x.key: x for x in graph.fusions()}

    def runs(self) -> Iterator[_Run]:
        candidates = joining.candidates(self._graph, self._criteria)
        parts = {x.key: x for x in candidates if _is_elementwise(x)}
        for where in {x.computation.id: x.computation for x in parts.values()}.values():
            run = None
            for x in self._graph.scheduled(where):
                part = parts.get((where.id, x.id))
                if run and not x.control_predecessor_ids:
                    if part and self._extends(run, part):
                        run.add(part)
                        continue
                    if not part and self._may_pass(run, x):
                        run.others.append(x)
                        if not run.dependent.isdisjoint(x.operand_ids):
                            run.dependent.add(x.id)
                        continue
                yield from [run] if run else []
                run = _Run(part) if part else None
            yield from [run] if run else []

    def _extends(self, run: _Run, part: hlo.Fusion) -> bool:
        parts = [*run.parts, part]
        return (
            _points(part) == _points(run.parts[0])
            and sum(len(x.body.instructions) for x in parts) <= _MOST_INSTRUCTIONS
            and len({x for fusion in parts for x in fusion.sizes}) <= spec.MAX_BUFFERS
            and buffers.of(self._graph).may_write_at(part, run.parts[0])
        )

    def _may_pass(self, run: _Run, x: Message) -> bool:
        """Whether it launches nothing, or is a small fusion that can run ahead."""
        small = self._fusions.get((run.parts[0].computation.id, x.id))
        return x.opcode in joining.FREE or (
            small is not None
            and self._criteria.too_small(small.nbytes)
            and run.dependent.isdisjoint(x.operand_ids)
            and buffers.of(self._graph).may_write_at(small, run.parts[0])
        )


def _points(fusion: hlo.Fusion) -> set[int]:
    return {math.prod(shape.dimensions) for _, shape in fusion.results}


def _is_elementwise(fusion: hlo.Fusion) -> bool:
    gathers = any(x.opcode in ("dot", "gather") for x in fusion.body.instructions)
    return not gathers and not screening.site(fusion).reduces and len(_points(fusion)) == 1


def _stored(parts: Sequence[hlo.Fusion]) -> list[hlo.Origin]:
    """The results that something outside the run reads."""
    readers, own = parts[0].graph.readers(parts[0].computation), {x.instruction.id for x in parts}
    return [x for part in parts for x in part.origins if not readers[x] <= own]


def _takes_no_memory(joined: joining.Joined) -> bool:
    """Whether as many bytes are live during one of the parts as during their union."""
    graph, where = joined.fusion.graph, joined.fusion.computation
    readers, place = graph.readers(where), {x.instruction.id: n for n, x in enumerate(joined.parts)}
    inside, end = graph.instructions(where), len(place)

    def last_read(x: hlo.Origin) -> int:
        if inside[x[0]].opcode == "parameter":
            return end
        return max((end if i is None else place.get(i, end) for i in readers[x]), default=0)

    sizes = {x: nbytes for part in joined.parts for x, nbytes in part.sizes.items()}
    lives = [(place.get(x[0], 0), last_read(x), nbytes) for x, nbytes in sizes.items()]
    peak = max(sum(n for born, last, n in lives if born <= t <= last) for t in range(end))
    return sum(sizes[x] for x in (*joined.fusion.sources, *joined.origins)) <= peak

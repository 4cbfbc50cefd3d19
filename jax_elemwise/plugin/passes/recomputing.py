"""Rematerialises a saved array in a fusion that already reads what the array was made from.

Say a forward pass stores `sin(x)`, and the only fusion that reads it also reads `x`. That fusion
can compute the sine again, and the array need not be stored. XLA does so only for formulas that it
takes for cheap, and it prices ours by their portable forms. Nothing moves in the schedule.
"""

from collections.abc import Iterator

from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.passes import joining


def changes(graph: hlo.Graph, criteria: joining.Criteria) -> Iterator[joining.Change]:
    """The rematerialisations that gain. No fusion takes part in two."""
    free = {x.key: x for x in joining.candidates(graph, criteria)}
    for maker in [x for x in free.values() if x.tags and len(x.results) > 1]:
        for saved in maker.origins:
            reader = joining.sole_reader(maker, [saved], free)
            if not reader or maker.key not in free:
                continue
            later = joining.join([maker, reader], reader.origins)
            if not later.fusion.sources <= reader.sources:
                continue
            earlier = joining.join([maker], [x for x in maker.origins if x != saved])
            if criteria.gains([earlier.fusion, later.fusion], [maker, reader]):
                del free[maker.key], free[reader.key]
                yield joining.Change(earlier, f"leaves one result to {reader.instruction.name}")
                yield joining.Change(later, f"recomputes a result of {maker.instruction.name}")

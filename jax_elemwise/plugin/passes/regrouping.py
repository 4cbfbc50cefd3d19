"""Regroups XLA's fusions into better kernels, before the pass decides on each."""

from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.passes import chaining, joining, merging, recomputing

# Each round of merging can double a fusion's parts.
_ROUNDS = (chaining.changes, recomputing.changes, *[merging.changes] * 3)

# By the name of each fusion that is no longer XLA's own, what else it does.
Notes = dict[str, list[str]]


def regrouped(graph: hlo.Graph, criteria: joining.Criteria) -> tuple[hlo.Graph, Notes]:
    """The module after each change that gains. `graph` is then invalid."""
    notes: Notes = {}
    for find in _ROUNDS:
        changes = list(find(graph, criteria))
        for change in changes:
            earlier = [n for x in change.joined.parts for n in notes.pop(x.instruction.name, [])]
            notes[change.joined.fusion.instruction.name] = [*earlier, change.note]
        if changes:
            graph = joining.applied(graph, changes)
        elif find is merging.changes:
            break
    return graph, notes

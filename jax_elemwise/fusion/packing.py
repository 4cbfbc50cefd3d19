"""Shares the results of a function with many arrays among few kernels."""

import math
from typing import Any

from jax.extend import core

from jax_elemwise.ir.jaxprs import shape_of, variables
from jax_elemwise.ir.spec import MAX_BUFFERS

# A kernel may also take a few buffers for sums and keys.
_ROOM = MAX_BUFFERS - 16


def groups(jaxpr: core.Jaxpr) -> list[set[int]]:
    """The positions of the results that each kernel computes.

    Results that read a common array, such as a weight and its two moments in Adam, form a family.
    A family stays in one kernel if it fits, so that the array is read once. Families fill each
    kernel in turn. A scalar, such as the learning rate, does not make results a family.
    """
    if len(jaxpr.invars) + len(jaxpr.outvars) <= MAX_BUFFERS:
        return [set(range(len(jaxpr.outvars)))]
    sources = {x: frozenset([x]) for x in jaxpr.invars}
    nothing: frozenset[Any] = frozenset()
    for eqn in jaxpr.eqns:
        read = nothing.union(*(sources.get(x, nothing) for x in variables(eqn.invars)))
        sources.update(dict.fromkeys(eqn.outvars, read))
    reads = [sources.get(y, nothing) if isinstance(y, core.Var) else nothing for y in jaxpr.outvars]

    def fits(group: set[int]) -> bool:
        return len(group) + len(nothing.union(*(reads[j] for j in group))) <= _ROOM

    families: list[tuple[set[int], set[Any]]] = []
    for j, read in enumerate(reads):
        members, arrays = {j}, {x for x in read if math.prod(shape_of(x)) != 1}
        for relative in [family for family in families if not arrays.isdisjoint(family[1])]:
            families.remove(relative)
            members, arrays = members | relative[0], arrays | relative[1]
        families.append((members, arrays))

    packed: list[set[int]] = []
    for members, _ in families:
        for item in [members] if fits(members) else ({j} for j in sorted(members)):
            if packed and fits(packed[-1] | item):
                packed[-1] |= item
            else:
                packed.append(item)
    return packed

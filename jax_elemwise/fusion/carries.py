"""Lets a fused function in a loop's body overwrite the state that the loop carries.

XLA keeps each carried array in one buffer. Its own fusions update that buffer in place, but a
kernel that did not say it can would cost a copy of the array in every iteration.
"""

import itertools
from collections.abc import Sequence

from jax.extend import core

from jax_elemwise._jax.callers import Place
from jax_elemwise.ir import jaxprs


def aliases(places: Sequence[Place]) -> list[tuple[int, int]]:
    """The pairs of an operand and a result that are one carry before and after an iteration.

    `places` holds the fused call, and then the equations around it from the inside out. Each array
    is followed outward through calls, for as long as it is an input or output of their bodies.
    """
    _, call = places[0]
    # From a position in the fused call to the same array's position in the current equation.
    operands = {i: i for i in range(len(call.invars))}
    results = {j: j for j in range(len(call.outvars))}
    for (body, eqn), (_, caller) in itertools.pairwise(places):
        operands, results = _last_reads(body, eqn, operands), _outputs(body, eqn, results)
        if caller.primitive.name == "while":
            constants = len(body.invars) - len(body.outvars)
            by_carry = {k - constants: i for i, k in operands.items()}
            pairs = ((by_carry[k], j) for j, k in results.items() if k in by_carry)
            return [(i, j) for i, j in pairs if _same_type(call.invars[i], call.outvars[j])]
        if caller.primitive.name not in jaxprs.CALLS or len(caller.invars) != len(body.invars):
            break
    return []


def _last_reads(body: core.Jaxpr, eqn: core.JaxprEqn, operands: dict[int, int]) -> dict[int, int]:
    """Those that are inputs of the body which nothing reads after `eqn`, by their new positions."""
    later = itertools.takewhile(lambda other: other is not eqn, reversed(body.eqns))
    live = set(jaxprs.variables([*body.outvars, *(x for other in later for x in other.invars)]))
    dead = {x: k for k, x in enumerate(body.invars) if x not in live}
    read = ((i, eqn.invars[k]) for i, k in operands.items())
    return {i: dead[x] for i, x in read if isinstance(x, core.Var) and x in dead}


def _outputs(body: core.Jaxpr, eqn: core.JaxprEqn, results: dict[int, int]) -> dict[int, int]:
    """Those that are outputs of the body, by their new positions."""
    outputs = {y: k for k, y in reversed(list(enumerate(body.outvars))) if isinstance(y, core.Var)}
    return {j: outputs[eqn.outvars[k]] for j, k in results.items() if eqn.outvars[k] in outputs}


def _same_type(x: core.Var | core.Literal, y: core.Var) -> bool:
    return x.aval.update(weak_type=False) == y.aval.update(weak_type=False)

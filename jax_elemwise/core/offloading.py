"""Finds the parts of a GPU's program that run on its host, where a kernel would abort the compile.

XLA moves there what `compute_on("device_host")` holds, and whatever reads arrays in host memory.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jax_elemwise._jax import callers, compat

REASON = "it is offloaded to the host, by compute_on or by an operand in host memory"


def is_offloaded(ctx: mlir.LoweringRuleContext, primitive: core.Primitive) -> bool:
    """For the lowering rule of `primitive`.

    JAX lowers a jitted function once, so a call of it on the host counts for its other calls too.
    """
    if compat.lowering_platforms(ctx) == ("cpu",):
        return False
    avals: Sequence[Any] = ctx.avals_in
    if any(x.memory_space is jax.memory.Space.Host for x in avals):
        return True
    places = callers.lowered_equations(primitive)
    return any(id(eqn) in _equations(places[-1][0])[1] for _, eqn in places)


@compat.weak_cache
def _equations(jaxpr: core.Jaxpr) -> tuple[set[int], set[int]]:
    """The ids of all that are in it, at any depth, and of those that run on the host."""
    every, hosted = set[int](), set[int]()
    for eqn in jaxpr.eqns:
        # JAX 0.10 keeps the place in an equation's context, and later versions in a call.
        on_host = "device_host" in (eqn.ctx.compute_type, eqn.params.get("compute_type"))
        bodies = map(_equations, core.jaxprs_in_params(eqn.params))
        for inner, offloaded in (({id(eqn)}, ()), *bodies):
            every.update(inner)
            hosted.update(inner if on_host else offloaded)
    return every, hosted


def in_device_memory(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """JAX would not mix a formula's constants with arrays in host memory. HLO has no such types."""

    def moved(avals: Sequence[Any]) -> list[Any]:
        return [x.update(memory_space=jax.memory.Space.Device) for x in avals]

    return ctx.replace(avals_in=moved(ctx.avals_in), avals_out=moved(ctx.avals_out))

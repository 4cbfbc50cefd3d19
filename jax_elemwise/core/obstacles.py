"""Finds the places in a program where a kernel would make XLA abort the process.

One is the function that a reduction or a scatter applies to scalars. The other is what a GPU's
program offloads: what `compute_on("device_host")` holds, and what reads arrays in host memory.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jax_elemwise._jax import callers, compat
from jax_elemwise.core import backends

OFFLOADED = "it is offloaded to the host, by compute_on or by an operand in host memory"
ON_SCALARS = "it is in the function that a reduction or a scatter applies to each element"


def at(ctx: mlir.LoweringRuleContext, primitive: core.Primitive, backend: backends.Backend) -> str:
    """For the lowering rule of `primitive`, why there can be no kernel here, or else nothing.

    JAX lowers a jitted function once, so an obstacle to one of its calls counts for all of them.
    """
    has_host = compat.lowering_platforms(ctx) != ("cpu",)
    if not has_host and backend not in backends.DEMANDING_KERNELS:
        return ""  # on a CPU, scalars are too small for a kernel anyway
    avals: Sequence[Any] = ctx.avals_in
    if has_host and any(x.memory_space is jax.memory.Space.Host for x in avals):
        return OFFLOADED
    places = callers.lowered_equations(primitive)
    found = (_obstacles(places[-1][0], has_host).get(id(eqn)) for _, eqn in places)
    return next(filter(None, found), "")


@compat.weak_cache
def _obstacles(jaxpr: core.Jaxpr, has_host: bool) -> dict[int, str]:
    """By id, that of each equation in it, at any depth."""
    found: dict[int, str] = {}
    for eqn in jaxpr.eqns:
        # JAX 0.10 keeps the place in an equation's context, and later versions in a call.
        places = getattr(eqn.ctx, "compute_type", None), eqn.params.get("compute_type")
        own = found[id(eqn)] = OFFLOADED if has_host and "device_host" in places else ""
        if eqn.primitive.name.startswith(("reduce", "scatter")):
            own = own or ON_SCALARS
        for body in core.jaxprs_in_params(eqn.params):
            for i, inner in _obstacles(body, has_host).items():
                found[i] = found.get(i) or own or inner
    return found


def in_device_memory(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """JAX would not mix a formula's constants with arrays in host memory. HLO has no such types."""

    def moved(avals: Sequence[Any]) -> list[Any]:
        return [x.update(memory_space=jax.memory.Space.Device) for x in avals]

    return ctx.replace(avals_in=moved(ctx.avals_in), avals_out=moved(ctx.avals_out))

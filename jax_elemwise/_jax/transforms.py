"""Differentiates and batches a jaxpr. JAX's own functions for that are private."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import batching

from jax_elemwise._jax import compat


def tangent_jaxpr(
    closed: core.ClosedJaxpr, perturbed: Sequence[bool]
) -> tuple[core.ClosedJaxpr, list[bool]]:
    """The map from the inputs and the perturbed ones' tangents to the outputs' nonzero tangents.

    The list says which outputs those are.
    """
    count = len(perturbed)

    def tangents(*arrays: Array) -> list[Array]:
        def of_perturbed(*varied: Array) -> list[Array]:
            given = iter(varied)
            inputs = (next(given) if flag else x for x, flag in zip(arrays, perturbed))
            return core.jaxpr_as_fun(closed)(*inputs)

        return jax.jvp(of_perturbed, (*itertools.compress(arrays, perturbed),), arrays[count:])[1]

    avals = [aval.to_tangent_aval() for aval in itertools.compress(closed.in_avals, perturbed)]
    traced = jax.make_jaxpr(tangents)(*closed.in_avals, *avals)
    # `jvp` fills in each zero tangent with a constant, which depends on no input's tangent.
    reached = set(traced.jaxpr.invars[count:])

    def is_reached(atom: Any) -> bool:
        return isinstance(atom, core.Var) and atom in reached

    for eqn in traced.jaxpr.eqns:
        if any(map(is_reached, eqn.invars)):
            reached.update(eqn.outvars)
    nonzero = list(map(is_reached, traced.jaxpr.outvars))
    return compat.prune_jaxpr(traced, nonzero, keep_inputs=True)[0], nonzero


# Hands `receive` its operands as they are outside `vmap`, with their batch axes. `vmap` itself
# would move every result's batch axis to the front, and broadcast those that have none.
_unbatch_p = core.Primitive("unbatch")
_unbatch_p.multiple_results = True


def _unbatch(_: Any, values: Sequence[Array], axes: Sequence[Any], *, receive: Any) -> Any:
    receive(list(values), list(axes))
    return [], []


batching.fancy_primitive_batchers[_unbatch_p] = _unbatch


def batched_jaxpr(
    closed: core.ClosedJaxpr, axis: Any, operands: Sequence[Array], axes: Sequence[int | None]
) -> tuple[core.ClosedJaxpr, list[int | None]]:
    """The jaxpr for the arguments of a batching rule, and the batch axis of each result."""
    found: list[Any] = []

    def row(*arrays: Array) -> None:
        results = core.jaxpr_as_fun(closed)(*arrays)
        _unbatch_p.bind(*results, receive=lambda *both: found.extend(both))

    def batched(*arrays: Array) -> list[Array]:
        names = dict(axis_name=axis.name, spmd_axis_name=axis.spmd_name)
        jax.vmap(row, tuple(axes), axis_size=axis.size, **names)(*arrays)
        return found[0]

    return jax.make_jaxpr(batched)(*map(jax.typeof, operands)), found[1]

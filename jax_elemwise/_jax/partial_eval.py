"""Partial evaluation of a primitive that calls a jaxpr.

By default, one unknown operand makes every result unknown. A JVP rule that gets its value and its
tangent from one call could then not be linearized. Here the call splits in two, and the unknown
part recomputes what it needs, so that the operands are the only residuals.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import ad_checkpoint
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jax_elemwise._jax import compat
from jax_elemwise._jax.transforms import interleave, unflagged

Params = dict[str, Any]
# Gives a call's parameters another jaxpr, for some of its results.
WithJaxpr = Callable[[Params, core.ClosedJaxpr], Params]

_known_jaxpr = compat.weak_cache(compat.known_jaxpr)


def register(primitive: core.Primitive, with_jaxpr: WithJaxpr) -> None:
    """The primitive has the parameter `jaxpr`, and no effects."""
    pe.custom_partial_eval_rules[primitive] = functools.partial(_traced, primitive, with_jaxpr)
    pe.partial_eval_jaxpr_custom_rules[primitive] = functools.partial(_checkpointed, with_jaxpr)


def _known_part(
    closed: core.ClosedJaxpr, unknown: tuple[bool, ...]
) -> tuple[core.ClosedJaxpr, list[bool]]:
    """The jaxpr from the known operands to the known results, and which results are unknown."""
    count = len(closed.out_avals)
    if not any(unknown):
        return closed, [False] * count
    if count == 1 or all(unknown):
        return closed, [True] * count
    return _known_jaxpr(closed, unknown)


@compat.weak_cache
def _unknown_part(closed: core.ClosedJaxpr, results: tuple[bool, ...]) -> core.ClosedJaxpr:
    return compat.prune_jaxpr(closed, results, keep_inputs=True)[0]


def _traced(
    primitive: core.Primitive, with_jaxpr: WithJaxpr, trace: Any, *tracers: Any, **params: Any
) -> Any:
    unknown = tuple(not x.is_known() for x in tracers)
    known, results = _known_part(params["jaxpr"], unknown)
    if all(results) or not any(unknown):
        return trace.default_process_primitive(primitive, tracers, params)

    def call(jaxpr: core.ClosedJaxpr, operands: Sequence[Any]) -> Any:
        if not jaxpr.out_avals:
            return []
        return trace.default_process_primitive(primitive, operands, with_jaxpr(params, jaxpr))

    now = call(known, unflagged(unknown, tracers))
    return interleave(results, call(_unknown_part(params["jaxpr"], tuple(results)), tracers), now)


def _checkpointed(
    with_jaxpr: WithJaxpr,
    policy: Callable[..., Any],
    unknown: Sequence[bool],
    available: Sequence[bool],
    eqn: core.JaxprEqn,
) -> tuple[core.JaxprEqn | None, core.JaxprEqn | None, list[bool], list[bool], list[core.Var]]:
    """The rule under `jax.checkpoint`, where the later pass has the `available` operands already.

    It gives the equation of each pass, which results are unknown and which available, and the
    operands to save.
    """
    known, results = _known_part(eqn.params["jaxpr"], tuple(unknown))
    count = len(results)
    first: core.JaxprEqn | None = eqn
    if all(results):
        first = None
    elif any(unknown):
        invars, outvars = unflagged(unknown, eqn.invars), unflagged(results, eqn.outvars)
        first = eqn.replace(invars=invars, outvars=outvars, params=with_jaxpr(eqn.params, known))
    else:
        choice = policy(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params)
        if choice and choice is not ad_checkpoint.Recompute:
            return eqn, None, results, [False] * count, []
    saved = [x for x in unflagged(available, eqn.invars) if isinstance(x, core.Var)]
    return first, eqn, results, [True] * count, saved

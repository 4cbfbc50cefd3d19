"""Tells whether XLA could fuse a call of a fused function with the code around it.

A kernel is opaque to XLA. In `y + h * f(y)`, a kernel for `f` would store its result for another to
read, where `jit` of a plain `f` makes one pass.
"""

from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.fusion import precision
from jax_elemwise.ir import jaxprs
from jax_elemwise.ir.jaxprs import variables

# An array with at most this share of the largest one's elements costs little to store.
_SMALL_SHARE = 1 / 8
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod")


def could_share_a_pass(jaxpr: core.Jaxpr, call: core.JaxprEqn) -> bool:
    """Whether XLA could save a pass over a large array by fusing the call with a neighbour.

    The neighbour may compute an operand, read a result, or read one of the same operands.
    """
    if _sums_narrow_floats(call):  # XLA may store the terms in float32, at twice their size
        return False
    links = _links(jaxpr)
    arrays = [*variables(call.invars), *call.outvars]
    least = _SMALL_SHARE * max(map(jaxprs.size_of, arrays))
    operands = [links.source(x) for x in variables(call.invars) if jaxprs.size_of(x) > least]
    results = [y for y in call.outvars if jaxprs.size_of(y) > least]
    makers = (links.makers[x] for x in operands if x in links.makers)
    if any(map(_is_fusible, makers)):
        return True
    readers = (eqn for y in results for eqn in links.readers(y))
    if any(_is_fusible(eqn) or eqn.primitive.name in _REDUCTIONS for eqn in readers):
        return True
    siblings = (eqn for x in operands for eqn in links.readers(x) if eqn is not call)
    return any(_is_fusible(eqn) and _are_independent(jaxpr, eqn, call) for eqn in siblings)


def repeats_narrow_work(jaxpr: core.Jaxpr, call: core.JaxprEqn) -> bool:
    """Whether an earlier call reads one of its narrow operands, as the forward pass does.

    XLA would find what the two both compute, and may store it in float32, at twice `jit`'s size.
    """
    links = _links(jaxpr)

    def first_call(x: Any) -> core.JaxprEqn:
        readers = links.readers(links.source(x))
        return next((eqn for eqn in readers if eqn.primitive is call.primitive), call)

    narrow = (x for x in variables(call.invars) if precision.is_narrow(x.aval.dtype))
    return any(first_call(x) is not call for x in narrow)


def _sums_narrow_floats(call: core.JaxprEqn) -> bool:
    def sums(eqn: core.JaxprEqn) -> bool:
        bodies = core.jaxprs_in_params(eqn.params)
        return jaxprs.is_sum(eqn) or any(any(map(sums, body.eqns)) for body in bodies)

    return any(precision.is_narrow(x.aval.dtype) for x in variables(call.invars)) and sums(call)


class _Links:
    """The equations that produce and read each variable, ignoring reshapes and dead code."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.makers = {y: eqn for eqn in jaxpr.eqns for y in eqn.outvars}
        self._readers = jaxprs.readers(jaxprs.needed(jaxpr, (), jaxpr.outvars))

    def source(self, x: Any) -> Any:
        while x in self.makers and jaxprs.is_reshape(maker := self.makers[x]):
            if not variables(maker.invars[:1]):
                break
            x = maker.invars[0]
        return x

    def readers(self, x: Any) -> Iterator[core.JaxprEqn]:
        for eqn in self._readers[x]:
            yield from self.readers(eqn.outvars[0]) if jaxprs.is_reshape(eqn) else [eqn]


_links = compat.weak_cache(_Links)


def _is_fusible(eqn: core.JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name in jaxprs.CALLS:
        return name == "fused" or all(map(_is_fusible, jaxprs.body_of(eqn).eqns))
    return name in jaxprs.ELEMENTWISE or name in jaxprs.VIEWS or jaxprs.is_reshape(eqn)


def _are_independent(jaxpr: core.Jaxpr, a: core.JaxprEqn, b: core.JaxprEqn) -> bool:
    """Whether neither depends on the other, so that one loop could compute both."""
    return not any(
        eqn is first
        for first, second in ((a, b), (b, a))
        for eqn in jaxprs.needed(jaxpr, (), second.invars)
    )

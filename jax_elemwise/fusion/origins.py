"""Remembers which function a fused call came from, and how that was written."""

import collections
import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, NewType, ParamSpec, TypeVar

import jax
from jax import Array
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.ir import jaxprs

P = ParamSpec("P")
T = TypeVar("T")
# Gives another jaxpr, and whatever else its caller needs to match up the operands and results.
Transformation = Callable[Concatenate[core.ClosedJaxpr, P], tuple[core.ClosedJaxpr, T]]

# One traced function or region, whose calls and derivatives all round alike. It is only a number,
# because JAX's caches keep a primitive's parameters alive.
Origin = NewType("Origin", int)

# Flattening removes these without changing what is computed.
_DISSOLVED = {"convert_element_type", *jaxprs.PLAIN_CALLS} - {"fused"}

_numbers = itertools.count(1)
_written: weakref.WeakKeyDictionary[core.ClosedJaxpr, Any] = weakref.WeakKeyDictionary()


def new() -> Origin:
    return Origin(next(_numbers))


def remember(body: core.ClosedJaxpr, traced: core.ClosedJaxpr) -> None:
    """`traced` was flattened and rewritten to give `body`, which takes its constants first."""
    jaxpr = traced.jaxpr
    invars: list[Any] = [*jaxpr.constvars, *jaxpr.invars]
    # A rewrite has built in the indices that it knew, so pruning may drop their operands.
    used = compat.prune_jaxpr(body, [True] * len(body.out_avals))[1] if traced.consts else ()
    built_in = {}
    for i, value in enumerate(traced.consts):
        if not used[i] and jaxprs.is_known(value):
            built_in[invars[i]], invars[i] = value, object()
    parts = {"invars": invars, "outvars": jaxpr.outvars, "eqns": jaxpr.eqns}
    _written[body] = types.SimpleNamespace(
        constvars=[*built_in], consts=[*built_in.values()], **parts
    )


def as_written(body: core.ClosedJaxpr) -> Any:
    """A call's jaxpr as `jit` would have it."""
    return _written.get(body, body)


def evaluate(body: core.ClosedJaxpr, *operands: Array) -> list[Array]:
    """A call's results with `jit`'s operations and roundings."""
    bind = jaxprs.bind_in_context
    return jaxprs.interpret(as_written(body), operands, bind, jaxprs.typed, calls=())


def carried(transform: Transformation[P, T]) -> Transformation[P, T]:
    """`transform`, which also transforms a body as it was written if a rewrite has changed that."""

    def both(body: core.ClosedJaxpr, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        derived, signature = transform(body, *args, **kwargs)
        if not _is_rewritten(body):
            return derived, signature
        # Some rewrites have a derivative where JAX has none, as for a product at repeated indices.
        with contextlib.suppress(NotImplementedError):
            source = jax.make_jaxpr(functools.partial(evaluate, body))(*body.in_avals)
            written, same = transform(source, *args, **kwargs)
            if same == signature:
                _written[derived] = written
        return derived, signature

    return both


def _is_rewritten(body: core.ClosedJaxpr) -> bool:
    """A transformation can make a rewrite look like its source, so a derived body always is."""
    if body not in _written or isinstance(_written[body], core.ClosedJaxpr):
        return body in _written
    return not (_primitives(_written[body]) - _primitives(body)).keys() <= _DISSOLVED


def _primitives(jaxpr: Any) -> collections.Counter[str]:
    return collections.Counter(eqn.primitive.name for eqn in jaxprs.nested_equations(jaxpr))

"""How eager calls find their compiled code, without keeping a user's function alive.

As with `jax.jit`, a trace lives as long as the function that it came from. Compiled code is found
by what a trace computes, so a function that is traced again, or an equal new one, compiles nothing.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.core import lowering
from jax_elemwise.ir.program import Program

# How many compiled programs outlive their traces, for functions that are made anew for each call.
_RECENT = 64

_compiled: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_keep_alive = functools.lru_cache(maxsize=_RECENT)(lambda compiled: None)


def run(
    primitive: core.Primitive, name: str, body: str, operands: Any, params: dict[str, Any]
) -> list[jax.Array]:
    """Binds the primitive in a program of its own. The parameter `body` is a jaxpr or a program."""
    others = tuple(item for item in params.items() if item[0] != body)
    with jax.disable_jit(False):
        return _jitted(params[body], primitive, name, body, others)(*operands)


@compat.weak_cache
def _jitted(code: Any, primitive: core.Primitive, name: str, body: str, others: Any) -> Any:
    key = (primitive, _fingerprint(code), others)
    if (compiled := _compiled.get(key)) is None:
        # A copy, since an entry that held its own weak key would never be dropped.
        params = {body: _copied(code), **dict(others)}
        call = compat.as_primitive(lambda *operands: primitive.bind(*operands, **params), name)
        compiled = _compiled[key] = jax.jit(lowering.entry_point(call))
    _keep_alive(compiled)
    return compiled


def _copied(code: Any) -> Any:
    if isinstance(code, Program):
        return Program(code.name, code.jaxpr, code.reference)
    return core.ClosedJaxpr(code.jaxpr.replace(), code.consts)


def _fingerprint(x: Any) -> Hashable:
    """Equal for code that computes the same values. Derivative rules play no part in a run."""
    if isinstance(x, Program):
        return x.name, x.basic_block(), tuple(x.outputs)
    if not isinstance(x, core.ClosedJaxpr | core.Jaxpr):
        return exact_key(x)
    jaxpr, consts = getattr(x, "jaxpr", x), getattr(x, "consts", ())
    if consts:
        return object()
    numbers: dict[Any, int] = {}

    def atom(v: Any) -> Hashable:
        if isinstance(v, core.Literal):
            return np.asarray(v.val).tobytes(), v.aval
        return numbers.setdefault(v, len(numbers)), v.aval

    def equation(eqn: core.JaxprEqn) -> Hashable:
        params = eqn.params
        if "call_jaxpr" in params:  # the other parameters are derivative rules
            params = {"call_jaxpr": params["call_jaxpr"]}
        described = tuple((key, _fingerprint(value)) for key, value in params.items())
        return eqn.primitive, described, eqn.ctx, *map(atom, (*eqn.invars, *eqn.outvars))

    return (*map(atom, jaxpr.invars), *map(equation, jaxpr.eqns), *map(atom, jaxpr.outvars))


def exact_key(value: Any) -> Any:
    """Tells apart static values that Python calls equal, such as 0.0 and -0.0, or 1 and True."""
    if isinstance(value, tuple):
        return type(value), *map(exact_key, value)
    if isinstance(value, int | float | complex | np.generic):
        return type(value), repr(value)
    return value


def jit_with_own_traces(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` with a static first argument, and traces of its own that share compiled code."""
    owned = functools.partial(function)

    def call(static: Hashable, *args: Any) -> Any:
        if jax.config.jax_disable_jit:
            return function(static, *args)
        arrays, structure = jax.tree.flatten(args)
        closed, results = _traced(owned, static, structure, tuple(map(jax.typeof, arrays)))
        return jax.tree.unflatten(results, compat.evaluate(closed, arrays))

    return call


@compat.weak_cache
def _traced(function: Any, static: Hashable, structure: Any, avals: Any) -> tuple[Any, Any]:
    trace = jax.make_jaxpr(functools.partial(function, static), return_shape=True)
    closed, shapes = trace(*jax.tree.unflatten(structure, avals))
    return closed, jax.tree.structure(shapes)

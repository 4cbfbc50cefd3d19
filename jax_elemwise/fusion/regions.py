"""Divides a flattened jaxpr into regions that a kernel can hold, and XLA's operations between them.

Each equation joins the first region that needs it. For `gelu(sort(x * y)) + y`, the regions are
`x * y`, and `gelu(s) + y` of the sorted array `s`.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jax_elemwise.analysis import rows
from jax_elemwise.fusion import fusibility, inlining
from jax_elemwise.ir import jaxprs
from jax_elemwise.ir.jaxprs import needed, variables

# Prefixes of the primitives into whose loops XLA fuses the code that computes their operands. A
# kernel for that code would add a store and a load.
_ABSORBING: tuple[str, ...]
_ABSORBING = ("reduce", "arg", "gather", "name", "sharding_constraint", "dim_as_value")
_ABSORBING += tuple(name for name in jaxprs.CALLS if name != "fused")  # which XLA inlines
_MOVES = {*jaxprs.VIEWS, "convert_element_type", "scatter"}
_PRODUCTS = ("dot_general", "conv_general_dilated")
# XLA folds these into a matrix product.
_EPILOGUE = {"add", "sub", "subtract", "mul", "multiply", "div", "max", "maximum", "relu"}
_EPILOGUE |= {"add_relu", "gelu_tanh", "dot_general"}  # the last is an outer product


@dataclasses.dataclass(frozen=True)
class Region:
    """The equations that compute `results` from `operands`."""

    eqns: Sequence[core.JaxprEqn]
    operands: Sequence[Any]
    results: Sequence[Any]

    def jaxpr(self) -> core.ClosedJaxpr:
        def body(*arrays: Any) -> list[Any]:
            values = dict(zip(self.operands, arrays, strict=True))
            jaxprs.run(self.eqns, values)
            return [values[y] for y in self.results]

        return jax.make_jaxpr(body)(*(x.aval for x in self.operands))


def outsiders(jaxpr: core.Jaxpr, with_rows: bool) -> list[core.JaxprEqn]:
    """The equations that no kernel can hold.

    A kernel holds a closing sum of floats: one that is followed only by elementwise operations on
    arrays no larger than the sum, as in `sqrt(x.sum(0))` but not in `x / x.sum(0)`. A kernel
    `with_rows` also holds the reductions in `rows.reductions`.
    """
    # The size of the largest array computed from each variable. It is infinite if the variable
    # feeds an equation that no sum may precede.
    reach: dict[Any, float] = collections.defaultdict(int)
    found, held = [], set(map(id, rows.reductions(jaxpr) if with_rows else ()))
    for eqn in reversed(jaxpr.eqns):
        size = max((reach[y] for y in eqn.outvars), default=0)
        if fusibility.has_reduction_marks(eqn):
            size = math.inf
            found.append(eqn)
        elif id(eqn) in held or (held and _reduces_only_rows(eqn)):
            size = math.inf
        elif _is_float_sum(eqn) and size <= _size(eqn.outvars[0]) < math.inf:
            size = _size(eqn.outvars[0])
        elif inlining.is_fusible(eqn):
            size = max(size, *map(_size, eqn.outvars))
        else:
            size = math.inf
            found.append(eqn)
        for x in variables(eqn.invars):
            reach[x] = max(reach[x], size)
    return found[::-1]


def _reduces_only_rows(eqn: core.JaxprEqn) -> bool:
    """Whether it calls a function with a derivative rule, which a kernel with rows can hold."""
    if eqn.primitive.name != "custom_jvp_call" or inlining.is_fusible(eqn):
        return False
    body = inlining.flattened(jaxprs.body_of(eqn)).jaxpr
    held = set(map(id, rows.reductions(body)))
    return all(id(x) in held or inlining.is_fusible(x) or _reduces_only_rows(x) for x in body.eqns)


def _is_float_sum(eqn: core.JaxprEqn) -> bool:
    return jaxprs.is_sum(eqn) and jnp.issubdtype(jaxprs.dtype_of(eqn.invars[0]), jnp.floating)


def _size(atom: Any) -> float:
    return jaxprs.size_of(atom, symbolic=math.inf)


def divide(jaxpr: core.Jaxpr, with_rows: bool) -> Iterator[Region | core.JaxprEqn]:
    """Regions and bare equations in an order that computes the jaxpr."""
    others, known = outsiders(jaxpr, with_rows), {*jaxpr.invars, *jaxpr.constvars}
    makers = {y: eqn for eqn in others for y in eqn.outvars}
    readers, outputs = jaxprs.readers(jaxpr.eqns), set(variables(jaxpr.outvars))

    for consumer in (*others, None):
        wanted = variables(consumer.invars if consumer else jaxpr.outvars)
        eqns = needed(jaxpr, known, wanted)
        made = {y: eqn for eqn in eqns for y in eqn.outvars}
        operands = [*dict.fromkeys(x for e in eqns for x in variables(e.invars) if x not in made)]
        if _is_left_to_xla(eqns, [makers[x] for x in operands if x in makers], consumer):
            yield from eqns
            # Views stay unknown, so that a later region repeats them and XLA need not store them.
            known.update(y for y, eqn in made.items() if y in wanted or not _is_free(eqn))
        else:
            # `later` collects the variables that something after this region reads.
            inside, later = set(map(id, eqns)), set()
            for eqn in reversed(eqns):
                for y in eqn.outvars:
                    if y in outputs or any(id(each) not in inside for each in readers[y]):
                        later.add(y)
                # A later region repeats a view, and so reads the view's operand.
                if _is_free(eqn) and any(y in later and y not in wanted for y in eqn.outvars):
                    later.update(variables(eqn.invars))
            kept = (y for y, eqn in made.items() if y in later and not _is_free(eqn))
            results = [*dict.fromkeys([*(y for y in wanted if y in made), *kept])]
            yield Region(eqns, operands, results)
            known.update(results)
        if consumer:
            yield consumer
            known.update(consumer.outvars)


def _name(eqn: core.JaxprEqn) -> str:
    """The name of our op, of a function with a derivative rule, or else of the primitive."""
    if eqn.primitive.name == "custom_jvp_call":
        return str(jaxprs.body_of(eqn).jaxpr.debug_info.func_name)
    return str(eqn.params.get("program", eqn.primitive))


def _is_free(eqn: core.JaxprEqn) -> bool:
    """Whether it does no arithmetic that would be worth a kernel."""
    return not _arithmetic([eqn])


def _arithmetic(eqns: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """Those that do not just move data, here or in the calls that enclose a rewrite."""
    found = []
    for eqn in eqns:
        if eqn.primitive.name in ("jit", "fused"):
            found += _arithmetic(jaxprs.body_of(eqn).eqns)
        elif _name(eqn) not in _MOVES and not jaxprs.is_reshape(eqn):
            found.append(eqn)
    return found


def _is_left_to_xla(
    eqns: Sequence[core.JaxprEqn], sources: Sequence[core.JaxprEqn], consumer: core.JaxprEqn | None
) -> bool:
    """Whether XLA may fuse the equations with what gives their operands or takes their results.

    They are then bound as under `jit`, and the pass decides on the finished fusion.
    """
    if consumer and consumer.primitive.name.startswith(_ABSORBING):
        return True
    # XLA keeps a row's reduction in one kernel with what follows it.
    if any(x.primitive.name.startswith(_ABSORBING) and _size(x.outvars[0]) > 1 for x in sources):
        return True
    arithmetic = _arithmetic(eqns)
    if any(x and x.primitive.name in _PRODUCTS for x in (*sources, consumer)):
        return all(_name(eqn) in _EPILOGUE for eqn in arithmetic)
    return all(_size(x) <= 1 for eqn in arithmetic for x in eqn.invars)

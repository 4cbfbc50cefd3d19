"""Flattens a traced function: inlines its calls, and applies the rewrites."""

import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core, source_info_util

from jax_elemwise._jax import compat
from jax_elemwise.core import primitive
from jax_elemwise.fusion import folding, fusibility, precision, rewrites
from jax_elemwise.fusion.rewrites import Operand, Rule
from jax_elemwise.ir import intrinsics, jaxprs, program

# Inlining these changes nothing, whatever they hold.
_TRANSPARENT = ("jit", "closed_call", "eval_jaxpr", "fused")


def flattened(closed: core.ClosedJaxpr, *, for_regions: bool = False) -> core.ClosedJaxpr:
    """The jaxpr with its calls inlined, and with its constants as its first operands.

    A call remains if it has a custom derivative, constrains a sharding, or is a `checkpoint` of
    code that XLA will run. `for_regions` is for a function that will be divided: it also keeps the
    calls of fused functions. Since XLA may run them, it leaves casts as they were written, and only
    encloses what it would rewrite in a call of its own.
    """
    count = len(closed.consts)

    def body(*arrays: Array) -> list[Array]:
        consts = [Operand(x, _constant(c, None).known) for x, c in zip(arrays, closed.consts)]
        opened = types.SimpleNamespace(jaxpr=closed.jaxpr, consts=consts)
        return _Inliner(rewrites.EARLY, for_regions).run(opened, arrays[count:])

    return jax.make_jaxpr(body)(*(x.aval for x in closed.jaxpr.constvars), *closed.in_avals)


def for_kernel(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The jaxpr, which has no calls, with every rewrite applied."""
    if not any(eqn.primitive.name in rewrites.LATE for eqn in closed.eqns):
        return closed
    return jax.make_jaxpr(lambda *xs: _Inliner(rewrites.LATE).run(closed, xs))(*closed.in_avals)


def is_fusible(eqn: core.JaxprEqn) -> bool:
    """Whether a kernel can hold an equation of a flattened jaxpr, and its derivative."""
    name = eqn.primitive.name
    if name == "fused" or has_side_effects(eqn) or fusibility.has_reduction_marks(eqn):
        return False
    if name in jaxprs.CALLS:
        rules_fit = name != "custom_vjp_call" or _has_fusible_backward_pass(eqn)
        return _has_fusible_body(eqn) and rules_fit
    return fusibility.is_allowed(eqn) or rewrites.is_default_draw(eqn)


def has_side_effects(code: core.JaxprEqn | core.ClosedJaxpr) -> bool:
    """JAX counts the use of a named axis as an effect too."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in code.effects)


def _has_fusible_body(eqn: core.JaxprEqn) -> bool:
    return _is_all_fusible(jaxprs.body_of(eqn))


@compat.weak_cache
def _is_all_fusible(body: Any) -> bool:
    closed = body if isinstance(body, core.ClosedJaxpr) else core.ClosedJaxpr(body, ())
    return all(map(is_fusible, closed.eqns)) or all(map(is_fusible, flattened(closed).eqns))


def _has_fusible_backward_pass(eqn: core.JaxprEqn) -> bool:
    plain = jaxprs.bind_in_context

    def both_passes(*arrays: Array) -> Any:
        skipped = eqn.params["num_consts"]
        results, pullback = jax.vjp(
            lambda *xs: plain(eqn, [*arrays[:skipped], *xs]), *arrays[skipped:]
        )
        return pullback(results)

    avals = [x.aval for x in eqn.invars]
    try:
        traced = jax.make_jaxpr(both_passes)(*avals)
    except Exception:  # the user's rules may raise anything, and will again if they are needed
        return False
    # The forward rule often calls the function itself, so no further rules are followed.
    return _is_all_fusible(jax.make_jaxpr(lambda *xs: jaxprs.interpret(traced, xs, plain))(*avals))


class _Inliner:
    def __init__(self, rules: Mapping[str, Rule], for_regions: bool = False) -> None:
        self._rules, self._for_regions = rules, for_regions
        self._casts: dict[int, Any] = {}

    def run(self, closed: Any, arrays: Sequence[Any]) -> list[Array]:
        return [y.array for y in self._inline(closed, [*map(Operand, arrays)], None)]

    def _inline(
        self, closed: Any, operands: Sequence[Operand], caller: core.JaxprEqn | None
    ) -> list[Operand]:
        """`caller` is the user's call of the JAX function, if any, whose body this is."""
        apply = functools.partial(self._apply, caller=caller)
        return jaxprs.interpret(closed, operands, apply, _constant, calls=())

    def _apply(
        self, eqn: core.JaxprEqn, operands: list[Operand], caller: core.JaxprEqn | None
    ) -> Sequence[Operand]:
        name = eqn.primitive.name
        if name == "fused" and self._for_regions and eqn.params["kind"] != "op":
            return [*map(Operand, jaxprs.bind_in_context(eqn, [x.array for x in operands]))]
        if self._for_regions and (enclosed := _enclosed(eqn, operands)) is not None:
            return [*map(Operand, enclosed)]
        if name in jaxprs.PLAIN_CALLS and (_is_transparent(eqn) or _has_fusible_body(eqn)):
            outermost = caller or (eqn if fusibility.calls_jax(eqn) else None)
            is_draw = fusibility.calls_jax(eqn, "random")
            body = rewrites.bernoulli_by_bits(eqn, operands) if is_draw else None
            return self._inline(body or jaxprs.body_of(eqn), operands, outermost)
        function = caller.params.get("name") if caller else None
        rule: Rule | None
        rule = rewrites.horner_steps if (function, name) == ("polyval", "scan") else None
        # JAX caches the traces of its own functions, so their equations carry the source line of
        # the first call ever made. Errors should cite this call.
        cited = eqn.replace(source_info=caller.source_info) if caller else eqn
        with eqn.ctx.manager, source_info_util.user_context(cited.source_info.traceback):
            if (rule := rule or self._rules.get(name)) and (y := rule(eqn, operands)) is not None:
                wanted: Any = eqn.outvars[0].aval
                return [Operand(compat.convert(y, wanted.dtype, wanted.weak_type))]
            with fusibility.inside(function):
                results = self._bind(cited, [x.array for x in operands])
            if caller and jaxprs.is_elementwise(eqn) and fusibility.calls_jax(caller, "random"):
                results = [*map(_rounded, results)]
        sources = [x.known for x in operands if x.known]
        if name in folding.RULES and len(sources) == len(operands):
            known = functools.cache(lambda: folding.folded(eqn, *(value() for value in sources)))
            return [Operand(results[0], known)]
        return [*map(Operand, results)]

    def _bind(self, eqn: core.JaxprEqn, arrays: list[Any]) -> list[Any]:
        if eqn.primitive.name == "concatenate":  # keeps its empty parts, and so JAX's derivative
            return [eqn.primitive.bind(*arrays, **eqn.params)]
        if self._for_regions or eqn.primitive is not core.primitives.convert_element_type_p:
            return jaxprs.bind(eqn, arrays)
        if (
            self._rules is rewrites.EARLY
            and _is_promotion(eqn)
            and id(arrays[0]) not in self._casts
        ):
            return primitive.bind(_promotion(arrays[0].dtype), *arrays)
        (result,) = jaxprs.bind(eqn, arrays)
        self._casts[id(result)] = result
        return [result]


def _enclosed(eqn: core.JaxprEqn, operands: Sequence[Operand]) -> list[Array] | None:
    """Binds it in a call that a kernel can hold, if that takes a rewrite or a nested op's body."""
    name, arrays = eqn.primitive.name, [x.array for x in operands]
    is_polyval = name == "jit" and eqn.params["name"] == "polyval"
    if not (is_polyval or name == "fused" or name in rewrites.EARLY):
        return None
    indices = operands[1].known if name.startswith("scatter") else None

    @jax.jit
    def enclosed(*xs: Array) -> list[Array]:
        return jaxprs.bind_in_context(eqn, [xs[0], indices(), xs[2]] if indices else xs)

    with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
        if not _is_all_fusible(jax.make_jaxpr(enclosed)(*arrays)):
            return None
        return enclosed(*arrays)


def _constant(value: Any, aval: Any) -> Operand:
    if isinstance(value, Operand):
        return value
    return Operand(value, (lambda: value) if jaxprs.is_known(value) else None)


def _is_transparent(eqn: core.JaxprEqn) -> bool:
    placements = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    constrains = any(isinstance(x, jax.sharding.Sharding) for x in placements)
    return eqn.primitive.name in _TRANSPARENT and not constrains


def _rounded(x: Array) -> Array:
    """Rounds a step of `jax.random` to its dtype, so that a narrow draw has JAX's own bits."""
    if not precision.is_narrow(x.dtype):
        return x
    return compat.convert(compat.convert(x, np.float32), x.dtype, jax.typeof(x).weak_type)


def _is_promotion(eqn: core.JaxprEqn) -> bool:
    source: Any = eqn.invars[0]
    wanted = (eqn.params["new_dtype"], eqn.params["weak_type"], eqn.params["sharding"])
    is_narrow = isinstance(source, core.Var) and precision.is_narrow(source.aval.dtype)  # type: ignore[attr-defined]
    return is_narrow and wanted == (np.float32, False, None)


@functools.cache
def _promotion(dtype: np.dtype) -> program.Program:
    """A cast to float32 as one of our ops. JAX's cast would transpose to one that rounds."""
    like = [jax.ShapeDtypeStruct((), dtype)]
    return program.trace("widen", lambda x: [intrinsics.recast(x, np.float32)], like)

"""The primitive behind `fuse`: a call of an array-level jaxpr that lowers to one kernel.

Each transformation makes another such jaxpr. The derivative recomputes what it needs from the
operands, so that they are the only residuals.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jax_elemwise._jax import callers, compat, interop, partial_eval, transforms
from jax_elemwise.core import autodiff, backends, caching, lowering, obstacles
from jax_elemwise.core.backends import Backend
from jax_elemwise.fusion import (
    carries,
    copies,
    inlining,
    neighbours,
    origins,
    packing,
    precision,
    shards,
    stages,
)
from jax_elemwise.ir import jaxprs
from jax_elemwise.ir.target import Site

Aliases = tuple[tuple[int, int], ...]
# What a call becomes inside `jit`:
# - "op": one of the library's own ops, which XLA fuses with its neighbours like any other;
# - "function": a user's function, which is a kernel unless XLA could fuse it with a neighbour;
# - "kernel": a fused function called from a divided one, which is a kernel whatever is around it.
Kind = Literal["op", "function", "kernel"]

# `aliases` pairs operands with the results that may overwrite them. `needs_rows` says that the
# function, or the one that this is a derivative of, reduces rows and uses the totals again.
fused_p = core.Primitive("fused")
fused_p.multiple_results = True
# The rule of `fused_p` looks at the code around each call, so JAX may not cache it. It then binds
# this twin, which JAX lowers only once for equal calls.
_cached_p = core.Primitive("fused")
_cached_p.multiple_results = True


def _impl(*operands: Array, **params: Any) -> list[Array]:
    try:  # without an origin, since equal functions share their compiled code
        return caching.run(fused_p, params["name"], "jaxpr", operands, params | {"origin": None})
    except FloatingPointError:
        if params["kind"] != "op":
            compat.evaluate(params["jaxpr"], operands)  # under `debug_nans`, this names the op
        raise


@dataclasses.dataclass(frozen=True)
class _Body:
    """The `autodiff.Body` of a call. Derived jaxprs are cached while their source lives."""

    name: str
    jaxpr: core.ClosedJaxpr

    def forwarded(self) -> list[int | None]:
        positions = {x: i for i, x in enumerate(self.jaxpr.jaxpr.invars)}
        outputs = self.jaxpr.jaxpr.outvars
        return [positions.get(y) if isinstance(y, core.Var) else None for y in outputs]

    def pruned(
        self, used_outputs: Sequence[bool], *, keep_inputs: bool = False
    ) -> tuple["_Body", list[bool]]:
        jaxpr, used = _pruned(self.jaxpr, tuple(used_outputs), keep_inputs)
        return _Body(self.name, jaxpr), used

    def tangent(self, perturbed: Sequence[bool]) -> tuple["_Body", list[bool]]:
        jaxpr, nonzero = _tangent(self.jaxpr, tuple(perturbed))
        return _Body(transforms.tangent_name(self.name), jaxpr), nonzero

    def transposed(self, linear: Sequence[bool]) -> "_Body":
        jaxpr, _ = _transposed(self.jaxpr, tuple(linear))
        return _Body(transforms.transposed_name(self.name), jaxpr)


def _bind_derived(params: dict[str, Any], body: _Body, operands: Sequence[Any]) -> list[Array]:
    """Nothing is overwritten under differentiation, as the operands are read again."""
    return fused_p.bind(*operands, jaxpr=body.jaxpr, name=body.name, **params | {"aliases": ()})


_pruned = compat.weak_cache(origins.carried(compat.prune_jaxpr))
_tangent = compat.weak_cache(origins.carried(transforms.tangent_jaxpr))
_batched = origins.carried(transforms.batched_jaxpr)


@compat.weak_cache
@origins.carried
def _transposed(jaxpr: core.ClosedJaxpr, linear: tuple[bool, ...]) -> tuple[core.ClosedJaxpr, None]:
    return transforms.transposed_jaxpr(jaxpr, linear), None


@compat.weak_cache
@origins.carried
def _primal(jaxpr: core.ClosedJaxpr, perturbed: tuple[bool, ...]) -> tuple[core.ClosedJaxpr, Any]:
    """Pruning would swap a forward rule with `optimize_remat` for its function, unless inlined."""
    traced = transforms.primal_jaxpr(jaxpr, perturbed)
    opened = traced
    if any(eqn.primitive.name == "remat_opt" for eqn in traced.eqns):
        opened = jax.make_jaxpr(
            lambda *xs: jaxprs.interpret(traced, xs, jaxprs.bind_in_context, calls=("remat_opt",))
        )(*jaxpr.in_avals)
    return compat.prune_jaxpr(opened, [True] * len(opened.out_avals), keep_inputs=True)


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    jaxpr: core.ClosedJaxpr,
    name: str,
    **params: Any,
) -> Any:
    body, call = _Body(name, jaxpr), functools.partial(_bind_derived, params)
    perturbed = tuple(map(autodiff.is_perturbed, tangents))
    primal = _primal(jaxpr, perturbed)[0] if jaxprs.has_custom_derivatives(jaxpr) else jaxpr
    if inlining.has_side_effects(primal):  # of a rule, which must run once and not be recomputed
        return transforms.jvp(core.jaxpr_as_fun(jaxpr), perturbed, primals, tangents)
    results = call(_Body(name, primal), primals)
    return results, autodiff.jvp(body, [*map(_reusable, primals)], tangents, results, call)


def _reusable(x: Array) -> Array:
    """The derivative draws from a key again, on purpose."""
    is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return jax.random.clone(x) if is_key and jax.config.jax_debug_key_reuse else x


def _transpose(
    cotangents: Sequence[Any], *operands: Any, jaxpr: core.ClosedJaxpr, name: str, **params: Any
) -> list[Any]:
    call = functools.partial(_bind_derived, params)
    return autodiff.transpose(_Body(name, jaxpr), cotangents, operands, call)


def _batch(
    axis: Any,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    jaxpr: core.ClosedJaxpr,
    aliases: Aliases,
    **params: Any,
) -> Any:
    batched, result_axes = _batched(jaxpr, axis, operands, axes)
    kept = tuple((i, j) for i, j in aliases if axes[i] == result_axes[j])
    return fused_p.bind(*operands, jaxpr=batched, aliases=kept, **params), result_axes


def _part(
    jaxpr: core.ClosedJaxpr, aliases: Aliases, results: Sequence[bool]
) -> tuple[dict[str, Any], list[bool]]:
    """The jaxpr and aliases of a call for some of the results, and the operands that it takes."""
    pruned, used = _pruned(jaxpr, tuple(results), False)
    kept = tuple((sum(used[:i]), sum(results[:j])) for i, j in aliases if used[i] and results[j])
    return {"jaxpr": pruned, "aliases": kept}, used


def _prune(eqn: core.JaxprEqn, used_results: list[bool]) -> tuple[dict[str, Any], list[bool]]:
    if all(used_results):  # the call was pruned when it was bound
        return {}, [True] * len(eqn.invars)
    return _part(eqn.params["jaxpr"], eqn.params["aliases"], used_results)


def _with_ops(*operands: Array, jaxpr: core.ClosedJaxpr, **_: Any) -> list[Array]:
    return precision.evaluate(jaxpr, operands, for_xla=False)


@compat.weak_cache
def _stages(
    jaxpr: core.ClosedJaxpr, name: str, aliases: Aliases, with_rows: bool, needs_rows: bool
) -> stages.Stages:
    widened = jax.make_jaxpr(functools.partial(_with_ops, jaxpr=jaxpr))(*jaxpr.in_avals)
    local = shards.localized(inlining.for_kernel(widened))
    return stages.divide(name, local, aliases, with_rows=with_rows, needs_rows=needs_rows)


def _lower_in_context(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    kind: Kind,
    origin: origins.Origin | None,
    **params: Any,
) -> Any:
    """Reads what surrounds the call, which the twin's shared lowering cannot see."""
    params["barrier"] = False
    if lowering.is_eager(ctx):
        site = Site("eager")
    elif kind != "op" and (places := callers.lowered_equations(fused_p)):
        is_free = params["backend"] not in backends.DEMANDING_KERNELS
        if is_free and origin and origin in copies.repeating(places[-1][0]):
            lowering.record(lowering.Route(params["name"], None, copies.REASON))
            return mlir.lower_fun(functools.partial(origins.evaluate, params["jaxpr"]))(
                ctx, *values
            )
        has_neighbour = kind == "function" and neighbours.could_share_a_pass(*places[0])
        params["barrier"] = has_neighbour and neighbours.repeats_narrow_work(*places[0])
        site = Site("fused", has_neighbour=has_neighbour)
        params["aliases"] = params["aliases"] or tuple(carries.aliases(places))
    else:
        site = Site("op" if kind == "op" else "fused")
    site = dataclasses.replace(site, obstacle=obstacles.at(ctx, fused_p, params["backend"]))
    return mlir.lower_fun(functools.partial(_bind_in_parts, site=site, **params))(ctx, *values)


def _bind_in_parts(
    *operands: Array, jaxpr: core.ClosedJaxpr, aliases: Aliases, **params: Any
) -> list[Array]:
    """One call for each group of results whose buffers one kernel can take."""
    groups = packing.groups(jaxpr.jaxpr)
    if len(groups) == 1:
        return _cached_p.bind(*operands, jaxpr=jaxpr, aliases=aliases, **params)
    results: dict[int, Array] = {}
    for group in groups:
        part, used = _part(jaxpr, aliases, [j in group for j in range(len(jaxpr.out_avals))])
        found = _cached_p.bind(*itertools.compress(operands, used), **part, **params)
        results.update(zip(sorted(group), found, strict=True))
    return [results[j] for j in range(len(results))]


def _lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    jaxpr: core.ClosedJaxpr,
    name: str,
    aliases: Aliases,
    backend: Backend,
    needs_rows: bool,
    site: Site,
    barrier: bool,
) -> Any:
    def inline(*operands: Array) -> list[Array]:
        """The `barrier` keeps XLA from sharing work with another call."""
        hidden = [
            precision.rounding_barrier(x) if barrier and precision.is_narrow(x.dtype) else x
            for x in operands
        ]
        return precision.evaluate(jaxpr, hidden, for_xla=True)

    on_cpu = compat.lowering_platforms(ctx) == ("cpu",) and backend != "simulate"
    staged: Callable[[], stages.Stages] = functools.cache(
        lambda: _stages(jaxpr, name, aliases, on_cpu, needs_rows)
    )
    computation: lowering.Computation = lowering.Computation(
        name,
        inline=inline,
        describe=lambda *_: staged().kernel,
        per_shard=lambda *_: ([x.sharding.spec for x in jaxpr.in_avals], computation),
        around=lambda launch, operands: staged().run(launch, operands),
    )
    with precision.own_widths(jaxpr):
        return lowering.lower(ctx, values, computation, backend, site=site)


for _primitive in (fused_p, _cached_p):
    _primitive.def_abstract_eval(lambda *_, jaxpr, **params: jaxpr.out_avals)
fused_p.def_impl(_impl)
batching.fancy_primitive_batchers[fused_p] = _batch
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
compat.register_dce_rule(fused_p, functools.partial(autodiff.remove_dead_code, _prune))
partial_eval.register(fused_p, lambda params, jaxpr: params | {"jaxpr": jaxpr, "aliases": ()})
mlir.register_lowering(fused_p, _lower_in_context, cacheable=False)
mlir.register_lowering(_cached_p, _lower)
interop.register(fused_p, _with_ops)

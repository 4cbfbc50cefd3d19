"""The primitive behind `fuse`: a call of an array-level jaxpr that lowers to one kernel.

Each transformation makes another such jaxpr. The derivative recomputes what it needs from the
operands, so that they are the only residuals.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jax_elemwise._jax import callers, compat, interop, transforms
from jax_elemwise.core import caching, lowering, primitive
from jax_elemwise.core.backends import Backend
from jax_elemwise.fusion import inlining, neighbours, packing, precision, shards, stages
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
# As for the ops: a twin whose lowering JAX may share between equal equations.
_cached_p = core.Primitive("fused")
_cached_p.multiple_results = True


def _impl(*operands: Array, **params: Any) -> list[Array]:
    try:
        return caching.run(fused_p, params["name"], "jaxpr", operands, params)
    except FloatingPointError:
        if params["kind"] != "op":
            compat.evaluate(params["jaxpr"], operands)  # under `debug_nans`, this names the op
        raise


def _bind_derived(jaxpr: core.ClosedJaxpr, operands: Sequence[Any], **params: Any) -> list[Any]:
    """Binds a derivative without the operands it ignores or the results it only copies."""
    given = dict(zip(jaxpr.jaxpr.invars, operands, strict=True))
    results = [given.get(y) if isinstance(y, core.Var) else None for y in jaxpr.jaxpr.outvars]
    computed = tuple(y is None for y in results)
    if not any(computed):
        return results
    pruned, used = _pruned(jaxpr, computed)
    needed = itertools.compress(operands, used)
    found = iter(fused_p.bind(*needed, jaxpr=pruned, aliases=(), **params))
    return [next(found) if y is None else y for y in results]


@compat.weak_cache
def _pruned(
    jaxpr: core.ClosedJaxpr, results: tuple[bool, ...]
) -> tuple[core.ClosedJaxpr, list[bool]]:
    return compat.prune_jaxpr(jaxpr, results)


_tangent = compat.weak_cache(transforms.tangent_jaxpr)


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    jaxpr: core.ClosedJaxpr,
    name: str,
    aliases: Aliases,
    **params: Any,
) -> Any:
    del aliases  # the derivative reads the operands again
    results = fused_p.bind(*primals, jaxpr=jaxpr, name=name, aliases=(), **params)
    perturbed = tuple(map(primitive.is_perturbed, tangents))
    linear, nonzero = _tangent(jaxpr, perturbed)
    operands = [*primals, *itertools.compress(tangents, perturbed)]
    found = iter(_bind_derived(linear, operands, name=f"{name}_jvp", **params))
    return results, [
        next(found) if flag else ad.Zero(aval.to_tangent_aval())
        for flag, aval in zip(nonzero, jaxpr.out_avals, strict=True)
    ]


@compat.weak_cache
def _transposed(
    jaxpr: core.ClosedJaxpr, linear: tuple[bool, ...], nonzero: tuple[bool, ...]
) -> core.ClosedJaxpr:
    """The map from the other operands and the nonzero cotangents to the linear ones' cotangents."""
    forward = core.jaxpr_as_fun(compat.prune_jaxpr(jaxpr, nonzero, keep_inputs=True)[0])
    fixed = [aval for aval, flag in zip(jaxpr.in_avals, linear, strict=True) if not flag]
    cotangents = [aval.to_ct_aval() for aval in itertools.compress(jaxpr.out_avals, nonzero)]

    def backward(*arrays: Array) -> Sequence[Array]:
        def of_tangents(*tangents: Array) -> list[Array]:
            sources = (iter(arrays), iter(tangents))
            return forward(*(next(sources[flag]) for flag in linear))

        transpose = jax.linear_transpose(of_tangents, *itertools.compress(jaxpr.in_avals, linear))
        return transpose(list(arrays[len(fixed) :]))

    return jax.make_jaxpr(backward)(*fixed, *cotangents)


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    jaxpr: core.ClosedJaxpr,
    name: str,
    aliases: Aliases,
    **params: Any,
) -> list[Any]:
    del aliases
    linear = tuple(map(ad.is_undefined_primal, operands))
    nonzero = tuple(not isinstance(c, ad.Zero) for c in cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    given = [x for x in operands if not ad.is_undefined_primal(x)]
    given += itertools.compress(cotangents, nonzero)
    backward = _transposed(jaxpr, linear, nonzero)
    found = iter(_bind_derived(backward, given, name=f"{name.removesuffix('_jvp')}_vjp", **params))
    return [next(found) if flag else None for flag in linear]


def _batch(
    axis: Any,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    jaxpr: core.ClosedJaxpr,
    aliases: Aliases,
    **params: Any,
) -> Any:
    batched, result_axes = transforms.batched_jaxpr(jaxpr, axis, operands, axes)
    kept = tuple((i, j) for i, j in aliases if axes[i] == result_axes[j])
    return fused_p.bind(*operands, jaxpr=batched, aliases=kept, **params), result_axes


def _part(
    jaxpr: core.ClosedJaxpr, aliases: Aliases, results: Sequence[bool]
) -> tuple[core.ClosedJaxpr, list[bool], Aliases]:
    """The jaxpr of some results, the operands that it takes, and its aliases."""
    pruned, used = _pruned(jaxpr, tuple(results))
    kept = tuple((sum(used[:i]), sum(results[:j])) for i, j in aliases if used[i] and results[j])
    return pruned, used, kept


def _remove_dead_code(
    used_results: list[bool], eqn: core.JaxprEqn
) -> tuple[list[bool], core.JaxprEqn | None]:
    if not any(used_results):
        return [False] * len(eqn.invars), None
    if all(used_results):
        return [True] * len(eqn.invars), eqn
    jaxpr, used, aliases = _part(eqn.params["jaxpr"], eqn.params["aliases"], used_results)
    return used, eqn.replace(
        invars=list(itertools.compress(eqn.invars, used)),
        outvars=list(itertools.compress(eqn.outvars, used_results)),
        params={**eqn.params, "jaxpr": jaxpr, "aliases": aliases},
    )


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
    ctx: mlir.LoweringRuleContext, *values: Any, kind: Kind, **params: Any
) -> Any:
    if lowering.is_eager(ctx):
        site = Site("eager")
    elif kind == "function" and (found := callers.lowered_equation(fused_p)):
        site = Site("fused", has_neighbour=neighbours.could_share_a_pass(*found))
    else:
        site = Site("op" if kind == "op" else "fused")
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
        part, used, kept = _part(jaxpr, aliases, [j in group for j in range(len(jaxpr.out_avals))])
        found = _cached_p.bind(
            *itertools.compress(operands, used), jaxpr=part, aliases=kept, **params
        )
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
) -> Any:
    on_cpu = compat.lowering_platforms(ctx) == ("cpu",) and backend != "simulate"
    staged: Callable[[], stages.Stages] = functools.cache(
        lambda: _stages(jaxpr, name, aliases, on_cpu, needs_rows)
    )
    computation: lowering.Computation = lowering.Computation(
        name,
        inline=lambda *operands: precision.evaluate(jaxpr, operands, for_xla=True),
        describe=lambda *_: staged().kernel,
        per_shard=lambda *_: ([x.sharding.spec for x in jaxpr.in_avals], computation),
        around=lambda launch, operands: staged().run(launch, operands),
    )
    return lowering.lower(ctx, values, computation, backend, site=site)


for _primitive in (fused_p, _cached_p):
    _primitive.def_abstract_eval(lambda *_, jaxpr, **params: jaxpr.out_avals)
fused_p.def_impl(_impl)
batching.fancy_primitive_batchers[fused_p] = _batch
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
compat.register_dce_rule(fused_p, _remove_dead_code)
mlir.register_lowering(fused_p, _lower_in_context, cacheable=False)
mlir.register_lowering(_cached_p, _lower)
interop.register(fused_p, _with_ops)

"""The primitive behind every op: a scalar program mapped over operands that broadcast."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jax_elemwise._jax import compat, interop
from jax_elemwise.core import autodiff, backends, caching, lowering, obstacles, products, sharding
from jax_elemwise.core.backends import Backend
from jax_elemwise.ir import spec
from jax_elemwise.ir.axes import broadcast_strides
from jax_elemwise.ir.portable import evaluate, interpret
from jax_elemwise.ir.program import Program
from jax_elemwise.ir.target import Site

# Operands are 0-d or of one rank, as for `lax.add`. Every result has their broadcast shape.
elementwise_p = core.Primitive("elementwise")
elementwise_p.multiple_results = True
# JAX lowers equal equations only once, but a cached rule cannot see what produced its operands. So
# the rule of `elementwise_p` is not cached: it inspects the operands, and then binds this twin.
_cached_p = core.Primitive("elementwise")
_cached_p.multiple_results = True
# For each of the twin's operands, a transposition to apply as it is read. Empty if there are none.
Orders = tuple[tuple[int, ...], ...]
_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "square", "convert_element_type"}


def bind(program: Program, *operands: Any, backend: Backend | None = None) -> list[Array]:
    """Maps `program` over one or more operands that broadcast as in NumPy."""
    rank = max(map(np.ndim, operands))
    arrays = [x if np.ndim(x) in (0, rank) else lax.broadcast_to_rank(x, rank) for x in operands]
    matched, backend = compat.match_varying(*arrays), backend or backends.current()
    if marks := {mark for x in matched for mark in compat.reduction_marks(jax.typeof(x))}:
        return _bind_marked(program, arrays, marks, backend)
    return elementwise_p.bind(*matched, program=program, backend=backend)


def op_name(eqn: core.JaxprEqn) -> str:
    """The name of the op that an equation applies, if that is ours, and else its primitive's."""
    return str(eqn.params["program"].name if eqn.primitive is elementwise_p else eqn.primitive.name)


def _bind_marked(
    program: Program, operands: Sequence[Any], marks: set[str], backend: Backend
) -> list[Array]:
    """For reduced or unreduced operands, which few of the primitives in a formula accept.

    A reduced array is whole, so the op can run without the mark. That brings the cotangent's sum
    forward, which plain arithmetic avoids by being JAX's.
    """
    demanded = backend in backends.DEMANDING_KERNELS
    plain = all(x.name in _ARITHMETIC for x in program.basic_block().instructions)
    if marks == {"reduced"} and (demanded or not plain):
        axes = frozenset().union(*(jax.typeof(x).sharding.spec.reduced for x in operands))
        results = bind(program, *(_reduced_over(x, frozenset()) for x in operands), backend=backend)
        return [_reduced_over(y, axes) for y in results]
    if demanded:
        raise lowering.unsupported(program.name, backend, "an operand is reduced or unreduced")
    own = program.reference or functools.partial(interpret, program)
    with jax.numpy_dtype_promotion("standard"):
        pairs = zip(own(*operands), program.outputs, strict=True)
    return [compat.convert(y, aval.dtype, aval.weak_type) for y, aval in pairs]


def _reduced_over(x: Array, axes: frozenset[Any]) -> Array:
    own = jax.typeof(x).sharding
    return x if own.spec.reduced == axes else jax.reshard(x, own.spec.update(reduced=axes))


def inline(program: Program, *operands: Array) -> list[Array]:
    """What the primitive computes, as plain JAX operations."""
    avals = _result_types(*map(jax.typeof, operands), program=program)
    results = evaluate(program, *operands)
    return [_expand(x, aval) for x, aval in zip(results, avals, strict=True)]


def as_reference(program: Program, *operands: Array) -> list[Array]:
    """As `inline`, but with JAX's own formula where there is one."""
    avals = _result_types(*map(jax.typeof, operands), program=program)
    if program.reference is None:
        results: Sequence[Array] = interpret(program, *operands)
    else:
        with jax.numpy_dtype_promotion("standard"):
            results = program.reference(*jnp.broadcast_arrays(*operands))
    return [_expand(x, aval) for x, aval in zip(results, avals, strict=True)]


def _expand(x: Array, aval: Any) -> Array:
    """Gives `x` the type `aval`, of which it may lack some extents or varying axes."""
    own = jax.typeof(x)
    if own.shape != aval.shape or own.sharding.spec != aval.sharding.spec:
        layout = aval.sharding if aval.sharding.mesh.explicit_axes else None
        axes = range(aval.ndim - own.ndim, aval.ndim)
        x = lax.broadcast_in_dim(x, aval.shape, tuple(axes), out_sharding=layout)
    if missing := compat.varying_axes(aval) - compat.varying_axes(own):
        x = lax.pcast(x, tuple(missing), to="varying")
    return compat.convert(x, aval.dtype, aval.weak_type)


def _result_types(*avals: Any, program: Program, **_: Any) -> list[Any]:
    given, expected = ([str(a.dtype) for a in group] for group in (avals, program.inputs))
    if given != expected:
        raise TypeError(f"{program.name} was traced for {expected}, but got {given}")
    common = compat.broadcast_aval(program.name, avals)
    return [common.update(dtype=out.dtype, weak_type=out.weak_type) for out in program.outputs]


def _impl(*operands: Array, **params: Any) -> list[Array]:
    return caching.run(elementwise_p, params["program"].name, "program", operands, params)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """The batch axis becomes one more axis of the broadcast."""
    pairs = list(zip(operands, axes, strict=True))
    rank = max(np.ndim(x) - (axis is not None) for x, axis in pairs)
    # The batch axis goes where the largest operand has it, so that operand is not transposed.
    full_rank = [(x, axis) for x, axis in pairs if axis is not None and x.ndim > rank]
    target = max(full_rank, key=lambda pair: _static_size(pair[0]))[1] if full_rank else 0

    def align(x: Array, axis: int | None) -> Array:
        if axis is None:
            return lax.expand_dims(x, [target]) if np.ndim(x) else x
        if x.ndim <= rank:
            return lax.expand_dims(x, [i for i in range(rank + 1) if i != target])
        return jnp.moveaxis(x, axis, target)

    aligned = compat.match_varying(*itertools.starmap(align, pairs))
    results = elementwise_p.bind(*aligned, **params)
    return results, [target] * len(results)


def _static_size(x: Array) -> int:
    return math.prod(n for n in x.shape if isinstance(n, int))


def _bind_derived(backend: Backend, program: Program, operands: Sequence[Any]) -> list[Array]:
    """A derivative that is a constant has no operands left, and so nothing to map over."""
    return bind(program, *operands, backend=backend) if operands else evaluate(program)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, program: Program, backend: Backend
) -> Any:
    results = elementwise_p.bind(*primals, program=program, backend=backend)
    call = functools.partial(_bind_derived, backend)
    return results, autodiff.jvp(program, primals, tangents, results, call, _expand)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, program: Program, backend: Backend
) -> list[Any]:
    def summed(terms: Array, aval: Any) -> Array:
        """An operand that was broadcast has one term for each element of the results."""
        full = next(jax.typeof(c) for c in cotangents if not isinstance(c, ad.Zero))
        return _sum_to_type(
            _expand(terms, full.update(dtype=aval.dtype, weak_type=aval.weak_type)), aval
        )

    call = functools.partial(_bind_derived, backend)
    return autodiff.transpose(program, cotangents, operands, call, summed)


def _sum_to_type(x: Array, aval: Any) -> Array:
    """Undoes the broadcast of an operand of type `aval`, adding in float32 or wider."""
    x = jnp.asarray(x)
    own = (1,) * (x.ndim - aval.ndim) + aval.shape
    if axes := tuple(i for i, n in enumerate(own) if n != x.shape[i]):
        wide = np.float32 if x.dtype.itemsize < 4 and x.dtype.kind not in "iu" else x.dtype
        x = compat.convert(lax.reduce_sum(compat.convert(x, wide), axes), x.dtype, aval.weak_type)
    if aval.sharding.mesh.explicit_axes:
        return lax.reshape(x, aval.shape, out_sharding=aval.sharding)
    return lax.reshape(x, aval.shape)


def _prune(eqn: core.JaxprEqn, used_results: list[bool]) -> tuple[dict[str, Any], list[bool]]:
    program, used = eqn.params["program"].pruned(used_results)
    avals = [x.aval for x in itertools.compress(eqn.invars, used)]
    wanted = [y.aval for y in itertools.compress(eqn.outvars, used_results)]
    if not avals or _result_types(*avals, program=program) != wanted:
        # An operand that is never read still contributes to the results' shape or sharding.
        program, used = eqn.params["program"].pruned(used_results, keep_inputs=True)
    return {"program": program}, used


def describe(program: Program, *operands: Any, orders: Orders = ()) -> spec.Kernel:
    """The kernel that maps `program` over operands with these shapes and dtypes."""
    orders = orders or tuple(tuple(range(x.ndim)) for x in operands)
    shapes = [tuple(x.shape[i] for i in order) for x, order in zip(operands, orders, strict=True)]
    shape = np.broadcast_shapes(*shapes)

    def read(i: int) -> spec.View:
        stored = broadcast_strides(operands[i].shape)
        padding = (0,) * (len(shape) - len(stored))
        return spec.View(i, padding + tuple(stored[axis] for axis in orders[i]))

    reads = tuple(map(read, range(len(operands))))
    writes = tuple(spec.View(i, broadcast_strides(shape)) for i in range(len(program.outputs)))
    return spec.Kernel(
        program.name,
        operands=tuple(spec.Buffer(math.prod(x.shape), x.dtype) for x in operands),
        results=tuple(spec.Buffer(math.prod(shape), y.dtype) for y in program.outputs),
        nests=(spec.LoopNest(shape, program, reads, writes),),
    )


def _lower_in_context(
    ctx: mlir.LoweringRuleContext, *values: Any, program: Program, backend: Backend
) -> Any:
    if backend == "auto" and (tagged := products.folding_tag(ctx, program, values[0])):
        reason = "XLA can fold JAX's own form into the matrix product"
        lowering.record(lowering.Route(program.name, None, reason))
        return mlir.lower_fun(tagged(functools.partial(as_reference, program)))(ctx, *values)
    orders: Orders = ()
    eager = lowering.is_eager(ctx)
    wants_kernel = backend in backends.DEMANDING_KERNELS or eager
    if wants_kernel and sharding.split_of(ctx) == "none":
        values, avals, orders = zip(*map(_untransposed, values, ctx.avals_in), strict=True)
        ctx = ctx.replace(avals_in=avals)
    site = Site("eager" if eager else "op", obstacle=obstacles.at(ctx, elementwise_p, backend))
    twin = functools.partial(
        _cached_p.bind, program=program, backend=backend, orders=orders, site=site
    )
    return mlir.lower_fun(twin)(ctx, *values)


def _untransposed(value: Any, aval: Any) -> tuple[Any, Any, tuple[int, ...]]:
    """Looks through a transposition, such as batching adds, which a kernel reads in place."""
    maker = getattr(value.owner, "operation", None)
    if maker is None or maker.name != "stablehlo.transpose" or any(aval.sharding.spec.partitions):
        return value, aval, tuple(range(aval.ndim))
    order = tuple(maker.attributes["permutation"])
    shape = tuple(aval.shape[order.index(axis)] for axis in range(aval.ndim))
    return maker.operands[0], aval.update(shape=shape), order


def _transposed(operands: Sequence[Array], orders: Orders) -> Sequence[Array]:
    return list(map(lax.transpose, operands, orders)) if orders else operands


def _twin_types(*avals: Any, orders: Orders, **params: Any) -> list[Any]:
    if orders:
        pairs = zip(avals, orders, strict=True)
        avals = tuple(x.update(shape=tuple(x.shape[i] for i in order)) for x, order in pairs)
    return _result_types(*avals, **params)


def _lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    program: Program,
    backend: Backend,
    orders: Orders,
    site: Site,
) -> Any:
    computation: lowering.Computation = lowering.Computation(
        program.name,
        lambda *operands: inline(program, *_transposed(operands, orders)),
        functools.partial(describe, program, orders=orders),
        lambda operands, results: (sharding.broadcast_specs(operands, results[0]), computation),
    )
    return lowering.lower(ctx, values, computation, backend, site=site)


elementwise_p.def_abstract_eval(_result_types)
elementwise_p.def_impl(_impl)
batching.primitive_batchers[elementwise_p] = _batch
ad.primitive_jvps[elementwise_p] = _jvp
ad.primitive_transposes[elementwise_p] = _transpose
compat.register_dce_rule(elementwise_p, functools.partial(autodiff.remove_dead_code, _prune))
mlir.register_lowering(elementwise_p, _lower_in_context, cacheable=False)
_cached_p.def_abstract_eval(_twin_types)
mlir.register_lowering(_cached_p, _lower)
interop.register(elementwise_p, lambda *xs, program, backend: as_reference(program, *xs))

"""One device's share of a jaxpr, with types that say nothing of meshes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.ir import jaxprs
from jax_elemwise.ir.errors import UnsupportedError
from jax_elemwise.ir.jaxprs import shape_of


def localized(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The jaxpr, which has no calls, from the shards of its operands to those of its results.

    A sum over a sharded axis gains a `psum`. A replicated operand that meets a sharded one gains a
    dynamic slice, which the kernel reads in place, and so its gradient an `all_gather`. Anything
    else that would need another device's elements raises `UnsupportedError`.
    """
    atoms: list[Any] = [*closed.jaxpr.invars, *(y for eqn in closed.eqns for y in eqn.outvars)]
    axes = dict(item for x in atoms for item in x.aval.sharding.mesh.shape.items())
    operands = [jax.ShapeDtypeStruct(_local_shape(x), x.dtype) for x in closed.in_avals]
    with compat.single_device():
        trace = jax.make_jaxpr(
            lambda *xs: jaxprs.interpret(closed, xs, _apply, jaxprs.typed),
            axis_env=list(axes.items()),
        )
        return trace(*operands)


def _divisions(aval: Any) -> list[tuple[Any, ...]]:
    """The mesh axes that divide each of an array's axes."""
    parts = [*aval.sharding.spec.partitions, *[None] * aval.ndim][: aval.ndim]
    groups = [
        () if part is None else part if isinstance(part, tuple) else (part,) for part in parts
    ]
    return [tuple(name for name in group if aval.sharding.mesh.shape[name] > 1) for group in groups]


def _local_shape(aval: Any) -> tuple[int, ...]:
    sizes = aval.sharding.mesh.shape
    pairs = zip(aval.shape, _divisions(aval), strict=True)
    return tuple(n // math.prod(sizes[name] for name in names) for n, names in pairs)


def _flat_steps(aval: Any, divisions: Sequence[tuple[Any, ...]] = ()) -> dict[Any, int]:
    """How many elements of the flat array lie between neighbours along each mesh axis."""
    steps = {}
    for axis, names in enumerate(divisions or _divisions(aval)):
        step = math.prod(aval.shape[axis:])
        for name in names:
            steps[name] = step = step // aval.sharding.mesh.shape[name]
    return steps


def _apply(eqn: core.JaxprEqn, operands: list[Any]) -> Sequence[Array]:
    name, params = eqn.primitive.name, eqn.params
    avals: list[Any] = [x.aval for x in eqn.invars]
    result: Any = eqn.outvars[0].aval
    shape, divisions = _local_shape(result), _divisions(result)
    changes: dict[str, Any] = {key: None for key in ("sharding", "out_sharding") if key in params}
    if name in ("scan", "while", "cond"):  # from a derivative rule; its body keeps the mesh's types
        raise UnsupportedError(f"{name} is not elementwise")
    if name == "psum_invariant":
        return [lax.psum(x, params["axes"]) for x in operands]
    if name in jaxprs.IDENTITIES or jaxprs.is_elementwise(eqn):
        fitted = [_fitted(eqn, x, aval, divisions) for x, aval in zip(operands, avals, strict=True)]
        return fitted if name in jaxprs.IDENTITIES else jaxprs.bind(eqn, fitted, **changes)
    if name == "iota":
        axis = params["dimension"]
        wanted = [names * (i == axis) for i, names in enumerate(divisions)]
        line = lax.broadcasted_iota(result.dtype, _replaced(shape, axis, result.shape[axis]), axis)
        return [_shard(line, wanted)]
    picks = name == "gather" and params["slice_sizes"] != result.shape  # and is no dynamic slice
    if name == "broadcast_in_dim":
        wanted = [divisions[axis] for axis in params["broadcast_dimensions"]]
        operands = [_fitted(eqn, operands[0], avals[0], wanted)]
    elif name == "reshape":
        steps = _flat_steps(result)
        kept = [names if steps.keys() & names else () for names in _divisions(avals[0])]
        if _flat_steps(avals[0], kept) != steps:
            raise _across_devices(eqn)
        operands = [_fitted(eqn, operands[0], avals[0], kept)]
    elif name in _ALONG_AXES:
        _check_whole_axes(eqn, avals)
    elif picks or (name not in _LOCAL and not jaxprs.handles_keys(eqn)):
        # A shard's maximum, for one, has the right shape and the wrong value.
        along = params["axes"] if name.startswith("reduce_") else None
        if any(
            x for aval in avals for i, x in enumerate(_divisions(aval)) if not along or i in along
        ):
            raise _across_devices(eqn)
    if name == "slice":
        limits = zip(params["limit_indices"], operands[0].shape, strict=True)
        changes["limit_indices"] = tuple(min(pair) for pair in limits)
    if not picks and name != "random_split":  # whose shape is that of the new axes
        changes |= {key: shape for key in ("shape", "new_sizes", "slice_sizes") if key in params}
    results = jaxprs.bind(eqn, operands, **changes)
    if name == "reduce_sum":
        own = _divisions(avals[0])
        if summed := tuple(each for axis in params["axes"] for each in own[axis]):
            results = [lax.psum(results[0], summed)]
    if results[0].shape != shape:
        raise _across_devices(eqn)
    return results


_ALONG_AXES = jaxprs.VIEWS - {"empty", "reshape", "squeeze", "transpose", "unstack"}
_LOCAL = {*jaxprs.VIEWS, "reduce_sum", "gather", "scatter", "scatter-add"}


def _check_whole_axes(eqn: core.JaxprEqn, avals: Sequence[Any]) -> None:
    """Raises unless the operation leaves every sharded axis as it is."""
    first, *others = (aval for aval in avals if aval.ndim) if avals[0].ndim else avals
    padded = [i for i, amounts in enumerate(eqn.params.get("padding_config", ())) if any(amounts)]
    moved = {*padded, *eqn.params.get("dimensions", ())}
    shapes = [aval.shape for aval in others]
    if eqn.primitive.name != "stack":
        shapes += map(shape_of, eqn.outvars)
    for axis, names in enumerate(_divisions(first)):
        if names and (axis in moved or any(s[axis] != first.shape[axis] for s in shapes)):
            raise _across_devices(eqn)
    if any(_divisions(aval) != _divisions(first) for aval in others):
        raise _across_devices(eqn)


def _across_devices(eqn: core.JaxprEqn) -> Exception:
    return UnsupportedError(f"its {eqn.primitive.name} moves elements between devices")


def _replaced(shape: Sequence[int], axis: int, extent: int) -> tuple[int, ...]:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _fitted(eqn: core.JaxprEqn, x: Any, aval: Any, divisions: Sequence[tuple[Any, ...]]) -> Any:
    """The part of the shard `x` that a result with these divisions needs."""
    own = _divisions(aval)
    for axis, (have, want) in enumerate(zip(own, divisions, strict=False)):
        if have and have != want:
            if any(names and not had for had, names in zip(own, divisions, strict=True)) or want:
                raise _across_devices(eqn)
            x = lax.all_gather(x, have, axis=axis, tiled=True)
    axes = zip(own, divisions, aval.shape, strict=False)
    return _shard(x, [() if have or n == 1 else want for have, want, n in axes])


def _shard(x: Any, divisions: Sequence[tuple[Any, ...]]) -> Any:
    for axis, names in enumerate(divisions):
        if names:
            extent = x.shape[axis] // lax.axis_size(names)
            start = lax.axis_index(names) * np.int32(extent)
            x = lax.dynamic_slice_in_dim(x, start, extent, axis, allow_negative_indices=False)
    return x

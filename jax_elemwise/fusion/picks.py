"""Turns the choice of one element from each row into a reduction of that row.

A cross-entropy picks its labels' logits so. A kernel that reduces the rows anyway can do that in
passing, and the derivative is then a selection, where a gather's is a scatter into zeros.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.analysis import rows
from jax_elemwise.fusion import folding
from jax_elemwise.ir import jaxprs
from jax_elemwise.ir.jaxprs import shape_of


def as_reductions(flat: core.ClosedJaxpr) -> core.ClosedJaxpr | None:
    """The flattened jaxpr without its gathers, if all of them pick from rows that it reduces."""
    gathers = [eqn for eqn in flat.eqns if eqn.primitive.name == "gather"]
    lengths = {shape_of(x.invars[0])[-1] for x in rows.reductions(flat.jaxpr)} if gathers else ()
    if not lengths or not all(_picks(flat.jaxpr, eqn, {1, *lengths}) for eqn in gathers):
        return None

    def apply(eqn: core.JaxprEqn, arrays: list[Any]) -> list[Array]:
        with eqn.ctx.manager:
            return [_picked(eqn, *arrays)] if eqn in gathers else jaxprs.bind(eqn, arrays)

    return jax.make_jaxpr(lambda *xs: jaxprs.interpret(flat, xs, apply, calls=()))(*flat.in_avals)


def _picks(jaxpr: core.Jaxpr, eqn: core.JaxprEqn, lengths: set[int]) -> bool:
    """Whether it is `take_along_axis(x, i, -1)`, `x.take(i, -1)` or `x[arange(n), i]`."""
    x: Any = eqn.invars[0].aval
    if not all(isinstance(n, int) for n in x.shape) or any(x.sharding.spec.partitions):
        return False
    numbers, outer = eqn.params["dimension_numbers"], tuple(range(x.ndim - 1))
    if x.shape[-1] not in lengths or not jnp.issubdtype(x.dtype, jnp.floating):
        return False
    if math.prod(shape_of(eqn.outvars[0])) != x.size // x.shape[-1]:
        return False
    sizes, indices = eqn.params["slice_sizes"], eqn.invars[1]
    if numbers.start_index_map == (len(outer),):
        batched = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        spread = [i for i in outer if x.shape[i] > 1]
        in_order = all(list(axes) == sorted(axes) for axes in batched)
        each_its_own = in_order and set(spread) <= set(batched[0])
        return sizes[-1] == 1 and (each_its_own or sizes[:-1] == x.shape[:-1])
    by_pairs = numbers.start_index_map == (0, 1) and sizes == (1, 1)
    return by_pairs and np.array_equal(_first_column(jaxpr, indices), np.arange(x.shape[0]))


def _first_column(jaxpr: core.Jaxpr, indices: Any) -> Any:
    """Its values, if the indices are joined from columns and it depends on no argument."""
    last = jaxprs.needed(jaxpr, (), [indices])[-1:]
    if [x.primitive.name for x in last] != ["concatenate"]:
        return None
    (join,), values = last, dict[Any, Any]()
    if join.params["dimension"] != len(shape_of(indices)) - 1:
        return None
    for eqn in jaxprs.needed(jaxpr, (), join.invars[:1]):
        if eqn.primitive.name in folding.RULES and values.keys() >= {*jaxprs.variables(eqn.invars)}:
            operands = (jaxprs.read(values, x) for x in eqn.invars)
            values[eqn.outvars[0]] = folding.folded(eqn, *operands)
    return np.ravel(values.get(join.invars[0], ()))


def _picked(eqn: core.JaxprEqn, x: Array, indices: Array) -> Array:
    *outer, length = x.shape
    index = lax.index_in_dim(indices, -1, indices.ndim - 1, keepdims=False)
    index = index.reshape(outer if index.size > 1 else ())
    index = index.astype(np.int32) if index.dtype.itemsize < 4 else index
    inside = jnp.clip(index, 0, length - 1)
    found = _element(x, inside.astype(np.int32)) if length > 1 else x.reshape(outer)
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        found = jnp.where(inside == index, found, jnp.asarray(eqn.params["fill_value"], x.dtype))
    elif eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        # JAX reads the nearest element for an index out of range, but its reverse mode drops it.
        found = jnp.where(inside == index, found, lax.stop_gradient(found))
    wanted: Any = eqn.outvars[0].aval
    return compat.convert(found.reshape(wanted.shape), wanted.dtype, wanted.weak_type)


def _element(x: Array, index: Array) -> Array:
    """A sum has the right derivative, but loses the sign of a zero, which a maximum keeps."""
    axis = x.ndim - 1
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    chosen = places == jnp.broadcast_to(index[..., None], x.shape)
    total = lax.reduce_sum(jnp.where(chosen, x, 0), (axis,))
    largest = lax.reduce_max(jnp.where(chosen, lax.stop_gradient(x), -np.inf), (axis,))
    zero = jnp.zeros_like(total)
    return -(jnp.where(1 / largest == -np.inf, zero, -zero) - total)

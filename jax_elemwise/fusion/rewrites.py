"""Elementwise forms of operations that JAX writes with a loop, a reduction or a scatter.

A rule takes an equation and its operands. It returns the result, or `None` if it does not apply.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jax_elemwise.core import primitive
from jax_elemwise.formulas import threefry
from jax_elemwise.formulas.precision import widen
from jax_elemwise.ir import dtypes, intrinsics, program

# The most conditions of a `select`, and coefficients of a `polyval`, that are unrolled.
_MOST_CASES = 32
# The most unevenly spaced indices of an update. Each cuts the kernel into more loop nests.
_MOST_PLACES = 8


class Operand(NamedTuple):
    """`known()` gives the values of an array that depends on no argument."""

    array: Any
    known: Callable[[], Any] | None = None


Rule = Callable[[core.JaxprEqn, Sequence[Operand]], Array | None]


def _is_plain(x: Any, axes: Sequence[int] | None = None) -> bool:
    """Whether the shape is fixed, and no device has only a part of these axes."""
    aval = jax.typeof(x)
    divided = [i for i, names in enumerate(aval.sharding.spec.partitions) if names]
    whole = not divided if axes is None else set(divided).isdisjoint(axes)
    return whole and all(isinstance(n, int) for n in aval.shape)


def _cases(x: Any, axis: int) -> list[Array] | None:
    """The layers of a short stack of conditions or counts."""
    if x.dtype.kind not in "biu" or not _is_plain(x, [axis]) or x.shape[axis] > _MOST_CASES:
        return None
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _first_largest(eqn: core.JaxprEqn, operands: Sequence[Operand]) -> Array | None:
    """`select` and `piecewise` find the condition that holds with `argmax`."""
    if not (rows := _cases(operands[0].array, *eqn.params["axes"])):
        return None
    best, index = rows[0], jnp.zeros_like(rows[0], eqn.params["index_dtype"])
    for i, row in enumerate(rows[1:], 1):
        better = row & ~best if row.dtype == bool else row > best
        index = lax.select(better, jnp.full_like(index, i), index)
        best = row | best if row.dtype == bool else lax.max(row, best)
    return index


def _running_count(eqn: core.JaxprEqn, operands: Sequence[Operand]) -> Array | None:
    axis = eqn.params["axis"]
    if eqn.params["reverse"] or not (rows := _cases(operands[0].array, axis)):
        return None
    return jnp.stack(list(itertools.accumulate(rows, lax.add)), axis)


def horner_steps(eqn: core.JaxprEqn, operands: Sequence[Operand]) -> Array | None:
    """The `scan` of `polyval`, with one carry and one array of coefficients, unrolled."""
    body, (*fixed, total, coefficients) = eqn.params["jaxpr"], (x.array for x in operands)
    ranks = [np.ndim(x) for x in (*fixed, total)] + [np.ndim(coefficients) - 1]
    if [x.ndim for x in body.in_avals] != ranks or body.out_avals != body.in_avals[-2:-1]:
        return None
    if eqn.params["reverse"] or not _is_plain(coefficients) or len(coefficients) > _MOST_CASES:
        return None
    step = core.jaxpr_as_fun(body)
    if total.dtype in dtypes.FLOATS and [x.primitive.name for x in body.eqns] == ["mul", "add"]:
        step = functools.partial(primitive.bind, _multiply_add(total.dtype))
    for i in range(len(coefficients)):
        (total,) = step(*fixed, total, lax.index_in_dim(coefficients, i, keepdims=False))
    return total


@functools.cache
def _multiply_add(dtype: np.dtype) -> program.Program:
    def rounded_once(*scalars: Array) -> list[Array]:
        return [intrinsics.recast(intrinsics.mad(*map(widen, scalars)), dtype)]

    return program.trace("multiply_add", rounded_once, [jax.ShapeDtypeStruct((), dtype)] * 3)


def _polynomial(eqn: core.JaxprEqn, operands: Sequence[Operand]) -> Array | None:
    x, *rising = (each.array for each in operands)
    if len(rising) < 2:
        return None
    return functools.reduce(lambda total, c: lax.add(lax.mul(total, x), c), reversed(rising))


def _outer_product(eqn: core.JaxprEqn, operands: Sequence[Operand]) -> Array | None:
    (contracted, _), batches = eqn.params["dimension_numbers"]
    result: Any = eqn.outvars[0].aval
    if contracted or result.dtype == bool or not all(_is_plain(x.array) for x in operands):
        return None
    if not isinstance(eqn.params["precision"], tuple | None):  # an algorithm, which may round
        return None
    factors, start = [], len(batches[0])
    for (x, _), batch in zip(operands, batches, strict=True):
        free = [i for i in range(np.ndim(x)) if i not in batch]
        ordered = lax.transpose(lax.convert_element_type(x, result.dtype), [*batch, *free])
        axes = (*range(len(batch)), *range(start, start + len(free)))
        factors.append(lax.broadcast_in_dim(ordered, result.shape, axes))
        start += len(free)
    return lax.mul(*factors)


_COMBINATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


def _static_update(eqn: core.JaxprEqn, operands: Sequence[Operand]) -> Array | None:
    """`x.at[...]` with slices and integers, which writes a strided tile, or with a few indices."""
    (x, _), (_, indices), (updates, _) = operands
    applies_function = eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is not None
    if indices is None or applies_function or not all(_is_plain(v.array) for v in operands):
        return None
    numbers = eqn.params["dimension_numbers"]
    places, combine = np.asarray(indices()), _COMBINATIONS[eqn.primitive.name]
    if not updates.size:
        return None
    if tile := _updated_tile(numbers, places, x.shape, updates.shape):
        return _update_tile(x, updates, tile, combine)
    if places.ndim != 2 or len(places) > _MOST_PLACES or numbers.operand_batching_dims:
        return None
    # Among repeated indices, only a sum has a derivative that does not depend on their order.
    repeats = len(np.unique(places, axis=0)) < len(places)
    if repeats and combine not in (jnp.add, jnp.subtract):
        return None
    (axis,) = (i for i in range(updates.ndim) if i not in numbers.update_window_dims)
    for i in range(len(places)):
        part = lax.index_in_dim(updates, i, axis)
        if not (tile := _updated_tile(numbers, places[i : i + 1], x.shape, part.shape)):
            return None
        x = _update_tile(x, part, tile, combine)
    return x


def _update_tile(
    x: Array, updates: Array, tile: Sequence["_Range"], combine: Callable[[Array, Array], Array]
) -> Array:
    sources = [axis.source for axis in tile if axis.source is not None]
    order = [*sources, *(i for i in range(updates.ndim) if i not in sources)]
    new = lax.transpose(updates, order).reshape([axis.count for axis in tile])
    new = lax.rev(new, [i for i, axis in enumerate(tile) if axis.step < 0])
    firsts, lasts = zip(*(sorted((axis.start, axis.last)) for axis in tile), strict=True)
    steps = [abs(axis.step) for axis in tile]
    old = lax.slice(x, firsts, [last + 1 for last in lasts], steps)
    new = combine(old, new)
    if set(steps) == {1}:
        return lax.dynamic_update_slice(x, new, firsts, allow_negative_indices=False)
    gaps = [(a, n - 1 - z, s - 1) for a, z, s, n in zip(firsts, lasts, steps, x.shape, strict=True)]
    written = lax.pad(jnp.ones(new.shape, bool), False, gaps)
    return jnp.where(written, lax.pad(new, np.zeros((), new.dtype), gaps), x)


class _Range(NamedTuple):
    """Where a scatter writes along one axis, and which axis of the updates runs along it."""

    start: int = 0
    step: int = 1
    count: int = 1  # type: ignore[assignment]
    source: int | None = None

    @property
    def last(self) -> int:
        return self.start + (self.count - 1) * self.step


def _updated_tile(
    numbers: Any, indices: np.ndarray, shape: Sequence[int], updated: Sequence[int]
) -> list[_Range] | None:
    """The ranges of the operand's axes, if the indices form a lattice that lies within it."""
    tile = [_Range()] * len(shape)
    implied = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    windows = (axis for axis in range(len(shape)) if axis not in implied)
    for axis, source in zip(windows, numbers.update_window_dims, strict=True):
        tile[axis] = _Range(0, 1, updated[source], source)
    sources = [i for i in range(len(updated)) if i not in numbers.update_window_dims]
    grid = np.indices(indices.shape[:-1], sparse=True)
    columns = dict(zip(numbers.scatter_dims_to_operand_dims, np.moveaxis(indices, -1, 0)))
    for axis, i in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims):
        columns[axis] = np.broadcast_to(grid[i], indices.shape[:-1])
    unclaimed = {i for i, n in enumerate(indices.shape[:-1]) if n > 1}
    for axis, column in columns.items():
        start = int(column.flat[0])
        tile[axis] = tile[axis]._replace(start=start)
        if (column == start).all():
            continue
        steps = {i: int(column.take([1], i).flat[0]) - start for i in unclaimed}
        along = next((i for i, s in steps.items() if (column == start + s * grid[i]).all()), None)
        if along is None or tile[axis].count > 1:
            return None
        unclaimed.remove(along)
        tile[axis] = _Range(start, steps[along], column.shape[along], sources[along])
    inside = all(
        0 <= end < n for r, n in zip(tile, shape, strict=True) for end in (r.start, r.last)
    )
    return tile if inside and not unclaimed else None


def is_default_draw(eqn: core.JaxprEqn) -> bool:
    """Whether it is `random_bits` of the generator that `threefry` computes."""
    if eqn.primitive.name != "random_bits":
        return False
    with eqn.ctx.manager:
        if not jax.config.jax_threefry_partitionable:
            return False
    key: Any = eqn.invars[0].aval
    size = math.prod(eqn.params["shape"])
    ordinary = eqn.params.get("num_streams", 1) == 1 and eqn.params.get("out_sharding") is None
    return ordinary and str(key.dtype) == "key<fry>" and isinstance(size, int) and size <= 2**31


def bernoulli_by_bits(call: core.JaxprEqn, operands: Sequence[Operand]) -> core.ClosedJaxpr | None:
    """A shorter body for a call of `jax.random.bernoulli`, with the same result.

    A float32 uniform draw is the top 23 of its bits over 2^23, so those can be compared instead.
    """
    if call.params.get("name") != "_bernoulli":
        return None
    body = call.params["jaxpr"]
    steps = [eqn.params.get("name", eqn.primitive.name) for eqn in body.eqns]
    types = [(x.shape, str(x.dtype)) for x in body.in_avals]
    if steps != ["_uniform", "lt"] or types != [((), "key<fry>"), ((), "float32")]:
        return None
    (result,) = body.out_avals
    if any(result.sharding.spec.partitions):
        return None

    def draw(key: Array, p: Array) -> Array:
        known = operands[1].known
        xp, chance = (np, np.float32(known())) if known else (jnp, p)
        count = xp.ceil(xp.where(chance > 0, xp.minimum(chance, 1), 0) * 2**23).astype(np.uint32)
        return jax.random.bits(key, result.shape, np.uint32) >> 9 < count

    with call.ctx.manager:
        return jax.make_jaxpr(draw)(*body.in_avals)


def _random_bits(eqn: core.JaxprEqn, operands: Sequence[Operand]) -> Array | None:
    if not is_default_draw(eqn):
        return None
    key, shape = operands[0].array, eqn.params["shape"]
    words = jax.random.key_data(key)
    halves = [words[..., i].reshape(*key.shape, *[1] * len(shape)) for i in range(2)]
    positions = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return primitive.bind(_threefry(eqn.params["bit_width"]), *halves, positions)[0]


@functools.cache
def _threefry(width: int) -> program.Program:
    dtype, word = np.dtype(f"u{width // 8}"), jax.ShapeDtypeStruct((), np.uint32)
    return program.trace("threefry", lambda a, b, i: [threefry.bits(a, b, i, dtype)], [word] * 3)


# Applied when a function is traced, so that its derivatives are elementwise too.
EARLY: dict[str, Rule] = {
    "argmax": _first_largest,
    "cumsum": _running_count,
    "dot_general": _outer_product,
    **dict.fromkeys(_COMBINATIONS, _static_update),
}
# Applied on the way to a kernel, to what derivative rules and `vmap` have added as well.
LATE: dict[str, Rule] = {**EARLY, "random_bits": _random_bits, "polynomial": _polynomial}

"""Choosing between values."""

import functools
from typing import Any, cast, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise.formulas import ordering
from jax_elemwise.formulas.derivatives import Formula
from jax_elemwise.ops.define import by_order, elementwise, for_every_real, op, operand, positional


@overload
def where(
    condition: ArrayLike, /, *, size: int | None = None, fill_value: Any = None
) -> tuple[Array, ...]: ...
@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Array: ...
def where(
    condition: ArrayLike,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    /,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Array | tuple[Array, ...]:
    """x where `condition` is nonzero, and y elsewhere.

    Without x and y it is `jnp.nonzero(condition, size=size, fill_value=fill_value)`, which is not
    elementwise and runs on XLA.

    Examples:
      >>> je.where(jnp.array([True, False]), 1.0, jnp.array([5.0, 6.0]))
      Array([1., 6.], dtype=float32)
    """
    if x is None or y is None or size is not None or fill_value is not None:
        # The one-argument form, or a mistake that JAX reports.
        return cast(Formula, jnp.where)(condition, x, y, size=size, fill_value=fill_value)
    return _where(operand("where", condition, 0), operand("where", x, 1), operand("where", y, 2))


@op()
def _where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    return elementwise("where", jnp.where, condition, x, y)


@op()
def clip(
    arr: ArrayLike | None = None, /, min: ArrayLike | None = None, max: ArrayLike | None = None
) -> Array:
    """`minimum(maximum(arr, min), max)`. A bound of `None` is left out.

    Examples:
      >>> je.clip(jnp.array([-3, 1, 9]), 0, 5)
      Array([0, 1, 5], dtype=int32)
    """
    if arr is None:
        raise ValueError("No input was provided to the clip function.")
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    return by_order("clip", positional(jnp.clip, bounds), arr, *bounds.values())


@op()
def masked_fill(x: ArrayLike, mask: ArrayLike, value: ArrayLike) -> Array:
    """`value` where the boolean `mask` is set and x elsewhere, in the dtype of x. All broadcast.

    Examples:
      >>> je.masked_fill(jnp.array([1.0, 2.0]), jnp.array([True, False]), -np.inf)
      Array([-inf,   2.], dtype=float32)
    """

    def formula(x: Array, mask: Array, value: Array) -> Array:
        if mask.dtype != bool:
            raise TypeError(f"the mask must be boolean, got {mask.dtype}")
        return jnp.where(mask, compat.convert(value, x.dtype, jax.typeof(x).weak_type), x)

    return elementwise("masked_fill", formula, x, mask, value)


@op()
def cond_leq_mov(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """c where `a <= b` and zero elsewhere, in the dtype of c.

    Examples:
      >>> je.cond_leq_mov(jnp.array([1, 2, 3]), 2, 7.0)
      Array([7., 7., 0.], dtype=float32, weak_type=True)
    """
    return _move_if("cond_leq_mov", jnp.less_equal, a, b, c)


@op()
def cond_lt_mov(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """c where `a < b` and zero elsewhere, in the dtype of c.

    Examples:
      >>> je.cond_lt_mov(jnp.array([1, 2, 3]), 2, 7.0)
      Array([7., 0., 0.], dtype=float32, weak_type=True)
    """
    return _move_if("cond_lt_mov", jnp.less, a, b, c)


def _move_if(name: str, relation: Formula, *operands: ArrayLike) -> Array:
    def moved_if(test: Formula) -> Formula:
        return lambda a, b, c: jnp.where(test(a, b), c, jnp.zeros_like(c))

    formula = moved_if(functools.partial(ordering.compared, relation))
    return elementwise(name, formula, *operands, like=for_every_real(formula, moved_if(relation)))

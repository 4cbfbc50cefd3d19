"""Keeps the padding channels of a blocked layout out of derivatives.

A kernel computes them like any other, and then clears them. Their cotangent is zero, but they may
hold 0 / 0, and zero times that would reach the gradient of every operand that is broadcast.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_elemwise.quantization import layouts


def apply(
    function: Callable[..., Array], operands: Sequence[Any], layout: str | None, channels: int
) -> Array:
    """An elementwise `function` of pytrees of scalars and of images in `layout`, which broadcast.

    Under differentiation, and only then, it sees the first channel in the place of the padding.
    """
    if layout is None or not layouts.has_padding(layout, channels):
        return function(*operands)
    mask = jax.eval_shape(lambda: layouts.real_channels(layout, channels))

    def widened(x: Array) -> Array:
        shape = jnp.broadcast_shapes(x.shape, mask.shape) if _has_channels(x) else x.shape
        return jnp.broadcast_to(x, shape)

    operands = jax.tree.map(widened, operands)
    closed = jax.make_jaxpr(function)(*operands)
    # All that it closes over passes through too, as a tangent of that alone needs the rule as well.
    leaves = jax.tree.leaves(operands)
    blocked = [jnp.ndim(x) == 5 and x.shape[1::3] == mask.shape[1::3] for x in closed.consts]
    padded = (*blocked, *map(_has_channels, leaves))
    arrays = _filled(layout, channels, padded, [*closed.consts, *leaves])
    return jax.core.eval_jaxpr(closed.jaxpr, arrays[: len(blocked)], *arrays[len(blocked) :])[0]


def _has_channels(x: Array) -> bool:
    return x.ndim > 0 and x.shape[1] * x.shape[-1] != 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _filled(layout: str, channels: int, padded: Sequence[bool], arrays: list[Any]) -> list[Any]:
    return arrays


@functools.partial(_filled.defjvp, symbolic_zeros=True)
def _filled_jvp(
    layout: str, channels: int, padded: Sequence[bool], primals: Any, tangents: Any
) -> Any:
    (arrays,), (along,) = primals, tangents
    is_real = layouts.real_channels(layout, channels)
    values = [jnp.where(is_real, x, x[:, :1, :, :, :1]) if f else x for x, f in zip(arrays, padded)]
    return values, [
        jnp.where(is_real, t, 0) if flag and not isinstance(t, SymbolicZero) else t
        for t, flag in zip(along, padded, strict=True)
    ]

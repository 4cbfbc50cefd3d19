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
    # What it closes over passes through too, as a tangent of that alone needs the rule as well.
    captured, leaves = _filled(layout, channels, closed.consts, jax.tree.leaves(operands))
    return jax.core.eval_jaxpr(closed.jaxpr, captured, *leaves)[0]


def _has_channels(x: Array) -> bool:
    return x.ndim > 0 and x.shape[1] * x.shape[-1] != 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _filled(layout: str, channels: int, captured: list[Any], images: list[Array]) -> Any:
    return captured, images


@functools.partial(_filled.defjvp, symbolic_zeros=True)
def _filled_jvp(layout: str, channels: int, primals: Any, tangents: Any) -> Any:
    is_real = layouts.real_channels(layout, channels)

    def filled(x: Array) -> Array:
        return jnp.where(is_real, x, x[:, :1, :, :, :1]) if _has_channels(x) else x

    def cleared(t: Any) -> Any:
        return (
            t if isinstance(t, SymbolicZero) or not _has_channels(t) else jnp.where(is_real, t, 0)
        )

    return (primals[0], [*map(filled, primals[1])]), (tangents[0], [*map(cleared, tangents[1])])

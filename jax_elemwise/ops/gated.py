"""Gated activations: one half of an axis times an activation of the other, read in place."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_elemwise._jax.compat import original_nn
from jax_elemwise.formulas import gelu as gelu_forms
from jax_elemwise.fusion import api
from jax_elemwise.ops.activations import gelu, sigmoid, silu
from jax_elemwise.ops.define import as_array, floating, op


class _OddAxisError(ValueError, AssertionError):
    """`jax.nn.glu` reports an odd axis with an `assert`."""


def _gated(name: str, combine: Callable[[Array, Array], Array], x: ArrayLike, axis: int) -> Array:
    array = as_array(name, x)
    if not -array.ndim <= axis < array.ndim:
        raise IndexError(f"{name}: an array of shape {array.shape} has no axis {axis}")
    if array.shape[axis] % 2:
        raise _OddAxisError(
            f"{name}: the size of axis {axis} must be divisible by 2, got shape {array.shape}"
        )
    return api.apply(name, lambda: combine(*jnp.split(array, 2, axis)), single_op=True)


def _and_mul(name: str, activation: Callable[[Array], Array], x: ArrayLike) -> Array:
    def combine(gate: Array, value: Array) -> Array:
        activated = activation(gate)
        return activated * value.astype(activated.dtype)

    return _gated(name, combine, x, -1)


@op("axis")
def glu(x: ArrayLike, axis: int = -1) -> Array:
    """The first half of `axis` times the sigmoid of the second half.

    >>> je.glu(jnp.array([2.0, 6.0, 0.0, 0.0]))
    Array([1., 3.], dtype=float32)
    """
    return _gated("glu", lambda value, gate: value * sigmoid(gate), x, axis)


@op()
def silu_and_mul(x: ArrayLike) -> Array:
    """SwiGLU: `silu` of the first half of the last axis, times the second half.

    >>> je.silu_and_mul(jnp.array([0.0, 1.0, 5.0, 2.0], jnp.float16))
    Array([0.   , 1.462], dtype=float16)
    """
    return _and_mul("silu_and_mul", silu, x)


@op()
def gelu_and_mul(x: ArrayLike) -> Array:
    """GeGLU: the exact `gelu` of the first half of the last axis, times the second half.

    >>> je.gelu_and_mul(jnp.array([0.0, 1.0, 5.0, 2.0], jnp.float16))
    Array([0.   , 1.683], dtype=float16)
    """
    like = functools.partial(original_nn.gelu, approximate=False)
    activation = functools.partial(floating, "gelu", gelu_forms.erf_form_as_factor, like=like)
    return _and_mul("gelu_and_mul", activation, x)


@op()
def gelu_tanh_and_mul(x: ArrayLike) -> Array:
    """As `gelu_and_mul`, with the tanh approximation of `gelu`.

    >>> je.gelu_tanh_and_mul(jnp.array([0.0, 3.0, 5.0, 2.0], jnp.float16))
    Array([0.   , 5.992], dtype=float16)
    """
    return _and_mul("gelu_tanh_and_mul", gelu, x)

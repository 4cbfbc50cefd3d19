"""Each op as a JAX user would write it without this library."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
from jax import Array


def _prelu(x: Array, weight: Array) -> Array:
    return jnp.where(x > 0, x, weight.reshape(-1, *[1] * (x.ndim - 2)) * x)


def _gated(activation: Callable[[Array], Array], x: Array) -> Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return activation(gate) * value


def _alibi(seq_len: int, num_heads: int, dtype: str) -> Array:
    slopes = 2 ** (-8 * jnp.arange(1, num_heads + 1) / num_heads)
    positions = jnp.arange(seq_len)
    return (-slopes[:, None, None] * jnp.abs(positions[:, None] - positions)).astype(dtype)


def _sinusoidal(seq_len: int, d_model: int, dtype: str) -> Array:
    columns = jnp.arange(d_model)
    angles = jnp.arange(seq_len)[:, None] / 10_000 ** (columns // 2 * 2 / d_model)
    return jnp.where(columns % 2 == 0, jnp.sin(angles), jnp.cos(angles)).astype(dtype)


_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "prelu": _prelu,
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "silu_and_mul": functools.partial(_gated, jax.nn.silu),
    "gelu_and_mul": functools.partial(_gated, functools.partial(jax.nn.gelu, approximate=False)),
    "gelu_tanh_and_mul": functools.partial(_gated, jax.nn.gelu),
    "alibi": _alibi,
    "sinusoidal": _sinusoidal,
    "rsqrt": jax.lax.rsqrt,
    "erf": jax.lax.erf,
    "gammaln": jax.scipy.special.gammaln,
}


def function(op: str) -> Callable[..., Any]:
    return _WRITTEN_OUT.get(op) or getattr(jnp, op, None) or getattr(jax.nn, op)

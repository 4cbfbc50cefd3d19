"""Functions of `(x, weight)` that reduce along rows and use the result again."""

import jax
import jax.numpy as jnp
import numpy as np


def rms_norm(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def layer_norm(x, weight):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt(jnp.var(x, -1, keepdims=True) + 1e-5) * weight + weight


def softmax(x, weight):
    return jax.nn.softmax(x + weight)


def cross_entropy(x, weight):
    labels = jax.nn.one_hot(jnp.arange(x.shape[-2]) % x.shape[-1], x.shape[-1], dtype=x.dtype)
    return -(jax.nn.log_softmax(x * weight) * labels).sum(-1).mean()


def with_statistics(x, weight):
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    return (x - low) * weight / (high - low + 1), high[..., 0], jax.nn.logsumexp(x, -1)


def both_passes(function):
    def run(x, weight):
        results, backward = jax.vjp(function, x, weight)
        weights = jax.tree.map(
            lambda y: (jnp.arange(y.size) % 7 - 2).reshape(y.shape).astype(y.dtype), results
        )
        return jax.tree.leaves((results, backward(weights)))

    return jax.jit(run)


def arguments(shape, dtype):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x).astype(jnp.dtype(dtype)) for x in (shape, shape[-1:])]

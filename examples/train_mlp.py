"""Trains one Flax model twice, on JAX's activations and on ours, and prints both losses.

Run it with `python examples/train_mlp.py`. It needs Flax and Optax.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_elemwise as je


def stock_swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * value


def stock_block(x: Array, bias: Array, residual: Array) -> Array:
    return jax.nn.gelu(x + bias) + residual


@je.fuse
def fused_block(x: Array, bias: Array, residual: Array) -> Array:
    return je.gelu(x + bias) + residual


class Model(nn.Module):
    activation: Callable[[Array], Array]
    gate: Callable[[Array], Array]
    block: Callable[[Array, Array, Array], Array]
    width: int = 32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = self.activation(nn.Dense(self.width)(x))
        x = self.gate(nn.Dense(2 * self.width)(x))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        x = self.block(nn.Dense(self.width, use_bias=False)(x), bias, x)
        return nn.Dense(1)(x)[:, 0]


def train(model: Model, steps: int) -> list[float]:
    """Fits a product of two waves, and returns the loss at each step."""
    x = jax.random.normal(jax.random.key(0), (128, 2))
    y = jnp.sin(x[:, 0]) * jnp.cos(x[:, 1])
    optimizer = optax.adam(3e-3)

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any, Array]:
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((model.apply(p, x) - y) ** 2))(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    params = jax.jit(model.init)(jax.random.key(1), x)
    state, losses = optimizer.init(params), []
    for _ in range(steps):
        params, state, loss = step(params, state)
        losses.append(float(loss))
    return losses


def main(steps: int = 100) -> tuple[list[float], list[float]]:
    stock = train(Model(jax.nn.mish, stock_swiglu, stock_block), steps)
    ours = train(Model(je.mish, je.silu_and_mul, fused_block), steps)
    print("step  stock loss  our loss")
    for i in (*range(0, steps - 1, 20), steps - 1):
        print(f"{i:4}  {stock[i]:10.6f}  {ours[i]:8.6f}")
    return stock, ours


if __name__ == "__main__":
    main()

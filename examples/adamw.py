"""An AdamW step as one kernel per array, which overwrites the weights and both moments.

Run it with `python examples/adamw.py`. It needs Optax, whose result it is compared with.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_elemwise as je

RATE, B1, B2, EPSILON, DECAY = 1e-2, 0.9, 0.999, 1e-8, 1e-2


@je.fuse(donate_argnames=("weight", "mean", "square"))
def adamw(
    weight: Array, gradient: Array, mean: Array, square: Array, scales: Array
) -> tuple[Array, Array, Array]:
    mean = B1 * mean + (1 - B1) * gradient
    square = B2 * square + (1 - B2) * gradient**2
    update = mean * scales[0] / (jnp.sqrt(square * scales[1]) + EPSILON)
    return weight - RATE * (update + DECAY * weight), mean, square


def loss(weights: Any) -> Array:
    return jnp.sum(jnp.cos(weights["matrix"]) ** 2) + jnp.sum((weights["bias"] - 1) ** 2)


# Inside `jit`, only the outermost function can give up its arguments, so it donates them too.
@functools.partial(jax.jit, donate_argnums=(0, 1, 2))
def step(weights: Any, means: Any, squares: Any, count: int) -> Any:
    # The bias corrections are the same for every element, so no thread should compute them.
    scales = 1 / (1 - jnp.array([B1, B2]) ** count)
    update = functools.partial(adamw, scales=scales)
    triples = jax.tree.map(update, weights, jax.grad(loss)(weights), means, squares)
    return jax.tree.transpose(jax.tree.structure(weights), None, triples)


def initial_weights() -> dict[str, Array]:
    return {"matrix": jax.random.normal(jax.random.key(0), (64, 64)), "bias": jnp.zeros(64)}


def main(steps: int = 20) -> tuple[Any, Any]:
    ours = initial_weights()
    means, squares = (jax.tree.map(jnp.zeros_like, ours) for _ in range(2))
    for count in range(1, steps + 1):
        ours, means, squares = step(ours, means, squares, count)

    optimizer, stock = optax.adamw(RATE, B1, B2, EPSILON, weight_decay=DECAY), initial_weights()
    state = optimizer.init(stock)
    for _ in range(steps):
        updates, state = jax.jit(optimizer.update)(jax.grad(loss)(stock), state, stock)
        stock = optax.apply_updates(stock, updates)
    print(f"loss at first {loss(initial_weights()):.3f}")
    print(f"after {steps} steps: Optax {loss(stock):.3f}, fused {loss(ours):.3f}")
    return stock, ours


if __name__ == "__main__":
    main()

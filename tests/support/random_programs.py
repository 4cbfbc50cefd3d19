"""Seeded programs of elementwise steps, views, products, loops and branches."""

import functools

import jax.numpy as jnp
from jax import lax

import jax_elemwise as je


def random_program(rng, divides=False, depth=0):
    """A function of a list of [16, 32] arrays, a matrix and an index, to such a list."""

    def inner():
        return random_program(rng, divides, depth + 1)

    def nested(body, other):
        def run(body, xs, w, i):
            return body([*xs], w, i)[-2:]

        return [
            lambda a, b, w, i: lax.fori_loop(0, 3, lambda k, xs: run(body, xs, w, k), [a, b]),
            lambda a, b, w, i: lax.cond(
                i > 1, functools.partial(run, body), functools.partial(run, other), [a, b], w, i
            ),
        ]

    plain = [
        lambda a, b, w, i: [je.multiply(a, b)],
        lambda a, b, w, i: [a - b, je.maximum(a, b)],
        lambda a, b, w, i: [je.where(a > b, a, (0.5 * b).astype(a.dtype))],
        lambda a, b, w, i: [a @ w],
        lambda a, b, w, i: [(b @ w) + w[3]],
        lambda a, b, w, i: [je.add(a[::-1], b)],
        lambda a, b, w, i: [a.reshape(32, 16).T * b],
        lambda a, b, w, i: [jnp.concatenate([a[:, 16:], -b[:, :16]], 1)],
        lambda a, b, w, i: [jnp.pad(a[2:], ((1, 1), (0, 0))) + b],
        lambda a, b, w, i: [lax.dynamic_update_slice(a, b[:4] * 2, (i, 0))],
        lambda a, b, w, i: [a + lax.dynamic_slice(w, (i, 0), (16, 32))],
        lambda a, b, w, i: [(a.astype("f4") * (2 if a.dtype == "i4" else 1.7) + b).astype(a.dtype)],
        lambda a, b, w, i: list(lax.optimization_barrier((a, b))),
        lambda a, b, w, i: [lax.optimization_barrier(a.reshape(-1) * 2).reshape(16, 32)],
    ]
    if divides:  # XLA ends a fusion at a quotient that is used twice
        plain.insert(4, lambda a, b, w, i: [(q := lax.div(a, b * b + 1)) + b, q * a])
    steps = []
    for _ in range(rng.integers(2, 4) if depth else rng.integers(4, 8)):
        choices = nested(inner(), inner()) if depth < 2 and rng.random() < 0.15 else plain
        steps.append((choices[rng.integers(len(choices))], rng.integers(1, 4), rng.integers(99)))

    def program(xs, w, i):
        for step, recent, any_ in steps:
            xs = xs + step(xs[-recent % len(xs)], xs[any_ % len(xs)], w, i)
        return xs

    return program

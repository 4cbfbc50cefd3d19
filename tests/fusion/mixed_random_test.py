"""Seeded programs of draws, updates, sums and what XLA keeps, against `jit` in float64."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_elemwise as je
from tests.support import harness, operands


@jax.custom_vjp
def quantised(x):
    return jnp.round(x * 7.3) / 7.3


quantised.defvjp(lambda x: (quantised(x), x), lambda x, t: (t / (1 + x * x),))

# Each maps two [4, 8] arrays and a key to a third, and leaves the rows apart.
INSIDE = (
    lambda a, b, key: jnp.tanh(a) * b,
    lambda a, b, key: jnp.where(jax.random.bernoulli(key, 0.7, a.shape), a, 0) + b,
    lambda a, b, key: a + jax.random.normal(key, a.shape) * jax.random.uniform(key, (8,)),
    lambda a, b, key: jnp.select([a > 0.5, b < 0], [b, a * b], -a),
    lambda a, b, key: a.at[:, 1:-1].set(b[:, 2:] - a[:, :-2]),
    lambda a, b, key: a.at[:, ::3].add(b[:, :3]),
    lambda a, b, key: jnp.einsum("bi,bj->bij", a[:, :2], b[:, 4:]).reshape(4, 8),
    lambda a, b, key: quantised(a) - b,
)
# JAX itself refuses these on sharded arrays.
UNSHARDED = (
    lambda a, b, key: jnp.polyval(jnp.array([0.5, -1, 0.25]), jnp.sin(a)),
    lambda a, b, key: jnp.piecewise(a, [a < -0.5, b > 0], [jnp.cos, jnp.negative, 0.25]),
)
BETWEEN = (
    lambda a, b, key: jax.nn.softmax(a) + b,
    lambda a, b, key: a * lax.rsqrt((b * b).mean(-1, keepdims=True) + 1),
    lambda a, b, key: jnp.sin(a @ np.tri(8)) * b,
    lambda a, b, key: jnp.cumsum(a, 1) / 4,
    lambda a, b, key: lax.fori_loop(0, 2, lambda _, x: jnp.cos(x) * b, a),
    lambda a, b, key: a[:, np.array([3, 1, 1, 0, 7, 6, 2, 2])] * b,
)
ENDINGS = (lambda y: y, lambda y: (y * y).sum(), lambda y: y.mean(0), lambda y: jnp.sin(y.sum(1)))
STYLES = ("plain", "vmap", "vmap_of_gradient", "automatic", "explicit", "shard_map")


def random_function(rng, choices):
    steps = [(choices[rng.integers(len(choices))], rng.integers(n + 2)) for n in range(4)]
    ending = ENDINGS[rng.integers(len(ENDINGS))]

    def function(x, y, key, hold=lambda value: value):
        values = [x, y]
        for i, (step, other) in enumerate(steps):
            values.append(hold(step(values[-1], values[other], jax.random.fold_in(key, i))))
        return values[-2], ending(values[-1])

    return function


def with_gradients(function):
    def both(x, y, key):
        results, pullback = jax.vjp(lambda x, y: function(x, y, key), x, y)
        return results, pullback(jax.tree.map(jnp.cos, results))

    return both


class MixedProgramsTest(parameterized.TestCase):
    @parameterized.parameters(range(72) if harness.FULL else [0, 3])
    def test_values_and_gradients_are_those_of_jit(self, seed):
        rng, style, is_whole = np.random.default_rng(seed), STYLES[seed // 2 % 6], seed % 2
        choices = INSIDE + UNSHARDED * (style in STYLES[:4]) + BETWEEN * (not is_whole)
        function = random_function(rng, choices)
        mapped, kind = "vmap" in style, AxisType.Explicit if style == "explicit" else AxisType.Auto
        mesh = Mesh(jax.devices("cpu")[:2], "rows", axis_types=(kind,))
        rows, stacked = P("rows"), lambda f: lambda *xs: [y[None] for y in f(*xs)]
        transform = {
            "vmap": lambda f: with_gradients(jax.vmap(f, (0, None, 0))),
            "vmap_of_gradient": lambda f: jax.vmap(with_gradients(f), (0, None, 0)),
            "shard_map": lambda f: with_gradients(
                jax.shard_map(stacked(f), mesh=mesh, in_specs=(rows, rows, P()), out_specs=rows)
            ),
        }.get(style, with_gradients)

        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.enable_x64())
            x, y = rng.normal(size=(2, 8 if style == "shard_map" else 4, 8))
            key = jax.random.key(seed)
            if mapped:
                x, key = np.stack([x, y - x, -x]), jax.random.split(key, 3)
            elif style != "plain":
                x, y = jax.device_put((x, y), NamedSharding(mesh, rows))
                stack.enter_context(jax.set_mesh(mesh))
            # XLA miscompiles some updates that a reshape follows, so a product comes between them.
            reference = functools.partial(function, hold=lambda v: v * (1 + 2.0**-52))
            want = jax.jit(transform(reference))(x, y, key)
            if is_whole and style not in ("automatic", "explicit"):
                stack.enter_context(operands.backend("cpu"))
            got = jax.jit(transform(je.fuse(function)))(x, y, key)
        for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-10, 1e-10, strict=True)


if __name__ == "__main__":
    absltest.main()

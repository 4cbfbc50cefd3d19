"""Seeded random expression graphs over random broadcasts, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise.core import lowering
from tests.support import harness, ulps


def logistic(x):
    return 1 / (1 + np.exp(-x))


# Each is the JAX form and the NumPy form. The latter also takes complex numbers, whose imaginary
# part carries an exact derivative, so the gradients' reference uses no JAX.
OPERATIONS = (
    (1, jnp.tanh, np.tanh),
    (1, jax.lax.sin, np.sin),
    (1, jax.nn.sigmoid, logistic),
    (1, je.silu, lambda a: a * logistic(a)),
    (1, je.softplus, lambda a: np.log(1 + np.exp(a))),
    (1, lambda a: 0.5 - a, lambda a: 0.5 - a),
    (1, lambda a: jnp.sqrt(a**2 + 1), lambda a: np.sqrt(a * a + 1)),
    (1, jnp.flip, np.flip),
    (
        1,
        lambda a: jnp.roll(a, 1, -1) if a.ndim else a,
        lambda a: np.roll(a, 1, -1) if a.ndim else a,
    ),
    (1, lambda a: a[:1] if a.ndim else a, lambda a: a[:1] if a.ndim else a),
    (2, lambda a, b: a + b, np.add),
    (2, je.subtract, np.subtract),
    (2, lambda a, b: a * jnp.tanh(b), lambda a, b: a * np.tanh(b)),
    (2, lambda a, b: je.multiply(a, b) / 2, lambda a, b: a * b / 2),
    (2, lambda a, b: a / (b * b + 1), lambda a, b: a / (b * b + 1)),
)


def random_case(seed):
    """Operands, and a function of a column of `OPERATIONS` and of them that gives two results."""
    rng = np.random.default_rng(seed)
    full = rng.choice(
        [1, 2, 3, 5, 8, 37], size=rng.integers(1, 5), p=[0.1, 0.25, 0.2, 0.1, 0.25, 0.1]
    )
    shapes = [
        np.where(rng.random(len(full)) < 0.7, full, 1)[rng.integers(len(full) + 1) * (i > 0) :]
        for i in range(rng.integers(2, 5))
    ]
    operands = [rng.uniform(-2, 2, shape).astype(np.float32) for shape in shapes]
    steps = []
    for count in range(len(operands), len(operands) + rng.integers(4, 12)):
        operation = OPERATIONS[rng.integers(len(OPERATIONS))]
        steps.append((operation, [count - 1, rng.integers(count)][-operation[0] :]))

    def function(column, *values):
        values = list(values)
        for operation, sources in steps:
            values.append(operation[column](*(values[i] for i in sources)))
        return sum(values[len(operands) + 1 :], values[0]), values[-1]

    return function, operands


class RandomGraphsTest(parameterized.TestCase):
    @parameterized.parameters(range(100 if harness.FULL else 8))
    def test_values_and_gradients_match_numpy(self, seed):
        function, operands = random_case(seed)
        exact = list(map(ulps.widen, operands))
        rng, wanted = np.random.default_rng(seed), function(2, *exact)
        weights = tuple(rng.uniform(-1, 1, np.shape(y)).astype(np.float32) for y in wanted)

        def both_ways(weights, *operands):
            results, backward = jax.vjp(je.fuse(lambda *xs: function(1, *xs)), *operands)
            return results, backward(weights)

        with je.backend(harness.KERNEL), lowering.recording() as routes:
            results, gradients = jax.jit(both_ways)(weights, *operands)
        self.assertEqual([route.kernel is not None for route in routes], [True, True])
        for got, want in zip(results, wanted, strict=True):
            self.assertEqual(got.shape, np.shape(want))
            np.testing.assert_allclose(got, want, rtol=5e-6, atol=5e-6)

        for i, gradient in enumerate(gradients):
            for element in rng.permutation(gradient.size)[:8]:
                moved = [x.astype(complex) for x in exact]
                moved[i].reshape(-1)[element] += 1e-30j
                pairs = zip(weights, function(2, *moved), strict=True)
                terms = np.concatenate([np.ravel(w * np.imag(y) * 1e30) for w, y in pairs])
                allowed = 5e-6 * (np.abs(terms).sum() + 1)
                self.assertAlmostEqual(np.ravel(gradient)[element], terms.sum(), delta=allowed)


if __name__ == "__main__":
    absltest.main()

"""JAX's settings hold inside `fuse` as under `jit`, also where they cover only a part of it."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import harness, operands
from tests.support.fusing import FusedTestCase, normal


class SettingsTest(FusedTestCase):
    @parameterized.product(backend=("xla", "cpu", harness.KERNEL), around=(False, True))
    def test_float64_in_a_part_of_a_program(self, backend, around):
        def part(x):
            with jax.enable_x64():
                return ((x.astype("float64") + 1e9) - 1e9).astype("float32") * x

        def outer(x):
            with jax.enable_x64(around):
                return je.fuse(lambda x: je.relu(part(x)))(x)

        x = np.arange(4096, dtype=np.float32) / 4
        with operands.backend(backend):
            np.testing.assert_array_equal(jax.jit(outer)(x), x * x)
            np.testing.assert_array_equal(jax.jit(jax.vmap(outer))(x[None])[0], x * x)

    @parameterized.product(draw=(jax.random.uniform, jax.random.bernoulli), inner=(False, True))
    def test_a_draw_has_the_bits_of_the_setting_at_its_own_line(self, draw, inner):
        def function(key, x):
            with jax.threefry_partitionable(inner):
                return draw(key, shape=x.shape) * x

        given = jax.random.key(0), normal(400, 400)
        with jax.threefry_partitionable(not inner):
            np.testing.assert_array_equal(je.fuse(function)(*given), jax.jit(function)(*given))

    def test_the_backward_pass_is_not_taken_for_the_reuse_of_a_key(self):
        function = lambda x, key: x * jax.random.uniform(key)

        def results(wrap):
            return jax.jit(jax.value_and_grad(wrap(function)))(2.0, jax.random.key(0))

        with jax.debug_key_reuse(True):
            self.assert_close(results(je.fuse), results(jax.jit), 1e-6)
            twice = lambda key: je.fuse(function)(1.0, key) + jax.random.uniform(key)
            with self.assertRaises(jax.errors.KeyReuseError):
                jax.jit(twice)(jax.random.key(0))


if __name__ == "__main__":
    absltest.main()

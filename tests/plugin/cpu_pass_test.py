"""What the pass swaps on a CPU, and that a program then computes what it did before."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from jax_elemwise.cpu import schedule
from tests.support import harness, operands, stand_ins, swapping, ulps
from tests.support.on_cpu import CpuTest, X, has_kernel
from tests.support.random_programs import random_program


def statuses(function, *args):
    entries = je.explain(function, *args).entries
    return [x.status for x in entries if x.status != "xla" for _ in range(x.count)]


class AutoTest(CpuTest):
    def test_an_op_and_its_neighbours_become_one_kernel(self):
        self.assertEqual(statuses(lambda x: je.gelu(x * 2 + x[0]) + x, X), ["swapped"])

    @parameterized.product(name=("gelu", "mish", "sin", "log1p"), dtype=("bfloat16", "float32"))
    def test_jit_gives_the_bits_of_an_eager_call(self, name, dtype):
        op, x = getattr(je, name), jnp.asarray(X, dtype)
        with operands.cpu_kernel_runs():
            jitted = np.asarray(jax.jit(lambda x: op(x))(x), np.float32)
        np.testing.assert_array_equal(jitted, np.asarray(op(x), np.float32))

    def test_isfinite_works_on_the_bits_that_xla_widened(self):
        def attributes(real, kernel):
            nests.extend(schedule.nests(kernel, real.isa))
            return real.attributes(kernel)

        nests, x = [], np.tile(ulps.every(jnp.bfloat16), 4)
        with stand_ins.targets_with(attributes=attributes), operands.cpu_kernel_runs():
            got = np.asarray(jax.jit(lambda x: je.isfinite(x))(x))
        np.testing.assert_array_equal(got, x.view("u2") & 0x7F80 != 0x7F80)
        self.assertEqual([nest.loop.inputs[0].dtype for nest in nests], [np.int16])

    def test_a_formula_that_xla_splits_is_joined_again(self):
        function = lambda x, g: jax.vjp(je.mish, x)[1](g)
        self.assertEqual(statuses(function, X, X), ["swapped"])

    def test_small_arrays_and_other_fusions_stay_with_xla(self):
        self.assertFalse(has_kernel(lambda x: (je.gelu(x) @ x.T) + 1, X[:4, :4]))
        self.assertFalse(has_kernel(jnp.sin, X))
        self.assertEqual(statuses(je.add, 1.0, 2.0), ["kept"])

    @parameterized.parameters((je.tanh, 3000), (je.betaln, 300))
    def test_a_small_formula_wakes_no_threads(self, op, size):
        function, x = lambda a, b: (op(*[a] * (1 + (op is je.betaln))), b + 1), X.ravel()[:size]
        self.assertNotIn('partitions":["', jax.jit(function).lower(x, x).compile().as_text())

    @parameterized.parameters("fmod", "floor_divide")
    def test_a_small_op_that_xla_splits_and_hands_over_is_one_kernel(self, name):
        x = jnp.arange(1, 101)
        function = lambda a, b: getattr(je, name)(a, b)
        self.assertEqual(statuses(function, x, x), ["swapped"])
        np.testing.assert_array_equal(
            jax.jit(function)(-x, x[::-1]), getattr(np, name)(-x, x[::-1])
        )

    @parameterized.parameters((100, False), (1000, True))
    def test_plain_arithmetic_is_a_kernel_where_xla_would_hand_it_over(self, size, kernel):
        x = X.ravel()[:size]
        self.assertEqual(has_kernel(lambda a: je.add(a, a), x), kernel)
        self.assertEqual("custom-call" in je.relu.lower(x).compile().as_text(), kernel)

    @parameterized.parameters(6, 8, -3)
    def test_xla_shares_a_power_among_threads_no_sooner_than_jaxs(self, n):
        with je.backend("xla"):
            compiled = jax.jit(lambda x: je.power(x, n)).lower(jnp.ones(10**4)).compile()
        self.assertNotIn('partitions":["', compiled.as_text())

    def test_the_xla_backend_has_no_kernels_even_when_installed(self):
        with swapping.installed(), je.backend("xla"):
            self.assertFalse(has_kernel(lambda x: je.mish(jnp.sin(x)), X))


class InstallTest(CpuTest):
    @parameterized.parameters(
        (jnp.sin, "float32"),
        (jnp.log, "float64"),
        (lambda x: jnp.power(x, x), "float32"),
        (lax.erf, "float64"),
    )
    def test_xlas_slow_functions_are_replaced(self, function, dtype):
        with jax.enable_x64():
            x = jnp.asarray(abs(X), dtype)
            before = function(x)
            with swapping.installed(), operands.cpu_kernel_runs():
                after = function(x)
        np.testing.assert_allclose(after, before, 4 * np.finfo(dtype).eps)

    def test_plain_arithmetic_is_left_alone(self):
        with swapping.installed():
            self.assertFalse(has_kernel(lambda x: x * x + 1, X))

    @parameterized.parameters(False, True)
    def test_a_run_of_fusions_becomes_one_kernel(self, donated):
        def greeks(spot, strike, scale):
            price = lambda s, k: s * jnp.sin(s / k) - k * jnp.exp(-(scale**2) * s / k) / (1 + s * s)
            return jax.vmap(jax.value_and_grad(price, (0, 1)))(spot.ravel(), strike.ravel())

        spot, strike = abs(np.asarray(X)) + 1, abs(np.asarray(X[::-1])) + 2
        before = jax.jit(greeks)(spot, strike, 0.5)
        with swapping.installed():
            self.assertEqual(statuses(greeks, spot, strike, 0.5).count("swapped"), 1)
            compiled = jax.jit(greeks, donate_argnums=(0, 1) * donated)
            with operands.cpu_kernel_runs():
                after = jax.device_get(compiled(jnp.ravel(spot), jnp.ravel(strike), 0.5))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), after, before)

    def test_a_scan_updates_its_carry_and_its_stack(self):
        def solve(x):
            return lax.scan(lambda c, _: (c + 0.1 * jnp.sin(c), jnp.cos(c)), x, length=4)

        before = jax.jit(solve)(X)
        with swapping.installed():
            self.assertEqual(statuses(solve, X).count("swapped"), 2)
            after = jax.jit(solve)(X)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), after, before)


class RandomProgramTest(CpuTest):
    @parameterized.parameters(range(150 if harness.FULL else 8))
    def test_swapping_everything_in_place_changes_no_value(self, seed):
        """Integers make XLA's own results an exact reference."""
        rng = np.random.default_rng(seed)
        program = random_program(rng, divides=True)
        xs = list(rng.integers(-9, 9, (3, 16, 32), np.int32))
        w, donated = rng.integers(-2, 2, (32, 32), np.int32), (0,) * (seed % 2)

        def run():
            function = jax.jit(lambda *args: program(*args)[-3:], donate_argnums=donated)
            return jax.device_get(function(list(map(jnp.array, xs)), w, seed % 4))

        with je.backend("xla"):
            wanted = run()
        with (
            swapping.every_swap(),
            operands.cpu_kernel_runs(),
            self.assertNoLogs("jax_elemwise", "WARNING"),
        ):
            np.testing.assert_array_equal(run(), wanted)


if __name__ == "__main__":
    absltest.main()

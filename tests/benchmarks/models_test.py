"""Whole models at their real sizes are no worse off than with `jax.nn`, and the benchmark works."""

import contextlib
import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from scipy import integrate

import jax_elemwise as je
from benchmarks import models
from benchmarks.models import __main__ as command
from benchmarks.models import compile_time, cpu, measurement, networks, scientific
from jax_elemwise._jax import compat
from tests.support import harness, stand_ins, swapping

QUICK_MODELS = ("gelu_mlp-training", "mish_mlp-forward", "conv-training")


@swapping.needs_pass
class RealSizeTest(parameterized.TestCase):
    @parameterized.product(
        name=models.NAMES if harness.FULL else QUICK_MODELS,
        triton=(False, True) if harness.FULL else (False,),
    )
    def test_no_more_kernels_or_memory(self, name, triton):
        options = {"xla_gpu_enable_triton_gemm": triton}
        stock, *others = models.measure(name, timed=False, compiler_options=options).values()
        self.assertEqual(stock["share"], 0)
        for ours in others:
            self.assertLessEqual(ours["kernels"], stock["kernels"])
            self.assertLessEqual(ours["collectives"], stock["collectives"])
            self.assertLessEqual(ours["temporary_bytes"], 1.02 * stock["temporary_bytes"])
            self.assertGreaterEqual(ours["translatable"], 0.9)
            if name != "decode-forward":  # whose activations are too small to swap
                self.assertGreater(ours["share"], 0)

    @absltest.skipUnless(harness.FULL, "it compiles three blocks in each variant")
    def test_a_residual_stream_stays_in_one_buffer(self):
        size = dataclasses.replace(networks.MODELS["gpt2"][1], layers=3)
        stock, _, ours = models.measure("gpt2-forward", timed=False, size=size).values()
        self.assertLessEqual(ours["temporary_bytes"], 1.02 * stock["temporary_bytes"])

    @parameterized.product(
        name=models.NAMES if harness.FULL else ["mish_mlp-training"],
        triton=(False, True) if harness.FULL else (True,),
    )
    @pytest.mark.slow
    def test_no_live_buffer_is_overwritten(self, name, triton):
        family, kind = name.split("-")
        make, size = networks.MODELS[family]
        model = make(size)
        with measurement.using("install") as nn:
            step, donated = model.step(kind, nn)
            result = swapping.compiled(
                step, model.weights, model.inputs, triton=triton, donate_argnums=donated
            )
        self.assertNotIn("failed", result.reasons)
        result.check_structure()
        in_place = sum(len(decision.kernel.aliases) for decision in result.swapped)
        self.assertGreaterEqual(result.check_memory(), in_place)


class BenchmarkTest(absltest.TestCase):
    @pytest.mark.slow
    def test_a_timed_run_compares_results_and_leaves_nothing_installed(self):
        results = models.measure("mish_mlp-training", timed=True, small=True)
        self.assertEqual(tuple(results), measurement.VARIANTS)
        self.assertTrue(all(x["microseconds"] > 0 for x in results.values()))
        self.assertIs(jax.nn.mish, compat.original_nn.mish)

    def test_a_wrong_result_is_not_timed(self):
        def zeros(real, kernel):
            return lambda operands: [jnp.zeros(x.size, x.dtype) for x in kernel.results]

        with (
            stand_ins.targets_with(build=zeros),
            je.backend(harness.KERNEL),
            self.assertRaisesRegex(AssertionError, "drop-in"),
        ):
            models.measure("mish_mlp-forward", timed=True, small=True)

    def test_a_missed_target_is_named(self):
        times = {"stock": 145, "drop-in": 99, "install": 101}
        results = {variant: {"microseconds": time} for variant, time in times.items()}
        (missed,) = command.misses("mish_mlp-forward", results)
        self.assertIn("install: 1.44 times", missed)
        self.assertEmpty(list(command.misses("gpt2-forward", results)))

    @absltest.skipIf(harness.ON_GPU, "it takes timings here")
    def test_without_a_gpu_it_says_that_there_are_no_timings(self):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self.assertEqual(command.main(["mish_mlp-forward", "--small", "--no-triton"]), 0)
        self.assertIn("not timings", printed.getvalue())
        self.assertNotIn("µs", printed.getvalue())

    def test_slow_compiles_are_a_miss(self):
        seconds = {"stock": 10, "drop-in": 9, "install": 12.1}
        compiles = {variant: compile_time.Compile(x, 0) for variant, x in seconds.items()}
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = command.main(["gpt2-forward", "--compile-time"], lambda *_, **__: compiles)
        self.assertEqual(status, 1)
        self.assertIn("Missed: gpt2-forward: 1.21 times", printed.getvalue())

    @swapping.needs_pass
    @pytest.mark.slow
    def test_compiles_are_timed_in_each_variant_with_its_kernels(self):
        compiles = compile_time.measure("mish_mlp-forward", target="h100", small=False, repeats=1)
        self.assertEqual(tuple(compiles), measurement.VARIANTS)
        self.assertGreater(min(x.seconds for x in compiles.values()), 0)
        self.assertEqual([x.kernels for x in compiles.values()], [0, *[compile_time.LAYERS] * 2])

    def test_an_unknown_model_is_refused(self):
        with self.assertRaisesRegex(ValueError, "Unknown model 'bert'"):
            models.measure("bert", timed=False)


class ScientificTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    def test_an_option_at_the_money_has_its_closed_form_price_and_greeks(self):
        found = jax.jit(scientific.black_scholes)(*np.array([[100], [100], [1], [0.05], [0.2]]))
        expected = dict(
            price=10.45058, delta=0.636831, gamma=0.018762, theta=-6.41403, rho=53.2325, vega=37.524
        )
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, rtol=1e-5, err_msg=name)

    def test_the_pendulum_follows_its_equation(self):
        def slope(t, y):
            return y[1], 1.2 * np.cos(2 * t / 3 + 0.7) - 9.81 * np.sin(y[0]) - 0.5 * y[1]

        expected = integrate.solve_ivp(slope, (0, 0.1), (2.0, -1.0), rtol=1e-10).y[:, -1:]
        found = jax.jit(scientific.pendulum)(*np.array([[2.0], [-1.0], [0.7]]))
        np.testing.assert_allclose(found, expected, rtol=1e-6)

    def test_a_cpu_run_times_both_variants_and_has_its_own_targets(self):
        results = cpu.measure("pendulum", small=True)
        self.assertEqual(tuple(results), ("stock", "install"))
        results["stock"]["microseconds"] = 1.9 * results["install"]["microseconds"]
        (missed,) = command.misses("pendulum", results, on_cpu=True)
        self.assertIn("1.90 times stock's speed, short of 2.00", missed)


if __name__ == "__main__":
    absltest.main()

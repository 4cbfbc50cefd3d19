"""The pass merges fusions and recomputes saved arrays, and no value or buffer suffers by it."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from benchmarks.models import figures
from tests.support import harness, stand_ins, swapping
from tests.support.random_programs import random_program
from tests.support.swapping import shaped

X, SQUARE = shaped(16, 32), shaped(32, 32)
LARGE, WEIGHTS = shaped(16384, 1024), shaped(1024, 1024)
# XLA would do most of the merging itself, so these leave the siblings, or every step, to the pass.
APART = {"xla_disable_hlo_passes": "multi_output_fusion"}
UNFUSED = {"xla_disable_hlo_passes": "multi_output_fusion,priority-fusion"}


def _siblings(x, w):
    y = x @ w
    return je.silu(y), je.multiply(y, y)


def _gated_layers(activation):
    def loss(weights, x):
        for up, down in weights:
            gate, value = jnp.split(x @ up, 2, axis=-1)
            x = x + (activation(gate) * value) @ down
        return jnp.mean(jnp.square(x.astype("f4")))

    return jax.grad(loss)


@swapping.needs_pass
class RealSizeTest(parameterized.TestCase):
    # XLA itself recomputes our silu. It takes a sine for too costly, and leaves that to the pass.
    @parameterized.parameters((jax.nn.silu, je.silu, 0), (jnp.sin, je.sin, 4))
    def test_an_activation_is_recomputed_rather_than_saved(self, plain, op, by_the_pass):
        args = [(shaped(1024, 8192), shaped(4096, 1024))] * 4, shaped(8192, 1024)
        stock, ours = (swapping.compiled(_gated_layers(f), *args) for f in (plain, op))
        self.assertGreaterEqual(ours.reasons.count("recomputes"), by_the_pass)
        self.assertEqual([len(d.kernel.results) for d in ours.swapped], [1] * 8)
        self.assertLessEqual(
            *(figures.of(x.build.compiled)["temporary_bytes"] for x in (ours, stock))
        )
        ours.check_structure()
        ours.check_memory()

    def test_a_saved_array_stays_if_its_source_would_live_longer(self):
        def fn(x, w):
            value = je.mish(y := x @ w)
            # Without the barrier XLA recomputes it by itself.
            saved, product = lax.optimization_barrier((value, value * y))
            return (product @ w) * saved

        with stand_ins.targets_with(regrouping_pays=lambda *_: True):
            result = swapping.compiled(fn, LARGE, WEIGHTS)
        self.assertEqual([len(d.kernel.results) for d in result.swapped], [2])

    def test_a_gated_units_gradients_are_one_kernel_behind_triton_products(self):
        def backward(x, g, up, gate):
            return jax.vjp(lambda a, b: je.silu(a) * b, x @ gate, x @ up)[1](g @ up)

        result = swapping.compiled(backward, LARGE, LARGE, WEIGHTS, WEIGHTS, triton=True)
        (merged,) = result.swapped
        self.assertEqual(result.merged, [merged])
        self.assertEqual(merged.nbytes, 5 * 2 * LARGE.size)
        self.assertEqual(result.build.xla_kernels, 2)
        result.check_memory()

    @parameterized.named_parameters(
        ("none_of_our_ops", lambda x: (x * 3, x + 1)),
        ("other_halves", lambda x: (je.silu(x[:8192]), je.mish(x[8192:]))),
        ("a_transpose", lambda x: (je.silu(x), x.T * 3)),
        ("a_row_sum", lambda x: (je.silu(x), x.sum(1))),
    )
    def test_what_would_not_gain_stays_apart(self, fn):
        with swapping.installed(names=False):
            self.assertEmpty(swapping.compiled(fn, LARGE, flags=APART).merged)

    def test_a_merged_kernel_that_fails_leaves_its_parts(self):
        def build(real, kernel):
            return stand_ins.failing if len(kernel.results) == 2 else real.build(kernel)

        with stand_ins.targets_with(build=build), self.assertLogs(level="WARNING"):
            result = swapping.compiled(_siblings, LARGE, WEIGHTS, triton=True)
        self.assertCountEqual([d.ops for d in result.swapped], [("silu",), ("multiply",)])

    def test_a_fault_while_merging_is_logged_and_leaves_the_swaps(self):
        fault = stand_ins.targets_with(regrouping_pays=stand_ins.failing)
        with fault, self.assertLogs(level="WARNING") as logs:
            result = swapping.compiled(_siblings, LARGE, WEIGHTS, triton=True)
        self.assertIn("injected", logs.output[0])
        self.assertLen(result.swapped, 2)


def _read_before_an_update(a, w):
    """The square cannot wait for the difference, because its operand is overwritten in between."""
    square = je.multiply(a, a)
    updated = lax.dynamic_update_slice(a, w[:2], (w[0, 0].astype(int), 0))
    return updated, square - updated


def _written_after_a_product(a, w):
    """The first result takes the buffer of `a`, which the product must read first."""
    square = je.multiply(a, a)
    return je.add(a, a), square @ a.T


@swapping.needs_pass
class EveryMergeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(swapping.every_swap(regrouping_pays=lambda *_: True))

    def checked(self, fn, *args, seed=0, flags=APART, **options):
        result = swapping.compiled(fn, *args, flags=flags, **options)
        self.assertNotIn("failed", result.reasons)
        result.check_values(seed)
        result.check_memory()
        return result

    def test_three_siblings_in_two_shapes(self):
        def fn(a):
            return je.silu(a), je.multiply(a, 3).reshape(-1), a.reshape(8, 64) > jnp.arange(64)

        (merged,) = self.checked(fn, X).swapped
        self.assertEqual((len(merged.kernel.operands), len(merged.kernel.results)), (1, 3))

    def test_a_result_that_only_the_second_reads_is_not_stored(self):
        result = self.checked(lambda a, b: je.add(a, b) * a, X, X, flags=UNFUSED)
        (merged,) = result.swapped
        self.assertEqual(result.merged, [merged])
        self.assertLen(merged.kernel.results, 1)

    def test_a_read_does_not_move_past_a_write(self):
        self.assert_only_donation_keeps_apart(_read_before_an_update)

    def test_a_write_does_not_move_before_a_read(self):
        self.assert_only_donation_keeps_apart(_written_after_a_product)

    def assert_only_donation_keeps_apart(self, fn):
        free, tied = (self.checked(fn, X, SQUARE, donate_argnums=x, flags=UNFUSED) for x in ((), 0))
        self.assertGreater(len(free.merged), len(tied.merged))

    def test_the_checks_notice_a_wrong_merge(self):
        result = self.checked(_siblings, X, SQUARE)
        result.before = result.before.replace("index=1", "index=0")
        self.assertRaises(AssertionError, result.check_values)

    def test_random_programs(self):
        merges = 0
        with self.assertNoLogs(level="WARNING"):
            # In 9 and 85, a fusion waits for another that is merged in the same round.
            for seed in range(100) if harness.FULL else (0, 1, 9, 85):
                with self.subTest(seed=seed):
                    merges += len(self.random_program(seed).merged)
        self.assertGreater(merges, 0)

    def random_program(self, seed):
        program = random_program(np.random.default_rng(1000 + seed))
        return self.checked(
            lambda a, b, w, i: program([a, b], w, i)[-4:],
            *(X, X, SQUARE, shaped(dtype=jnp.int32)),
            seed=seed,
            flags=(APART, UNFUSED)[seed % 2],
            donate_argnums=tuple(range(seed % 3)),
        )


if __name__ == "__main__":
    absltest.main()

"""Reductions along rows inside a CPU kernel, against the same function in float64 on XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import cpu_kernels, harness, operands, ulps
from tests.support.on_cpu import CpuTest
from tests.support.row_functions import (
    arguments,
    both_passes,
    cross_entropy,
    layer_norm,
    rms_norm,
    softmax,
    with_statistics,
)

FUNCTIONS = (rms_norm, layer_norm, softmax, cross_entropy, with_statistics)
LOSSES = {
    "one_hot": lambda x, i: -(jax.nn.log_softmax(x) * jax.nn.one_hot(i, x.shape[-1])).sum(-1),
    "indexed": lambda x, i: -jax.nn.log_softmax(x)[jnp.arange(len(x)), i],
    "taken": lambda x, i: (
        jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, i[:, None], 1).take(0, 1)
    ),
}
SHAPES = ((70, 96), (3, 11, 333), (40, 5), (1, 4100))


def in_one_kernel(function, *args):
    """The flat results of the only kernel, which reads the arguments as they are."""
    (kernel,) = cpu_kernels.described(je.fuse(function), *args)
    assert [bool(nest.reductions) for nest in kernel.nests] == [True]
    return cpu_kernels.run(kernel, args)


def cases():
    dtypes = ("float32", "bfloat16", "float64")
    for i, function in enumerate(FUNCTIONS):
        for j, shape in enumerate(SHAPES):
            for k, dtype in enumerate(dtypes):
                if harness.FULL or (k == (i + j) % 3 and (i + j) % 2):
                    yield f"{function.__name__}_{shape}_{dtype}", function, shape, dtype


class RowsTest(CpuTest):
    @parameterized.named_parameters(cases())
    def test_values_and_gradients(self, function, shape, dtype):
        args = arguments(shape, dtype)
        with jax.enable_x64():
            wanted = both_passes(function)(*map(ulps.widen, args))
            with operands.backend("cpu"):
                found = jax.device_get(both_passes(je.fuse(function))(*args))
        unit = float(jnp.finfo(dtype).eps) * (1 if dtype == "bfloat16" else 16)
        for got, want in zip(found, wanted, strict=True):
            self.assertEqual(got.dtype, args[0].dtype)
            np.testing.assert_allclose(ulps.widen(got), want, unit, unit * np.abs(want).max())

    @parameterized.parameters(*FUNCTIONS[:4])
    def test_each_pass_is_one_kernel_that_reads_its_rows_once(self, function):
        x, weight = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((1024, 4096), (4096,)))
        report = je.explain(both_passes(je.fuse(function)), x, weight)
        self.assertEqual(report.cpu_kernels, 2)
        moved = sum(entry.nbytes for entry in report.entries if entry.status == "kernel")
        self.assertLess(moved, 5.3 * 2 * x.size)

    @parameterized.parameters(
        (2, "float32"), (31, "bfloat16"), (33, "float32"), (64, "bfloat16"), (2051, "float32")
    )
    def test_rows_stay_inside_their_buffers_with_the_same_bits_at_any_width(self, length, dtype):
        args = arguments((37, length), dtype)
        for kernel in cpu_kernels.described(
            both_passes(je.fuse(lambda *xs: with_statistics(*xs))), *args
        ):
            given = [np.resize(args[0], x.size).astype(x.dtype) for x in kernel.operands]
            wanted = cpu_kernels.run(kernel, given)
            found = cpu_kernels.run(kernel, given, cpu_kernels.WIDE, at_end=False, streams=True)
            for got, want in zip(found, wanted, strict=True):
                np.testing.assert_array_equal(got, want)

    def test_pairs_of_tiles_give_the_bits_of_single_ones(self):
        args, fused = arguments((700, 256), "float32"), je.fuse(lambda *xs: layer_norm(*xs))
        for kernel in cpu_kernels.described(both_passes(fused), *args):
            given = [np.resize(args[0], x.size).astype(x.dtype) for x in kernel.operands]
            paired = cpu_kernels.run(kernel, given, at_end=False, streams=0.5)
            for got, want in zip(paired, cpu_kernels.run(kernel, given), strict=True):
                np.testing.assert_array_equal(got, want)

    def test_explain_says_that_rows_stream_and_their_sums_do_not(self):
        x, weight = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((1024, 4096), (4096,)))
        fused = je.fuse(lambda *xs: rms_norm(*xs))
        text = str(je.explain(lambda x, w, dy: jax.vjp(fused, x, w)[1](dy), x, weight, x))
        self.assertRegex(text, r"result 0.*100% of them stored past the caches\n.*vectors\n")

    def test_nan_and_infinity_stay_in_their_rows(self):
        x, weight = arguments((5, 77), "float32")
        x[0, 76], x[1, 3], x[2, 5], x[3] = np.nan, np.inf, -np.inf, -np.inf
        with operands.backend("cpu"):
            got = je.fuse(softmax)(x, weight)
        np.testing.assert_allclose(got, softmax(x, weight), 1e-6)

    def test_an_extremum_orders_the_zeros_and_keeps_a_nan_of_either_sign(self):
        x = np.float32([[-0.0], [0.0], [-0.0], [-1.0], [1.0], [-2.0]]).repeat(70, 1)
        x[:, 41] = -0.0, -0.0, 0.0, -np.nan, np.nan, -1.0
        spread = lambda x: [
            jnp.broadcast_to(f(x, -1)[:, None], x.shape) for f in (jnp.max, jnp.min)
        ]
        high, low = (y.reshape(x.shape)[:, 0] for y in in_one_kernel(spread, x))
        self.assertEqual(str(high.tolist()), "[-0.0, 0.0, 0.0, nan, nan, -1.0]")
        self.assertEqual(str(low.tolist()), "[-0.0, -0.0, -0.0, nan, nan, -2.0]")

    def test_a_nan_with_a_full_payload_survives_rounding_to_bfloat16(self):
        x, weight = arguments((3, 64), "bfloat16")[0], np.ones(64, np.float32)
        x.view(np.uint16)[0, 5], weight.view(np.uint32)[9] = 0x7FFF, 0x7FFFFFFF

        def centred(x, weight):
            wide = x.astype(np.float32)
            shifted, scaled = (y - y.mean(-1, keepdims=True) for y in (wide, wide * weight))
            return [y.astype(x.dtype) for y in (shifted, shifted * weight, scaled)]

        for got, want in zip(in_one_kernel(centred, x, weight), centred(x, weight), strict=True):
            np.testing.assert_array_equal(np.isnan(got), np.isnan(want).ravel())

    def test_a_bfloat16_sum_or_mean_that_is_used_again_is_not_rounded(self):
        x = (3 + arguments((64, 40), "float32")[0]).astype(jnp.bfloat16)
        shares = lambda x: (x / x.sum(-1, keepdims=True), x - x.mean(-1, keepdims=True))
        for got, want in zip(in_one_kernel(shares, x), shares(ulps.widen(x)), strict=True):
            np.testing.assert_allclose(ulps.widen(got), want.ravel(), 2**-8, 1e-6)

    def test_cold_paths_reach_the_totals_and_the_values_kept_for_later(self):
        x = arguments((4, 75), "bfloat16")[0]
        x[1, 7], x[2, 74] = 3e30, -2e20

        def waves(x):
            wave = jnp.sin(x.astype(np.float32))
            return wave - wave.mean(-1, keepdims=True)

        np.testing.assert_allclose(in_one_kernel(waves, x)[0], waves(x).ravel(), atol=1e-6)

    @parameterized.named_parameters(LOSSES.items())
    def test_cross_entropy_of_integer_labels_is_one_kernel_in_each_pass(self, losses):
        logits, labels = arguments((48, 200), "float32")[0], np.arange(48, dtype=np.int32) * 4
        step = lambda f: jax.jit(jax.value_and_grad(lambda *xs: f(*xs).mean()))
        self.assertEqual(je.explain(step(je.fuse(losses)), logits, labels).cpu_kernels, 2)
        found, wanted = (step(f)(logits, labels) for f in (je.fuse(losses), losses))
        for got, want in zip(found, wanted, strict=True):
            np.testing.assert_allclose(got, want, 2e-6)

    @parameterized.parameters("fill", "clip")
    def test_a_pick_keeps_its_rules_for_bad_indices_and_special_values(self, mode):
        x = arguments((2, 3, 200), "float32")[0]
        index = np.int16([[0, 199, -1], [200, -300, 5]])[..., None]
        x[0, 0, :2], x[0, 1, 199], x[0, 2, 199], x[1, 2, 5] = (-0.0, np.nan), 0, -np.inf, np.nan

        def pick(x, index):
            return jnp.take_along_axis(x, index, -1, mode=mode), jax.nn.softmax(x)

        got, _ = in_one_kernel(pick, x, index)
        self.assertEqual(str(got.tolist()), str(pick(x, index)[0].ravel().tolist()))

    @parameterized.parameters(None, "fill", "clip")
    def test_a_label_out_of_range_has_the_gradient_that_jax_gives_it(self, mode):
        x, labels = arguments((40, 40), "float32")[0], np.resize(np.int32([3, -100, 40, -1]), 40)
        pick = lambda x, i: jax.nn.log_softmax(x).at[jnp.arange(40), i].get(mode=mode)
        gradient = lambda f: jax.vjp(lambda x: f(x, labels), x)[1](x[0])
        with operands.backend("cpu"):
            got = gradient(je.fuse(pick))
        np.testing.assert_allclose(got, gradient(pick), 1e-5, 1e-6)

    @parameterized.parameters(
        lambda x, i: x[jnp.arange(40)[::-1], i],
        lambda x, i: jnp.take_along_axis(x, i[None], 0),
        lambda x, i: jnp.take(x, i[:1], 0),
        lambda x, i: jnp.take(x, i[:1], 1),
    )
    def test_other_gathers_keep_their_meaning(self, gather):
        x, index = arguments((40, 40), "float32")[0], (np.arange(40, dtype=np.int32) * 7 + 3) % 40
        function = lambda x, index: gather(jax.nn.softmax(x), index)
        np.testing.assert_allclose(je.fuse(function)(x, index), jax.jit(function)(x, index), 1e-6)

    def test_a_sum_whose_terms_are_cut_into_alternate_columns(self):
        x = np.arange(96 * 96, dtype=np.float32).reshape(96, 96) % 3
        function = lambda a, b: (a[:, ::2] * b[:, 1::2], a * a[2, 4])
        cotangents = lambda f: jax.vjp(f, x, x)[1](function(x, x))
        with operands.backend("cpu"):
            found = jax.device_get(cotangents(je.fuse(function)))
        np.testing.assert_array_equal(found, cotangents(function))

    def test_a_function_with_a_derivative_rule_stays_in_the_kernel_and_keeps_the_rule(self):
        @jax.custom_jvp
        def centred(x):
            return x - x.mean(-1, keepdims=True)

        centred.defjvps(lambda dx, y, x: 2 * centred(dx))
        function = lambda x, weight: centred(x * weight) * weight
        args = arguments((48, 64), "float32")
        self.assertEqual(je.explain(both_passes(je.fuse(function)), *args).cpu_kernels, 2)
        found, wanted = (both_passes(f)(*args) for f in (je.fuse(function), function))
        for got, want in zip(found, wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-5, 1e-4)

    def test_the_totals_of_rows_that_no_result_needs_are_left_out(self):
        x = arguments((40, 64), "float32")[0]

        def function(x):
            padded = jnp.pad(x, [(2, 0), (0, 0)], mode="edge")
            return padded - padded.mean(-1, keepdims=True)

        gradient = lambda f: jax.grad(lambda x: (f(x) ** 2).sum())(x)
        with operands.backend("cpu"):
            got = jax.device_get(gradient(je.fuse(function)))
        np.testing.assert_allclose(got, gradient(function), 1e-5, 1e-5)

    def test_under_vmap_and_between_products(self):
        x, weight = arguments((4, 64, 64), "float32")
        attend = lambda x, weight: softmax(x @ x, weight) @ x
        for function in (rms_norm, attend):
            mapped = jax.vmap(je.fuse(function), (0, None))
            self.assertIn("reduced in the cache", str(je.explain(mapped, x, weight)))
            np.testing.assert_allclose(mapped(x, weight), function(x, weight), 1e-4, 1e-4)

    @parameterized.parameters(
        (lambda x: x - x.sum(-1), "another row"),
        (lambda x: (x / x.sum(-1, keepdims=True))[:, :40], "does not cover"),
        (lambda x: x / x.sum(0), "not elementwise"),
    )
    def test_what_does_not_keep_to_its_rows_is_left_to_xla(self, function, reason):
        x = np.abs(arguments((64, 64), "float32")[0])
        np.testing.assert_allclose(je.fuse(function)(x), function(x), 1e-5)
        with je.backend("cpu"), self.assertRaisesRegex(NotImplementedError, reason):
            je.fuse(function)(x)


if __name__ == "__main__":
    absltest.main()

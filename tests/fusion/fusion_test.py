"""What `fuse` accepts, computes and refuses, through the real kernel and through XLA."""

import functools
import inspect
import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from jax_elemwise.core import lowering
from tests.support import harness, ulps
from tests.support.fusing import BACKENDS, FusedTestCase, normal


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x * jax.jit(lambda y: y * np.arange(1, 9, dtype=np.float32))(x))


straight_through.defjvp(lambda xs, ts: (straight_through(*xs), 3 * ts[0]))

VIEWS = {
    "halves": lambda x: x[..., :4] * jnp.tanh(x[..., 4:]),
    "indexed_pair": lambda x: je.gelu(x[:, 0, :]) * x[:, 1, :],
    "interleaved": lambda x: jnp.stack([-x[..., 1::2], x[..., ::2] ** 2], -1).reshape(x.shape),
    "reversed_and_transposed": lambda x: (x[::-1] * x).transpose(2, 0, 1),
    "padded": lambda x: jnp.pad(x * x, ((0, 0), (1, 0), (2, 3)), constant_values=5),
    "joined_with_iota": lambda x: jnp.concatenate([x * jnp.arange(8), x[:, :1] ** 3], 1),
    "tiled": lambda x: jnp.tile(x[0], (2, 2)) ** 2,
    "broadcast_slice": lambda x: x * x[:1, :, 2:3],
    "triangle": lambda x: jnp.tril(x * x),
    "static_update": lambda x: lax.dynamic_update_slice(x * x, -x[:1, :1, :3], (1, 1, 2)),
    "sum_across_a_join": lambda x: jnp.concatenate([x, x * x]) * x[:1],
}


class FunctionsTest(FusedTestCase):
    def test_pytrees_scalars_and_mixed_dtypes(self):
        def f(layer, count, flag, scale):
            total = layer["x"] * scale + layer["extra"][0] * count
            return {
                "sum": jnp.where(flag, total, -1),
                "count": (count + 1, None),
                "sign": total > 0,
            }

        layer = {"x": normal(5, 8), "extra": [jnp.arange(8, dtype=jnp.int8)]}
        self.check(f, layer, 3, np.arange(5)[:, None] > 1, 0.5)

    def test_static_arguments_choose_the_function(self):
        @je.fuse(static_argnums=1, static_argnames="power")
        def f(x, kind, *, power):
            return getattr(jnp, kind)(x) ** power

        x = normal(7)
        got = self.run_on(harness.KERNEL, lambda x: f(x, "abs", power=3), x)
        self.assert_close(got, jnp.abs(x) ** 3)
        self.assert_close(f(x, "negative", power=1), -x)

    def test_closes_over_arrays_and_differentiates_through_them(self):
        table, x = np.arange(8, dtype=np.float32), normal(4, 8)

        def loss(wrap, weight):
            return wrap(lambda x: jnp.sin(x * weight) + table)(x).sum()

        want = jax.value_and_grad(functools.partial(loss, jax.jit))(normal(8))
        ours = jax.value_and_grad(functools.partial(loss, je.fuse))
        self.assert_close(self.run_on(harness.KERNEL, ours, normal(8), kernels=2), want, 1e-5)

    def test_nested_calls_keep_their_derivatives(self):
        def f(x):
            inner = je.fuse(lambda y: jax.nn.relu(y) * je.silu(y))
            frozen = lax.stop_gradient(x * x)
            return jax.checkpoint(inner)(x) * frozen + jax.jit(straight_through)(x)

        self.check(f, normal(3, 8))
        self.check_gradients(f, normal(3, 8))

    def test_a_derivative_taken_inside_is_elementwise_too(self):
        self.check(jax.grad(lambda x: (je.mish(x) * x).sum()), normal(9))

    @parameterized.named_parameters(VIEWS.items())
    def test_views_are_read_and_written_in_place(self, f):
        self.check(f, normal(3, 2, 8))
        self.check_gradients(f, normal(3, 2, 8))

    def test_run_time_indices(self):
        def f(x, i):
            return lax.dynamic_update_slice_in_dim(x, (x[i] * x[i + 1])[None], i, 0)

        self.check(f, normal(5, 8), 2)
        self.check_gradients(lambda x: je.tanh(x[jnp.int32(1) + 1]), normal(5, 8))

    def test_empty_and_unchanged_results_need_no_kernel(self):
        self.check(lambda x: (x.reshape(-1), x[:0] * 2), normal(2, 3), kernels=0)
        self.assertIsNone(je.fuse(lambda x: None)(normal(3)))

    def test_an_empty_slice_where_an_empty_part_was_joined(self):
        rolled = je.fuse(lambda x: jnp.roll(x, 1, 0)[1:])(normal(1, 4096))
        self.assertEqual(rolled.shape, (0, 4096))

    def test_a_key_can_be_read(self):
        self.check(
            lambda x, key: x ^ jax.random.key_data(key), np.uint32([1, 2]), jax.random.key(7)
        )

    def test_float64(self):
        with jax.enable_x64(True):
            x = normal(3, 8, dtype=np.float64)
            got = self.run_on(harness.KERNEL, je.fuse(lambda x: x * 0.1 + jnp.arange(8)), x)
            np.testing.assert_array_equal(got, np.asarray(x) * 0.1 + np.arange(8))

    def test_what_kernels_lack_goes_to_xla_or_is_named(self):
        f, x = je.fuse(lambda x: jnp.abs(x * 1j)), normal(4)
        self.assert_close(f(x), jnp.abs(x))
        with je.backend(harness.KERNEL), self.assertRaisesRegex(NotImplementedError, "complex64"):
            f(x)

    def test_a_new_scalar_traces_nothing(self):
        traces = []
        f = je.fuse(lambda x, scale: traces.append(scale) or x * scale)
        self.assertEqual([float(f(2.0, scale)) for scale in (1.0, 3.0)], [2, 6])
        self.assertLen(traces, 1)

    def test_decorates_methods_and_partials(self):
        class Layer:
            @je.fuse(static_argnums=0)
            def apply(self, x):
                """Doubles."""
                return 2 * x

        self.assertEqual((Layer().apply(2), Layer.apply.__doc__), (4, "Doubles."))
        self.assertEqual(je.fuse(functools.partial(jnp.subtract, 1))(3), -2)
        self.assertEqual(list(inspect.signature(Layer.apply).parameters), ["self", "x"])


class PrecisionTest(FusedTestCase):
    @parameterized.product(backend=BACKENDS, dtype=ulps.HALVES)
    def test_intermediates_are_not_rounded(self, backend, dtype):
        def f(x, big):
            moved = jnp.concatenate([x + big, x + big])[:64]
            return moved - big, je.subtract(je.add(x, big), big), (x * big * big) / big / big

        x = (np.arange(64) / 16).astype(dtype)
        for got in self.run_on(backend, je.fuse(f), x, dtype(4096)):
            np.testing.assert_array_equal(got, x)

    @parameterized.product(backend=BACKENDS, dtype=ulps.HALVES + ulps.FLOAT8)
    def test_a_cast_rounds(self, backend, dtype):
        def f(x):
            casts = (x.astype(dtype), je.astype(x, dtype), x.astype(dtype)[::-1][::-1])
            return [y.astype(np.float32) for y in casts]

        x = np.float32([1.0001, -3.1416, 3e-6, 1e-7, 400, 1e5, np.nan, np.inf, -0.0])
        with np.errstate(over="ignore"):
            want = x.astype(dtype).astype(np.float32)
        for got in self.run_on(backend, je.fuse(f), x):
            np.testing.assert_array_equal(got, want)

    @parameterized.product(
        backend=BACKENDS,
        dtypes=[
            (np.float32, np.float16),
            (jnp.bfloat16, np.float16),
            (jnp.bfloat16, ulps.FLOAT8[0]),
        ],
    )
    def test_a_cast_of_a_sum_to_another_dtype_rounds(self, backend, dtypes):
        def f(x):
            total = x.astype(np.float32).sum(-1).astype(dtypes[1])
            return total, total.astype(np.float32) * 2

        stored, doubled = self.run_on(backend, je.fuse(f), normal(8, 256, dtype=dtypes[0]))
        np.testing.assert_array_equal(doubled, np.asarray(stored).astype(np.float32) * 2)

    @parameterized.parameters(*BACKENDS)
    def test_a_sum_of_halves_is_not_rounded(self, backend):
        x = np.full((8, 256), 1024, np.float16)
        got = self.run_on(backend, je.fuse(lambda x: (x * x).sum(-1) / 2**14), x)
        np.testing.assert_array_equal(got, np.full(8, 2**14))

    @parameterized.product(backend=BACKENDS, dtype=(np.float16, *ulps.FLOAT8), xp=(jnp, je))
    def test_a_value_that_overflows_when_stored_is_not_finite(self, backend, dtype, xp):
        def tests(y):
            return y, xp.isfinite(y), xp.isinf(y), xp.isnan(y), xp.nan_to_num(y), y < np.inf

        x = (np.array([1, 0.5, -1, -0.25] * 16) * float(jnp.finfo(dtype).max)).astype(dtype)
        got = self.run_on(backend, je.fuse(lambda x: tests(x * 2)), x)
        self.assertEqual(np.isfinite(got[0]).sum(), 32)
        for y, want in zip(got, tests(jnp.asarray(got[0])), strict=True):
            np.testing.assert_array_equal(*(np.asarray(z, np.float32) for z in (y, want)))

    @parameterized.parameters(*BACKENDS)
    def test_a_value_that_is_not_stored_does_not_overflow(self, backend):
        def f(x):
            return jnp.hypot(x * 3e4, x * 4e4) / 5e4, jnp.nan_to_num(x * 4e4) / 4e4

        x = np.full(64, 8, np.float16)
        for got in self.run_on(backend, je.fuse(f), x):
            np.testing.assert_array_equal(got, x)

    @parameterized.parameters(*BACKENDS)
    def test_bits_are_those_of_the_rounded_value(self, backend):
        x = normal(16, dtype=jnp.bfloat16)
        got = self.run_on(backend, je.fuse(lambda x: (x * x).view(np.uint16)), x)
        np.testing.assert_array_equal(got, (np.asarray(x) ** 2).astype(x.dtype).view(np.uint16))

    @parameterized.product(backend=BACKENDS, rows=(1024, 1031))
    def test_broadcast_gradients_are_summed_in_float32(self, backend, rows):
        shapes = ((rows, 64), (64,), (rows, 1), ())
        args = [1 + normal(*s, dtype=jnp.bfloat16) / 8 for s in shapes]
        f = je.fuse(lambda x, b, r, s: je.multiply(x + b, r.astype(np.float32)) * s * s)
        got = self.run_on(backend, jax.grad(lambda *xs: f(*xs).sum(), (1, 2, 3)), *args)
        x, b, r, s = map(ulps.widen, args)
        want = (
            (r * s * s + 0 * x).sum(0),
            ((x + b) * s * s).sum(1)[:, None],
            2 * s * ((x + b) * r).sum(),
        )
        for ours, exact in zip(got, want, strict=True):
            self.assertLess(ulps.errors(ours, exact).max(), 0.6)

    @parameterized.named_parameters(
        ("after_a_promotion", lambda x, a, b: x[0].astype(np.float32) ** 2 * (a * b), 1),
        ("after_a_sum", lambda x, a, b: je.multiply(x * x, a * b), 8),
    )
    def test_a_gradient_is_rounded_once(self, f, rows):
        x, a, b = (
            normal(*s, dtype=jnp.bfloat16, seed=i) for i, s in enumerate([(8, 256), (256,), (256,)])
        )
        exact = (ulps.widen(x)[:rows] ** 2).sum(0) * ulps.widen(b)
        for backend in BACKENDS:
            got = self.run_on(backend, jax.grad(lambda *xs: je.fuse(f)(*xs).sum(), 1), x, a, b)
            self.assertLess(ulps.errors(got, exact).max(), 0.51)


def gated(x, y):
    return je.silu(x) * jnp.cos(y)


class TransformsTest(FusedTestCase):
    def test_the_only_residuals_are_the_inputs(self):
        args = normal(4, 8, dtype=jnp.bfloat16), normal(8, dtype=jnp.bfloat16)
        saved = jax.tree.leaves(jax.vjp(je.fuse(gated), *args)[1])
        self.assertLen(saved, 2)
        for residual, arg in zip(saved, args, strict=True):
            np.testing.assert_array_equal(residual, arg)

    @parameterized.named_parameters(
        ("jacfwd", lambda f: jax.jacfwd(f, (0, 1)), 1),
        ("jacrev", lambda f: jax.jacrev(f, (0, 1)), 1),
        ("hessian", lambda f: jax.hessian(lambda x, y: f(x, y).sum(), 1), 1),
        (
            "reverse_twice",
            lambda f: jax.grad(lambda x, y: jax.grad(lambda y: f(x, y).sum())(y) @ y),
            1,
        ),
        ("vmap", lambda f: jax.vmap(f, (1, 0)), 1),
        (
            "scan",
            lambda f: jax.grad(lambda x, y: lax.scan(lambda c, r: (f(r, c), 0), y, x)[0][0]),
            2,
        ),
        (
            "while_loop",
            lambda f: (
                lambda x, y: lax.while_loop(
                    lambda c: c[0] < 3, lambda c: (c[0] + 1, f(c[1], y)), (0, x)
                )
            ),
            1,
        ),
        ("cond", lambda f: jax.grad(lambda x, y: lax.cond(y[0] < 9, f, jnp.add, x, y).sum()), 1),
        ("checkpoint", lambda f: jax.grad(lambda x, y: jax.checkpoint(f)(x, y).sum()), 1),
    )
    def test_matches_the_unfused_function(self, transform, kernels):
        args = normal(2, 4), normal(4)
        want = jax.jit(transform(lambda x, y: jax.nn.silu(x) * jnp.cos(y)))(*args)
        for backend in BACKENDS:
            got = self.run_on(backend, transform(je.fuse(gated)), *args, kernels=kernels)
            self.assert_close(got, want, 1e-5)

    def test_eager_transformations(self):
        args, f = (normal(2, 4), normal(4)), je.fuse(gated)
        for transform in (lambda f: jax.grad(lambda *xs: f(*xs).sum(), 1), jax.jacfwd):
            want = transform(gated)(*args)
            self.assert_close(transform(f)(*args), want, 1e-5)
            with jax.disable_jit():
                self.assert_close(transform(f)(*args), want, 1e-5)

    def test_vmap_of_views_and_of_a_shared_index(self):
        def f(x, i):
            return jnp.concatenate([x[i], -x[0]]), i + 1

        want = jax.vmap(f, (2, None), (0, None))(normal(3, 4, 5), 1)
        ours = jax.vmap(je.fuse(f), (2, None), (0, None))
        self.assert_close(self.run_on(harness.KERNEL, ours, normal(3, 4, 5), 1), want)

        def gradient(f):
            return jax.grad(lambda x, i: (jax.vmap(f, (2, None))(x, i)[0] * np.arange(8)).sum())

        got = self.run_on(harness.KERNEL, gradient(je.fuse(f)), normal(3, 4, 5), 1)
        self.assert_close(got, gradient(f)(normal(3, 4, 5), 1))

    def test_unused_results_and_their_operands_are_dropped(self):
        f = je.fuse(lambda x, y: (x + 1, y * 2))
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            self.assertEqual(jax.jit(lambda x, y: f(x, y)[1])(normal(3), 4), 8)
        self.assertEqual((len(routes[0].kernel.operands), len(routes[0].kernel.results)), (1, 1))

    def test_eval_shape_needs_no_gpu(self):
        with je.backend("pallas"):
            self.assertEqual(jax.eval_shape(je.fuse(gated), normal(2, 4), 1.0).shape, (2, 4))

    def test_export_with_symbolic_shapes(self):
        f = je.fuse(lambda x: je.silu_and_mul(x) + jnp.arange(x.shape[0])[:, None])
        like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), np.float32)
        exported = jax.export.export(jax.jit(jax.value_and_grad(lambda x: f(x).sum())))(like)
        loaded, x = jax.export.deserialize(exported.serialize()), normal(3, 8)
        self.assert_close(loaded.call(x), jax.value_and_grad(lambda x: f(x).sum())(x))

    def test_checkify_finds_a_nan_inside(self):
        from jax.experimental import checkify

        f = checkify.checkify(je.fuse(lambda x: jnp.minimum(jnp.log(x), 1)), checkify.nan_checks)
        self.assertIsNone(f(jnp.ones(2))[0].get())
        self.assertIn("nan", f(-jnp.ones(2))[0].get())

    @parameterized.parameters(*BACKENDS)
    def test_debug_nans_and_debug_infs_name_the_op(self, backend):
        x = jnp.array([np.inf, 0.0])
        with je.backend(backend):
            with jax.debug_nans(), self.assertRaisesRegex(FloatingPointError, "nan.*silu_and_mul"):
                je.silu_and_mul(x)
            with jax.debug_infs(), self.assertRaisesRegex(FloatingPointError, "inf.* in div"):
                je.fuse(lambda x: 1 / x)(x)
            root = je.fuse(lambda x: 2 * je.sqrt(x - 1))
            for function in (root, jax.grad(root), jax.jit(root)):
                with jax.debug_nans(), self.assertRaisesRegex(FloatingPointError, "nan.* in sqrt"):
                    function(0.0)

    def test_jet(self):
        from jax.experimental import jet

        x, series = normal(4), ([jnp.ones(4), jnp.zeros(4)],)
        got = jet.jet(je.fuse(lambda x: je.tanh(x) * x), (x,), series)
        self.assert_close(got, jet.jet(lambda x: jnp.tanh(x) * x, (x,), series), 1e-5)

    def test_jet_holds_a_key_and_a_count_constant(self):
        from jax.experimental import jet

        key, counts, x = jax.random.key(0), jnp.arange(4), normal(4)
        function = lambda x, key, n: x * x * jax.random.uniform(key, x.shape) * (n >> 1)
        got, want = (
            jet.jet(functools.partial(f, key=key, n=counts), (x,), ([x, 2 * x],))
            for f in (je.fuse(function), function)
        )
        self.assert_close(got, want)

    def test_inside_a_pallas_kernel(self):
        from jax.experimental import pallas as pl

        def body(x, y, out):
            out[...] = je.fuse(gated)(x[...], y[...])

        x = normal(8, 128)
        self.assert_close(pl.pallas_call(body, x, interpret=True)(x, x), gated(x, x))

    def test_another_process_finds_it_in_the_persistent_cache(self):
        folder, runs = self.enter_context(tempfile.TemporaryDirectory()), []
        for seed in "12":
            settings = {
                "JAX_COMPILATION_CACHE_DIR": folder,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
                "PYTHONHASHSEED": seed,
            }
            text = subprocess.check_output(
                [sys.executable, "-c", CACHED], env=os.environ | settings
            )
            runs.append((text, sorted(name for name in os.listdir(folder) if "step" in name)))
        self.assertIn(b"mosaic_gpu", runs[0][0])
        self.assertNotEmpty(runs[0][1])
        self.assertEqual(runs[0], runs[1])


# The cache's key is a hash of the lowering, so this also prints the one for a GPU.
CACHED = """
import jax, numpy as np, jax_elemwise as je

def step(x, bias):
    return jax.grad(lambda *xs: je.fuse(lambda x, b: je.glu(x + b))(*xs).sum(), (0, 1))(x, bias)

args = np.ones((64, 8), "float32"), np.ones(8, "float32")
print(jax.jit(step)(*args)[1])
with je.backend("pallas"):
    print(jax.jit(step).trace(*args).lower(lowering_platforms=("cuda",)).as_text())
"""


class DonationTest(FusedTestCase):
    @parameterized.parameters({"donate_argnums": 1}, {"donate_argnames": "state"})
    def test_an_eager_call_overwrites_and_deletes_what_is_donated(self, **donation):
        f = je.fuse(lambda x, state: {"a": state["a"] + x, "b": state["b"] * x}, **donation)
        x, state = jnp.full(8, 3.0), {"a": jnp.ones(8), "b": jnp.full(8, 2.0)}
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            got = f(x, state=state)
        np.testing.assert_array_equal([got["a"], got["b"], x], np.full((8, 3), [4, 6, 3]).T)
        self.assertLen(routes[0].kernel.aliases, 2)
        self.assertTrue(state["a"].is_deleted() and state["b"].is_deleted())

    @parameterized.parameters(
        (lambda x, n: (x[::-1] + 1, n + 1), 1),
        (lambda x, n: (x * n, n + 1), 1),
        (lambda x, n: (jnp.concatenate([x[150:], -x[:150]]), n + 1), 1),
        (lambda x, n: (lax.dynamic_update_slice(x, x[:99] + 1, [n]), -n), 0),
        (lambda x, n: (lax.dynamic_update_slice(x, jnp.ones(9), [n]), n), 1),
    )
    def test_an_operand_is_overwritten_only_where_no_thread_still_needs_it(self, f, count):
        x = np.arange(300, dtype=np.float32)
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            got = je.fuse(f, donate_argnums=(0, 1))(jnp.array(x), jnp.int32(5))
        self.assert_close(got, f(jnp.array(x), jnp.int32(5)))
        self.assertLen(routes[0].kernel.aliases, count)

    def test_a_pairing_follows_dropped_results_and_mapped_axes(self):
        f = je.fuse(lambda a, b, c: (a + 1, b * c), donate_argnums=(0, 1))
        x, rows = normal(8), normal(3, 8)
        for function, args, want, aliases in (
            (lambda *xs: f(*xs)[1], (x, 2 * x, 3 * x), 6 * x * x, ((0, 0),)),
            (jax.vmap(f, (0, None, 0)), (rows, x, 2 * rows), (rows + 1, 2 * x * rows), ((0, 0),)),
        ):
            with je.backend(harness.KERNEL), lowering.recording() as routes:
                self.assert_close(jax.jit(function)(*args), want)
            self.assertEqual(routes[0].kernel.aliases, aliases)

    def test_a_donating_function_has_the_methods_of_jit(self):
        traces, x = [], normal(8)
        f = je.fuse(lambda x: traces.append(x) or x + 1, donate_argnums=0)
        self.assertEqual(f.eval_shape(x).shape, (8,))
        f.clear_cache()
        f.eval_shape(x)
        self.assertLen(traces, 2)
        self.assertFalse(x.is_deleted())

    @parameterized.parameters(*BACKENDS)
    def test_an_input_that_is_still_in_use_is_intact(self, backend):
        square, x = je.fuse(lambda x: x * x, donate_argnums=0), normal(8)
        self.assert_close(self.run_on(backend, lambda x: square(x) + x, x), x * x + x)
        gradient = jax.grad(lambda x: square(square(x)).sum())
        self.assert_close(jax.jit(gradient)(x), 4 * x**3)
        with je.backend(backend):
            self.assert_close(gradient(x), 4 * normal(8) ** 3)
        np.testing.assert_array_equal(x, normal(8))


if __name__ == "__main__":
    absltest.main()

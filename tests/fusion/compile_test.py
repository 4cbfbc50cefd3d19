"""Fused functions compiled for an H100: their kernels, memory and machine code, and `explain`."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise._jax import compat
from tests.support import harness


def like(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def backward(function):
    return lambda cotangent, *args: jax.vjp(function, *args)[1](cotangent)


@je.fuse
def bias_gelu_residual(x, bias, residual):
    return je.gelu(x + bias) + residual


@je.fuse
def swiglu(gate, value):
    return je.silu(gate) * value


@je.fuse
def geglu(g):
    return je.gelu(g[..., 0, :]) * g[..., 1, :]


@je.fuse
def rope(x, cos, sin):
    a, b = jnp.split(x, 2, axis=-1)
    return (x * cos + jnp.concatenate([-b, a], axis=-1) * sin).astype(x.dtype)


@je.fuse(donate_argnums=(0, 2, 3))
def adamw(weight, gradient, mean, square):
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
    return weight - 1e-3 * (mean / (jnp.sqrt(square) + 1e-8) + 0.01 * weight), mean, square


X, PAIRS, WIDE = like(4096, 4096), like(4096, 2, 4096), like(4096, 8192)
STATE = [like(4096, 4096, dtype=np.float32)] * 4
CASES = {
    "bias_gelu_residual": (bias_gelu_residual, X, like(4096), X),
    "swiglu": (swiglu, X, X),
    "swiglu_backward": (backward(swiglu), X, X, X),
    "geglu": (geglu, PAIRS),
    "geglu_backward": (backward(geglu), X, PAIRS),
    "rope": (rope, like(4, 2048, 16, 128), *[like(2048, 1, 128)] * 2),
    "gelu_gradient": (backward(je.fuse(lambda x: je.gelu(x, approximate=False))), X, X),
    "mish_gradient": (backward(je.fuse(lambda x: je.mish(x))), X, X),
}
OPS = {
    "silu_and_mul": (je.silu_and_mul, WIDE),
    "silu_and_mul_backward": (backward(je.silu_and_mul), X, WIDE),
    "glu_backward": (backward(je.glu), X, WIDE),
    "alibi": (functools.partial(je.alibi, 2048, 32, jnp.bfloat16),),
    "sinusoidal": (functools.partial(je.sinusoidal, 4096, 4096, jnp.bfloat16),),
}


class OneKernelTest(parameterized.TestCase):
    def assert_one_lean_kernel(self, build, function, args):
        self.assertEqual((build.pallas_kernels, build.xla_kernels), (1, 0))
        # XLA keeps a table of pointers to a kernel's several results, for its own fusions too.
        table = 8 * len(jax.tree.leaves(jax.eval_shape(function, *args)))
        self.assertLessEqual(build.compiled.memory_analysis().temp_size_in_bytes, table)
        self.assertEqual(build.count("LDL|STL"), 0)
        self.assertEqual(build.hot.count(r"STG.*\.128"), build.hot.count("STG"))
        # At full bandwidth an H200 has time for 7 instructions per byte, 0.87 of them MUFU.
        read, written = (
            sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(side))
            for side in (args, jax.eval_shape(function, *args))
        )
        moved = build.hot.stored_bytes * (read + written) / written
        self.assertLess(build.hot.count() / moved, 7)
        self.assertLess(build.hot.slow_unit / moved, 0.87)

    @parameterized.named_parameters((name, *case) for name, case in CASES.items())
    def test_fused_under_auto(self, function, *args):
        self.assert_one_lean_kernel(offline.build(function, *args), function, args)

    @parameterized.named_parameters((name, *case) for name, case in OPS.items())
    def test_op(self, function, *args):
        with je.backend("pallas"):
            self.assert_one_lean_kernel(offline.build(function, *args), function, args)

    def test_adamw_overwrites_its_three_donated_buffers(self):
        build = offline.build(adamw, *STATE, donate_argnums=(0, 2, 3))
        self.assert_one_lean_kernel(build, adamw, STATE)
        self.assertEqual(build.compiled.memory_analysis().alias_size_in_bytes, 3 * 4 * X.size)

    def test_a_donated_input_that_is_still_in_use_is_copied_first(self):
        double = je.fuse(lambda x: 2 * x, donate_argnums=0)
        build = offline.build(double, X)
        self.assertEqual((build.pallas_kernels, build.xla_kernels), (1, 1))
        self.assertIn("output_to_operand_aliasing", build.hlo)

    def test_a_bias_gradient_adds_only_a_small_reduction(self):
        build = offline.build(
            lambda *xs: backward(bias_gelu_residual)(*xs)[:2], X, X, like(4096), X
        )
        self.assertEqual((build.pallas_kernels, build.xla_kernels), (1, 1))
        self.assertLess(build.compiled.memory_analysis().temp_size_in_bytes, X.size * 2 / 8)

    def test_a_cast_survives_xla_on_a_gpu(self):
        f = je.fuse(lambda x: x.astype(jnp.bfloat16).astype(np.float32) * 3)
        with je.backend("xla"):
            build = offline.build(f, STATE[0])
        self.assertEqual((build.pallas_kernels, build.xla_kernels), (0, 1))
        self.assertIn("cvt.rn.bf16", build.ptx[0])

    @parameterized.parameters([64, 255] if harness.FULL else [64])
    def test_many_operands(self, count):
        total = je.fuse(lambda xs: functools.reduce(jnp.add, xs))
        xs = [np.full(40, i, np.float32) for i in range(count)]
        with je.backend(harness.KERNEL):
            np.testing.assert_array_equal(total(xs), np.full(40, sum(range(count))))

    @pytest.mark.slow
    def test_compile_time_is_linear_in_the_operations(self):
        def seconds(count):
            def chain(x, y):
                for i in range(count // 4):
                    x = jnp.maximum(x * y + i, -x)
                return x

            started = time.process_time()
            self.assertEqual(offline.build(je.fuse(chain), X, X).pallas_kernels, 1)
            return time.process_time() - started

        seconds(4)
        self.assertLess(seconds(1000), 2 * 4 * seconds(250))


class AgainstJitTest(parameterized.TestCase):
    def test_a_normalization_keeps_the_one_kernel_of_xla(self):
        def rms_norm(x, weight):
            return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight

        build = offline.build(je.fuse(rms_norm), X, like(4096))
        self.assertEqual((build.pallas_kernels, build.xla_kernels), (0, 1))

    def test_dropout_is_one_kernel_that_reads_no_mask(self):
        def block(x, bias, key):
            return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), je.gelu(x + bias) / 0.9, 0)

        build = offline.build(je.fuse(block), X, like(4096), jax.random.key(0))
        self.assertEqual((build.pallas_kernels, build.xla_kernels), (1, 0))
        self.assertEqual(build.count("LDL|STL"), 0)


class ExplainTest(parameterized.TestCase):
    def test_reports_the_kernel_its_bytes_and_its_accesses(self):
        for _ in range(2):  # the second time, JAX has the lowering in its cache
            report = je.explain(bias_gelu_residual, X, like(4096, 1), X, target="h100")
            (entry,) = report.entries
            self.assertEqual((report.pallas_kernels, report.xla_kernels), (1, 0))
            self.assertEqual((entry.status, entry.nbytes), ("kernel", 2 * (3 * X.size + 4096)))
        self.assertIn("bias_gelu_residual: Pallas kernel, moves 96.0 MiB", str(report))
        self.assertRegex(str(report), r"operand 0.*128-bit load \(vector\)\n.*operand 1.*repeated")

    def test_reports_donation_and_deletes_nothing(self):
        args = [jnp.ones(64) for _ in range(4)]
        self.assertIn("result 2 overwrites", str(je.explain(adamw, *args, target="b200")))
        self.assertFalse(any(x.is_deleted() for x in args))

    @parameterized.parameters(
        (je.add, X, 1.0),
        (je.glu, X, 0),
        (je.alibi, 128, 8),
        (je.fuse(jnp.add), 1.0, 2.0),
        (je.power, X, 2),
        (je.where, X, X, 0.0),
        (je.astype, X, "float32"),
    )
    def test_explains_a_direct_call_with_static_and_scalar_arguments(self, function, *args):
        report = je.explain(function, *args, target="h100")
        self.assertEqual([entry.status for entry in report.entries], ["kernel"])

    def test_says_why_something_stays_with_xla(self):
        def model(x, w, form):
            return je.fuse(lambda y: jnp.abs(y * 1j))(getattr(je, form)(x @ w))

        text = str(je.explain(model, like(64, 64), like(64, 64), form="mish", target="h100"))
        self.assertRegex(text, "mish: left to XLA .*fuses it with its neighbours")
        self.assertRegex(text, "lambda: left to XLA .*complex64")
        self.assertIn("fusion kept" if compat.HAS_GPU_PASSES else "pass cannot run", text)

    def test_arguments_keep_their_sharding(self):
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "rows")
        x = jax.device_put(np.ones((8, 8), np.float32), jax.NamedSharding(mesh, jax.P("rows")))
        self.assertIn("partitions this program", str(je.explain(swiglu, x, x, target="h100")))
        mapped = jax.shard_map(swiglu, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
        self.assertEqual(je.explain(mapped, x, x, target="h100").entries[0].nbytes, 3 * 16 * 4)

    def test_without_a_target_explains_this_machine(self):
        report = je.explain(swiglu, X, X)
        self.assertEqual(report.pallas_kernels, int(harness.ON_GPU))
        self.assertEqual(report.cpu_kernels, int(not harness.ON_GPU))
        self.assertStartsWith(str(report), "Our kernels move 100% of the bytes of swiglu")

    @parameterized.parameters("H200", "l4", "RTX 4090")
    def test_a_target_may_be_named_in_any_case(self, target):
        self.assertEqual(je.explain(swiglu, X, X, target=target).pallas_kernels, 1)

    @parameterized.parameters(None, "h100")
    def test_lists_every_launch_of_a_loop_and_groups_repeats(self, target):
        fused = je.fuse(lambda u: u[1:-1] + 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2]))

        def step(_, u):
            return u.at[1:-1].set(fused(u.at[1:-1].set(fused(u))))

        x = jax.ShapeDtypeStruct((2**22,), jnp.float32)
        report = je.explain(lambda u: jax.lax.fori_loop(0, 9, step, u), x, target=target)
        launches = [x for x in report.entries if x.status != "xla"]
        total = report.pallas_kernels + report.cpu_kernels + report.xla_kernels
        self.assertEqual(sum(x.count for x in launches), total)
        self.assertEqual([x.count for x in launches if x.status == "kernel"], [2])
        self.assertIn("copy", [x.status for x in launches])
        self.assertBetween(report.share, 0.1, 0.9)

    @parameterized.parameters(None, "h100")
    def test_a_sort_counts_against_the_share(self, target):
        x = jax.ShapeDtypeStruct((1024, 1000), jnp.float32)
        both = lambda x, y: (je.fuse(je.mish)(x), jax.lax.sort(y, is_stable=False))
        report = je.explain(both, x, x, target=target)
        others = [entry for entry in report.entries if entry.status == "other"]
        self.assertRegex(str(others), "(?i)sort")
        self.assertBetween(report.share, 0.1, 0.5)

    def test_an_argument_may_be_a_key(self):
        noisy = je.fuse(lambda x, key: je.astype(x, np.int8, key=key))
        self.assertEqual(je.explain(noisy, X, jax.random.key(0), target="h100").pallas_kernels, 1)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "v100.*h100"):
            je.explain(swiglu, X, X, target="v100")
        with self.assertRaisesRegex(TypeError, "explain needs a function"):
            je.explain(X)


if __name__ == "__main__":
    absltest.main()

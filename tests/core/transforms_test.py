"""Ops under the rest of JAX: control flow, export, the persistent cache and other interpreters."""

import os
import pathlib
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import export, lax
from jax.experimental import checkify, jet, sparse
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.test_util import check_grads

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise.core import lowering
from tests.support import harness

X = np.array([-1.5, 0.25, 2.0], np.float32)
TRANSFORMS = {
    "scan": lambda f: jax.grad(lambda x: lax.scan(lambda c, _: (f(c), c), x, length=3)[1].sum()),
    "while_loop": lambda f: lambda x: lax.while_loop(lambda c: c[2] > 1, f, x),
    "cond": lambda f: jax.grad(lambda x: lax.cond(x[0] < 0, f, jnp.sin, x).sum()),
    "checkpoint": lambda f: jax.grad(lambda x: jax.checkpoint(lambda v: f(f(v)))(x).sum()),
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": lambda f: jax.hessian(lambda x: f(x).sum()),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](2 * x),
}


class TransformTest(parameterized.TestCase):
    @parameterized.product(name=list(TRANSFORMS), backend=("auto", harness.KERNEL))
    def test_matches_jax(self, name, backend):
        with je.backend(backend), lowering.recording() as routes:
            got = jax.jit(TRANSFORMS[name](je.silu))(X)
        self.assertEqual({route.kernel is not None for route in routes}, {backend != "auto"})
        np.testing.assert_allclose(got, TRANSFORMS[name](jax.nn.silu)(X), rtol=1e-5, atol=1e-7)

    @parameterized.parameters(
        (je.exp, 1), (je.silu, 1), (je.multiply, 2), (je.add, 2), (je.fuse(lambda x, y: x * y), 2)
    )
    def test_second_derivatives_of_python_numbers(self, op, count):
        check_grads(op, (0.5, 1.5)[:count], order=2)

    @parameterized.parameters(
        (sparse.BCOO, je.sin, np.sin),
        (sparse.BCOO, je.fuse(lambda x: -je.tanh(x)), lambda x: -np.tanh(x)),
        (sparse.BCSR, je.abs, np.abs),
    )
    def test_sparsify_keeps_an_operand_sparse(self, kind, op, reference):
        got = sparse.sparsify(op)(kind.fromdense(np.diag(X)))
        self.assertIsInstance(got, kind)
        np.testing.assert_allclose(got.todense(), reference(np.diag(X)), rtol=1e-6)

    @parameterized.parameters(2.0, (X,), (X[:, None],))
    def test_sparsify_takes_a_dense_factor(self, factor):
        got = sparse.sparsify(je.multiply)(sparse.BCOO.fromdense(np.diag(X)), factor)
        np.testing.assert_array_equal(got.todense(), np.diag(X) * factor)

    @parameterized.product(dtype=(np.int8, np.int32), wrap=(lambda f: f, je.fuse))
    def test_linear_transpose_of_integers(self, dtype, wrap):
        x = np.arange(3, dtype=dtype)

        def transposed(m, wrap):
            linear = lambda a, b: m.where(x > 0, m.subtract(m.negative(a), m.multiply(b, x)), 0)
            return jax.linear_transpose(wrap(linear), x, x[0])(x + 100)

        for got, want in zip(transposed(je, wrap), transposed(jnp, lambda f: f), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)

    def test_eval_shape_needs_no_gpu(self):
        with je.backend("pallas"):
            got = jax.eval_shape(je.add, jax.ShapeDtypeStruct((2**20, 2**20, 1), "bfloat16"), X)
        self.assertEqual((got.shape, got.dtype), ((2**20, 2**20, 3), np.float32))


class ExportTest(absltest.TestCase):
    def test_symbolic_shapes_go_through_xla(self):
        def gradients(module):
            return jax.jit(jax.grad(lambda x, w: module.tanh(module.multiply(x, w)).sum(), (0, 1)))

        rows = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 3"), "float32")
        loaded = export.deserialize(export.export(gradients(je))(rows, X).serialize())
        for count in (1, 5):
            x = np.tile(X, (count, 1))
            for got, want in zip(loaded.call(x, X), gradients(jnp)(x, X), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-3)
        with je.backend("pallas"), self.assertRaisesRegex(NotImplementedError, "symbolic"):
            export.export(je.relu, platforms=["cuda"])(rows)

    def test_a_kernel_is_exported_and_compiles_after_loading(self):
        with je.backend("pallas"):
            stored = export.export(je.silu, platforms=["cuda"])(X).serialize()
        self.assertEqual(offline.build(export.deserialize(stored).call, X).pallas_kernels, 1)

    def test_an_export_for_several_platforms_runs_on_each(self):
        exported = export.export(je.silu, platforms=["cpu", "cuda", "tpu"])(X)
        np.testing.assert_allclose(exported.call(X), jax.nn.silu(X), rtol=1e-6)


CACHED = """
import jax, jax_elemwise as je
print(jax.jit(lambda v: je.gelu(v))(1.0))
"""


class PersistentCacheTest(absltest.TestCase):
    def test_a_second_process_finds_the_executable(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        environment = {
            **os.environ,
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        stored = []
        for _ in range(2):
            printed = subprocess.check_output([sys.executable, "-c", CACHED], env=environment)
            self.assertAlmostEqual(float(printed), 0.841192, places=5)
            stored.append(sorted(pathlib.Path(folder).glob("*lambda*-cache")))
        self.assertLen(stored[0], 1)
        self.assertEqual(stored[1], stored[0])


class CheckifyTest(parameterized.TestCase):
    @parameterized.parameters(
        ("log", (-1.0,), "nan"),
        ("divide", (1.0, 0.0), "division by zero"),
        ("floor_divide", (1, 0), "division by zero"),
        ("sin", (np.inf,), "nan"),
        ("log", (2.0,), None),
        ("tanh", (np.inf,), None),
        ("maximum", (np.nan, 1.0), None),
    )
    def test_reports_what_it_reports_for_jnp(self, name, operands, message):
        for module in (jnp, je):
            error, value = checkify.checkify(getattr(module, name), checkify.float_checks)(
                *operands
            )
            np.testing.assert_array_equal(value, getattr(module, name)(*operands))
            if message:
                self.assertIn(message, error.get())
            else:
                self.assertIsNone(error.get())

    def test_sees_into_gradients(self):
        checked = checkify.checkify(jax.grad(je.sqrt), checkify.float_checks)
        self.assertIsNone(checked(4.0)[0].get())
        self.assertIsNotNone(checked(-4.0)[0].get())


class JetTest(parameterized.TestCase):
    @parameterized.parameters(
        (je.exp, jnp.exp),
        (je.silu, jax.nn.silu),
        (je.gelu, jax.nn.gelu),
        (lambda x: je.multiply(je.sin(x), 2), lambda x: jnp.sin(x) * 2),
        (lambda x: je.astype(je.logical_not(x > 0), x.dtype) * x, lambda x: (x <= 0) * x),
    )
    def test_taylor_series_match_jax(self, ours, theirs):
        x = jnp.asarray(X)
        got, want = (jet.jet(f, (x,), ([x, 2 * x, -x],)) for f in (ours, theirs))
        np.testing.assert_allclose([got[0], *got[1]], [want[0], *want[1]], rtol=1e-5)

    def test_a_fused_function_of_16_bits(self):
        x = jnp.asarray([0.5, 1, 2, 3], jnp.bfloat16)
        _, (got,) = jet.jet(je.gelu_and_mul, (x,), ([x],))
        _, want = jax.jvp(je.gelu_and_mul, (x,), (x,))
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=2**-6)


def users_kernel(module, activations):
    def body(x_ref, out_ref):
        x = x_ref[...]
        y, backward = jax.vjp(lambda v: module.multiply(module.exp(v), 2.0), x)
        out_ref[...] = module.maximum(activations.silu(y), backward(x)[0])

    return body


class InsidePallasTest(parameterized.TestCase):
    x = np.linspace(-3, 3, 1024, dtype=np.float32).reshape(8, 128)

    def test_an_interpreted_kernel(self):
        got, want = (
            pl.pallas_call(body, out_shape=self.x, interpret=True)(self.x)
            for body in (users_kernel(je, je), users_kernel(jnp, jax.nn))
        )
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)

    @parameterized.parameters("auto", "pallas")
    def test_a_mosaic_gpu_kernel_compiles_to_the_same_code(self, backend):
        with je.backend(backend):
            ours, theirs = (
                offline.build(plgpu.kernel(body, out_type=jax.typeof(self.x)), self.x)
                for body in (users_kernel(je, je), users_kernel(jnp, jax.nn))
            )
        self.assertEqual((ours.pallas_kernels, ours.xla_kernels), (1, 0))
        self.assertEqual(ours.count("MUFU"), theirs.count("MUFU"))

    def test_a_tpu_kernel_lowers(self):
        call = jax.jit(pl.pallas_call(users_kernel(je, je), out_shape=self.x))
        chip = jax.sharding.AbstractDevice(device_kind="TPU v5e", num_cores=1, platform="tpu")
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=chip)
        with jax.sharding.use_abstract_mesh(mesh):
            self.assertIn(
                "tpu_custom_call", call.trace(self.x).lower(lowering_platforms=("tpu",)).as_text()
            )


if __name__ == "__main__":
    absltest.main()

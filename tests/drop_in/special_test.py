"""What the op table cannot say about `jax_elemwise.scipy.special`."""

import pickle
import subprocess
import sys

import jax
import jax.scipy.special as jax_special
import mpmath
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from scipy import special as scipy_special

import jax_elemwise as je
from jax_elemwise.scipy import special
from tests.support import accuracy, harness, operands, ulps
from tests.support.records import special as records

ROWS = {row.id: row for row in records.ROWS}
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def sample(default, rest):
    return [*default, *rest] if harness.FULL else default


class NamespaceTest(parameterized.TestCase):
    def test_it_has_our_functions_and_the_rest_of_jax(self):
        for name in (name for name in vars(jax_special) if not name.startswith("_")):
            ours = name in je.__all__
            self.assertIs(getattr(special, name), getattr(je if ours else jax_special, name), name)
        self.assertContainsSubset(ROWS, je.__all__)
        self.assertIs(je.scipy.stats, jax.scipy.stats)

    @absltest.skipUnless(harness.FULL, "starts another interpreter")
    def test_it_is_imported_on_first_use(self):
        script = (
            "import sys, jax_elemwise as je; assert 'jax.scipy.special' not in sys.modules;"
            " assert je.scipy.special.gammaln is je.gammaln"
        )
        subprocess.run([sys.executable, "-c", script], check=True)

    def test_operands_are_taken_as_jax_takes_them(self):
        self.assertEqual(special.ndtr([0.0]).tolist(), [0.5])
        self.assertEqual(special.rel_entr(p=0, q=2), 0)
        self.assertEqual(special.log_ndtr(-30.0, series_order=5), special.log_ndtr(-30.0))
        with self.assertRaisesRegex(ValueError, "series_order"):
            special.log_ndtr(0.0, -1)
        with self.assertRaisesRegex(TypeError, "ndtri.*float16"):
            special.ndtri(np.float16(0.5))

    @parameterized.product(name=("betaln", "rel_entr", "xlog1py"), x64=(False, True))
    def test_a_python_integer_promotes_as_one(self, name, x64):
        x = np.arange(1, 4, dtype=np.int8)
        with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
            got, want = (getattr(module, name)(x, 3) for module in (special, jax_special))
            self.assertEqual(jax.typeof(got), jax.typeof(want))

    def test_erfcinv_has_the_parameter_of_jax(self):
        self.assertEqual(special.erfcinv(y=1.0), 0)

    def test_install_points_jax_at_ours_and_uninstall_points_it_back(self):
        stock, x = jax_special.gammaln, np.float32([1.0001])
        self.addCleanup(je.uninstall)
        je.install()
        installed = jax_special.gammaln
        self.assertLess(ulps.errors(installed(x), scipy_special.gammaln(ulps.widen(x))), 4)
        self.assertIs(pickle.loads(pickle.dumps(installed)), installed)
        je.uninstall()
        self.assertIs(jax_special.gammaln, stock)
        np.testing.assert_array_equal(installed(x), stock(x))


class ValuesTest(parameterized.TestCase):
    def assert_accurate(self, name, *args, function=None, backends=operands.BACKENDS):
        reference = accuracy.Reference(ROWS[name], args[0].dtype, args)
        for backend in backends:
            with self.subTest(backend), jax.enable_x64(args[0].dtype == FLOAT64):
                worst = reference.worst_on(backend, function)
                self.assertLessEqual(worst.error, reference.bound, worst.where)

    @parameterized.parameters(*ROWS)
    def test_float32_across_the_exponent_range(self, name):
        """The default run leaves most of these rows out of the op table."""
        self.assert_accurate(name, *accuracy.samples(ROWS[name], FLOAT32, 1024), backends=["cpu"])

    @parameterized.parameters(sample([FLOAT64], [FLOAT32]))
    def test_gammaln_and_digamma_keep_their_digits_beside_their_zeros(self, dtype):
        steps = 2.0 ** -np.arange(1, np.finfo(dtype).nmant + 2)
        around = np.concatenate([-steps, [0], steps])
        backends = sample(["cpu"], [harness.KERNEL, "xla"])
        for name, zeros in (("gammaln", [[1], [2]]), ("digamma", 1.4616321449683622)):
            self.assert_accurate(name, (zeros + around).ravel().astype(dtype), backends=backends)

    def test_digamma_where_the_cotangent_is_larger_than_the_result(self):
        x = np.linspace(-100.93, -100.9, 4000, dtype=FLOAT32)
        self.assert_accurate("digamma", x, backends=["cpu", "xla"])

    @parameterized.parameters(sample([FLOAT32], [FLOAT64]))
    def test_nearly_equal_operands_do_not_cancel(self, dtype):
        rng = np.random.default_rng(0)
        x = 2 ** rng.uniform(-40, 40, 256)
        y = x * (1 + rng.normal(size=x.size) * 2 ** rng.uniform(-22, -3, x.size))
        for name in sample(["rel_entr"], ["betaln"]):
            self.assert_accurate(name, x.astype(dtype), y.astype(dtype), backends=["cpu", "xla"])

    @parameterized.product(backend=sample(["cpu"], [harness.KERNEL]))
    def test_fuse_takes_the_functions_of_lax(self, backend):
        functions = {
            "digamma": lax.digamma,
            "i0e": lax.bessel_i0e,
            "i1e": lax.bessel_i1e,
            "gammaln": lax.lgamma,
        }
        x = np.geomspace(2.5, 1e6, 256, dtype=FLOAT32)
        for name, function in functions.items():
            self.assert_accurate(name, x, function=je.fuse(function), backends=[backend])
        with operands.backend(backend):
            slope = je.fuse(lambda x: jax.jvp(lax.digamma, (x,), (x * 0 + 1,))[1])(x)
        self.assertLess(ulps.errors(slope, scipy_special.polygamma(1, ulps.widen(x))).max(), 4)

    @parameterized.parameters(sample(["gammaln"], [name for name in ROWS if name != "betaln"]))
    def test_never_worse_than_jax(self, name):
        reference = accuracy.reference(ROWS[name], FLOAT32, 4096)
        # JAX's special values are left out, as one wrong NaN would excuse anything.
        theirs = reference.errors(jax.jit(ROWS[name].theirs)(*reference.args), flushing=True)
        ours = reference.worst_on("xla")
        self.assertLessEqual(ours.error, theirs[np.isfinite(theirs)].max(), ours.where)

    def test_log_ndtr_where_its_logarithm_magnifies_errors(self):
        x = np.linspace(0.25, 1.5, 2**22 if harness.FULL else 2**16, dtype=FLOAT32)
        self.assert_accurate("log_ndtr", x, backends=["cpu", "xla"])

    def test_the_curvature_of_log_ndtr_does_not_cancel_far_to_the_left(self):
        x = np.float32([-1e2, -1e4, -1e20, -np.inf])
        got = jax.vmap(jax.grad(jax.grad(special.log_ndtr)))(x)
        np.testing.assert_allclose(got, ulps.widen(x) ** -2 - 1, rtol=2e-6)

    @parameterized.product(name=("i0e", "i1e", "erfcx", "digamma"), backend=("cpu", "xla"))
    def test_a_curvature_vanishes_far_out(self, name, backend):
        x = np.float32([np.inf, 3e38, 1e30, *[-np.inf] * name.startswith("i")])
        with operands.backend(backend):
            got = jax.vmap(jax.grad(jax.grad(getattr(special, name))))(x)
        np.testing.assert_array_equal(got, 0)

    def test_the_curvature_of_erfcx_does_not_cancel_far_to_the_right(self):
        x = np.float32([-3, 0, 0.99, 1, 1.01, 3, 10, 300, 1e4, 1e8, 3e9, 1e12])
        with mpmath.workdps(120):
            erfcx = lambda v: mpmath.exp(v * v) * mpmath.erfc(v)
            want = [float(mpmath.diff(erfcx, float(v), 2)) for v in x]
        np.testing.assert_allclose(jax.vmap(jax.grad(jax.grad(special.erfcx)))(x), want, rtol=2e-6)

    @parameterized.parameters("i0e", "i1e")
    def test_the_curvature_of_a_bessel_function_does_not_underflow_early(self, name):
        x = np.float32([1e8, 1e9, 1e13, 1e14])
        got = jax.vmap(jax.grad(jax.grad(getattr(special, name))))(x)
        np.testing.assert_allclose(
            got, 0.75 * ulps.widen(x) ** -2.5 / (2 * np.pi) ** 0.5, rtol=2e-6
        )

    @parameterized.parameters(
        ("ndtri", 0.0), ("ndtri", 1.0), ("i0e", 0.0), ("rel_entr", 0.0, 0.0), ("rel_entr", 0.0, 0.5)
    )
    def test_two_derivatives_at_an_edge_are_those_of_jax(self, name, *point):
        def derivatives(module):
            slopes = jax.grad(lambda v: getattr(module, name)(*v))
            return jax.jit(lambda v: (slopes(v), jax.jacrev(slopes)(v)))(np.float32(point))

        jax.tree.map(np.testing.assert_allclose, derivatives(special), derivatives(jax_special))

    def test_gradient_of_betaln_at_negative_operands(self):
        a, b = np.float32([[-0.3, -2.6, 4.5], [2.1, -1.2, -7.3]])
        got = jax.vmap(jax.grad(special.betaln, (0, 1)))(a, b)
        want = scipy_special.digamma([a, b]) - scipy_special.digamma(a + b)
        np.testing.assert_allclose(got, want, rtol=1e-5)


if __name__ == "__main__":
    absltest.main()

"""What the op table cannot say about the activations: parameters, limits and higher orders."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import accuracy, derivatives, harness, operands, ulps
from tests.support.records import activations

ROWS = {row.id: row for row in activations.ROWS}
UNARY = [row for row in activations.ROWS if row.operands == "f" and not row.exact]
WHOLE_LINE = [row for row in UNARY if row.name != "log1mexp"]
SMOOTH = [row for row in WHOLE_LINE if not row.kinks]
HEADLINE = [ROWS[name] for name in ("gelu", "gelu_tanh", "mish", "softplus", "silu", "sigmoid")]


def each(rows, one_in=1):
    chosen = (row for row in rows if harness.FULL or operands.seed(row) % one_in == 0)
    return parameterized.named_parameters((row.id, row) for row in chosen)


def derivative(function, order=1):
    for _ in range(order):
        function = jax.grad(function)
    return jax.jit(jax.vmap(function))


def precise_derivative(row, points, order):
    with mpmath.workprec(400):
        return [float(mpmath.diff(row.precise, mpmath.mpf(float(x)), order)) for x in points]


class ValuesTest(parameterized.TestCase):
    @each(HEADLINE)
    def test_float32_kernel_is_within_4_ulp(self, row):
        dtype = np.dtype(np.float32)
        samples = accuracy.samples(row, dtype, 2**17 if harness.FULL else 2**12)
        worst = accuracy.Reference(row, dtype, samples).worst_on(harness.KERNEL)
        self.assertLessEqual(worst.error, 4, worst.where)

    @each(UNARY, one_in=4)
    def test_short_formula_is_as_accurate_on_an_unrounded_input(self, row):
        """Inside `fuse`, the product reaches the activation with twice the bits of its dtype."""
        for dtype in ulps.HALVES if harness.FULL else [ulps.HALVES[operands.seed(row) // 4 % 2]]:
            x = ulps.every(dtype)
            factor = np.random.default_rng(0).uniform(0.5, 1, x.size).astype(dtype)
            with operands.backend(harness.KERNEL):
                got = je.fuse(lambda x, factor: row.ours(x * factor))(x, factor)
            with np.errstate(all="ignore"):
                want = row.value(ulps.widen(x) * ulps.widen(factor))
            self.assertLess(ulps.errors(got, want, zero_below=2.0**-120).max(), 1)

    @parameterized.parameters(*operands.BACKENDS)
    def test_saturation_is_exact(self, backend):
        x = np.geomspace(40, 3e38, 1000).astype(np.float32)
        with operands.backend(backend):
            np.testing.assert_array_equal(je.sigmoid(x), 1)
            np.testing.assert_array_equal(je.hard_sigmoid(x), 1)
            np.testing.assert_array_equal(je.elu(-x), -1)
            np.testing.assert_array_equal(je.mish(x), x)


class DerivativesTest(parameterized.TestCase):
    @each(WHOLE_LINE, one_in=2)
    def test_gradient_at_infinity_is_its_limit(self, row):
        with np.errstate(all="ignore"):
            want = row.partials[0](np.array([-1e300, 1e300, -1e300, 1e300]))
        for dtype in (jnp.bfloat16, jnp.float32):
            largest = float(jnp.finfo(dtype).max)
            x = np.array([-np.inf, np.inf, -largest, largest], dtype)
            with operands.backend(harness.KERNEL if harness.FULL else "xla"):
                got = derivative(row.ours)(x)
            np.testing.assert_array_equal(got, want.astype(dtype))

    @each(SMOOTH, one_in=3)
    def test_second_derivative_keeps_its_digits_in_the_tails(self, row):
        reach = 9 if row.name == "gelu" else 40
        x = np.array([-reach, -reach / 2, reach / 2, reach, -np.inf, np.inf], np.float32)
        want = [*precise_derivative(row, x[:4], 2), 0, 0]
        np.testing.assert_allclose(derivative(row.ours, 2)(x), want, rtol=2e-5)

    @each(SMOOTH, one_in=4)
    def test_third_derivative_is_right_at_zero_too(self, row):
        x = np.array([-1.25, 0, 0.75], np.float32)
        want = precise_derivative(row, x, 3)
        np.testing.assert_allclose(derivative(row.ours, 3)(x), want, rtol=2e-5, atol=1e-6)

    @parameterized.parameters(1, 2, 3)
    def test_log1mexp_on_the_positive_numbers_where_it_is_real(self, order):
        x = np.array([1e-3, 0.75, 40, np.inf], np.float32)
        want = [*precise_derivative(ROWS["log1mexp"], x[:3], order), 0]
        np.testing.assert_allclose(derivative(je.log1mexp, order)(x), want, rtol=2e-5)


class ParametersTest(parameterized.TestCase):
    @each(row for row in activations.PARAMETRIC if not row.exact)
    def test_array_parameter_keeps_the_bounds(self, row):
        floats = operands.FLOATS[:4]
        for dtype in floats if harness.FULL else [floats[operands.seed(row) % 3]]:
            args = derivatives.wide_ranging(row, dtype)
            with np.errstate(all="ignore"):
                kept = ~np.isnan(row.value(*derivatives.widened(args)))
            exact = accuracy.Reference(row, dtype, [x[kept] for x in args])
            for backend in operands.BACKENDS:
                with self.subTest(f"{dtype} {backend}"), jax.enable_x64():
                    worst = exact.worst_on(backend)
                    self.assertLessEqual(worst.error, exact.bound, worst.where)

    def test_default_slope_is_rounded_as_in_jax(self):
        x = np.linspace(-9, 1, 257).astype(jnp.bfloat16)
        with operands.backend(harness.KERNEL):
            np.testing.assert_array_equal(je.leaky_relu(x), jax.nn.leaky_relu(x))
            np.testing.assert_array_equal(je.leaky_relu(x, 0.01), jax.nn.leaky_relu(x))

    def test_softplus_does_not_round_a_python_beta_or_threshold(self):
        x = np.linspace(-200, 20, 441).astype(jnp.bfloat16)
        with operands.backend(harness.KERNEL):
            got = je.softplus(x, beta=0.3, threshold=0.899)
        z = 0.3 * ulps.widen(x)
        want = np.where(z > 0.899, ulps.widen(x), np.logaddexp(z, 0) / 0.3)
        self.assertEqual(got.dtype, jnp.bfloat16)
        self.assertLess(ulps.errors(got, want).max(), 1)

    def test_softplus_threshold_alone_is_strict(self):
        got = je.softplus(jnp.array([2.0, 2.5]), threshold=2)
        np.testing.assert_allclose(got, [np.logaddexp(2, 0), 2.5], rtol=1e-6)

    def test_broadcast_parameter_sums_its_gradient(self):
        x, alpha = np.linspace(-3, 1, 12, dtype="f").reshape(4, 3), np.array([0.5, 1, 2], "f")
        with operands.backend(harness.KERNEL):
            got = jax.grad(lambda alpha: je.elu(x, alpha).sum())(alpha)
        np.testing.assert_allclose(got, np.expm1(np.minimum(x, 0)).sum(axis=0), rtol=1e-6)

    def test_hard_tanh_passes_the_gradient_to_the_bound_that_holds(self):
        def total(low, high):
            return je.hard_tanh(
                jnp.array([-9.0, -2.0, 0.0, 5.0, 6.0]), min_val=low, max_val=high
            ).sum()

        self.assertEqual(jax.grad(total, (0, 1))(-2.0, 3.0), (1, 2))

    def test_hard_tanh_with_crossed_bounds_gives_the_upper_one(self):
        got = je.hard_tanh(jnp.array([-5.0, 0.0, 5.0]), min_val=2, max_val=1)
        np.testing.assert_array_equal(got, 1)

    def test_hard_tanh_of_unsigned_integers_ignores_a_negative_bound(self):
        x = np.array([0, 3, 200], np.uint8)
        with operands.backend(harness.KERNEL):
            np.testing.assert_array_equal(je.hard_tanh(x), [0, 1, 1])
            np.testing.assert_array_equal(je.hard_tanh(x, min_val=-2, max_val=6), [0, 3, 6])

    def test_squareplus_with_zero_b_is_relu(self):
        x = np.array([-np.inf, -3e38, -1, -1e-30, 0, 1e-30, 1, 3e38, np.inf], np.float32)
        with operands.backend(harness.KERNEL):
            np.testing.assert_array_equal(je.squareplus(x, 0), np.maximum(x, 0))


class PreluTest(parameterized.TestCase):
    x = np.linspace(-4, 1, 2 * 3 * 5, dtype="f").reshape(2, 3, 5)

    @parameterized.parameters(
        ((3,), {}, (3, 1)),
        ((2,), {"axis": 0}, (2, 1, 1)),
        ((5,), {"axis": -1}, (5,)),
        ((5,), {"axis": None}, (5,)),
        ((1,), {}, ()),
        ((), {}, ()),
        ((2, 1, 5), {}, (2, 1, 5)),
    )
    def test_weight_runs_along_the_axis(self, shape, options, broadcast_shape):
        weight = np.random.default_rng(0).random(shape, np.float32)
        with operands.backend(harness.KERNEL if not options and shape == (3,) else "xla"):
            got = je.prelu(self.x, weight, **options)
        want = np.where(self.x > 0, self.x, weight.reshape(broadcast_shape) * self.x)
        np.testing.assert_array_equal(got, want)

    def test_channel_weight_needs_no_rank_promotion(self):
        with jax.numpy_rank_promotion("raise"):
            self.assertEqual(je.prelu(self.x, np.ones(3, "f")).shape, self.x.shape)

    def test_weight_gradient_has_the_weights_shape(self):
        got = jax.grad(lambda w: je.prelu(self.x, w).sum())(jnp.ones(3))
        np.testing.assert_allclose(got, np.minimum(self.x, 0).sum(axis=(0, 2)), rtol=1e-6)

    def test_weight_of_the_wrong_length_is_an_error(self):
        with self.assertRaisesRegex(ValueError, r"prelu.* 5 elements.*\(2, 3, 5\).*axis 1"):
            je.prelu(self.x, np.ones(5, "f"))

    def test_missing_axis_is_an_error(self):
        with self.assertRaisesRegex(ValueError, r"prelu: axis 3 is out of bounds"):
            je.prelu(self.x, np.ones(3, "f"), axis=3)

    @parameterized.parameters(*operands.BACKENDS)
    def test_add_relu_has_a_slope_where_the_sum_is_subnormal(self, backend):
        a, b = np.float32([[-4.18e-38, 4.18e-38, 2e-38], [4.38e-38, -4.38e-38, -2e-38]])
        with operands.backend(backend):
            slopes = jax.vjp(je.add_relu, a, b)[1](np.ones_like(a))
        np.testing.assert_array_equal(slopes, [[1, 0, 0]] * 2)


if __name__ == "__main__":
    absltest.main()

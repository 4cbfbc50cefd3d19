"""Every op's derivatives: their accuracy over the whole range, kinks, and the second order.

The default run takes a sample of the rows in one dtype each, mostly through XLA. `--full` takes all
rows through the kernels too, in every float type of 16 bits or more.
"""

import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise.scipy import special
from tests.support import harness, operands, table, ulps
from tests.support.derivatives import (
    at_both_ends_of_error,
    bound,
    errors,
    exact_partial,
    expectations,
    moved,
    of_floats,
    positions,
    reverse,
    wide_ranging,
    widened,
)
from tests.support.records import EVERY_ROW, TABLE
from tests.support.records.activations import PARAMETRIC

ROWS = [row for row in (*TABLE, *PARAMETRIC) if any(row.partials)]
DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float32, jnp.float16, jnp.float64)))
SINGLE = (np.dtype(np.float32),)
KINKED = [row for row in ROWS if row.kinks or (row.exact and row.operands in ("aa", "nn", "nnn"))]
ALWAYS_IN_KERNELS = ("gelu", "gelu_tanh", "mish", "silu")


def sampled(row, one_in):
    return harness.FULL or row.id in ALWAYS_IN_KERNELS or table.one_in(row, one_in, salt=2)


def cases(rows, dtypes, in_kernels, sampled_dtypes=None):
    """By default each row takes one dtype on XLA, and one row of `in_kernels` every backend."""

    def sample(row):
        chosen = dtypes[:1] if row.id in ALWAYS_IN_KERNELS else sampled_dtypes or dtypes
        backends = operands.BACKENDS if sampled(row, in_kernels) else ["xla"]
        return itertools.product(table.rotated(row, chosen), backends)

    return table.cases(rows, dtypes, sample)


@table.shared_by_backends
def whole_range(row, dtype):
    args = wide_ranging(row, dtype)
    return args, list(expectations(row, args))


@table.shared_by_backends
def around_kinks(row, dtype):
    """Operands, and JAX's gradients. The first is at a kink, and the others equal or ordinary."""
    dtypes = operands.dtypes_for(row, dtype)
    points = np.array([*row.kinks, *(-k for k in row.kinks if k == 0), 1.0])
    others = operands.ordinary(row, dtypes, [points.size] * len(dtypes))
    args = [np.concatenate([points.astype(x.dtype), x]) for x in (points.astype("f"), *others[1:])]
    args[0] = args[0].astype(dtypes[0])
    return args, jax.jit(lambda *xs: reverse(row.theirs, row, xs))(*args)


def differenced(row, i, j, args, step):
    above, below = (exact_partial(row, i, moved(args, j, args[j] + h)) for h in (step, -step))
    return (above - below) / (2 * step)


class GradientsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    @cases([row for row in ROWS if not row.exact or sampled(row, 2)], DTYPES, in_kernels=12)
    def test_reverse_mode_is_accurate_over_the_whole_range(self, row, dtype, backend):
        args, expected = whole_range(row, dtype)
        self.assertGreater(np.mean(~np.isnan(expected[0][0])), 0.2)
        # An exact op's gradient may be zero or the cotangent. Then only its value takes a kernel.
        function = jax.jit(lambda *xs: (reverse(row.ours, row, xs), row.exact and row.ours(*xs)))
        for got, _ in list(at_both_ends_of_error(lambda: function(*args), backend)):
            self.assert_within_bound(row, args, got, expected, backend)

    @parameterized.parameters(
        ("erfcinv", 1.09247356e-35),
        ("ndtri", 2.06305044e-33),
        ("ndtri", 1.4584018e-38),
        ("sinc", 4.30786848),
        ("gelu_tanh", -0.513758481),
        ("gelu_tanh", -0.523173511),
    )
    def test_float32_around_a_point_where_roundings_add_up(self, name, point):
        (row,) = (x for x in EVERY_ROW if x.id == name)
        bits = np.float32(point).view(np.int32) + np.arange(-2048, 2048, dtype=np.int32)
        args = [bits.view(np.float32)]
        expected = list(expectations(row, args))
        for backend in ("cpu", "xla"):
            with self.subTest(backend), operands.backend(backend):
                got = jax.jit(lambda *xs: reverse(row.ours, row, xs))(*args)
                self.assert_within_bound(row, args, got, expected, backend)

    def assert_within_bound(self, row, args, gradients, expected, backend):
        found = errors(row, args, gradients, expected, backend)
        for i, got, (want, _), error in zip(
            positions(row), gradients, expected, found, strict=True
        ):
            k = np.argmax(error)
            self.assertLessEqual(
                error[k],
                bound(row, got.dtype),
                f"partial {i} at {[float(x[k]) for x in args]} is {got[k]}, not {want[k]}",
            )

    @cases([row for row in ROWS if sampled(row, 8)], SINGLE, in_kernels=24)
    def test_forward_mode_weights_the_partials_by_the_tangents(self, row, dtype, backend):
        dtypes = operands.dtypes_for(row, dtype)
        args = operands.ordinary(row, dtypes, [257] * len(dtypes))
        tangents = np.random.default_rng(0).uniform(-2, 2, (len(positions(row)), 257)).astype("f")
        terms = tangents * [exact_partial(row, i, widened(args)) for i in positions(row)]

        def forward(args, tangents):
            return jax.jvp(*of_floats(row.ours, row, args), list(tangents))[1]

        # A tangent that is zero or passed through takes no kernel, but the value does.
        with operands.backend(backend):
            got, _ = jax.jit(lambda a, t: (forward(a, t), row.ours(*a)))(args, tangents)
        allowed = 1e-5 * np.abs(terms).sum(axis=0) + 1e-6
        np.testing.assert_array_less(np.abs(got - terms.sum(axis=0)), allowed)

    @cases(KINKED, SINGLE, in_kernels=8)
    def test_follows_jax_at_kinks_and_ties(self, row, dtype, backend):
        args, want = around_kinks(row, dtype)
        with operands.backend(backend):
            got, _ = jax.jit(lambda *xs: (reverse(row.ours, row, xs), row.ours(*xs)))(*args)
        defined = np.isfinite(want)
        np.testing.assert_allclose(np.array(got)[defined], np.array(want)[defined], 1e-6)

    @cases(
        [row for row in ROWS if sampled(row, 12 if row.exact else 3)],
        DTYPES,
        in_kernels=24,
        sampled_dtypes=DTYPES[:2],
    )
    def test_second_derivatives_are_those_of_the_partials(self, row, dtype, backend):
        dtypes, varied = operands.dtypes_for(row, dtype), positions(row)
        args = operands.ordinary(row, dtypes, [129] * len(dtypes))
        # A formula that splits on the sign goes wrong at exactly zero, if anywhere.
        if len(args) == 1 and row.domain[0] < 0 < row.domain[1] and 0 not in row.kinks:
            args[0][0] = 0

        def hessian(*xs):
            rows = (lambda *ys, n=n: reverse(row.ours, row, ys)[n] for n in range(len(varied)))
            return [reverse(partial, row, xs) for partial in rows]

        with operands.backend(backend):
            got, _ = jax.jit(lambda *xs: (hessian(*xs), row.ours(*xs)))(*args)
        self.assert_matches_differences(row, widened(args), got, dtype)

    @parameterized.parameters("xla", "cpu", harness.KERNEL)
    def test_second_derivatives_beside_a_kink_or_a_pole(self, backend):
        with operands.backend(backend):
            for x, y, want in ((0.0, 0.0, 0), (1.0, 1e-6, [[1e-12, -1e-6], [-1e-6, 1]])):
                got = jax.hessian(je.hypot, (0, 1))(x, y)
                np.testing.assert_allclose(got, want, rtol=1e-6)
            for x in (1e-10, -1e-10):
                np.testing.assert_allclose(jax.hessian(je.digamma)(x), -2 / x**3, rtol=1e-6)

    @parameterized.product(
        case=(
            (je.cbrt, [1e-22, -1e-20, 1e20], lambda x: -2 / 9 * np.cbrt(x) / x**2),
            (lambda x: je.power(x, 0.25), [1e-20, 1e20], lambda x: -3 / 16 * x**-1.75),
            (lambda x: je.power(x, jnp.zeros_like(x)), [1e-30, 1e-20], np.zeros_like),
            (
                lambda x: je.scaled_power(x, 2.0, 0.25),
                [1e-20, 1e20],
                lambda x: -3 / 8 * x**-1.75,
            ),
            (je.arcsin, [1e-12, -1e-6], lambda x: x),
            (je.arccos, [1e-12, -1e-6], lambda x: -x),
            (je.arctanh, [1e-12, -1e-6], lambda x: 2 * x),
        ),
        backend=("xla", "cpu", harness.KERNEL),
    )
    def test_second_derivatives_keep_their_digits_far_from_one(self, case, backend):
        function, points, exact = case
        x = np.float32(points)
        with operands.backend(backend):
            for outer in (jax.grad, jax.jacfwd):
                got = jax.vmap(outer(jax.grad(function)))(x)
                np.testing.assert_allclose(got, exact(x.astype(np.float64)), rtol=3e-6)

    @parameterized.product(
        case=(
            (je.hard_sigmoid, [-4.0, -3.0, 3.0, 4.0]),
            (je.sparse_plus, [-np.inf, -4.0, -1.0]),
            (je.relu6, [-1.0, 7.0]),
            (special.ndtri, [0.0, 1.0]),
            (lambda alpha: je.elu(jnp.full_like(alpha, 0.5), alpha), [1.0, 2.0]),
            (lambda q: special.rel_entr(0.0, q), [0.0, 0.2]),
            (lambda p: special.rel_entr(p, 0.2), [0.0, -1.0]),
        ),
        backend=("xla", "cpu", harness.KERNEL),
    )
    def test_a_flat_region_drops_a_cotangent_that_is_not_finite(self, case, backend):
        function, x = case[0], np.float32(case[1])
        with operands.backend(backend):
            for cotangent in (np.inf, np.nan):
                got = jax.vjp(function, x)[1](np.full_like(x, cotangent))[0]
                np.testing.assert_array_equal(got, 0)

    @parameterized.product(dtype=(np.float32, jnp.bfloat16), backend=("xla", "cpu", harness.KERNEL))
    def test_a_masked_logit_adds_nothing_to_the_gradient_of_a_temperature(self, dtype, backend):
        logits = np.array([jnp.finfo(dtype).min, jnp.finfo(dtype).min, 3], dtype)
        with operands.backend(backend):
            _, pullback = jax.vjp(lambda t: je.divide(logits, t), np.full(3, 0.25, dtype))
            (got,) = pullback(np.array([0, 2.0**-20, 1], dtype))
        np.testing.assert_array_equal(got.astype("f"), [0, -float(logits[0]) * 2.0**-16, -48])

    @parameterized.parameters("xla", "cpu", harness.KERNEL)
    def test_polar_coordinates_have_slopes_where_one_operand_is_infinite(self, backend):
        x, y = np.float32([[np.inf, -np.inf, 2], [1, 0, -np.inf]])
        slopes = lambda op: jax.vmap(jax.grad(op, (0, 1)))(x, y)
        with operands.backend(backend):
            np.testing.assert_array_equal(slopes(je.hypot), [[1, -1, 0], [0, 0, -1]])
            np.testing.assert_array_equal(slopes(je.arctan2), 0)

    @parameterized.parameters("xla", "cpu", harness.KERNEL)
    def test_the_slope_of_squareplus_is_a_half_for_an_infinite_b(self, backend):
        with operands.backend(backend):
            self.assertEqual(jax.grad(je.squareplus)(1.0, np.inf), 0.5)

    @parameterized.parameters("xla", "cpu", harness.KERNEL)
    def test_second_derivatives_of_squareplus_keep_their_digits(self, backend):
        x = np.float32([1e-12, -1e-5, 1e10, -1e10, 1e-11, 2, np.inf, -np.inf, 1])
        b = np.float32([4, 4, 4, 4, 1e-22, -1, 4, 4, np.inf])
        with np.errstate(invalid="ignore"):
            cube = (x.astype(np.float64) ** 2 + b) ** 1.5
            want = np.nan_to_num([[b / 2 / cube, -x / 4 / cube], [-x / 4 / cube, -1 / 8 / cube]])
        with operands.backend(backend):
            got = jax.vmap(jax.hessian(je.squareplus, (0, 1)))(x, b)
        np.testing.assert_allclose(got, want, rtol=1e-6)

    @parameterized.parameters("xla", "cpu", harness.KERNEL)
    def test_the_slopes_of_betaln_are_their_limits_at_one_infinite_operand(self, backend):
        a, b = np.float32([[np.inf, np.inf, 2, 1e-30], [2, 0.5, np.inf, np.inf]])
        with operands.backend(backend):
            got = jax.vmap(jax.grad(je.betaln, (0, 1)))(a, b)
        np.testing.assert_array_equal(got, [[0, 0, -np.inf, -np.inf], [-np.inf, -np.inf, 0, 0]])

    @parameterized.parameters("xla", "cpu", harness.KERNEL)
    def test_the_slope_of_betaln_sees_the_digits_that_a_negative_sum_loses(self, backend):
        for a, b in np.float32([[-82272.3125, 0.000249], [0.4979, -725627.5]]):
            with mpmath.workdps(30):
                want = float(mpmath.digamma(float(a)) - mpmath.digamma(float(a) + float(b)))
            with operands.backend(backend):
                np.testing.assert_allclose(jax.grad(je.betaln)(a, b), want, 1e-6, atol=4e-6)

    def assert_matches_differences(self, row, args, hessian, dtype):
        tolerance = {2: 4 * float(jnp.finfo(dtype).eps), 4: 3e-5, 8: 1e-6}[dtype.itemsize]
        for i, derivatives in zip(positions(row), hessian, strict=True):
            for j, got in zip(positions(row), derivatives, strict=True):
                with np.errstate(all="ignore"):
                    want, coarse = (differenced(row, i, j, args, h) for h in (2**-20, 2**-19))
                    # The two differences disagree at a kink or a pole.
                    smooth = np.abs(want - coarse) < 1e-7 * (1 + np.abs(want))
                    # Rounding a large partial can spoil both of them alike.
                    noise = np.spacing(np.abs(exact_partial(row, i, args))) * 2**19
                    smooth &= noise < 1e-7 * (1 + np.abs(want))
                    smooth &= np.abs(want) < float(jnp.finfo(dtype).max) / 2
                self.assertGreater(smooth.mean(), 0.7)
                np.testing.assert_allclose(
                    ulps.widen(got)[smooth],
                    want[smooth],
                    rtol=tolerance,
                    atol=tolerance / 8,
                    err_msg=f"operands {i} and {j}",
                )


if __name__ == "__main__":
    absltest.main()

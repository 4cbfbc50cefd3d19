"""Every op's derivatives: their accuracy over the whole range, kinks, and the second order.

The default run takes all rows through XLA in one dtype, and some through the kernels too. `--full`
takes all rows through both, in every float type of 16 bits or more.
"""

import contextlib

import harness
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import operands
import ulps
from absl.testing import absltest, parameterized
from records import TABLE

from jax_elemwise import simulator

ROWS = [row for row in TABLE if any(row.partials)]
DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float32, jnp.float16, jnp.float64)))
ALWAYS_IN_KERNELS = ("gelu", "gelu_tanh", "mish", "silu")


def each(rows):
    return parameterized.named_parameters((row.id, row) for row in rows)


def sampled(row, one_in):
    return harness.FULL or row.id in ALWAYS_IN_KERNELS or operands.seed(row) // 4 % one_in == 0


def backends(row, one_in):
    return operands.BACKENDS if sampled(row, one_in) else ["xla"]


def positions(row):
    return [i for i, partial in enumerate(row.partials) if partial]


def of_floats(function, row, args):
    """`function` of only its differentiable operands, and those operands."""

    def restricted(*varied):
        given = dict(zip(positions(row), varied, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(args)))

    return restricted, [args[i] for i in positions(row)]


def reverse(function, row, args):
    """The partial derivatives, from one backward pass."""
    restricted, varied = of_floats(function, row, args)
    y, backward = jax.vjp(restricted, *varied)
    return backward(jnp.ones_like(y))


def widened(args):
    return [ulps.widen(x) if x.dtype in operands.FLOATS else x for x in args]


def exact_partial(row, i, args):
    with np.errstate(all="ignore"):
        return ulps.widen(np.broadcast_to(row.partials[i](*args), args[0].shape))


def moved(args, i, x):
    return [*args[:i], x, *args[i + 1 :]]


def wide_ranging(row, dtype):
    """Operands from the ordinary domain, the tails of exponentials, and every binade."""
    dtypes = operands.dtypes_for(row, dtype)
    if len(dtypes) == 1 and dtype.itemsize == 2:
        return [ulps.every(dtype)]
    count = (64 if harness.FULL else 8) * (1 if dtype == np.float64 else 512)
    rng = np.random.default_rng(operands.seed(row))
    reaches = (30, 720) if dtype == np.float64 else (14, 100)
    args = operands.ordinary(row, dtypes, [5 * count] * len(dtypes))
    for i, x in enumerate(args):
        if x.dtype == dtype:
            tails = [rng.uniform(-reach, reach, count).astype(dtype) for reach in reaches]
            x[2 * count :] = np.concatenate([*tails, ulps.spread(dtype, count, seed=i)])
    return args


def precise_partial(row, i, args, estimate):
    """A central difference of mpmath's values, with enough bits to see a slope of 2^-1022."""
    want, residue = estimate.copy(), np.zeros_like(estimate)
    with mpmath.workprec(2400):
        for k in np.flatnonzero(np.isfinite(estimate)):
            point = [mpmath.mpf(float(x[k])) for x in args]
            step = mpmath.mpf(min(abs(point[i]) or 1, 1)) / 2**120
            above, below = (row.precise(*moved(point, i, point[i] + h)) for h in (step, -step))
            slope = (above - below) / (2 * step)
            if abs(slope - want[k]) > 1e-3 * abs(slope):
                one_sided = (above - row.precise(*point)) / step
                if abs(one_sided - slope) > 1e-3 * abs(slope):
                    continue  # a kink, where the convention holds
            want[k] = float(slope)
            residue[k] = float(slope - want[k]) if np.isfinite(want[k]) else 0
    return want, residue


def size_around_zeros(row, i, args):
    """Within a quarter of a zero of the derivative, its size there; elsewhere 0.

    Errors are absolute near such a zero: they are counted in ULP of this size.
    """
    size, here = np.zeros(args[0].shape), np.abs(exact_partial(row, i, args))
    for j in positions(row):
        with np.errstate(all="ignore"):
            ends = [exact_partial(row, i, moved(args, j, args[j] * f)) for f in (0.75, 1.25)]
            crosses = np.sign(ends[0]) * np.sign(ends[1]) < 0
            touches = 64 * here < np.minimum(*map(np.abs, ends))
        around = np.fmax(*map(np.abs, ends))
        size = np.where((crosses | touches) & np.isfinite(around), np.fmax(size, around), size)
    return size


def expectations(row, args):
    """For each partial, what `ulps.errors` needs. It is NaN where nothing is promised."""
    dtype, wide = args[positions(row)[0]].dtype, widened(args)
    with np.errstate(all="ignore"):
        value = ulps.widen(row.value(*wide))
        defined = np.all([np.isfinite(x) for x in (*wide, ulps.rounded(value, dtype))], axis=0)
    for i in positions(row):
        want = np.where(defined, exact_partial(row, i, wide), np.nan)
        want, residue = np.where(np.isfinite(want), want, np.nan), 0.0
        if dtype == np.float64 and row.precise:
            want, residue = precise_partial(row, i, wide, want)
        yield want, {"residue": residue, "scale": size_around_zeros(row, i, wide)}


def bound(row, dtype):
    return 1 if dtype.itemsize < 4 else row.gradient_ulp or row.ulp


def at_both_ends_of_error(function, backend):
    """The results of `function`, with the approximate instructions at each end of their error."""
    watch = simulator.recording() if backend == "simulate" else contextlib.nullcontext([])
    with watch as launches, operands.backend(backend):
        yield function()
        for signs in filter(None, simulator.sign_combinations(launches)):
            with simulator.approximation_errors(signs):
                yield jax.block_until_ready(function())


def errors(row, args, gradients, expected, backend):
    dtype = args[positions(row)[0]].dtype
    flushed = [ulps.subnormal(x, dtype) for x in args if x.dtype == dtype and backend == "xla"]
    for got, (want, options) in zip(gradients, expected, strict=True):
        # The sign of a zero gradient is not promised.
        got, unsigned = np.where(got == 0, np.zeros_like(got), got), want + 0.0
        error = ulps.errors(got, unsigned, zero_below=ulps.negligible(dtype), **options)
        yield np.where(np.any([np.isnan(want), *flushed], axis=0), 0, error)


def differenced(row, i, j, args, step):
    above, below = (exact_partial(row, i, moved(args, j, args[j] + h)) for h in (step, -step))
    return (above - below) / (2 * step)


class GradientsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    @each(ROWS)
    def test_reverse_mode_is_accurate_over_the_whole_range(self, row):
        start = 0 if row.id in ALWAYS_IN_KERNELS else operands.seed(row) % 4
        for dtype in DTYPES if harness.FULL else [DTYPES[start]]:
            args = wide_ranging(row, dtype)
            expected = list(expectations(row, args))
            self.assertGreater(np.mean(~np.isnan(expected[0][0])), 0.2)
            for backend in backends(row, 8):
                function = jax.jit(lambda *xs: reverse(row.ours, row, xs))
                with self.subTest(f"{dtype} {backend}"):
                    for got in list(at_both_ends_of_error(lambda: function(*args), backend)):  # noqa: B023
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

    @each(row for row in ROWS if sampled(row, 4))
    def test_forward_mode_weights_the_partials_by_the_tangents(self, row):
        dtypes = operands.dtypes_for(row, np.dtype(np.float32))
        args = operands.ordinary(row, dtypes, [257] * len(dtypes))
        tangents = np.random.default_rng(0).uniform(-2, 2, (len(positions(row)), 257)).astype("f")
        terms = tangents * [exact_partial(row, i, widened(args)) for i in positions(row)]

        def forward(args, tangents):
            return jax.jvp(*of_floats(row.ours, row, args), list(tangents))[1]

        for backend in backends(row, 24):
            with self.subTest(backend):
                # A tangent that is zero or passed through takes no kernel, but the value does.
                with operands.backend(backend):
                    got, _ = jax.jit(lambda a, t: (forward(a, t), row.ours(*a)))(args, tangents)
                allowed = 1e-5 * np.abs(terms).sum(axis=0) + 1e-6
                np.testing.assert_array_less(np.abs(got - terms.sum(axis=0)), allowed)

    @each(row for row in ROWS if row.kinks or (row.exact and len(positions(row)) > 1))
    def test_follows_jax_at_kinks_and_ties(self, row):
        dtypes = operands.dtypes_for(row, np.dtype(np.float32))
        points = np.array([*row.kinks, *(-k for k in row.kinks if k == 0), 1.0])
        # The first operand is at a kink. The others are first equal to it, and then ordinary.
        others = operands.ordinary(row, dtypes, [points.size] * len(dtypes))
        args = [
            np.concatenate([points.astype(x.dtype), x]) for x in (points.astype("f"), *others[1:])
        ]
        args[0] = args[0].astype(dtypes[0])
        want = jax.jit(lambda *xs: reverse(row.theirs, row, xs))(*args)
        for backend in backends(row, 8):
            with self.subTest(backend):
                with operands.backend(backend):
                    got, _ = jax.jit(lambda *xs: (reverse(row.ours, row, xs), row.ours(*xs)))(*args)
                defined = np.isfinite(want)
                np.testing.assert_allclose(np.array(got)[defined], np.array(want)[defined], 1e-6)

    @each(row for row in ROWS if not row.exact or sampled(row, 4))
    def test_second_derivatives_are_those_of_the_partials(self, row):
        start = operands.seed(row) % 2
        for dtype in DTYPES if harness.FULL else [DTYPES[start]]:
            dtypes = operands.dtypes_for(row, dtype)
            args = operands.ordinary(row, dtypes, [129] * len(dtypes))
            # A formula that splits on the sign goes wrong at exactly zero, if anywhere.
            if len(args) == 1 and row.domain[0] < 0 < row.domain[1] and 0 not in row.kinks:
                args[0][0] = 0

            def hessian(*xs):
                rows = (lambda *ys, n=n: reverse(row.ours, row, ys)[n] for n in range(len(varied)))
                return [reverse(partial, row, xs) for partial in rows]

            varied = positions(row)
            for backend in backends(row, 24):
                with self.subTest(f"{dtype} {backend}"):
                    with operands.backend(backend):
                        got, _ = jax.jit(lambda *xs: (hessian(*xs), row.ours(*xs)))(*args)
                    self.assert_matches_differences(row, widened(args), got, dtype)

    def assert_matches_differences(self, row, args, hessian, dtype):
        tolerance = {2: 4 * float(jnp.finfo(dtype).eps), 4: 3e-5, 8: 1e-6}[dtype.itemsize]
        for i, derivatives in zip(positions(row), hessian, strict=True):
            for j, got in zip(positions(row), derivatives, strict=True):
                with np.errstate(all="ignore"):
                    want, coarse = (differenced(row, i, j, args, h) for h in (2**-20, 2**-19))
                    # The two differences disagree at a kink or a pole.
                    smooth = np.abs(want - coarse) < 1e-7 * (1 + np.abs(want))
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

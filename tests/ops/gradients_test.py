"""Every op's derivatives: their accuracy over the whole range, kinks, and the second order.

The default run takes a sample of the rows in one dtype each, mostly through XLA. `--full` takes all
rows through the kernels too, in every float type of 16 bits or more.
"""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from tests.support import harness, operands, ulps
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
from tests.support.records import TABLE
from tests.support.records.activations import PARAMETRIC

ROWS = [row for row in (*TABLE, *PARAMETRIC) if any(row.partials)]
DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float32, jnp.float16, jnp.float64)))
ALWAYS_IN_KERNELS = ("gelu", "gelu_tanh", "mish", "silu")


def each(rows):
    return parameterized.named_parameters((row.id, row) for row in rows)


def sampled(row, one_in):
    return harness.FULL or row.id in ALWAYS_IN_KERNELS or operands.seed(row) // 4 % one_in == 0


def backends(row, one_in):
    return operands.BACKENDS if sampled(row, one_in) else ["xla"]


def dtypes_to_test(row, start):
    accepted = [d for d in DTYPES[start:] + DTYPES[:start] if operands.accepted(row, d)]
    return accepted if harness.FULL else accepted[:1]


def differenced(row, i, j, args, step):
    above, below = (exact_partial(row, i, moved(args, j, args[j] + h)) for h in (step, -step))
    return (above - below) / (2 * step)


class GradientsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    @each(row for row in ROWS if not row.exact or sampled(row, 2))
    def test_reverse_mode_is_accurate_over_the_whole_range(self, row):
        start = 0 if row.id in ALWAYS_IN_KERNELS else operands.seed(row) % 4
        for dtype in dtypes_to_test(row, start):
            args = wide_ranging(row, dtype)
            expected = list(expectations(row, args))
            self.assertGreater(np.mean(~np.isnan(expected[0][0])), 0.2)
            for backend in backends(row, 12):
                function = jax.jit(lambda *xs: reverse(row.ours, row, xs))
                with self.subTest(f"{dtype} {backend}"):
                    for got in list(at_both_ends_of_error(lambda: function(*args), backend)):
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

    @each(row for row in ROWS if sampled(row, 8))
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

    @each(row for row in ROWS if row.kinks or (row.exact and row.operands in ("aa", "nn", "nnn")))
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

    @each(row for row in ROWS if sampled(row, 12 if row.exact else 3))
    def test_second_derivatives_are_those_of_the_partials(self, row):
        start = operands.seed(row) % 2
        for dtype in dtypes_to_test(row, start):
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
                    smooth &= np.isfinite(exact_partial(row, i, args))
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

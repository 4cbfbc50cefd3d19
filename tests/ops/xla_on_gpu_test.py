"""The XLA route's accuracy on a GPU, where its divide, roots and exponential are approximate.

The default run takes a sample. `--full` takes all values and gradients in every float type of 16
bits or more.
"""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_elemwise.ops import define
from tests.support import accuracy, derivatives, harness, operands, ulps, xla_kernels
from tests.support.records import TABLE
from tests.support.records.activations import PARAMETRIC

DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
ROWS = [row for row in TABLE if row.operands.lstrip("b")[0] in "fna"]
DIFFERENTIABLE = [row for row in (*TABLE, *PARAMETRIC) if any(row.partials)]


def cases(rows, always):
    return parameterized.named_parameters(
        (f"{row.id}_{dtype}", row, dtype)
        for row in rows
        for i, dtype in enumerate(DTYPES)
        if harness.FULL or operands.seed(row) % 96 == i or (row.id in always and i == 0)
    )


class XlaOnGpuTest(parameterized.TestCase):
    @cases(
        ROWS, always=("exp", "sinh", "logaddexp", "soft_sign", "squareplus", "divide", "gammaln")
    )
    def test_values(self, row, dtype):
        dtype = dtype if operands.accepted(row, dtype) else DTYPES[0]
        exact = accuracy.reference(row, dtype, 8192 if harness.FULL else 1024)
        with jax.enable_x64(dtype == np.float64):
            found = xla_kernels.at_both_ends_of_error(row.ours, *exact.args)
        worst = max((exact.worst(y, xla_on_gpu=True) for (y,) in found), key=lambda x: x.error)
        self.assertLessEqual(worst.error, exact.bound, worst.where)

    @cases(DIFFERENTIABLE, always=("arcsinh", "hypot", "power", "tanh"))
    def test_gradients(self, row, dtype):
        dtype = dtype if operands.accepted(row, dtype) else DTYPES[0]
        args = derivatives.wide_ranging(row, dtype)
        expected = list(derivatives.expectations(row, args))
        with jax.enable_x64(dtype == np.float64):
            found = xla_kernels.at_both_ends_of_error(
                lambda *xs: derivatives.reverse(row.ours, row, xs), *args
            )
        # By partial, then by the signs of the errors.
        errors = np.stack([[*derivatives.errors(row, args, x, expected, "gpu")] for x in found], 1)
        i, signs, k = np.unravel_index(np.argmax(errors), errors.shape)
        self.assertLessEqual(
            errors.max(),
            derivatives.bound(row, dtype),
            f"partial {i} at {[float(x[k]) for x in args]} is {found[signs][i][k]}, "
            f"not {expected[i][0][k]}",
        )

    @parameterized.parameters((np.divide, jnp.divide, 2), (np.sqrt, jnp.sqrt, 1))
    def test_a_formula_divides_and_takes_roots_within_an_ulp(self, exact, function, arity):
        special = ulps.combinations(ulps.special(np.float32), arity)
        args = [np.append(x, ulps.spread(np.float32, 8192, i)) for i, x in enumerate(special)]
        with np.errstate(all="ignore"):
            want = -exact(*map(ulps.widen, args))

        def formula(*xs, dtype):  # the product makes it more than plain arithmetic
            return function(*xs) * -1

        found = xla_kernels.at_both_ends_of_error(
            lambda *xs: define.floating("formula", formula, *xs, like=function), *args
        )
        # XLA's own error remains where the correction is subnormal, or a product overflows.
        extreme = (abs(want) < 2.0**-120) | np.any([abs(x) > 2.0**127 for x in (*args, want)], 0)
        bound = np.where(extreme, 2.5, 0.75)
        for (got,) in found:
            np.testing.assert_array_less(ulps.errors(got, want), bound)


if __name__ == "__main__":
    absltest.main()

"""The elementary functions of a CPU kernel, and the activations that are tuned to their bounds."""

import itertools
import math

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from tests.support import accuracy, harness, ulps
from tests.support.records import activations, transcendental

ROWS = {row.id: row for row in (*transcendental.ROWS, *activations.ROWS)}
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
BOUND = {FLOAT32: 2, FLOAT64: 1}
# The rows for which XLA calls the library, with the `lax` function that `fuse` and the pass meet.
FROM_LIBM = {
    "sin": lax.sin,
    "cos": lax.cos,
    "tan": lax.tan,
    "arcsin": lax.asin,
    "arccos": lax.acos,
    "arctan": lax.atan,
    "arctan2": lax.atan2,
    "power": lax.pow,
    "cbrt": lax.cbrt,
    "log": lax.log,
    "log2": je.log2,
    "log10": je.log10,
    "log1p": lax.log1p,
    "arcsinh": lax.asinh,
    "arccosh": lax.acosh,
    "arctanh": lax.atanh,
    "erf": lax.erf,
}
OTHERS = {
    "exp": lax.exp,
    "exp2": lax.exp2,
    "expm1": lax.expm1,
    "sinh": lax.sinh,
    "cosh": lax.cosh,
    "tanh": lax.tanh,
    "rsqrt": lax.rsqrt,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
}


@absltest.skipIf(harness.ON_GPU, "the arrays are on a GPU")
class BoundsTest(parameterized.TestCase):
    def assert_within(self, bound, reference, *functions):
        for function in functions:
            with jax.enable_x64(reference.dtype == FLOAT64):
                worst = reference.worst_on("cpu", function)
            self.assertLessEqual(worst.error, bound, worst.where)

    def assert_as_the_library(self, name, *args):
        dtype = args[0].dtype
        self.assert_within(BOUND[dtype], accuracy.Reference(ROWS[name], dtype, args), None)

    @parameterized.parameters(
        list(itertools.product(FROM_LIBM, BOUND))[:: 1 if harness.FULL else 3]
    )
    def test_over_the_whole_range(self, name, dtype):
        reference = accuracy.reference(ROWS[name], dtype, 2**17 if harness.FULL else 2**11)
        ours = [ROWS[name].ours] * harness.FULL
        self.assert_within(BOUND[dtype], reference, je.fuse(FROM_LIBM[name]), *ours)

    @parameterized.parameters(list(itertools.product(OTHERS, BOUND))[:: 1 if harness.FULL else 5])
    def test_the_other_lax_functions_meet_the_ops_bound(self, name, dtype):
        reference = accuracy.reference(ROWS[name], dtype, 2**15 if harness.FULL else 2**10)
        self.assert_within(4, reference, je.fuse(OTHERS[name]))

    @parameterized.product(name=["sin", "cos", "tan"], dtype=[FLOAT32, FLOAT64])
    def test_angles_beside_multiples_of_a_quarter_turn(self, name, dtype):
        """From small ones, across the end of the vector reduction, to the largest."""
        rng, count = np.random.default_rng(0), 2**13 if harness.FULL else 2**8
        turns = np.rint(2 ** rng.uniform(0, 30, count))
        # Of all floats, these are the closest to such a multiple.
        closest = 6381956970095103 * 2.0**797 if dtype == FLOAT64 else 16367173 * 2.0**72
        x = np.array([*(turns * math.pi / 2), closest, np.finfo(dtype).max], dtype)
        self.assert_as_the_library(name, np.concatenate([x, -np.nextafter(x, 0)]))

    @parameterized.parameters(
        ("sigmoid", 2.48, (-4.8515873, -16.635532, -87.5, -88.8)),  # the bound is JAX's worst
        ("silu", 4, (-64.5163727, -87.5, -88.8)),
        ("gelu", 4, (-0.140295282, -12.8, -13.18)),
        ("gelu_tanh", 4, (-7.94878531, -10.06)),
        ("erf", 2, (-0.013843325,)),
    )
    def test_activations_around_their_worst_inputs_and_underflow(self, name, bound, centres):
        nearby = np.concatenate([np.arange(-64, 64) * 2.0**-24, np.linspace(-0.02, 0.02, 256)])
        x = np.outer(centres, 1 + nearby).astype(FLOAT32).ravel()
        self.assert_within(bound, accuracy.Reference(ROWS[name], FLOAT32, [x]), None)

    def test_rsqrt_over_a_period_of_its_estimate_and_at_the_ends_of_the_range(self):
        x = np.outer([2.0**-126, 1, 2.0**126], np.linspace(1, 4, 2**12, endpoint=False))
        x = np.append(x, [np.finfo(FLOAT32).max, 0, -0.0, -1, np.inf, np.nan]).astype(FLOAT32)
        self.assert_within(1, accuracy.Reference(ROWS["rsqrt"], FLOAT32, [x]), None)

    @parameterized.parameters(FLOAT32, FLOAT64)
    def test_powers_up_to_the_ends_of_the_range(self, dtype):
        rng, count = np.random.default_rng(0), 2**16 if harness.FULL else 2**9
        x = np.exp(rng.normal(size=count) * 2 ** rng.uniform(-14, 1, count)).astype(dtype)
        reach = 1.01 * math.log(np.finfo(dtype).max)
        with np.errstate(divide="ignore"):
            y = rng.uniform(-reach, reach, count) / np.log(ulps.widen(x))
        self.assert_as_the_library("power", x, y.astype(dtype))


if __name__ == "__main__":
    absltest.main()

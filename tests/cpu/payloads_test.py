"""Roundings to bfloat16 that are shortened or left out, on every bit pattern against NumPy."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from jax_elemwise.cpu import schedule
from jax_elemwise.cpu.instructions import EXACT, SHORT_NANS
from jax_elemwise.ir.dtypes import BF16, F32
from jax_elemwise.ir.spec import LoopNest, View
from tests.support import cpu_kernels
from tests.support.descriptions import kernel_of, traced
from tests.support.ulps import every


def clamped(xp, x):
    return (np.clip(x, -3, 3) if xp is np else lax.clamp(F32.type(-3), x, F32.type(3))) * 0.3


def through_integers(xp, x):
    """The largest int16 is no bfloat16."""
    return (np.nan_to_num(x).clip(-32768, 32767) if xp is np else x).astype("i2").astype(F32)


class PayloadsTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda xp, x, other: xp.floor(x), {EXACT}),
        (lambda xp, x, other: xp.ceil(xp.rint(x)), {EXACT}),
        (lambda xp, x, other: x * 1.7, {SHORT_NANS}),
        (lambda xp, x, other: xp.floor(x * 1.7), {SHORT_NANS}),
        (lambda xp, x, other: clamped(xp, x), {SHORT_NANS}),
        (lambda xp, x, other: through_integers(xp, x), {SHORT_NANS}),
        (lambda xp, x, other: x + other, set()),
        (lambda xp, x, other: xp.where(x > 0, x, other), set()),
        (lambda xp, x, other: xp.maximum(x, x * 1.7), set()),
        (lambda xp, x, other: xp.maximum(x * 1.999, np.nan), set()),
        (lambda xp, x, other: xp.minimum(np.nan, x * 1.999), set()),
    )
    def test_a_rounding_does_only_what_its_operand_needs(self, function, marks):
        x, lines = every(BF16), (View(0, (1,)), View(1, (1,)))
        # NaNs that a carry would turn into a zero and an infinity, and a number.
        other = np.resize(np.uint32([0x7FFFFFFF, 0x7F800001, 0x3F808001]), x.size).view(F32)
        program = traced(lambda a, b: function(jnp, a.astype(F32), b).astype(BF16), BF16, F32)
        nest = LoopNest(x.shape, program, lines, lines[:1])
        kernel = kernel_of([x, other], [(x.size, BF16)], nest)
        (tiled,) = schedule.nests(kernel, cpu_kernels.HOST)
        self.assertEqual({EXACT, SHORT_NANS} & set(tiled.loop.hot.instructions[-1].params), marks)
        (got,) = cpu_kernels.run(kernel, [x, other])
        with np.errstate(all="ignore"):
            want = function(np, x.astype(F32), other).astype(BF16).astype(F32)
            normal = ~(abs(x.astype(F32)) < 2.0**-120)
            np.testing.assert_array_equal(got.astype(F32)[normal], want[normal])


if __name__ == "__main__":
    absltest.main()

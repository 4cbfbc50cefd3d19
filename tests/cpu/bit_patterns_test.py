"""Programs that only compare and select 16-bit floats, on every bit pattern against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from jax_elemwise.cpu import schedule
from jax_elemwise.ir.dtypes import BF16, F16, F32
from jax_elemwise.ir.spec import LoopNest, View
from tests.support import cpu_kernels, operands
from tests.support.descriptions import kernel_of, traced
from tests.support.ulps import every

BOUNDS = (0.0, -0.0, 1.5, -6.0, 2.0**-24, 65280.0, np.inf, -np.inf)
RELATIONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def flushed(x):
    with np.errstate(invalid="ignore"):
        wide = x.astype(F32)
    return np.where(abs(wide) < 2.0**-126, np.copysign(0, wide), wide)


class BitPatternsTest(parameterized.TestCase):
    def run_on(self, x, function, *, on_bits=True):
        program = traced(function, x.dtype)
        writes = tuple(View(j, (1,)) for j in range(len(program.outputs)))
        nest = LoopNest(x.shape, program, (View(0, (1,)),), writes)
        kernel = kernel_of([x], [(x.size, y.dtype) for y in program.outputs], nest)
        (tiled,) = schedule.nests(kernel, cpu_kernels.HOST)
        self.assertEqual(tiled.loop.inputs[0].dtype, np.int16 if on_bits else x.dtype)
        return cpu_kernels.run(kernel, [x])

    def assert_same_bits(self, got, want):
        np.testing.assert_array_equal(got.view("u2"), want.view("u2"))

    @parameterized.product(dtype=(F16, BF16), name=RELATIONS)
    def test_comparisons_with_a_constant_on_either_side_and_with_itself(self, dtype, name):
        def comparisons(relation, x, bounds):
            pairs = [(x, x), *((x, c) for c in bounds), *((c, x) for c in bounds)]
            return [relation(*pair) for pair in pairs]

        x, bounds = every(dtype), np.array(BOUNDS, dtype)
        got = self.run_on(x, lambda v: comparisons(getattr(jnp, name), v, bounds))
        np.testing.assert_array_equal(got, comparisons(getattr(np, name), flushed(x), BOUNDS))

    @parameterized.product(dtype=(F16, BF16), bound=BOUNDS)
    def test_extrema_keep_nan_and_order_the_zeros(self, dtype, bound):
        x, c = every(dtype), dtype.type(bound)
        got = self.run_on(x, lambda v: [lax.max(v, c), lax.max(c, v), lax.min(v, c), lax.max(v, v)])
        wide = flushed(x)
        below = (wide < bound) | ((wide == bound) & (not np.signbit(bound)))
        above = (wide > bound) | ((wide == bound) & np.signbit(bound))
        for y, replaced in zip(got, (below, below, above, False), strict=True):
            self.assert_same_bits(y, np.where(replaced, c, x))

    @parameterized.parameters(F16, BF16)
    def test_signs_and_finiteness(self, dtype):
        x = every(dtype)
        negated, size, positive, finite, negative = self.run_on(
            x, lambda v: [-v, abs(v), jnp.where(v > 0, v, -1), jnp.isfinite(v), jnp.signbit(v)]
        )
        self.assert_same_bits(negated, np.roll(x, 1 << 15))
        self.assert_same_bits(size, np.tile(x[: 1 << 15], 2))
        self.assert_same_bits(positive, np.where(flushed(x) > 0, x, dtype.type(-1)))
        np.testing.assert_array_equal(finite, np.isfinite(flushed(x)))
        np.testing.assert_array_equal(negative, np.signbit(flushed(x)))

    @parameterized.parameters(
        (lambda xp, v: xp.maximum(v, 0) * 2,),
        (lambda xp, v: v < -v,),
        (lambda xp, v: xp.maximum(v, np.float16(np.nan)),),
        (lambda xp, v: abs(v).astype(F32),),
        (lambda xp, v: xp.where(v > 0, v, xp.maximum(np.float16(np.nan), np.float16(1))),),
        (lambda xp, v: (v > 0) | xp.less(np.float16(np.nan), np.float16(1)),),
        (lambda xp, v: (v > 0) | xp.isfinite(xp.negative(np.float16(np.inf))),),
    )
    def test_a_program_that_needs_values_keeps_its_floats(self, function):
        x = np.linspace(-9, 9, 301, dtype=F16)
        (got,) = self.run_on(x, lambda v: function(jnp, v), on_bits=False)
        np.testing.assert_array_equal(got, function(np, x))

    @parameterized.product(dtype=(F16, BF16), fill=(np.nan, 1 + 2.0**-8 + 2.0**-20, -0.0))
    def test_a_number_given_at_run_time_is_rounded_and_then_selected(self, dtype, fill):
        x, given, line = every(dtype), np.float32([fill]), View(0, (1,))
        program = traced(lambda v, c: jnp.where(v > 0, v, c.astype(dtype)), dtype, F32)
        nest = LoopNest(x.shape, program, (line, View(1, (0,))), (line,))
        kernel = kernel_of([x, given], [(x.size, dtype)], nest)
        self.assertEqual(schedule.nests(kernel, cpu_kernels.HOST)[0].loop.stored, (np.int16,))
        (got,) = cpu_kernels.run(kernel, [x, given])
        self.assert_same_bits(got, np.where(flushed(x) > 0, x, given.astype(dtype)))

    @parameterized.product(dtype=(F16, BF16), fill=(np.nan, -3.0))
    def test_padding_goes_through_the_op_as_a_constant(self, dtype, fill):
        x = np.linspace(-4, 4, 4096).astype(dtype)
        padded = jax.jit(lambda v: je.relu(jnp.pad(v, 3, constant_values=fill)))
        with jax.default_device(jax.devices("cpu")[0]), operands.cpu_kernel_runs():
            got = np.asarray(padded(x), F32)
        want = np.maximum(np.pad(x.astype(F32), 3, constant_values=fill), 0)
        np.testing.assert_array_equal(got, want)


if __name__ == "__main__":
    absltest.main()

"""Every `lax` primitive that kernels cover, and every cast, against XLA's meaning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from jax_elemwise import simulator
from jax_elemwise.core import primitive
from jax_elemwise.ir import dtypes, program
from tests.support import harness

COMPARISONS = (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)
ARITHMETIC = (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)
BITS = (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)
SHIFTS = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
LIBRARY = (
    *(lax.acos, lax.acosh, lax.asin, lax.asinh, lax.atan, lax.atanh, lax.cbrt, lax.cos, lax.cosh),
    *(lax.erf, lax.erfc, lax.erf_inv, lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p),
    *(lax.logistic, lax.rsqrt, lax.sin, lax.sinh, lax.tan, lax.tanh),
)
DTYPES = sorted(map(str, dtypes.ALL))


def some(dtypes, *usual):
    return sorted(map(str, dtypes)) if harness.FULL else list(usual)


def samples(dtype):
    """Edge values and ordinary ones, without subnormals, which XLA on a CPU flushes."""
    dtype = np.dtype(jnp.dtype(dtype))
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [low, low + 1, -77, -2, -1, 0, 1, 2, 7, 8, 15, 16, 31, 32, 63, 64, high // 3, high]
        return np.array([v for v in values if v >= low], dtype)
    sizes = np.array(
        [0, 0.3, 0.5, 1, 1.5, 2.5, 3, 100.7, 300, 464, 470, 6e4, 61440, 3e9, 1e19, np.inf]
    )
    with np.errstate(over="ignore"):
        return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


def in_one_kernel(function, *operands):
    traced = program.trace("test", function, operands)
    return jax.jit(lambda *xs: primitive.bind(traced, *xs, backend=harness.KERNEL))(*operands)


class ScalarTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    def assert_same(self, functions, *operands):
        def everything(*xs):
            return [f(*xs) for f in functions]

        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.jit(everything)(*operands)
        for f, got, want in zip(
            functions, in_one_kernel(everything, *operands), wanted, strict=True
        ):
            got, want = np.asarray(got), np.asarray(want)
            if jnp.issubdtype(want.dtype, jnp.floating):
                got, want = got.astype(np.float64), want.astype(np.float64)
                zero = want == 0
                np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(want[zero]), str(f))
            np.testing.assert_array_equal(got, want, str(f))

    def pairs(self, dtype):
        return [x.ravel() for x in np.meshgrid(samples(dtype), samples(dtype))]

    @parameterized.parameters(some(dtypes.INTEGERS, "int8", "uint32", "int64"))
    def test_integer_primitives(self, dtype):
        unary = [lax.neg, lax.sign, lax.bitwise_not, lax.clz, lax.population_count, lax.square]
        unary += [functools.partial(lax.integer_pow, y=5), jnp.abs]
        others = [lax.mulhi, lambda x, y: lax.clamp(y, x, np.array(9, dtype))]
        others += [lambda x, y: lax.select_n(x & 1, x, y)]
        functions = [*COMPARISONS, *ARITHMETIC, *BITS, *SHIFTS, *others]
        self.assert_same(functions + [lambda x, _, f=f: f(x) for f in unary], *self.pairs(dtype))

    def test_boolean_primitives(self):
        functions = [*COMPARISONS, *BITS, lax.max, lax.min, lambda x, y: lax.select(x, y, ~y)]
        self.assert_same(functions, *self.pairs("bool"))

    @parameterized.parameters(some(dtypes.FLOATS, "bfloat16", "float32", "float8_e5m2"))
    def test_exact_float_primitives(self, dtype):
        unary = [lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, lax.is_finite]
        unary += [lax.sqrt, lax.square, jnp.rint]
        functions = [*COMPARISONS, *ARITHMETIC, *(lambda x, _, f=f: f(x) for f in unary)]
        if jnp.dtype(dtype).itemsize > 1:
            functions += [lax.nextafter, lambda x, _: lax.reduce_precision(x, 4, 3)]
        self.assert_same(functions, *self.pairs(dtype))

    @parameterized.parameters(some(DTYPES, "float32", "float64", "float8_e4m3fn", "int32", "bool"))
    def test_casts(self, dtype):
        casts = [functools.partial(lax.convert_element_type, new_dtype=d) for d in DTYPES]
        self.assert_same(casts, samples(dtype))

    def test_division_and_square_root_use_no_approximate_instruction(self):
        x, y = np.random.default_rng(0).uniform(1, 4, (2, 999)).astype(np.float32)
        with simulator.recording() as launches:
            got = in_one_kernel(lambda a, b: [a / b, lax.sqrt(a), b**-1, a / 3, a / -8], x, y)
            np.testing.assert_array_equal(got, [x / y, np.sqrt(x), 1 / y, x / 3, x / -8])
        self.assertEmpty([name for launch in launches for name in launch.approximations])

    def test_a_cast_from_float64_rounds_once(self):
        just_past_a_tie = np.array([1 + 2**-4 + 2**-40, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40])
        narrow = (jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16)
        got = in_one_kernel(lambda x: [x.astype(d) for d in narrow], just_past_a_tie)
        self.assertEqual([float(y[i]) for i, y in enumerate(got)], [1.125, 1 + 2**-7, 1 + 2**-10])

    @parameterized.parameters(some(("float32", "float64"), "float32"))
    def test_library_functions(self, dtype):
        def everything(x):
            return [f(x) for f in LIBRARY] + [lax.pow(x, x), lax.atan2(x, 1 - x), x**-3]

        x = np.array([-2.5, -0.7, 0.01, 0.4, 0.9, 3.0], dtype)
        for got, want in zip(in_one_kernel(everything, x), everything(jnp.asarray(x)), strict=True):
            np.testing.assert_allclose(got, want, rtol=16 * np.finfo(dtype).eps)


if __name__ == "__main__":
    absltest.main()

"""The gated activations and the position generators, against float64 and mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from absl.testing import absltest, parameterized
from scipy import special

import jax_elemwise as je
from tests.support import harness, ulps
from tests.support.operands import BACKENDS

DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def pairs(first, second):
    """Every pair in a full run, and otherwise each of `first` with one of `second` in turn."""
    if harness.FULL:
        return list(itertools.product(first, second))
    return list(zip(first, itertools.cycle(second)))


def tanh_gelu_argument(x):
    return np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)


def logistic_slope(x):
    return special.expit(x) * special.expit(-x)


# Each activation and its derivative.
GATES = {
    "glu": (special.expit, logistic_slope),
    "silu_and_mul": (
        lambda x: x * special.expit(x),
        lambda x: special.expit(x) + x * logistic_slope(x),
    ),
    "gelu_and_mul": (
        lambda x: x * special.ndtr(x),
        lambda x: special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
    ),
    "gelu_tanh_and_mul": (
        lambda x: x * special.expit(tanh_gelu_argument(x)),
        lambda x: (
            special.expit(tanh_gelu_argument(x))
            + x
            * logistic_slope(tanh_gelu_argument(x))
            * np.sqrt(8 / np.pi)
            * (1 + 0.134145 * x * x)
        ),
    ),
}


class GatedTest(parameterized.TestCase):
    @parameterized.parameters(pairs(GATES, DTYPES))
    def test_values_and_both_halves_of_the_gradient(self, name, dtype):
        rng, rows = np.random.default_rng(0), 2048 if harness.FULL else 128
        gate, value, cotangent = (rng.uniform(-r, r, (rows, 136)).astype(dtype) for r in (9, 4, 2))
        order = slice(None, None, -1 if name == "glu" else 1)
        x = np.concatenate([gate, value][order], axis=-1)
        a, b, t = map(ulps.widen, (gate, value, cotangent))
        activation, slope = (f(a) for f in GATES[name])
        # A slope has a zero, near which its error is absolute.
        scale = np.abs(b * t) * (np.abs(a + 1) < 1.5) * (name != "glu")

        def both_ways(x, cotangent):
            result, backward = jax.vjp(getattr(je, name), x)
            return result, *jnp.split(backward(cotangent)[0], 2, axis=-1)[order]

        for backend in BACKENDS:
            with je.backend(backend):
                result, of_gate, of_value = jax.jit(both_ways)(x, cotangent)
            self.assertEqual((result.dtype, of_gate.dtype), (dtype, dtype))
            for got, want, at in (
                (result, activation * b, 0),
                (of_gate, slope * b * t, scale),
                (of_value, activation * t, 0),
            ):
                errors = ulps.errors(got, want, scale=at, zero_below=2.0**-110)
                self.assertLess(errors.max(), 4 if dtype == np.float32 else 1)

    def test_gelu_leaves_room_for_the_rounding_of_the_product(self):
        x = np.float32([-1.0726547, 1.5316517])
        want = GATES["gelu_and_mul"][0](ulps.widen(x[:1])) * ulps.widen(x[1:])
        with je.backend("cpu"):
            self.assertLess(ulps.errors(je.gelu_and_mul(x), want).max(), 4)

    @parameterized.parameters(0, 1, -1)
    def test_glu_matches_jax_along_any_axis(self, axis):
        x = np.linspace(-3, 3, 48, dtype=np.float32).reshape(2, 4, 6)
        with je.backend(harness.KERNEL):
            np.testing.assert_allclose(je.glu(x, axis), jax.nn.glu(x, axis), rtol=1e-6)
            got = jax.vmap(je.glu, 1)(x)
        np.testing.assert_allclose(got, jax.vmap(jax.nn.glu, 1)(x), rtol=1e-6)

    def test_empty_operands(self):
        with je.backend(harness.KERNEL):
            self.assertEqual(je.silu_and_mul(np.ones((0, 6), np.float32)).shape, (0, 3))
            self.assertEqual(je.glu(np.ones((2, 0), np.float32)).shape, (2, 0))

    @parameterized.parameters(*GATES)
    def test_bad_operands(self, name):
        for error in (ValueError, AssertionError):  # `jax.nn.glu` raises the second
            with self.assertRaisesRegex(error, rf"{name}: .*divisible by 2, got shape \(2, 3\)"):
                getattr(je, name)(jnp.ones((2, 3)))
        with self.assertRaisesRegex(IndexError, f"{name}: .*no axis"):
            getattr(je, name)(1.0)
        with self.assertRaisesRegex(TypeError, f"{name} requires ndarray"):
            getattr(je, name)([1.0, 2.0])


class GeneratorsTest(parameterized.TestCase):
    def assert_accurate(self, function, sizes, dtype, want):
        for backend in BACKENDS:
            with je.backend(backend):
                got = function(*sizes, dtype)
            self.assertEqual((got.shape, got.dtype), (want.shape, dtype))
            self.assertLess(ulps.errors(got, want).max(initial=0), 1 if got.itemsize < 4 else 4)

    @parameterized.parameters(pairs(DTYPES, [(128, 12), (37, 5)]))
    def test_alibi(self, dtype, sizes):
        head, i, j = np.indices((sizes[1], sizes[0], sizes[0]))
        want = -(2.0 ** (-8 * (head + 1) / sizes[1])) * np.abs(i - j)
        self.assert_accurate(je.alibi, sizes, dtype, want)

    @parameterized.product(
        dtype=DTYPES, sizes=[(4096, 64), (50, 7), *[(2048, 1024), (131072, 16)] * harness.FULL]
    )
    def test_sinusoidal_is_accurate_at_late_positions(self, dtype, sizes):
        position, column = np.indices(sizes).astype(np.longdouble)
        angle = position / 10000 ** (2 * (column // 2) / sizes[1])
        want = np.where(column % 2, np.cos(angle), np.sin(angle)).astype(np.float64)
        self.assert_accurate(je.sinusoidal, sizes, dtype, want)

    def test_sinusoidal_in_float64(self):
        with mpmath.workprec(120):
            rates = [mpmath.mpf(10000) ** (mpmath.mpf(-k) / 3) for k in range(3)]
            rows = [[f(p * r) for r in rates for f in (mpmath.sin, mpmath.cos)] for p in range(800)]
        with jax.enable_x64(True):
            self.assert_accurate(je.sinusoidal, (800, 6), np.float64, np.array(rows, np.float64))

    def test_a_generator_fuses_with_its_consumer(self):
        x = np.ones((2, 3, 3), np.float32)
        with je.backend(harness.KERNEL):
            got = je.fuse(lambda x: x + je.alibi(3, 2))(x)
        np.testing.assert_array_equal(got[0, 0], [1, 1 - 1 / 16, 1 - 2 / 16])

    def test_empty_results(self):
        with je.backend(harness.KERNEL):
            self.assertEqual((je.alibi(0, 2).shape, je.alibi(2, 0).shape), ((2, 0, 0), (0, 2, 2)))
            self.assertEqual((je.sinusoidal(0, 4).size, je.sinusoidal(3, 0).size), (0, 0))

    @parameterized.parameters(je.alibi, je.sinusoidal)
    def test_bad_arguments(self, generator):
        with self.assertRaisesRegex(ValueError, "seq_len must be from 0 .* got -1"):
            generator(-1, 2)
        with self.assertRaisesRegex(TypeError, "seq_len must be an integer, got 2.5"):
            generator(2.5, 2)
        with self.assertRaisesRegex(TypeError, "dtype must be a float type, got int32"):
            generator(2, 2, jnp.int32)


if __name__ == "__main__":
    absltest.main()

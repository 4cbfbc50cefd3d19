"""Comparisons, bounds and casts between dtypes, against Python's exact arithmetic."""

import itertools
import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import harness, operands, ulps
from tests.support.operands import BACKENDS

RELATIONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
INTEGERS = [dtype.name for dtype in operands.INTEGERS]
FLOATS = [dtype.name for dtype in operands.FLOATS]
NARROWER = [name for name in FLOATS if name != "float64"]


def edges(dtype):
    """Both sides of each power of two at which some dtype wraps or starts to round."""
    powers = (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
    near = {sign * 2**k + d for sign in (1, -1) for k in powers for d in (-1, 0, 1)}
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        return np.array(sorted(n for n in near if info.min <= n <= info.max), dtype)
    with np.errstate(over="ignore"):
        return np.array([*map(float, near), 0.5, np.inf, -np.inf, np.nan]).astype(jnp.dtype(dtype))


def exact(x):
    x = np.asarray(x)
    return (x if x.dtype.kind in "iu" else ulps.widen(x)).astype(object)


def settings(*dtypes):
    return jax.enable_x64(any(jnp.dtype(dtype).itemsize == 8 for dtype in dtypes))


@jax.jit
def all_relations(x, y):
    return je.fuse(lambda x, y: [getattr(je, name)(x, y) for name in RELATIONS])(x, y)


class ComparisonTest(parameterized.TestCase):
    @np.errstate(invalid="ignore")
    def assert_exact(self, x, y):
        for backend in BACKENDS:
            with operands.backend(backend):
                results = all_relations(x, y)
            for (name, relation), got in zip(RELATIONS.items(), results, strict=True):
                np.testing.assert_array_equal(got, relation(exact(x), exact(y)), (name, backend))

    @parameterized.parameters(
        itertools.product(INTEGERS, INTEGERS + FLOATS)
        if harness.FULL
        else [("uint32", "int32"), ("int64", "uint64"), ("int32", "bfloat16")]
    )
    def test_arrays_are_compared_as_the_numbers_that_they_hold(self, first, second):
        with settings(first, second):
            self.assert_exact(edges(first)[:, None], edges(second))

    @parameterized.parameters(INTEGERS + FLOATS if harness.FULL else ["uint8", "float8_e4m3fn"])
    def test_python_integers_keep_their_value(self, dtype):
        with settings(dtype):
            for n in (-(2**31), -1, 0, 257, 300, 2**24 + 1, 2**31 - 1):
                self.assert_exact(n, edges(dtype))

    @parameterized.parameters("float16", "float8_e4m3fn")
    def test_a_python_float_is_rounded_only_within_the_range(self, dtype):
        for y in (1e6, -np.inf, 2.0**-40):
            self.assert_exact(edges(dtype), y)
        for backend in BACKENDS:
            with operands.backend(backend):
                self.assertTrue(je.equal(jnp.array(0.1, dtype), 0.1))

    def test_conditional_moves_compare_alike(self):
        np.testing.assert_array_equal(je.cond_lt_mov(np.uint8([0, 255]), 300, 7), [7, 7])
        np.testing.assert_array_equal(je.cond_leq_mov(np.uint32([2**31]), np.int32(0), 7), [0])


class ClosenessTest(parameterized.TestCase):
    @parameterized.parameters(*BACKENDS)
    def test_integers_that_one_float_stands_for_are_told_apart(self, backend):
        a, b = np.uint32([2**31, 2**31 + 2, 0]), np.int32([2**31 - 1, 2**31 - 1, -1])
        with operands.backend(backend):
            self.assertEqual(je.isclose(a, b, 0, 2).tolist(), [True, False, True])

    @parameterized.parameters(*BACKENDS)
    def test_equal_float64_numbers_are_close_at_any_tolerance(self, backend):
        x, odd = np.array([1, 1, np.inf, 2]), np.array([1, 1.5, np.inf, -np.inf])
        with operands.backend(backend), jax.enable_x64():
            for y, want in ((odd, [1, 0, 1, 0]), (np.array([1, 1.5, 0, 2]), [1, 0, 0, 1])):
                for options in ({}, {"atol": -1.0}, {"rtol": -1.0}, {"rtol": 0}, {"atol": np.nan}):
                    self.assertEqual(je.isclose(x, y, **options).tolist(), want, options)

    @parameterized.parameters(*BACKENDS)
    def test_tiny_numbers_are_not_close_because_their_difference_underflows(self, backend):
        b = np.float32([2.0**-120, 2.0**-120, 0, 0, 1])
        a = b * np.float32([1 + 2.0**-10, 1 + 2.0**-20, 1, 1, 1]) + np.float32([0, 0, 0, 1e-30, 0])
        with operands.backend(backend):
            self.assertEqual(je.isclose(a, b, atol=0).tolist(), [False, True, True, False, True])

    def test_special_values_and_tolerances_are_numpy_s(self):
        a, b = ulps.combinations(
            np.float32([0, 1e-9, 1, 1.000005, 1.1, np.inf, -np.inf, np.nan]), 2
        )
        for options in ({}, {"equal_nan": True}, {"atol": np.full(64, 0.2, np.float32), "rtol": 0}):
            np.testing.assert_array_equal(je.isclose(a, b, **options), np.isclose(a, b, **options))


class BoundsTest(parameterized.TestCase):
    @parameterized.parameters(INTEGERS if harness.FULL else ["uint8", "uint32"])
    def test_a_bound_beyond_the_range_does_not_wrap(self, dtype):
        @je.fuse
        def bounded(x, low, high):
            return [
                je.clip(x, low, high),
                je.hard_tanh(x, min_val=low, max_val=high),
                je.minimum(je.maximum(x, low), high),
                je.fmin(high, je.fmax(low, x)),
            ]

        x, info = edges(dtype), np.iinfo(dtype)
        bounds = [(-1, 300), (-70000, 70000), (300, 400), (-400, -300)]
        for backend, (low, high) in itertools.product(BACKENDS, bounds):
            with settings(dtype), operands.backend(backend):
                results = bounded(x, low, high)
            for got in results:
                self.assertEqual(got.dtype, dtype)
                want = exact(x).clip(low, high).clip(info.min, info.max)
                self.assertEqual(got.tolist(), want.tolist())

    @parameterized.parameters(*BACKENDS)
    def test_other_promotions_that_lose_the_order(self, backend):
        with operands.backend(backend):
            self.assertEqual(je.minimum(np.uint32(2**31), np.int32(5)), 5)
            got = je.clip(jnp.array([-448, 1], jnp.float8_e4m3fn), -1000, np.inf)
            self.assertEqual(got.tolist(), [-448, 1])
            self.assertEqual(je.hard_tanh(np.uint8([0, 9])).tolist(), [0, 1])


class RoundingTest(parameterized.TestCase):
    @parameterized.parameters(INTEGERS if harness.FULL else ["int32", "uint16"])
    def test_integers_round_to_tens_as_in_python(self, dtype):
        places, info = (1, 2, 5, 9, 10, 19, 400), np.iinfo(dtype)
        ties = {s * k * 10**p // 2 + d for s in (1, -1) for k in (1, 3, 5) for p in places
                for d in (-1, 0, 1)}  # fmt: skip
        x = np.append(edges(dtype), np.array([n for n in ties if info.min <= n <= info.max], dtype))
        for backend in BACKENDS:
            with settings(dtype), operands.backend(backend):
                results = je.fuse(lambda x: [je.round(x, -p) for p in places])(x)
            for p, got in zip(places, results, strict=True):
                want = np.array([round(n, -p) % 2**64 for n in x.tolist()], np.uint64)
                np.testing.assert_array_equal(got, want.astype(dtype), strict=True)

    @parameterized.parameters(
        [("float64", dtype) for dtype in NARROWER if harness.FULL or "16" in dtype]
        + [(source, "bfloat16") for source in INTEGERS[4 : 8 if harness.FULL else 5]]
    )
    def test_a_cast_beside_a_tie_rounds_once(self, source, dtype):
        dtype, is_float = jnp.dtype(dtype), source == "float64"
        digits = jnp.finfo(dtype).nmant + 1
        nudge = Fraction(1, 2**45) if is_float else 1
        cases = [
            (sign * ((count + Fraction(1, 2)) * unit + side * nudge), sign * (count + up) * unit)
            for k in ((-4, 0, 6) if is_float else range(12, np.iinfo(source).bits - 1, 3))
            for unit in [Fraction(2) ** (k - digits + 1)]
            for count in (2 ** (digits - 1), 2**digits - 1)
            for side, up in ((-1, 0), (0, count % 2), (1, 1))
            for sign in ((1,) if source[0] == "u" else (1, -1))
        ]
        x = np.array([(float if is_float else int)(given) for given, _ in cases], source)
        casts = [
            lambda x: je.astype(x, dtype),
            lambda x: je.astype(x, dtype, saturate=True),
            je.fuse(lambda x: x.astype(dtype)),
        ]
        for backend, cast in itertools.product(BACKENDS, casts):
            with settings(source), operands.backend(backend):
                got = cast(x)
            np.testing.assert_array_equal(ulps.widen(got), [float(y) for _, y in cases], backend)


if __name__ == "__main__":
    absltest.main()

"""Float ops whose results are rounded once, bit for bit against rational arithmetic."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import simulator
from tests.support import harness, operands, ulps
from tests.support.records import exact

FLOATS = [d.name for d in operands.FLOATS]
WIDE = FLOATS[:4]
COUNT = 4000 if harness.FULL else 1000


def some(default, full=WIDE):
    return parameterized.parameters(full if harness.FULL else default)


def nearest(value, dtype):
    """A rational as the float64 that `dtype` holds nearest to it, ties to even."""
    if value == 0:
        return 0.0
    info, value = jnp.finfo(dtype), Fraction(value)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    return abs(exact.to_float(round(value / unit) * unit)) * (1 if value > 0 else -1)


def rounded_once(function, plain, dtype, *args):
    """`function` of fractions. `plain`, in float64, gives special values and the sign of zero."""
    wide = [ulps.widen(x) if x.dtype in operands.FLOATS else x for x in np.broadcast_arrays(*args)]
    with np.errstate(all="ignore"):
        want = np.array(plain(*wide), np.float64)
        for i in np.flatnonzero(np.all(np.isfinite(wide), axis=0)):
            value = function(*(Fraction(x[i].item()) for x in wide))
            if value is not None and (value != 0 or want[i] != 0):
                want[i] = nearest(value, dtype)
        return want.astype(dtype)


def scaled(dtype, low, high, seed):
    """Random values of either sign, between 2**low and 2**high."""
    rng = np.random.default_rng(seed)
    with np.errstate(over="ignore"):
        return (rng.choice([-1, 1], COUNT) * np.exp2(rng.uniform(low, high, COUNT))).astype(dtype)


def joined(*groups):
    return [np.concatenate(parts) for parts in zip(*groups, strict=True)]


class CorrectRoundingTest(parameterized.TestCase):
    def assert_bits(self, function, args, *wanted, within=0, signs=({},)):
        for backend, errors in [("xla", {}), ("cpu", {}), *((harness.KERNEL, s) for s in signs)]:
            with (
                jax.enable_x64(),
                operands.backend(backend),
                simulator.approximation_errors(errors),
            ):
                found = jax.device_get(jax.tree.leaves(function(*args)))
            for got, want in zip(found, wanted, strict=True):
                self.assertEqual(got.dtype, want.dtype)
                wrong = ulps.errors(got, want) > within
                if backend in ("xla", "cpu"):
                    # A CPU flushes subnormals, also one that would round up to a normal number.
                    wrong &= ~ulps.subnormal(ulps.widen(want) * (1 - 2.0**-52), want.dtype)
                    for x in args:
                        wrong &= x.dtype not in operands.FLOATS or ~ulps.subnormal(x, x.dtype)
                cases = list(zip(*(x[wrong][:4].tolist() for x in (*args, got, want)), strict=True))
                self.assertFalse(cases, f"{wrong.sum()} (operands, got, want) on {backend}")

    @some(["bfloat16", "float32"], FLOATS)
    def test_quotients_and_remainders_are_exact_at_any_size(self, dtype):
        digits = jnp.finfo(dtype).nmant + 1
        divisor = scaled(dtype, -3, 3, 0)
        with np.errstate(all="ignore"):
            multiple = (np.rint(ulps.widen(scaled(dtype, 0, digits + 3, 1))) * divisor).astype(
                dtype
            )
        x, y = joined(
            ulps.combinations(ulps.special(dtype), 2),
            (ulps.spread(dtype, COUNT), ulps.spread(dtype, COUNT, 1)),
            (scaled(dtype, -4, 8, 2), divisor),
            (multiple, divisor),
            # Here the floor often lies half way between two floats.
            (scaled(dtype, digits - 3, digits + 4, 3), divisor),
        )

        def check(function, plain):
            return rounded_once(lambda x, y: function(x, y) if y else None, plain, dtype, x, y)

        self.assert_bits(
            je.fuse(lambda x, y: (*je.divmod(x, y), je.fmod(x, y), je.ceil_divide(x, y))),
            (x, y),
            check(lambda x, y: x // y, np.floor_divide),
            check(lambda x, y: x % y, np.remainder),
            check(lambda x, y: x - y * math.trunc(x / y), np.fmod),
            check(lambda x, y: math.ceil(x / y), lambda x, y: -np.floor_divide(-x, y)),
            signs=[{"rcp": 1}, {"rcp": -1}],
        )

    @parameterized.parameters("float16", "bfloat16")
    def test_a_cpu_kernel_divides_every_pair_of_significands(self, dtype):
        # A quotient of 2^13 or more can round up to an integer in float32, and 2^-140 to zero.
        significands = np.arange(1, 2, float(jnp.finfo(dtype).eps))
        shifts = [0, 11, 12, 13, 14, 15, 16, 17] + [-140] * (dtype == "bfloat16")
        for shift in shifts:
            x = np.concatenate([significands, -significands])[:, None] * 2.0 ** (shift // 2)
            y = significands * 2.0 ** (shift // 2 - shift)
            with je.backend("cpu"):
                found = je.divmod(x.astype(dtype), y.astype(dtype))
            with np.errstate(over="ignore"):
                for got, want in zip(found, np.divmod(x, y), strict=True):
                    np.testing.assert_array_equal(got, want.astype(dtype), f"shift {shift}")

    @parameterized.parameters(0, -70, -110)
    def test_a_fused_quotient_takes_the_unrounded_operands(self, exponent):
        a, b = (x.astype(jnp.bfloat16) for x in np.ogrid[1:100, 1:100])
        c = np.array(10 * 2.0**exponent, jnp.bfloat16)
        with je.backend("cpu"):
            got, _ = je.fuse(lambda a, b, c: je.divmod(a * c, c / b))(a, b, c)
        x, y = np.float32(a) * np.float32(c), np.float32(c) / np.float32(b)
        np.testing.assert_array_equal(got, (np.float64(x) // np.float64(y)).astype(jnp.bfloat16))

    @some(["bfloat16", "float32"], FLOATS)
    def test_fma_rounds_once(self, dtype):
        digits = jnp.finfo(dtype).nmant + 1
        a, b = scaled(dtype, -2, 2, 0), scaled(dtype, -2, 2, 1)
        # Short factors put the product on a tie, which only a tiny addend breaks.
        short = [np.rint(ulps.widen(x) * 2 ** (digits // 2)).astype(dtype) for x in (a, b)]
        args = joined(
            ulps.combinations(ulps.special(dtype)[:: 1 if harness.FULL else 2], 3),
            [ulps.spread(dtype, COUNT, seed) for seed in range(3)],
            (a, b, -a * b),
            (a, b, scaled(dtype, -digits, digits, 2)),
            (*short, scaled(dtype, -3 * digits, 0, 3)),
        )

        def plain(a, b, c):
            return np.where(np.isfinite(a) & np.isfinite(b) & np.isinf(c), c, a * b + c)

        self.assert_bits(je.fma, args, rounded_once(lambda a, b, c: a * b + c, plain, dtype, *args))

    @some(["float32"])
    def test_sums_of_products_survive_cancellation(self, dtype):
        a, b, c = (scaled(dtype, -4, 4, seed) for seed in range(3))
        cases = [
            (je.linear, lambda x, a, b: a * x + b, (a, b, -a * b)),
            (je.mul_add, lambda a, b, c, d: a * b + c * d, (a, b, c, -a * b / c)),
            (
                je.lerp,
                lambda s, e, w: s + w * (e - s),
                (a, b, np.where(a == b, c, a / (a - b + (a == b)))),
            ),
        ]
        for op, formula, args in cases:
            args = [x.astype(dtype) for x in args]
            with self.subTest(op.__name__):
                want = rounded_once(formula, formula, dtype, *args)
                self.assert_bits(op, args, want, within=2 if want.itemsize > 2 else 1)

    @some(["bfloat16"])
    def test_lerp_returns_its_ends_exactly(self, dtype):
        start, end = joined(
            ulps.combinations(ulps.special(dtype), 2),
            (ulps.spread(dtype, COUNT), ulps.spread(dtype, COUNT, 1)),
        )
        for weight, want in enumerate((start, end)):
            self.assert_bits(je.lerp, (start, end, np.full_like(start, weight)), want)

    @parameterized.parameters(
        [(d, n) for d in FLOATS for n in (-9, -3, -1, 1, 2, 3, 5, 8, 12, 25)]
        if harness.FULL
        else [("float32", 2), ("float64", -1)]
    )
    def test_round_to_decimals_rounds_the_stored_value(self, dtype, decimals):
        digits, unit = jnp.finfo(dtype).nmant + 1, 10.0**-decimals
        counts = np.floor(ulps.widen(scaled(np.float64, -1, digits + 2, 0)))
        with np.errstate(over="ignore"):
            near_ties = [((counts + part) * unit).astype(dtype) for part in (0.5, 0.3)]
        x = np.concatenate([ulps.special(dtype), ulps.spread(dtype, COUNT), *near_ties])
        want = rounded_once(lambda v: round(v, decimals), lambda v: v, dtype, x)
        want = np.copysign(ulps.widen(want), ulps.widen(x)).astype(dtype)
        self.assert_bits(lambda x: je.round(x, decimals), (x,), want)

    @some(["bfloat16", "float32"])
    def test_ldexp_rounds_once_and_takes_any_exponent(self, dtype):
        x = np.concatenate([ulps.special(dtype), ulps.spread(dtype, COUNT)])
        reach = 3 * jnp.finfo(dtype).maxexp
        exponent = np.random.default_rng(0).integers(-reach, reach, x.size, np.int32)
        exponent[-2:] = np.iinfo(np.int32).min, np.iinfo(np.int32).max
        clamped = np.clip(exponent, -2 * reach, 2 * reach)
        want = rounded_once(lambda x, n: x * Fraction(2) ** n, np.ldexp, dtype, x, clamped)
        self.assert_bits(je.ldexp, (x, exponent), want)

    @some(["bfloat16"], FLOATS)
    def test_nextafter_steps_to_the_neighbour(self, dtype):
        x, y = ulps.combinations(ulps.special(dtype), 2)
        with np.errstate(all="ignore"):
            want = np.where(x == y, y, np.nextafter(x, y))
        self.assert_bits(je.nextafter, (x, y), want)

    @parameterized.parameters(
        [(s.name, t) for s in operands.KERNEL_DTYPES for t in FLOATS if s != t]
        if harness.FULL
        else [("float32", "float8_e4m3fn"), ("int32", "bfloat16"), ("float64", "bfloat16")]
    )
    def test_astype_to_a_float_rounds_once(self, source, target):
        # One step of the source on either side of the target's ties shows a second rounding.
        below = ulps.widen(scaled(target, 0, 62, 0))
        with np.errstate(all="ignore"):
            ties = (below + ulps.spacing(below, target) / 2).astype(source)
        x = np.array([False, True])
        if source != "bool":
            bits = ties.view(f"u{ties.itemsize}")
            x = np.concatenate([ties, (bits + 1).view(source), (bits - 1).view(source)])
            x = np.concatenate([x, ulps.spread(source, COUNT)])
        want = rounded_once(lambda v: v, lambda v: v, target, x)
        with jax.enable_x64(), operands.backend(harness.KERNEL):
            got = je.astype(x, target)
        flushed = ulps.subnormal(want, target) & operands.flushes(harness.KERNEL)
        self.assertEqual(ulps.errors(got, want)[~flushed].max(), 0)

    @parameterized.parameters(
        [(s, t) for s in operands.KERNEL_DTYPES for t in (*operands.INTEGERS, bool) if s != t]
        if harness.FULL
        else [("float32", "int8"), ("int16", "uint32")]
    )
    def test_astype_to_an_integer_equals_jax(self, source, target):
        x = np.array([False, True]) if source == operands.BOOL else ulps.spread(source, 256)
        if np.dtype(source) in operands.FLOATS:
            x = np.concatenate([x, ulps.special(source), scaled(source, -1, 9, 0)])
            x = x[~ulps.subnormal(x, x.dtype)]
        with jax.enable_x64():
            with operands.backend(harness.KERNEL):
                got = je.astype(x, target)
            np.testing.assert_array_equal(got, jnp.astype(x, target), strict=True)


if __name__ == "__main__":
    absltest.main()

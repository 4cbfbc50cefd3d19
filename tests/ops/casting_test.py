"""`astype` with saturation and with stochastic rounding."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_elemwise as je
from jax_elemwise import offline
from tests.support import harness
from tests.support.operands import BACKENDS

FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
NARROW = (*FLOAT8, "float16", "bfloat16")
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DRAWS = 1 << 14


def every_value(dtype):
    size = jnp.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(jnp.dtype(dtype))


def wide(x):
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def grid(dtype):
    """The finite values of a narrow float, in order."""
    values = wide(every_value(dtype))
    return np.unique(values[np.isfinite(values)])


def clamped_integers(numbers, dtype):
    info = jnp.iinfo(dtype)
    whole = [0 if x != x else round(max(min(x, 2**65), -(2**65))) for x in numbers]
    return [max(min(n, int(info.max)), int(info.min)) for n in whole]


class SaturationTest(parameterized.TestCase):
    @parameterized.product(backend=BACKENDS, dtype=NARROW)
    def test_floats_round_to_nearest_even_and_stop_at_the_largest(self, backend, dtype):
        values = grid(dtype)
        ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
        x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        x = np.append(x[np.abs(x) > 1e-37], np.float32([np.inf, -np.inf, np.nan, 3.4e38, -0.0]))
        with je.backend(backend):
            got = je.astype(x, dtype, saturate=True)
        want = np.clip(x, *values[[0, -1]].astype(np.float32)).astype(jnp.dtype(dtype))
        self.assertEqual(got.dtype, dtype)
        np.testing.assert_array_equal(wide(got), wide(want))
        self.assertTrue(np.signbit(wide(got)[-1]))

    @parameterized.product(
        backend=BACKENDS, dtype=INTEGERS if harness.FULL else ("int8", "uint8", "uint16", "int32")
    )
    def test_floats_become_the_nearest_integer_in_range(self, backend, dtype):
        x = np.append(every_value("bfloat16")[::3], np.arange(-300, 300, 0.25, np.float32))
        x = np.append(x, np.float32([np.inf, -np.inf, 32767.5, 65534.5, 65535.5, -1.3e7, 2**31]))
        with jax.enable_x64(True), je.backend(backend):
            got = je.astype(x, dtype, saturate=True)
        self.assertEqual(got.tolist(), clamped_integers(x.tolist(), dtype))

    @parameterized.parameters(
        itertools.permutations(INTEGERS, 2)
        if harness.FULL
        else [("int32", "uint8"), ("uint64", "int32"), ("int8", "uint32")]
    )
    def test_integers_are_clamped(self, source, dtype):
        edges = [sign * 2**n + d for sign in (1, -1) for n in range(65) for d in (-1, 0)]
        x = np.array(clamped_integers(edges, source), source)
        for backend in BACKENDS:
            with jax.enable_x64(True), je.backend(backend):
                got = je.astype(x, dtype, saturate=True)
            self.assertEqual(got.tolist(), clamped_integers(x.tolist(), dtype))

    @parameterized.parameters(
        ([-(2**31), 70000, 3], "int32", "float16", [-65504, 65504, 3]),
        ([-np.inf, 1.5], "float16", "float16", [-65504, 1.5]),
        ([1e300, -1e300], "float64", "float32", [np.finfo("f4").max, np.finfo("f4").min]),
        ([np.inf, 57344], "float8_e5m2", "float8_e4m3fn", [448, 448]),
        ([True, False], "bool", "int8", [1, 0]),
    )
    def test_other_pairs_of_dtypes(self, values, source, dtype, want):
        for backend in BACKENDS:
            with jax.enable_x64(True), je.backend(backend):
                got = je.astype(np.array(values, jnp.dtype(source)), dtype, saturate=True)
            np.testing.assert_array_equal(wide(got), want)

    def test_dtypes_without_kernels_saturate_on_xla(self):
        x = np.float32([-1e3, 2.5, 1e3])
        np.testing.assert_array_equal(wide(je.astype(x, jnp.int4, saturate=True)), [-8, 2, 7])
        got = je.astype(x, jnp.float8_e4m3fnuz, saturate=True, key=jax.random.key(0))
        np.testing.assert_array_equal(wide(got), [-240, 2.5, 240])

    @parameterized.product(backend=BACKENDS, seed=(None, 0))
    def test_the_derivative_is_one_in_range_and_zero_beyond(self, backend, seed):
        key = seed if seed is None else jax.random.key(seed)
        cast = lambda x: je.astype(x, jnp.float8_e4m3fn, saturate=True, key=key)
        with je.backend(backend):
            slopes = jax.grad(lambda x: cast(x).astype(np.float32).sum())(
                jnp.array([1.3, 448, 1e3])
            )
        np.testing.assert_array_equal(slopes, [1, 1, 0])

    @parameterized.parameters(False, True)
    def test_a_scaled_float8_cast_after_an_activation_is_one_kernel(self, stochastic):
        @je.fuse
        def cast(x, scale, key):
            return je.astype(
                je.silu(x) * scale, FLOAT8[0], saturate=True, key=key if stochastic else None
            )

        x, key = jnp.linspace(-4, 40, 4096).astype(jnp.bfloat16), jax.random.key(1)
        build = offline.build(cast, x, np.float32(16), key)
        self.assertEqual((build.pallas_kernels, build.xla_kernels), (1, 0))
        with je.backend(harness.KERNEL):
            got = wide(cast(x, np.float32(16), key))
        exact = np.minimum(16 * wide(x) / (1 + np.exp(-wide(x))), 448)
        np.testing.assert_allclose(got, exact, rtol=2**-3 if stochastic else 2**-4, atol=2**-9)


class StochasticRoundingTest(parameterized.TestCase):
    def assert_unbiased(self, got, x, below, above):
        """Each row of `got` is a binomial sample, whose mean must be within 5 standard errors."""
        self.assertTrue(((got == below[:, None]) | (got == above[:, None])).all())
        chance = (x - below) / np.where(above > below, above - below, 1)
        seen = (got > below[:, None]).mean(axis=1)
        np.testing.assert_array_less(
            np.abs(seen - chance), (5 * np.sqrt(chance * (1 - chance) * DRAWS) + 1) / DRAWS
        )

    @parameterized.product(backend=BACKENDS, dtype=(*NARROW, "int8"))
    def test_floats_go_to_a_neighbour_without_bias(self, backend, dtype):
        rng, values = np.random.default_rng(0), grid(dtype)
        middle = len(values) // 2
        near_zero = [] if dtype == "bfloat16" else [middle - 1, middle, middle + 2]
        cells = np.array([0, len(values) - 2, *near_zero, *rng.integers(0, middle // 2, 5)])
        below, above = values[cells], values[cells + 1]
        x = (below + (above - below) * np.append(rng.random(len(cells) - 1), 0)).astype("f4")
        with je.backend(backend):
            got = je.astype(np.tile(x[:, None], DRAWS), dtype, key=jax.random.key(3))
        self.assertEqual(got.dtype, dtype)
        self.assert_unbiased(wide(got), wide(x), below, above)

    @parameterized.parameters(
        ("int32", "bfloat16", [-257, 1027, 0, 5], [-258, 1024, 0, 5], [-256, 1032, 0, 5]),
        ("uint32", "float32", [2**32 - 64], [2**32 - 256], [2**32]),
        ("int64", "float32", [-(2**63), 2**40 + 2**15], [-(2**63), 2**40], [0, 2**40 + 2**17]),
        ("float64", "float32", [1 + 2**-25], [1], [1 + 2**-23]),
    )
    def test_wide_sources_are_unbiased_too(self, source, dtype, x, below, above):
        for backend in BACKENDS:
            with jax.enable_x64(True), je.backend(backend):
                rows = np.tile(np.array(x, source)[:, None], DRAWS)
                got = je.astype(rows, dtype, key=jax.random.key(4))
            self.assert_unbiased(wide(got), *map(np.float64, (x, below, above)))

    def test_one_element_is_unbiased_over_consecutive_seeds(self):
        keys = jax.vmap(jax.random.key)(np.arange(DRAWS))
        x = np.float32([0.1, 0.5, 0.7, 0.99])
        got = jax.vmap(lambda key: je.astype(x, np.int8, key=key), out_axes=1)(keys)
        self.assert_unbiased(wide(got), wide(x), np.zeros(4), np.ones(4))

    def test_draws_are_uncorrelated_between_positions_and_between_keys(self):
        half = np.full(1 << 16, 0.5, np.float32)
        draws = [2 * wide(je.astype(half, np.int8, key=jax.random.key(s))) - 1 for s in range(4)]
        spectra = np.fft.rfft(draws)
        # The correlation of each pair of streams at every lag, in standard errors.
        scores = np.fft.irfft(spectra[:, None] * spectra.conj()) / 256
        scores[range(4), range(4), 0] = 0
        self.assertLess(np.abs(scores).max(), 8)
        self.assertBetween(scores[0, 1].std(), 0.97, 1.03)

    @parameterized.product(backend=BACKENDS, dtype=NARROW)
    def test_what_the_dtype_holds_is_unchanged(self, backend, dtype):
        x = every_value(dtype).astype(np.float32)
        x = np.append(x[~(np.abs(x) < 1e-37)], np.uint32([0x7FFFFFFF, 0x80000000]).view("f4"))
        with je.backend(backend):
            got = wide(je.astype(x, dtype, key=jax.random.key(5)))
        np.testing.assert_array_equal(got, wide(x))
        self.assertTrue(np.signbit(got[-1]))

    def test_a_key_fixes_the_bits_whatever_the_shape_backend_or_sharding(self):
        x = np.random.default_rng(1).normal(size=(24, 50)).astype(np.float32)
        cast = lambda x, key: je.astype(x, jnp.bfloat16, key=key)
        key = jax.random.key(6)
        with je.backend("xla"):
            want = wide(cast(x, key))
            self.assertGreater((wide(cast(x, jax.random.key(7))) != want).mean(), 0.25)
            np.testing.assert_array_equal(wide(cast(x, jax.random.PRNGKey(6))), want)
        with je.backend(harness.KERNEL):
            np.testing.assert_array_equal(wide(cast(x, key)), want)
            np.testing.assert_array_equal(wide(cast(x.ravel()[:77], key)), want.ravel()[:77])
        for kind, backend in ((AxisType.Auto, "auto"), *((AxisType.Explicit, b) for b in BACKENDS)):
            if jax.device_count() < 4:
                self.skipTest("the rest needs four devices")
            mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind))
            divided = jax.device_put(x, NamedSharding(mesh, PartitionSpec("x", "y")))
            with jax.set_mesh(mesh), je.backend(backend):
                got = jax.jit(cast)(divided, key)
            self.assertEqual(got.sharding.spec, divided.sharding.spec)
            np.testing.assert_array_equal(wide(got), want)

    @parameterized.parameters(*BACKENDS)
    def test_inside_fuse_it_rounds_the_unrounded_intermediate(self, backend):
        update = je.fuse(lambda p, g, key: je.astype(p - g, p.dtype, key=key))
        p, g = jnp.ones((1, DRAWS), jnp.bfloat16), jnp.bfloat16(2**-10)
        with je.backend(backend):
            got = wide(update(p, g, jax.random.key(8)))
        self.assert_unbiased(got, *np.float64([[1 - 2**-10], [1 - 2**-8], [1]]))

    def test_bad_arguments_are_named(self):
        for key in (0, jax.random.split(jax.random.key(0)), np.zeros(2, np.float32)):
            with self.assertRaisesRegex(TypeError, "key must be one PRNG key"):
                je.astype(1.5, np.int8, key=key)
        with self.assertRaisesRegex(TypeError, "real numbers, not complex64"):
            je.astype(1j, np.int8, saturate=True)
        with self.assertRaisesRegex(TypeError, "no stochastic rounding to bool"):
            je.astype(0.5, bool, key=jax.random.key(0))


if __name__ == "__main__":
    absltest.main()

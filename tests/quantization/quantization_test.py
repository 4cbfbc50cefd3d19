"""Quantized arrays, and the ops on them, against NumPy."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import offline, simulator
from jax_elemwise.core import lowering
from tests.support import harness
from tests.support.operands import BACKENDS
from tests.support.records import TABLE

STORAGE = (np.int8, np.uint8)
FLOAT_OPS = [r for r in TABLE if set(r.operands) <= set("fna") and not r.kwargs]
EVERYDAY = {"add", "subtract", "multiply", "divide", "maximum", "less", "sigmoid", "sqrt"}
# Rounding an operand to float32 can carry these over a jump, so their reference rounds it too.
JUMPING = {"floor_divide", "ceil_divide", "remainder", "fmod", "divmod"}
SHORT_NAMES = "sigmoid silu gelu mish elu selu softplus log_sigmoid soft_sign tanh sin cos"
SHORT_NAMES += " exp log erf"
SHORT = [
    r
    for r in TABLE
    if r.name in SHORT_NAMES.split() and len(r.operands) == 1 and set(r.kwargs) <= {"approximate"}
]


def rows(arity):
    chosen = (r for r in FLOAT_OPS if harness.FULL or r.name in EVERYDAY)
    return [(r.id, r) for r in chosen if len(r.operands) == arity]


def stored(quotient, zero_point, dtype):
    info = np.iinfo(dtype)
    whole = np.nan_to_num(np.rint(quotient.astype(np.float64)), nan=0, posinf=1e9, neginf=-1e9)
    return np.clip(whole + zero_point, info.min, info.max).astype(dtype)


def real(q):
    return (np.asarray(q.values, np.float64) - np.asarray(q.zero_point)) * np.asarray(q.scale)


def every_value(dtype):
    return np.arange(256).astype(dtype)


def random_parameters(rng, dtype, shape=()):
    info = np.iinfo(dtype)
    scale = np.asarray(10 ** rng.uniform(-2.5, 0, shape), np.float32)
    return scale, rng.integers(info.min, info.max + 1, shape)


def steps_apart(q, exact):
    with np.errstate(all="ignore"):
        want = stored(exact / np.asarray(q.scale, np.float64), np.asarray(q.zero_point), q.dtype)
    return np.abs(np.asarray(q.values, int) - want)


def around_ties(scales):
    ties = ((np.arange(-256, 256) + 0.5) * scales[:, None]).astype(np.float32)
    return (ties.view(np.int32)[..., None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)


class QuantizeTest(parameterized.TestCase):
    def test_is_exact_for_every_scale_whose_reciprocal_may_be_rounded_wrongly(self):
        # The refined reciprocal errs by under 2^-43, which matters only that close to a midpoint.
        significands = np.arange(2**23, 2**24)
        hard = significands[np.abs(2**48 % (2 * significands) - significands) <= 32]
        self.assertBetween(len(hard), 12, 200)
        scale = np.float32(hard * 2.0**-23)
        x, scale = around_ties(scale), scale[:, None, None]
        for error, zero_point in itertools.product((-1, 0, 1), (0, 255)):
            with je.backend(harness.KERNEL), simulator.approximation_errors({"rcp": error}):
                got = je.quantize(x, scale, zero_point, np.uint8).values
            np.testing.assert_array_equal(got, stored(x / scale, zero_point, np.uint8))

    @parameterized.product(backend=BACKENDS, dtype=STORAGE)
    def test_is_exact_around_every_tie(self, backend, dtype):
        rng = np.random.default_rng(0)
        count = 4000 if harness.FULL else 40
        scale = (10 ** rng.uniform(-36, 36, count)).astype(np.float32)
        scale[:6] = [0.1, 0.5, 3, np.nextafter(np.float32(2), 0), 2.0**-120, 2.0**119]
        zero_point = random_parameters(rng, dtype, count)[1]
        x, scale, zero_point = around_ties(scale), scale[:, None, None], zero_point[:, None, None]
        with je.backend(backend):
            q = je.quantize(x, scale, zero_point, dtype)
        np.testing.assert_array_equal(q.values, stored(x / scale, zero_point, dtype), strict=True)

    @parameterized.product(backend=BACKENDS, scale=(0.1, 0.03, 7.0))
    def test_a_constant_scale_is_not_turned_into_a_product(self, backend, scale):
        x = ((np.arange(-128, 128) + 0.5) * scale).astype(np.float32)
        with je.backend(backend):
            got = jax.jit(lambda x: je.quantize(x, scale, 1, np.int8).values)(x)
        np.testing.assert_array_equal(got, stored(x / np.float32(scale), 1, np.int8))

    @parameterized.product(backend=BACKENDS, scale=(2.0**-126, 0.02, 3e38))
    def test_every_bfloat16_with_nan_at_the_zero_point(self, backend, scale):
        x = np.arange(65536, dtype=np.uint16).view(jnp.bfloat16)
        wide = x.astype(np.float32)
        with je.backend(backend), np.errstate(all="ignore"):
            got = np.asarray(je.quantize(x, scale, 77, np.uint8).values)
            want = stored(wide / np.float32(scale), 77, np.uint8)
            flushed = (backend in ("xla", "cpu")) & (np.abs(wide) < 2.0**-126)
        np.testing.assert_array_equal(got[~flushed], want[~flushed])

    @parameterized.parameters(*BACKENDS)
    def test_float64_is_divided_in_float64(self, backend):
        x = np.array([0.5 + 1e-12, 2.5, -1.5 + 1e-12, np.nan, 1e300]) * 0.25
        with jax.enable_x64(True), je.backend(backend):
            q = je.quantize(x, 0.25, 1, np.int8)
            self.assertEqual(je.dequantize(q, np.float64).dtype, np.float64)
        np.testing.assert_array_equal(q.values, [2, 3, 0, 1, 127])

    @parameterized.product(backend=BACKENDS, dtype=STORAGE)
    def test_dequantize_rounds_once_and_quantize_reverses_it(self, backend, dtype):
        scale, zero_point = random_parameters(np.random.default_rng(1), dtype, (16,))
        q = je.QuantizedArray(np.tile(every_value(dtype)[:, None], 16), scale, zero_point)
        with je.backend(backend):
            x = je.dequantize(q)
            again = je.quantize(x, scale, zero_point, dtype)
        np.testing.assert_array_equal(x, real(q).astype(np.float32), strict=True)
        np.testing.assert_array_equal(again.values, q.values)

    def test_dequantize_has_a_derivative_in_the_scale(self):
        values = np.array([3, -5, 9], np.int8)
        with je.backend(harness.KERNEL):
            slope = jax.grad(lambda s: je.dequantize(je.QuantizedArray(values, s, 2)).sum())(0.5)
        self.assertEqual(slope, 1 - 7 + 7)

    def test_parameters_stay_with_their_rows_under_vmap_and_scan(self):
        x = np.arange(-8, 8, dtype=np.float32).reshape(4, 4) * np.float32([[1], [2], [4], [8]])
        scales = np.float32([1, 2, 4, 8])
        one = lambda row, scale: je.quantize(row, scale, 0, np.int8)
        np.testing.assert_array_equal(je.dequantize(jax.vmap(one)(x, scales)), x)
        stacked = jax.lax.map(lambda pair: one(*pair), (x, scales))
        np.testing.assert_array_equal(je.dequantize(stacked), x)
        np.testing.assert_array_equal(jax.vmap(je.dequantize)(stacked), x)

    def test_flax_saves_and_restores_it(self):
        from flax import serialization

        q = je.quantize(jnp.arange(6.0).reshape(2, 3), np.float32([0.5, 1, 2]), 3, np.int8)
        blank = jax.tree.map(jnp.zeros_like, {"weight": q})
        got = serialization.from_bytes(blank, serialization.to_bytes({"weight": q}))["weight"]
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, q)
        np.testing.assert_array_equal(je.dequantize(got), je.dequantize(q))

    @parameterized.parameters(((),), ((4, 1, 1),), ((6, 1),), ((4, 1, 2),))
    def test_indexing_and_reshaping_keep_each_value(self, shape):
        rng = np.random.default_rng(0)
        values = rng.integers(-99, 99, (4, 6, 2), np.int8)
        q = je.QuantizedArray(values, rng.uniform(1, 2, shape), rng.integers(-9, 9, shape))
        real, picks = np.asarray(je.dequantize(q)), np.array([[3, 0], [1, 1]])
        s = np.s_
        basic = (-1, s[1:, None, ::-2], s[..., 1], s[2:2], s[1, 2, 1], s[:, []])
        for index in (*basic, picks, s[picks, :, 0], s[:, picks, picks // 2], values[..., 0] > 0):
            np.testing.assert_array_equal(je.dequantize(q[index]), real[index], strict=True)
        for new in ((-1,), (24, 2), (2, 2, 3, 4), (6, 8)):
            np.testing.assert_array_equal(je.dequantize(q.reshape(*new)), real.reshape(new))
            got = je.dequantize(q.reshape(new, order="F"))
            np.testing.assert_array_equal(got, real.reshape(new, order="F"))
        np.testing.assert_array_equal(jax.jit(lambda q, i: je.dequantize(q[i]))(q, 2), real[2])
        np.testing.assert_array_equal(je.dequantize(q[:, jax.ds(1, 2)]), real[:, 1:3])
        self.assertLen(list(q), 4)

    @parameterized.parameters(0, 1)
    def test_reshaping_under_explicit_sharding(self, axis):
        x = np.arange(1, 33, dtype=np.float32).reshape(4, 8)
        with jax.set_mesh(harness.explicit_mesh(2, 2)):
            sharded = jax.device_put(x, jax.P("a", "b"))
            q = je.quantize(sharded, sharded.max(axis, keepdims=True) / 99, 0, np.int8)
            for new in ((4, 8, 1), (-1,)):
                got, want = je.dequantize(q.reshape(new)), je.dequantize(q).reshape(new)
                np.testing.assert_array_equal(got, want)

    @parameterized.parameters(*BACKENDS)
    def test_a_16_bit_product_is_rounded_before_it_is_quantized(self, backend):
        a, b = (jnp.full(64, x, jnp.bfloat16) for x in (-6.78125, 1.3046875))  # -8.85, or -8.875
        with je.backend(backend):
            got = jax.jit(lambda a, b: je.quantize(a * b, 0.1, 0, np.int8).values)(a, b)
        self.assertEqual(got.tolist(), [-89] * 64)

    def test_a_scale_for_each_row_stays_one(self):
        q = je.QuantizedArray(np.zeros((4, 6), np.int8), np.float32([[1], [2], [3], [4]]), 0)
        self.assertEqual(q[np.array([3, 0])].scale.tolist(), [[4], [1]])
        self.assertEqual(q.reshape((2, 2, 3, 2)).scale.shape, (2, 2, 1, 1))
        self.assertEqual(q[1:].reshape(-1).zero_point.shape, ())

    def test_attributes_give_back_what_was_stored(self):
        q = je.QuantizedArray(np.zeros((2, 3), np.uint8), 0.5, np.array([1, 2, 3]))
        self.assertEqual((q.shape, q.dtype, float(q.scale)), ((2, 3), np.uint8, 0.5))
        np.testing.assert_array_equal(q.zero_point, np.int32([1, 2, 3]), strict=True)


class QuantizedOpTest(parameterized.TestCase):
    def assert_within_one_step(self, record, operands_for, seeds):
        for backend, dtype, seed in itertools.product(BACKENDS, STORAGE, range(seeds)):
            if backend != "xla" and dtype == np.uint8 and not harness.FULL:
                continue
            rng = np.random.default_rng(seed)
            operands = [
                je.QuantizedArray(x, *random_parameters(rng, dtype)) for x in operands_for(dtype)
            ]
            reals = [real(q) for q in operands]
            if record.name in JUMPING:
                reals = [x.astype(np.float32).astype(np.float64) for x in reals]
            with np.errstate(all="ignore"):
                exact = jax.tree.map(np.float64, record.value(*np.broadcast_arrays(*reals)))
                first = np.abs(jax.tree.leaves(exact)[0])
                typical = np.quantile(first[first < 1e30], 0.8) if (first < 1e30).any() else 1
            scale = max(typical, 1e-2) / 100 * rng.uniform(0.5, 2)
            with je.backend(backend):
                got = je.quantized(record.ours, scale, random_parameters(rng, dtype)[1], dtype)(
                    *operands
                )
            pairs = zip(got, exact) if isinstance(got, tuple) else [(got, exact)]
            for q, want in pairs:
                self.assertLessEqual(steps_apart(q, want).max(), 1, (backend, dtype, seed))

    @parameterized.named_parameters(rows(2))
    def test_binary_op_on_all_pairs(self, record):
        pairs = lambda dtype: (every_value(dtype)[:, None], every_value(dtype))
        self.assert_within_one_step(record, pairs, 3)

    @parameterized.named_parameters(rows(1))
    def test_unary_op_on_all_values(self, record):
        self.assert_within_one_step(record, lambda dtype: [every_value(dtype)], 3)

    @parameterized.product(
        op=("add", "subtract", "multiply", "maximum", "minimum"),
        dtype=STORAGE if harness.FULL else STORAGE[1:],
    )
    def test_short_forms_on_all_pairs_at_ratios_of_scales_up_to_2048(self, op, dtype):
        rng = np.random.default_rng(2)
        values = np.meshgrid(every_value(dtype), every_value(dtype))
        for ratio in (2048, *2 ** rng.uniform(-10, 11, 40 if harness.FULL else 3)):
            a, b = (je.QuantizedArray(x, *random_parameters(rng, dtype)) for x in values)
            scale = a.scale * b.scale if op == "multiply" else max(a.scale, b.scale)
            with je.backend(harness.KERNEL):
                got = je.quantized(op, scale / ratio, a.zero_point, dtype)(a, b)
            self.assertLessEqual(steps_apart(got, getattr(np, op)(real(a), real(b))).max(), 1)

    @parameterized.named_parameters(rows(1))
    def test_a_large_array_is_looked_up_in_a_table_of_the_same_bits(self, record):
        rng = np.random.default_rng(0)
        dtype = STORAGE[len(record.id) % 2]
        source, target = random_parameters(rng, dtype), random_parameters(rng, dtype)
        op = je.quantized(record.ours, *target, dtype)
        # Two full blocks, one with idle threads, and a remainder.
        keys = rng.integers(0, 256, 2 * 4096 + 1000)
        with je.backend(harness.KERNEL):
            small, large = (
                jax.tree.leaves(op(je.QuantizedArray(x, *source)))[0]
                for x in (every_value(dtype), keys.astype(dtype))
            )
        np.testing.assert_array_equal(large, np.asarray(small)[keys])

    @parameterized.named_parameters((r.id, r) for r in SHORT if harness.FULL or r.id == "sigmoid")
    def test_activations_per_channel_resolve_a_step_even_in_their_tails(self, record):
        rng, rows = np.random.default_rng(0), 1024 if harness.FULL else 64
        scales = np.float32(10 ** rng.uniform(-5, 1.5, (rows, 1)))
        values = np.tile(every_value(np.int8), (rows, 1))
        q = je.QuantizedArray(values, scales, rng.integers(-128, 128, (rows, 1)))
        with np.errstate(all="ignore"):
            exact = np.float64(record.value(real(q).astype(np.float32).astype(np.float64)))
        # In each row a random result, or else the smallest, lies about 250 steps from zero.
        sizes = np.where(np.isfinite(exact) & (exact != 0), np.abs(exact), np.inf)
        at = np.where(np.arange(rows) % 2, rng.integers(0, 256, rows), sizes.argmin(1))[:, None]
        scale = np.clip(np.take_along_axis(sizes, at, 1) / 250, 1e-30, 1e30)
        zero_point = np.where(np.take_along_axis(exact, at, 1) < 0, 127, -128)
        op = je.quantized(getattr(je, record.name), scale, zero_point, np.int8)
        for backend in BACKENDS:
            with je.backend(backend):
                with simulator.recording() as launches:
                    op(q, **record.kwargs)
                for signs in simulator.sign_combinations(launches):
                    with simulator.approximation_errors(signs):
                        got = op(q, **record.kwargs)
                    self.assertLessEqual(steps_apart(got, exact).max(), 1, (backend, signs))

    @parameterized.product(backend=BACKENDS, scale=(2.0**-120, 0.25, 2.0**110))
    def test_exact_ties_go_to_even_before_the_zero_point(self, backend, scale):
        a = je.QuantizedArray(every_value(np.int8), scale, 0)
        b = je.QuantizedArray(np.full(256, 4, np.int8), scale, 4)
        with je.backend(backend):
            got = je.quantized(je.add, 2 * scale, 3, np.int8)(a, b)
        np.testing.assert_array_equal(got.values, stored(every_value(np.int8) / 2, 3, np.int8))

    @parameterized.parameters(*BACKENDS)
    def test_the_largest_scale_of_a_result(self, backend):
        with je.backend(backend):
            got = je.quantized(je.negative, 2e38, 0, np.int8)(np.float32([3.3e38, -1.9e38, 9e37]))
        np.testing.assert_array_equal(got.values, [-2, 1, 0])

    @parameterized.parameters(range(60 if harness.FULL else 5))
    def test_random_broadcasts_and_channels_up_to_rank_6(self, seed):
        rng = np.random.default_rng(seed)
        shape = rng.integers(1, 6, 6 - seed % 6)
        part = lambda of: tuple(np.where(rng.random(len(of)) < 0.6, of, 1)[rng.integers(2) :])
        operands = []
        for dtype in rng.permutation(STORAGE):
            values = rng.integers(0, 256, part(shape)).astype(dtype)
            parameters = random_parameters(rng, dtype, part(np.array(values.shape, int)))
            operands.append(je.QuantizedArray(values, *parameters))
        op = ("add", "multiply", "divide", "subtract", "minimum")[seed % 5]
        with np.errstate(all="ignore"):
            exact = getattr(np, op)(*map(real, operands))
        target = random_parameters(rng, np.int8, part(np.array(np.shape(exact), int)))
        for backend in BACKENDS:
            with je.backend(backend):
                got = je.quantized(getattr(je, op), *target, np.int8)(*operands)
            self.assertEqual(got.shape, np.shape(exact))
            self.assertLessEqual(steps_apart(got, exact).max(), 1)

    def test_a_function_takes_plain_operands_and_keywords_and_is_one_launch(self):
        def function(q, bias, mask, *, slope):
            y = je.leaky_relu(q + bias, slope)
            return {"kept": je.where(mask, y, 0.0), "root": je.sqrt(y)}

        q = je.QuantizedArray(every_value(np.int8), 0.5, 0)
        mask = np.arange(256) % 3 > 0
        with je.backend("simulate"), simulator.recording() as launches:
            got = je.quantized(function, 1.0, 5, np.int8)(q, 1.0, mask, slope=0.25)
        y = np.where(real(q) > -1, real(q) + 1, (real(q) + 1) / 4)
        self.assertLen(launches, 1)
        np.testing.assert_array_equal(got["kept"].values, stored(y * mask, 5, np.int8))
        np.testing.assert_array_equal(got["root"].values, stored(np.maximum(y, 0) ** 0.5, 5, "i1"))

    def test_arrays_and_none_go_by_position(self):
        q = je.QuantizedArray(np.int8([-4, 1, 6]), 0.5, 0)
        clip = je.quantized(je.clip, 0.5, 0, np.int8)
        self.assertEqual(clip(q, None, np.ones(3)).values.tolist(), [-4, 1, 2])
        for bound in (np.ones(3), jnp.ones(3), q):
            with self.assertRaisesRegex(TypeError, "keyword 'max' is static"):
                clip(q, max=bound)

    def test_new_parameters_compile_nothing(self):
        def double(x):
            return x + x

        for scale, zero_point in ((0.5, 0), (0.25, 7)):
            q = je.QuantizedArray(np.int8([zero_point + 3]), scale, zero_point)
            with lowering.recording() as routes:
                got = je.quantized(double, scale, -zero_point, np.int8)(q)
            self.assertEqual(got.values, 6 - zero_point)
        self.assertEmpty(routes)

    def test_a_function_still_works_after_one_of_its_results_is_donated(self):
        q = je.QuantizedArray(np.int8([2, -6]), 0.5, 0)
        add = je.quantized(je.add, 0.25, 1, np.int8)
        first = add(q, q)
        jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(first)
        self.assertTrue(all(x.is_deleted() for x in jax.tree.leaves(first)))
        self.assertEqual(je.dequantize(add(q, q)).tolist(), [2, -6])

    def test_a_function_that_has_run_can_be_pickled(self):
        q = je.QuantizedArray(np.int8([2, -6]), 0.5, 0)
        add = je.quantized(je.add, np.float32([0.25, 2]), 1, np.int8)
        add(q, q)
        self.assertEqual(pickle.loads(pickle.dumps(add))(q, q).values.tolist(), [9, -2])

    def test_a_function_that_ran_on_a_mesh_runs_on_one_device(self):
        relu, values = je.quantized(je.relu, 1.0, 0, np.int8), np.arange(-4, 4, dtype=np.int8)
        with jax.set_mesh(harness.explicit_mesh(4)):
            relu(je.QuantizedArray(jax.device_put(values, jax.P("a")), 1.0, 0))
        alone = jax.device_put(je.QuantizedArray(values, 1.0, 0), jax.devices("cpu")[1])
        np.testing.assert_array_equal(je.dequantize(relu(alone)), values.clip(0))

    def test_an_empty_array_stays_empty(self):
        with je.backend(harness.KERNEL):
            q = je.quantize(np.zeros((0, 3), np.float32), np.ones(3), 0, np.int8)
            self.assertEqual(je.dequantize(je.quantized("add", 1, 0, np.int8)(q, q)).shape, (0, 3))

    @parameterized.parameters(("add", np.int8), ("multiply", np.uint8))
    def test_takes_at_most_14_instructions_and_none_on_the_slow_unit(self, op, dtype):
        q = je.QuantizedArray(jax.ShapeDtypeStruct((8192, 8192), dtype), 0.5, 1)
        run = lambda a, b, *target: je.quantized(getattr(je, op), *target, dtype)(a, b).values
        build = offline.build(run, q, q, np.float32(1), np.int32(0))
        self.assertEqual((build.pallas_kernels, build.xla_kernels), (1, 0))
        self.assertLessEqual(build.hot.count() / build.hot.stored_bytes, 14)
        self.assertEqual(build.slow_unit, 0)

    @parameterized.parameters(("gelu", (), 7), ("sigmoid", (8192, 1), 14))
    def test_an_activation_keeps_up_with_memory(self, name, scales, most):
        q = je.QuantizedArray(jax.ShapeDtypeStruct((8192, 8192), np.int8), np.ones(scales), 1)
        run = lambda a, *target: je.quantized(getattr(je, name), *target, np.int8)(a).values
        hot = offline.build(run, q, np.float32(1), np.int32(0)).hot
        self.assertLessEqual(hot.count() / hot.stored_bytes, most)


MAKERS = {
    "constructor": lambda s, z, dtype: je.QuantizedArray(np.zeros((2, 3), dtype), s, z),
    "quantize": functools.partial(je.quantize, np.zeros((2, 3), np.float32)),
    "quantized": lambda *args: je.quantized(je.abs, *args)(np.zeros((2, 3), np.float32)),
}


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(*MAKERS)
    def test_bad_parameters_are_named(self, maker):
        make = MAKERS[maker]
        for scale in (0, -1.0, np.nan, np.inf, 1e-40, 1e39, jnp.array([1.0, 0.0, 1.0])):
            with self.assertRaisesRegex(ValueError, "scale must be positive, finite"):
                make(scale, 0, np.int8)
        for zero_point, dtype in ((128, np.int8), (-1, np.uint8), (2**32, "i1"), (2**70, "i1")):
            with self.assertRaisesRegex(ValueError, f"zero point {zero_point} is out of range"):
                make(1.0, zero_point, dtype)
        with self.assertRaisesRegex(TypeError, "zero point must be an integer"):
            make(1.0, 0.5, np.int8)
        with self.assertRaisesRegex(TypeError, "scale must be a number or an array, not list"):
            make([1.0], 0, np.int8)
        with self.assertRaisesRegex(TypeError, "int8 or uint8, not int16"):
            make(1.0, 0, np.int16)
        for shape in ((2,), (1, 2, 3)):
            with self.assertRaisesRegex(ValueError, r"does not broadcast to \(2, 3\)"):
                make(np.ones(shape), 0, np.int8)

    def test_a_constant_is_checked_inside_jit(self):
        with self.assertRaisesRegex(ValueError, "scale must be positive"):
            jax.jit(lambda x: je.quantize(x, -0.5, 0, np.int8))(1.0)

    def test_bad_ops_and_operands_are_named(self):
        with self.assertRaisesRegex(ValueError, "unknown op 'plus'"):
            je.quantized("plus", 1.0, 0, np.int8)
        with self.assertRaisesRegex(TypeError, "function or its name"):
            je.quantized(3, 1.0, 0, np.int8)
        with self.assertRaisesRegex(TypeError, "real numbers"):
            je.quantize(1j, 1.0, 0, np.int8)
        with self.assertRaisesRegex(TypeError, "needs a QuantizedArray"):
            je.dequantize(np.int8([1]))
        with self.assertRaisesRegex(TypeError, "must be a float"):
            je.dequantize(je.QuantizedArray(np.int8([1]), 1.0, 0), np.int32)


if __name__ == "__main__":
    absltest.main()

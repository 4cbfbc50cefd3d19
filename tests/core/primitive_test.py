"""The primitive's rules: broadcasting, batching, differentiation and dead code."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.test_util import check_grads

import jax_elemwise as je
from jax_elemwise import offline, simulator
from jax_elemwise.core import lowering, primitive
from jax_elemwise.ir import program
from jax_elemwise.pallas.plan import plan
from tests.support import harness


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def typed(shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


class KernelCase(parameterized.TestCase):
    def on_kernels(self, function, *args, kernels=1):
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            result = jax.jit(lambda *xs: function(*xs))(*args)
        self.assertEqual([route.kernel is not None for route in routes], [True] * kernels)
        return result

    def compiled(self, function, *args):
        with je.backend("pallas"):
            return offline.build(function, *args)


class BroadcastTest(KernelCase):
    @parameterized.product(size=(1, 127, 129, 1025, 4099), dtype=("int8", "bfloat16", "float32"))
    def test_awkward_sizes(self, size, dtype):
        x, y = ((20 * normal(size, seed=i)).astype(jnp.dtype(dtype)) for i in range(2))
        np.testing.assert_array_equal(self.on_kernels(je.add, x, y), x + y)

    @parameterized.parameters(
        ((), ()),
        ((6, 333), (333,)),
        ((4, 5, 35, 35), (5, 1, 1)),
        ((700, 3), (3,)),
        ((700, 3), (700, 1)),
        ((65, 1), (1, 130)),
        ((2, 1, 4, 1, 8, 6), (1, 3, 4, 5, 1, 6)),
    )
    def test_awkward_broadcasts(self, left, right):
        x, y = normal(left, "bfloat16"), normal(right, "bfloat16", 1)
        np.testing.assert_array_equal(self.on_kernels(je.subtract, x, y), x - y)

    @parameterized.parameters(range(150 if harness.FULL else 14))
    def test_random_broadcasts_of_mixed_dtypes_match_numpy(self, seed):
        rng = np.random.default_rng(seed)
        shape = rng.choice([1, 2, 3, 4, 5, 8, 16, 33], 1 + seed % 7)
        while shape.prod() > 50_000:
            shape[shape.argmax()] //= 2
        shapes = [np.where(rng.random(len(shape)) < 0.35, 1, shape) for _ in range(3)]
        shapes = [tuple(s[rng.integers(0, 2) :]) for s in shapes]
        mask = rng.random(shapes[0]) < 0.5
        dtypes = rng.choice(["int8", "float16", "bfloat16", "float32"], 2)
        x, y = (
            rng.integers(-99, 99, s).astype(jnp.dtype(d))
            for s, d in zip(shapes[1:], dtypes, strict=True)
        )
        got = self.on_kernels(je.where, mask, x, y)
        np.testing.assert_array_equal(
            got.astype(float), np.where(mask, x.astype(float), y.astype(float))
        )

    def test_an_empty_result_needs_no_kernel(self):
        self.assertEqual(
            self.on_kernels(je.add, normal((0, 3)), normal(3), kernels=0).shape, (0, 3)
        )

    @parameterized.parameters(((60000, 333), (333,)), ((4096, 1), (1, 4096)), ((4099, 4097), ()))
    def test_no_operand_is_padded_copied_or_broadcast(self, left, right):
        built = self.compiled(je.add, typed(left), typed(right))
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 0))
        self.assertEqual(built.compiled.memory_analysis().temp_size_in_bytes, 0)
        self.assertEqual(built.hot.count("STG"), built.hot.count(r"STG\.E\.128"))

    @parameterized.parameters(2**31 - 2**20, 2**31, 2**32)
    def test_the_last_blocks_of_a_huge_array(self, limit):
        shape = (limit // 333 + 77, 333)
        operands = [typed(shape, "int16"), typed((333,), "int16"), typed((shape[0], 1), "int16")]
        kernel = primitive.describe(program.trace("sum", lambda *xs: sum(xs), operands), *operands)
        self.assertEqual(plan(kernel).index_bits, 32 if limit < 2**31 else 64)
        contents = [lambda at, m=m: (at % m).astype(np.int16) for m in (9973, 101, 997)]
        (written,) = simulator.run_blocks(kernel, contents, blocks=[-3, -2, -1])
        at, size = written.indices, math.prod(shape)
        self.assertGreater(at.min(), limit)
        np.testing.assert_array_equal(np.sort(at), np.arange(size - at.size, size))
        np.testing.assert_array_equal(written.values, at % 9973 + at % 333 % 101 + at // 333 % 997)

    def test_a_new_python_scalar_compiles_nothing(self):
        x = jnp.arange(11.0)
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            got = [je.multiply(x, k) for k in (2.0, 3.0, -0.5)]
        self.assertLen(routes, 1)
        np.testing.assert_array_equal(got, np.outer([2, 3, -0.5], x))


class BatchingTest(KernelCase):
    def test_a_long_middle_axis(self):
        x, y = normal((2, 70000, 4), "bfloat16"), normal((2, 4), "bfloat16", 1)
        np.testing.assert_array_equal(self.on_kernels(jax.vmap(je.add), x, y), x + y[:, None])

    @parameterized.parameters(
        ((5, 3, 4), (4,), (0, None)),
        ((3, 5, 4), (3, 4), (1, None)),
        ((3, 4, 5), (5,), (2, 0)),
        ((5,), (3, 4), (0, None)),
        ((3, 5, 4), (4, 5), (1, 1)),
        ((5,), (), (0, None)),
    )
    def test_any_batch_axes(self, left, right, axes):
        x, y = normal(left), normal(right, seed=1)
        got = self.on_kernels(jax.vmap(je.subtract, axes), x, y)
        np.testing.assert_array_equal(got, jax.vmap(jnp.subtract, axes)(x, y))

    @parameterized.parameters(0, 1, 2)
    def test_a_batch_axis_costs_nothing(self, axis):
        x = typed((64, 64, 64))
        batched = self.compiled(jax.vmap(je.relu, axis, axis), x)
        self.assertEqual((batched.pallas_kernels, batched.xla_kernels), (1, 0))
        self.assertEqual(batched.opcodes, self.compiled(je.relu, x).opcodes)

    def test_operands_with_different_batch_axes_are_read_in_place(self):
        crossed = jax.vmap(je.subtract, (0, 2))
        built = self.compiled(crossed, typed((64, 8, 128)), typed((8, 128, 64)))
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 0))
        x, y = normal((6, 4, 16)), normal((4, 16, 6), seed=1)
        np.testing.assert_array_equal(self.on_kernels(crossed, x, y), x - y.transpose(2, 0, 1))
        np.testing.assert_array_equal(crossed(x, y), x - y.transpose(2, 0, 1))


class DerivativeTest(KernelCase):
    def test_both_modes_to_second_order(self):
        def function(x, w):
            return je.tanh(je.multiply(x, w))

        with jax.enable_x64(), je.backend("xla"):
            check_grads(function, (normal((2, 3), "float64"), normal(3, "float64", 1)), order=2)

    def test_kernels_compute_a_second_derivative(self):
        x = normal(9)
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            got = jax.jit(jax.vmap(jax.grad(jax.grad(je.tanh))))(x)
        self.assertEqual({route.kernel is not None for route in routes}, {True})
        np.testing.assert_allclose(got, -2 * np.tanh(x) / np.cosh(x) ** 2, rtol=1e-5)

    def test_the_backward_pass_is_one_kernel_that_reads_only_the_inputs(self):
        x = typed((256, 256))
        built = self.compiled(lambda a, b, g: jax.vjp(je.divide, a, b)[1](g), x, x, x)
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 0))
        a = jnp.arange(4.0)
        (residual,) = jax.tree.leaves(jax.vjp(je.mish, a)[1])
        np.testing.assert_array_equal(residual, a)

    def test_the_gradient_of_a_sum_needs_no_kernel(self):
        x = normal(7)
        got = self.on_kernels(lambda g: jax.vjp(je.add, x, x)[1](g), 2 * x, kernels=0)
        np.testing.assert_array_equal(got, [2 * x, 2 * x])

    def test_a_broadcast_operand_sums_its_gradient_in_float32(self):
        x, w = jnp.ones((3000, 2), "bfloat16"), jnp.ones(2, "bfloat16")
        got = self.on_kernels(lambda g: jax.vjp(lambda v: je.multiply(x, v), w)[1](g)[0], x)
        np.testing.assert_array_equal(got, jnp.full(2, 3000, "bfloat16"), strict=True)

    def test_the_tangent_of_a_broadcast_operand_has_the_full_shape(self):
        _, tangent = jax.jvp(lambda b: je.add(jnp.ones((2, 3)), b), (normal(3),), (normal(3),))
        np.testing.assert_array_equal(tangent, np.broadcast_to(normal(3), (2, 3)), strict=True)

    def test_integer_and_boolean_results_have_no_tangent(self):
        got = jax.grad(lambda x: je.where(je.greater(x, 1), x, 0).sum())(jnp.arange(3.0))
        np.testing.assert_array_equal(got, [0, 0, 1])


class DeadCodeTest(KernelCase):
    def kernel_for(self, which, x, y):
        pair = program.trace("pair", lambda a, b: (-a, jnp.sin(b)), [x, y])
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            result = jax.jit(lambda a, b: primitive.bind(pair, a, b)[which])(x, y)
        return result, routes[0].kernel

    def test_unused_results_and_their_operands_are_dropped(self):
        result, kernel = self.kernel_for(0, normal(9), normal(9))
        np.testing.assert_array_equal(result, -normal(9))
        self.assertEqual((len(kernel.operands), len(kernel.results)), (1, 1))

    def test_an_unused_operand_still_sets_the_shape(self):
        result, _ = self.kernel_for(0, normal(9), normal((2, 9)))
        np.testing.assert_array_equal(result, -np.stack([normal(9)] * 2), strict=True)


if __name__ == "__main__":
    absltest.main()

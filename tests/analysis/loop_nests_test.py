"""The analysis that turns an array-level jaxpr into a kernel's loop nests, checked in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

from jax_elemwise.analysis import aliasing, loop_nests, sums
from jax_elemwise.ir import portable
from jax_elemwise.ir.errors import UnsupportedError
from tests.support import harness


def positions(view, shape, buffers):
    points = np.indices(shape, dtype=np.int64)
    found = view.offset + np.tensordot(np.array(view.strides, np.int64), points, 1)
    for dynamic in view.dynamic_offsets:
        (start,) = compute(dynamic.program, dynamic.reads, (), buffers)
        found = found + int(np.clip(start, 0, dynamic.limit)) * dynamic.stride
    assert found.min() >= 0
    return found


def compute(code, reads, shape, buffers):
    values = []
    for view, aval in zip(reads, code.inputs, strict=True):
        at = positions(view, shape, buffers)
        values.append(at.astype(aval.dtype) if view.buffer is None else buffers[view.buffer][at])
    flat = [np.resize(x, 1 << 14) for x in values]  # one shape, so that few operations compile
    size = int(np.prod(shape))
    return [np.resize(y, size).reshape(shape) for y in portable.evaluate(code, *flat)]


def execute(kernel, *operands):
    """Follows the description literally, and checks that each element is written once."""
    buffers = [np.ravel(x) for x in operands]
    results = [np.zeros(b.size, b.dtype) for b in kernel.results]
    counts = [np.zeros(b.size, int) for b in kernel.results]
    for operand, result in kernel.aliases:
        results[result] = buffers[operand].copy()
    for nest in kernel.nests:
        values = compute(nest.program, nest.reads, nest.shape, buffers)
        for i, (view, value) in enumerate(zip(nest.writes, values, strict=True)):
            at = positions(view, nest.shape, buffers)
            if i in nest.summed:
                at, value = at[0], value.sum(0)
            results[view.buffer][at] = value
            np.add.at(counts[view.buffer], at, 1)
    for i, count in enumerate(counts):
        assert np.all(count <= 1 if i in dict(kernel.aliases).values() else count == 1)
    return results


def numbered(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def describe(f, *args, aliases=()):
    return loop_nests.describe("f", jax.make_jaxpr(f)(*args), aliases=aliases)


def rotate(x, cos, sin):
    a, b = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-b, a], axis=-1) * sin


def random_view(rng, x):
    """A seeded view operation that suits the shape of `x`."""
    axis = int(rng.integers(x.ndim))
    n = x.shape[axis]
    first, step = int(rng.integers(n)), int(rng.integers(1, 3))
    divisor = int(rng.choice([k for k in range(1, x.size + 1) if x.size % k == 0]))
    config = [(0, 0, 0)] * x.ndim
    config[axis] = (int(rng.integers(3)), int(rng.integers(-(n > 1), 3)), int(rng.integers(2)))
    shrinking = [
        lambda: lax.slice_in_dim(x, first, n, step, axis),
        lambda: jnp.flip(x, axis),
        lambda: jnp.roll(x, first, axis),
        lambda: jnp.transpose(x, rng.permutation(x.ndim)),
        lambda: x.reshape(divisor, -1),
        lambda: x + lax.broadcasted_iota(x.dtype, x.shape, axis),
        lambda: x - lax.slice_in_dim(x, first, first + 1, 1, axis),
        lambda: lax.dynamic_update_slice_in_dim(
            x, -lax.slice_in_dim(x, 0, 1, 1, axis), first, axis
        ),
    ]
    growing = [
        lambda: jnp.concatenate([x, -x], axis),
        lambda: jnp.stack([x, 2 * x], axis),
        lambda: jnp.tile(x, 2),
        lambda: jnp.repeat(x, 2, axis),
        lambda: lax.pad(x, np.float32(7), config),
    ]
    choices = shrinking + growing * (x.size < 500)
    return choices[rng.integers(len(choices))]()


class LoopNestsTest(parameterized.TestCase):
    def check(self, f, *args, aliases=()):
        kernel = describe(f, *args, aliases=aliases)
        expected = jax.tree.leaves(jax.jit(f)(*args))
        for got, want in zip(execute(kernel, *args), expected, strict=True):
            np.testing.assert_array_equal(got, np.ravel(want))
        return kernel

    def test_random_chains_of_views_move_the_right_elements(self):
        seeds, refused = 600 if harness.FULL else 30, 0
        for seed in range(seeds):

            def chain(x, seed=seed):
                rng = np.random.default_rng(seed)
                for _ in range(rng.integers(1, 5)):
                    x = random_view(rng, x)
                return x

            try:
                self.check(chain, numbered(2, 3, 4))
            except UnsupportedError as error:
                self.assertIn("strided parts", str(error))
                refused += 1
        self.assertLessEqual(refused, seeds // 50)

    def test_both_halves_of_a_rotation_come_from_one_pass(self):
        args = numbered(2, 5, 3, 8), numbered(5, 1, 8), -numbered(5, 1, 8)
        (nest,) = self.check(rotate, *args, aliases=[(0, 0)]).nests
        self.assertEqual([view.buffer for view in nest.reads].count(0), 2)

    def test_both_halves_of_a_gated_gradient_come_from_one_pass(self):
        def gradient(g, t):
            return jax.vjp(lambda g: g[..., 0, :] ** 2 * g[..., 1, :], g)[1](t)

        (nest,) = self.check(gradient, numbered(3, 2, 8), numbered(3, 8)).nests
        self.assertEqual((len(nest.reads), len(nest.writes)), (3, 2))

    def test_equal_iotas_are_one_read(self):
        kernel = self.check(lambda x: x * jnp.arange(6.0) + jnp.arange(6.0), numbered(6))
        self.assertCountEqual([view.buffer for view in kernel.nests[0].reads], [0, None])

    def test_results_that_share_only_an_iota_are_separate_nests(self):
        def function(x, y):
            return x * jnp.arange(6.0), y + jnp.arange(6.0)

        self.assertLen(self.check(function, numbered(6), -numbered(6)).nests, 2)

    def test_results_of_several_sizes_are_separate_nests(self):
        kernel = self.check(lambda x, y: (x + y, -y, x[:0], x), numbered(3, 4), numbered(4))
        self.assertCountEqual([s.size for s in kernel.nests], [12, 4])

    @parameterized.parameters(-9, -1, 0, 2, 9)
    def test_dynamic_slices_clamp_their_start(self, i):
        def f(x, b, i):
            return lax.dynamic_slice(x + b, (i, i + 1), (2, 3)) * x[i, :3]

        self.check(f, numbered(5, 6), numbered(6), np.int32(i))

    def test_a_constant_start_is_clamped_too(self):
        def f(x):
            options = {"allow_negative_indices": False}
            part = lax.dynamic_slice(x, (9, 1), (2, 3), **options)
            return part, lax.dynamic_update_slice(x, -part, (1, 9), **options)

        self.check(f, numbered(5, 6))

    def test_an_update_of_an_aliased_operand_writes_only_the_update(self):
        def f(x, y, i):
            return lax.dynamic_update_slice(x, lax.dynamic_slice(x, (1, i), (2, 3)) + y, (1, i))

        args = numbered(5, 6), numbered(3), np.int32(2)
        self.assertEqual([s.size for s in self.check(f, *args, aliases=[(0, 0)]).nests], [6])
        with self.assertRaisesRegex(UnsupportedError, "overwrites its operand"):
            describe(f, *args)

    def test_an_alias_may_read_what_it_does_not_write(self):
        def f(x):
            return jnp.concatenate([x[:, :4], x[:, :4] * x[:, 4:]], axis=1)

        kernel = self.check(f, numbered(3, 8), aliases=[(0, 0)])
        self.assertEqual([s.size for s in kernel.nests], [12])

    @parameterized.named_parameters(
        ("reversal", lambda x, i: x[::-1]),
        ("transpose", lambda x, i: x.T),
        ("broadcast_row", lambda x, i: x + x[0]),
        ("shift", lambda x, i: jnp.roll(x, 1, 0)),
        ("other_result", lambda x, i: (x + 1, x[0] * 2)),
        ("other_row", lambda x, i: lax.dynamic_update_slice(x, x[:2], (i, 0))),
        (
            "start",
            lambda x, i: lax.dynamic_update_slice(x, jnp.ones((1, 4)), (x[0, 0].astype(int), 0)),
        ),
    )
    def test_an_alias_that_would_race_is_refused(self, f):
        with self.assertRaises(aliasing.UnsafeAliasError) as raised:
            describe(f, numbered(4, 4), np.int32(1), aliases=[(0, 0)])
        self.assertEqual(raised.exception.aliases, ((0, 0),))

    @parameterized.parameters(
        ((128, 8), (0,), 1),
        ((67, 8), (0,), 2),
        ((4, 7, 7, 8), (0, 1, 2), 1),
        ((3, 5, 64), (0, 2), 1),
        ((5, 512), (1,), 1),
        ((3, 67), (1,), 2),
        ((6, 10), (0, 1), 1),
    )
    def test_a_sum_shares_the_pass_that_makes_its_terms(self, shape, axes, count):
        def f(x, b):
            return x + b, sums.partial_sum(x + b, axes)

        x, b = numbered(*shape), numbered(shape[-1])
        kernel = self.check(f, x, b)
        self.assertLen(kernel.nests, count)
        partial = execute(kernel, x, b)[1].reshape(jax.eval_shape(f, x, b)[1].shape)
        np.testing.assert_array_equal(partial.sum(axes), (x + b).sum(axes))
        self.assertLessEqual(partial.size, x.size // 4)

    def test_a_long_chain_needs_no_recursion(self):
        def chain(x):
            for _ in range(1500):
                x = lax.rev(x, (0,))
                x = lax.add(x, x)
            return x

        (nest,) = describe(chain, numbered(4)).nests
        self.assertLen(nest.program.basic_block().instructions, 1500)

    def test_only_an_operation_that_a_result_needs_is_refused(self):
        self.check(lambda x: (x.sum(), -x)[1], numbered(4))
        with self.assertRaisesRegex(UnsupportedError, "reduce_max is not elementwise"):
            describe(lambda x: x - x.max(), numbered(4))

    def test_a_short_sum_can_be_a_result_but_not_an_intermediate(self):
        kernel = self.check(lambda x: (-x, (-x).sum(1)), numbered(3, 5, 4), aliases=[(0, 0)])
        self.assertEqual([(s.shape[0], s.summed) for s in kernel.nests], [(5, {1})])
        with self.assertRaisesRegex(UnsupportedError, "a sum can only be a result"):
            describe(lambda x: x - x.sum(), numbered(4))


if __name__ == "__main__":
    absltest.main()

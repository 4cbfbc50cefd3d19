"""Kernels that go through shared memory, on hand-made descriptions, against NumPy indexing."""

import cProfile
import itertools
import math
import pstats

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_elemwise import simulator
from jax_elemwise._jax import compat
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.spec import Buffer, DynamicOffset, Kernel, LoopNest, View
from jax_elemwise.offline import toolchain
from jax_elemwise.pallas import shared_tiles
from jax_elemwise.pallas.plan import BlockTiling, plan
from tests.support import harness
from tests.support.descriptions import (
    BF16,
    F32,
    I8,
    I16,
    I32,
    dense,
    kernel_of,
    numbers,
    traced,
    view_of,
)
from tests.support.gpu_kernels import build, run


def transposing(shape, function, dtype, result=None):
    """The kernel for `function(x.swapaxes(1, 2))`, where x has this shape."""
    (n, rows, columns), size = shape, math.prod(shape)
    turned = (n, columns, rows)
    read = View(0, (rows * columns, 1, columns))
    nest = LoopNest(turned, traced(function, dtype), (read,), (dense(0, turned),))
    return Kernel("test", (Buffer(size, dtype),), (Buffer(size, result or dtype),), (nest,))


def permuted_selection(rng, shape, steps):
    """A buffer's size, and a part of it whose axes are in any order."""
    order, steps = rng.permutation(len(shape)), rng.choice(steps, len(shape))
    margins = rng.choice([0, 0, 0, 0, 1, 5], len(shape))
    stored = [max(1, shape[i] * abs(steps[i])) + margins[i] for i in order]
    whole = np.arange(math.prod(stored)).reshape(stored).transpose(np.argsort(order))
    part = whole[tuple(slice(m, None) for m in margins)]
    part = part[tuple(slice(None, None, step or 1) for step in steps)]
    return whole.size, np.broadcast_to(part, shape)


class BlockTilingTest(parameterized.TestCase):
    def staged(self, kernel, *operands):
        self.assertIsInstance(plan(kernel).parts[0].layout, BlockTiling)
        return run(kernel, *operands)

    @parameterized.parameters(
        ((2, 64, 256), BF16), ((3, 3, 1025), F32), ((5, 64, 49), I8), ((1, 331, 347), I8)
    )
    def test_a_transposed_operand_of_any_size(self, shape, dtype):
        x = numbers(shape, dtype)
        (got,) = self.staged(transposing(shape, jnp.negative, dtype), x)
        np.testing.assert_array_equal(got, -x.swapaxes(1, 2).ravel())

    def test_elements_of_eight_bytes_and_booleans(self):
        x = numbers((2, 67, 131), np.dtype(np.float64))
        with jax.enable_x64(True):
            (got,) = self.staged(transposing(x.shape, lambda v: v > 0, x.dtype, np.dtype(bool)), x)
        np.testing.assert_array_equal(got, x.swapaxes(1, 2).ravel() > 0)

    @parameterized.parameters(range(150 if harness.FULL else 3))
    def test_random_views_update_part_of_a_buffer_in_place(self, seed):
        rng = np.random.default_rng(seed)
        shape = (2,)
        while not 500 < math.prod(shape) < 60_000:
            lengths = rng.choice([2, 3, 7, 8, 16, 19, 49, 64, 67, 200, 301], rng.integers(2, 5))
            shape = tuple(map(int, lengths))
        dtypes = [(I8, I16, I32)[i] for i in rng.integers(0, 3, 3)]
        steps = [[1] * 9 + [2, -1], *[[1] * 6 + [2, 3, -1, 0]] * 2]
        sizes, places = zip(*(permuted_selection(rng, shape, x) for x in steps), strict=True)
        operands = [numbers(n, d, n) for n, d in zip(sizes, dtypes, strict=True)]

        def mix(x, y, z, i):
            return (x.astype(I32) + 3 * y.astype(I32) - z + i).astype(dtypes[0])

        reads = (*itertools.starmap(view_of, enumerate(places)), dense(None, shape))
        nest = LoopNest(shape, traced(mix, *dtypes, I32), reads, reads[:1])
        kernel = kernel_of(operands, [(sizes[0], dtypes[0])], nest, aliases=((0, 0),))
        want, index = operands[0].copy(), np.arange(math.prod(shape)).reshape(shape)
        want[places[0]] = mix(*(x[at] for x, at in zip(operands, places, strict=True)), index)
        np.testing.assert_array_equal(run(kernel, *operands)[0], want)

    def test_irregular_offsets_are_given_up_after_a_few_axes(self):
        with cProfile.Profile() as profile:
            self.assertIsNone(shared_tiles.lattice(np.arange(512) ** 2, exact=False))
        # Each axis at least doubles the points, and makes a few calls for each offset.
        self.assertLessEqual(pstats.Stats(profile).total_calls, 12 * 4 * 512)

    def test_run_time_offsets_move_the_shared_tiles(self):
        table, index = numbers((4, 37, 45), I8), np.zeros(1, I32)
        dynamic = DynamicOffset(traced(lambda i: i, I32), (View(2, ()),), limit=3, stride=37 * 45)
        read, write = (
            View(0, (1, 45), dynamic_offsets=(dynamic,)),
            View(0, (37, 1), dynamic_offsets=(dynamic,)),
        )
        nest = LoopNest((45, 37), traced(jnp.negative, I8), (read,), (write,))
        kernel = kernel_of([table, table, index], [(table.size, I8)], nest, aliases=((1, 0),))
        for i in range(4):
            want = table.reshape(4, -1).copy()
            want[i] = -table[i].T.ravel()
            np.testing.assert_array_equal(
                self.staged(kernel, table, table, index + i)[0], want.flat
            )

    def test_rare_elements_and_their_neighbours_are_right(self):
        def formula(x):
            return intrinsics.rare(x > 1000, cold=jnp.sqrt(x), hot=x + 1)

        x = numbers((2, 67, 131), F32)
        x.flat[::397] = x.flat[-1] = 4096
        (got,) = self.staged(transposing(x.shape, formula, F32), x)
        np.testing.assert_array_equal(got, np.where(x > 1000, 64, x + 1).swapaxes(1, 2).ravel())

    @parameterized.parameters(65_521, 32_771)
    def test_the_last_tiles_of_an_array_beyond_or_just_within_32_bits(self, rows):
        columns = 65_537 if rows > 2**15 + 3 else (2**31 - 1) // rows
        kernel = transposing((1, rows, columns), jnp.negative, I8)
        (written,) = simulator.run_blocks(kernel, [lambda i: i % 101], [0, -2, -1])
        column, row = np.divmod(written.indices, rows)
        self.assertEqual(written.indices[-1], rows * columns - 1)
        np.testing.assert_array_equal(written.values, -((row * columns + column) % 101))

    @parameterized.parameters("a100", "h100", "b200")
    def test_aligned_rows_move_only_in_vectors_on_every_gpu(self, target):
        if toolchain.capability(target) < compat.OLDEST_CAPABILITY:
            self.skipTest("this JAX has no kernels for it")
        built = build(transposing((8, 256, 1024), jnp.negative, I8), target)
        accesses = {name for name in built.opcodes if name.startswith(("LDG.", "LDGSTS", "STG"))}
        self.assertEqual(accesses, {"LDGSTS.E.BYPASS.128", "STG.E.128"})
        self.assertEqual(built.count("LDL|STL"), 0)


if __name__ == "__main__":
    absltest.main()

"""CPU kernels on hand-made descriptions against NumPy indexing, with a guard page at each end."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise.cpu import isa, loops, plan, rule, schedule
from jax_elemwise.cpu.staging import Pattern
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.spec import Buffer, DynamicOffset, Kernel, LoopNest, View
from tests.support import cpu_kernels, harness
from tests.support.descriptions import (
    BF16,
    E4M3,
    F32,
    I8,
    I32,
    I64,
    dense,
    kernel_of,
    numbers,
    random_case,
    traced,
)


class ScheduleTest(parameterized.TestCase):
    SEEDS = range(400 if harness.FULL else 40)

    def setUp(self):
        super().setUp()
        self.enter_context(jax.enable_x64())

    def assert_gives(self, kernel, operands, *wanted):
        for wide, at_end in itertools.product((False, True), repeat=2):
            chosen = cpu_kernels.WIDE if wide else cpu_kernels.HOST
            streams = 0 if at_end else 1 if wide else 0.5
            results = cpu_kernels.run(kernel, operands, chosen, at_end=at_end, streams=streams)
            for got, want in zip(results, wanted, strict=True):
                np.testing.assert_array_equal(got, np.ravel(want))

    @parameterized.parameters(SEEDS)
    def test_random_views_match_numpy_and_touch_nothing_else(self, seed):
        kernel, operands, places, values = random_case(seed)
        want = np.zeros(kernel.results[0].size, values.dtype)
        want[places] = values
        self.assert_gives(kernel, operands, want)

    def test_the_random_views_reach_every_way_of_staging(self):
        nests = (x for i in self.SEEDS for x in schedule.nests(random_case(i)[0], cpu_kernels.HOST))
        found = {plan.pattern_of(nest, x) for nest in nests for x in nest.accesses if x.staged}
        self.assertEqual(found, set(Pattern))

    @parameterized.parameters(I8, BF16, F32)
    def test_every_short_length_stays_inside_its_buffers(self, dtype):
        negate, line = traced(jnp.negative, dtype), (View(0, (1,)),)
        for size in (*range(1, 70), 255, 257, 8191, 8193):
            x = numbers(size, dtype)
            kernel = kernel_of([x], [(size, dtype)], LoopNest((size,), negate, line, line))
            self.assert_gives(kernel, [x], -x)

    def test_a_short_program_takes_large_tiles_and_plain_stores_while_it_fits_the_cache(self):
        def mapping(function, size):
            line, buffers = (View(0, (1,)),), (Buffer(size, F32),)
            nest = LoopNest((size,), traced(function, F32), line, line)
            return Kernel("mapping", buffers, buffers, (nest,))

        def choices(kernel):
            (nest,) = schedule.nests(kernel, cpu_kernels.HOST)
            count = str(nest.loop.generate()).count("call void @llvm.prefetch")
            # Each cache line of a block's operand and of its result, or none.
            if prefetches := count > 0:
                self.assertEqual(count, 2 * -(-nest.block * F32.itemsize // 64))
            return nest.tile[0], rule.streams(kernel) > 0, prefetches

        self.assertEqual(choices(mapping(jnp.negative, 3 * 2**20)), (32768, False, False))
        self.assertEqual(choices(mapping(jnp.negative, 2**22)), (8192, True, True))
        self.assertEqual(choices(mapping(jnp.tanh, 3 * 2**20)), (8192, True, True))
        x = numbers(100_003, F32)
        self.assert_gives(mapping(jnp.negative, x.size), [x], -x)

    @parameterized.parameters(
        (1, 10, 0), (1, 16, 0.5), (1, 30, 0.5), (1, 40, 1), (2, 6, 0), (2, 8, 0.5), (2, 16, 1)
    )
    def test_results_stream_as_far_as_they_overflow_the_caches(self, arity, mebibytes, share):
        size, lines = mebibytes * 2**18, tuple(View(i, (1,)) for i in range(arity))
        formula = traced(lambda *xs: jnp.tanh(sum(xs)), *[F32] * arity)
        buffers, nest = (Buffer(size, F32),), LoopNest((size,), formula, lines, lines[:1])
        kernel = Kernel("mapping", buffers * arity, buffers, (nest,))
        (tiled,) = schedule.nests(kernel, isa.AVX512)
        wanted = rule.streams(kernel), rule.threads(kernel)
        self.assertEqual(plan.streamed_share(kernel, tiled, *wanted), share)

    def test_with_narrow_vectors_only_a_short_program_streams_half_of_its_result(self):
        for function, share in ((je.negative, 0.5), (je.tanh, 0)):
            (kernel,) = cpu_kernels.described(function, jax.ShapeDtypeStruct((2**22,), F32))
            (tiled,) = schedule.nests(kernel, isa.AVX2)
            self.assertEqual(plan.streamed_share(kernel, tiled, 0.5, 2), share)

    @parameterized.parameters((je.floor_divide, 2), (je.logaddexp, 4), (je.add, 4))
    def test_a_shallow_program_that_would_spill_is_unrolled_less(self, function, unroll):
        (kernel,) = cpu_kernels.described(function, *np.ones((2, 4096), F32))
        found = [schedule.nests(kernel, x)[0].loop.unroll for x in (isa.AVX2, isa.AVX512, isa.NEON)]
        self.assertEqual(found, [unroll, 4, 4])

    def test_bytes_beside_a_wide_number_fill_vectors_and_large_tiles(self):
        x, bound, line = numbers(100_003, I8), np.int32([-3]), View(0, (1,))

        def formula(v, c):
            return jnp.maximum(v, jnp.clip(c, -128, 127).astype(I8)) * v * v * v - v * v - v

        nest = LoopNest(x.shape, traced(formula, I8, I32), (line, View(1, (0,))), (line,))
        kernel = kernel_of([x, bound], [(x.size, I8)], nest)
        (tiled,) = schedule.nests(kernel, isa.AVX2)
        self.assertEqual((tiled.loop.lanes, tiled.tile[0]), (32, 32768))
        self.assert_gives(kernel, [x, bound], np.maximum(x, -3) * x * x * x - x * x - x)

    def test_a_misaligned_result_is_prefetched_and_not_streamed(self):
        code = cpu_kernels.generated(loops.stores_at)
        choose = code.stores_at
        plain, streamed, prefetched = loops.Stores
        self.assertEqual([choose(192, x) for x in loops.Stores], [plain, streamed, prefetched])
        self.assertEqual([choose(224, x) for x in loops.Stores], [plain, prefetched, prefetched])

    def test_pairs_of_tiles_leave_no_thread_idle(self):
        buffers, line = (Buffer(8 * 8192, F32),), (View(0, (1,)),)
        nest = LoopNest((8 * 8192,), traced(jnp.tanh, F32), line, line)
        kernel = Kernel("mapping", buffers, buffers, (nest,))
        for threads, tiles in ((4, 4), (5, 8)):
            chosen = plan.make(kernel, isa.AVX512, threads=threads, streams=0.5)
            header = plan.Header.from_buffer_copy(chosen.table)
            self.assertEqual((header.threads, header.tiles), (threads, tiles))

    @parameterized.product(
        shape=[(1, 1, 98_309), (1, 1, 131_072), (3, 2, 40_001), (5, 700, 64), (3, 41, 1031)],
        dtype=[I8, F32],
    )
    def test_pairs_of_tiles_cover_edges_tails_and_a_tile_left_over(self, shape, dtype):
        x, y, z = numbers(shape, dtype), numbers(shape[:2], dtype, 1), numbers(shape[2], dtype, 2)
        reads = dense(0, shape), View(1, (shape[1], 1, 0)), View(2, (0, 0, 1))
        formula = traced(lambda a, b, c: (a + b - c, a < b), *[dtype] * 3)
        nest = LoopNest(shape, formula, reads, (dense(0, shape), dense(1, shape)))
        kernel = kernel_of([x, y, z], [(x.size, dtype), (x.size, np.dtype(bool))], nest)
        plans = (plan.make(kernel, cpu_kernels.HOST, threads=1, streams=x) for x in (0, 0.5))
        alone, paired = (plan.Header.from_buffer_copy(x.table).tiles for x in plans)
        self.assertGreater(alone, 2)
        self.assertEqual(paired, math.ceil(alone / 2))
        self.assert_gives(kernel, [x, y, z], x + y[..., None] - z, x < y[..., None])

    @parameterized.parameters(I8, F32, I64)
    def test_a_register_serves_as_a_table_beside_values_of_any_width(self, dtype):
        entries = (7, -1, 2**31 - 1, 0, -(2**31), 5, 123_456, -77)

        def formula(index, other):
            return intrinsics.one_of_eight(index, *entries), -(other + other) - other

        index, other, lines = numbers(300, I32), numbers(300, dtype), (View(0, (1,)), View(1, (1,)))
        nest = LoopNest((300,), traced(formula, I32, dtype), lines, lines)
        kernel = kernel_of([index, other], [(300, I32), (300, dtype)], nest)
        self.assert_gives(kernel, [index, other], np.array(entries)[index % 8], other * -3)

    @parameterized.parameters((20_000, 16, None), (200, 513, 1))
    def test_rows_that_take_scratch_memory_keep_to_small_tiles(self, rows, length, buffer):
        """An index of the row is staged, and a ragged row has a tail."""
        whole, column = View(0, (length, 1)), View(buffer, (1, 0))
        nest = LoopNest((rows, length), traced(jnp.add, I32, I32), (whole, column), (whole,))
        x, y = numbers(rows * length, I32), np.arange(rows, dtype=I32)
        kernel = kernel_of([x, y], [(x.size, I32)], nest)
        for chosen in (cpu_kernels.HOST, cpu_kernels.WIDE):
            self.assertLessEqual(math.prod(schedule.nests(kernel, chosen)[0].tile), 8192)
        self.assert_gives(kernel, [x, y], x.reshape(rows, length) + y[:, None])

    @parameterized.parameters(I8, BF16, F32)
    def test_a_row_that_repeats_is_read_in_place_if_it_fills_vectors(self, dtype):
        add = traced(jnp.add, dtype, dtype)
        for nbytes in (64, 68, 124, 128, 192, 200, 384, 1020, 1024, 1028):
            n = nbytes // dtype.itemsize
            x, y = numbers(15 * n, dtype), numbers(3 * n, dtype)
            whole, repeated = View(0, (5 * n, n, 1)), View(1, (n, 0, 1))
            nest = LoopNest((3, 5, n), add, (whole, repeated), (whole,))
            kernel = kernel_of([x, y], [(x.size, dtype)], nest)
            self.assert_gives(kernel, [x, y], x.reshape(3, 5, n) + y.reshape(3, 1, n))
            if nbytes % 64 == 0:
                (tiled,) = schedule.nests(kernel, cpu_kernels.WIDE)
                self.assertFalse(any(access.staged for access in tiled.accesses), nbytes)

    @parameterized.parameters((-3, 0), (3, 2), (99, 4))
    def test_a_run_time_offset_is_clamped_and_updates_in_place(self, given, used):
        table, row, index = numbers((5, 300), F32), numbers(300, F32, 1), np.int32([given])
        dynamic = DynamicOffset(traced(lambda i: i - 1, I32), (View(2, ()),), limit=4, stride=300)
        place = View(0, (1,), dynamic_offsets=(dynamic,))
        update = LoopNest((300,), traced(jnp.add, F32, F32), (place, View(1, (1,))), (place,))
        kernel = kernel_of([table, row, index], [(table.size, F32)], update, aliases=((0, 0),))
        want = table.copy()
        want[used] += row
        self.assert_gives(kernel, [table, row, index], want)

    @parameterized.parameters((8, 64), (3, 21), (37, 216), (131, 3), (64, 2051))
    def test_summed_writes_hold_the_sum_over_the_first_axis(self, rows, width):
        x, whole = numbers((5, rows, width), BF16), View(0, (width, rows * width, 1))
        function = traced(lambda v: (-v, v.astype(F32)), BF16)
        writes = (whole, View(1, (0, width, 1)))
        nest = LoopNest((rows, 5, width), function, (whole,), writes, frozenset({1}))
        kernel = kernel_of([x], [(x.size, BF16), (5 * width, F32)], nest)
        self.assert_gives(kernel, [x], -x, x.astype(F32).sum(1))

    def test_rare_elements_and_their_neighbours_are_right_in_place(self):
        formula = traced(lambda x: intrinsics.rare(x > 1000, cold=jnp.sqrt(x), hot=x + 1), F32)
        x, line = numbers(4099, F32), (View(0, (1,)),)
        x[[0, 515, 2000, 4095, 4098]] = 4096
        nest = LoopNest(x.shape, formula, line, line)
        kernel = kernel_of([x], [(x.size, F32)], nest, aliases=((0, 0),))
        self.assert_gives(kernel, [x], np.where(x > 1000, 64, x + 1))

    @parameterized.parameters((BF16, BF16), (BF16, I8), (I8, BF16), (I8, I8), (E4M3, E4M3))
    def test_a_table_gives_the_bits_of_its_formula(self, key, result):
        def long(x):
            return jnp.sin(jnp.exp(jnp.sin(x.astype(F32))) * 9).astype(F32) * 100

        every = np.arange(256**key.itemsize, dtype=f"u{key.itemsize}").view(key)
        found, line = [], (View(0, (1,)),)
        for x in (every, np.resize(every, 5 * every.size + 3)):
            nest = LoopNest(x.shape, traced(lambda v: long(v).astype(result), key), line, line)
            kernel = kernel_of([x], [(x.size, result)], nest)
            self.assertEqual(schedule.nests(kernel, cpu_kernels.HOST)[0].looks_up, x is not every)
            found.append(cpu_kernels.run(kernel, [x])[0].view(f"u{result.itemsize}"))
        np.testing.assert_array_equal(found[1], np.resize(found[0], found[1].size))

    @parameterized.parameters(I8, BF16)
    def test_each_row_has_a_table_for_its_own_parameters(self, result):
        def long(scale, x, shift):
            return (jnp.sin(jnp.exp(jnp.sin(x * scale)) + shift) * 100).astype(result)

        formula, found = traced(long, F32, I8, F32), []
        scales, shift = np.float32([0.03, 0.5, -1.25, 0.03, 7]), np.float32([2])
        for length in (256, 5 * 256 + 3):
            x = np.tile(np.arange(length).astype(I8), (5, 1))
            whole = View(0, (length, 1))
            reads = (View(0, (1, 0)), View(1, whole.strides), View(2, (0, 0)))
            nest = LoopNest(x.shape, formula, reads, (whole,))
            kernel = kernel_of([scales, x, shift], [(x.size, result)], nest)
            self.assertEqual(schedule.nests(kernel, cpu_kernels.HOST)[0].looks_up, length > 256)
            found.append(cpu_kernels.run(kernel, [scales, x, shift])[0].reshape(x.shape))
        np.testing.assert_array_equal(found[1], found[0][:, np.arange(found[1].shape[1]) % 256])

    def test_offsets_past_2_to_the_32(self):
        """Only the pages that are touched take memory."""
        stride, start, shape = 2**31 + 5, 2**31 + 3, (3, 77)
        size, far = start + 2 * stride + 77, (View(0, (stride, 1), start),)
        source, target = (cpu_kernels.guarded(size, I8, at_end=True) for _ in range(2))
        places = start + stride * np.arange(3)[:, None] + np.arange(77)
        source[places] = x = numbers(shape, I8)
        function = traced(lambda v, i: (-v, i), I8, I64)
        nest = LoopNest(
            shape, function, (*far, View(None, (stride, 1), start)), (*far, dense(1, shape))
        )
        kernel = Kernel(
            "far", (Buffer(size, I8),), (Buffer(size, I8), Buffer(x.size, I64)), (nest,)
        )
        indices = np.zeros(shape, I64)
        cpu_kernels.run_in(kernel, [source, target, indices])
        np.testing.assert_array_equal(target[places], -x)
        np.testing.assert_array_equal(indices, places)


if __name__ == "__main__":
    absltest.main()

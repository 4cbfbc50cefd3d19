"""The kernel generator on hand-made descriptions, against NumPy indexing."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

from jax_elemwise import offline, simulator
from jax_elemwise._jax import compat
from jax_elemwise.core import primitive
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.spec import DynamicOffset, LoopNest, View
from jax_elemwise.pallas import launch
from jax_elemwise.pallas.plan import plan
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
    random_selection,
    traced,
    view_of,
)
from tests.support.gpu_kernels import build, run


class ViewTest(parameterized.TestCase):
    @parameterized.parameters(range(60 if harness.FULL else 10))
    def test_random_views_match_numpy_indexing(self, seed):
        rng = np.random.default_rng(seed)
        shape = tuple(map(int, rng.choice([1, 2, 3, 4, 6, 8, 16, 17, 40], rng.integers(1, 5))))
        dtypes = [(I8, I16, I32)[i] for i in rng.integers(0, 3, 4)]
        sizes, selections = zip(*(random_selection(rng, shape) for _ in range(3)), strict=True)
        operands = [numbers(n, d, seed) for n, d in zip(sizes, dtypes, strict=False)]

        def mix(x, y, z):
            return (x.astype(I32) + 3 * y.astype(I32) - z).astype(dtypes[3])

        reads = tuple(itertools.starmap(view_of, enumerate(selections)))
        nest = LoopNest(shape, traced(mix, *dtypes[:3]), reads, (dense(0, shape),))
        (got,) = run(kernel_of(operands, [(math.prod(shape), dtypes[3])], nest), *operands)
        want = mix(*(x[at] for x, at in zip(operands, selections, strict=True)))
        np.testing.assert_array_equal(got.reshape(shape), want)

    @parameterized.parameters(64, 37)
    def test_sections_join_their_results_and_compute_indices(self, width):
        x, shape = numbers((9, width), F32), (9, width)
        pitch = 2 * width + 8
        halves = LoopNest(
            shape,
            traced(lambda v, i: (v + 1, v * i), F32, I32),
            (dense(0, shape), View(None, (1, 0), 5)),
            (View(0, (pitch, 1)), View(0, (pitch, 1), width)),
        )
        padding = LoopNest(
            (9, 8), traced(lambda: F32.type(7)), (), (View(0, (pitch, 1), 2 * width),)
        )
        (got,) = run(kernel_of([x], [(9 * pitch, F32)], halves, padding), x)
        want = np.hstack([x + 1, x * np.arange(5, 14)[:, None], np.full((9, 8), 7)])
        np.testing.assert_array_equal(got.reshape(9, pitch), want)

    def test_interleaved_views_share_wide_accesses(self):
        x, even, odd = numbers(8192, BF16), View(0, (2,)), View(0, (2,), 1)
        swap = LoopNest((4096,), traced(lambda a, b: (b, a), BF16, BF16), (even, odd), (even, odd))
        kernel = kernel_of([x], [(x.size, BF16)], swap)
        np.testing.assert_array_equal(run(kernel, x)[0], x.reshape(-1, 2)[:, ::-1].ravel())
        accesses = {name for name in build(kernel).opcodes if name.startswith(("LDG", "STG"))}
        self.assertEqual(accesses, {"LDG.E.128", "STG.E.128"})
        with simulator.recording(sectors=True) as launches:
            simulator.run(kernel, [x])
        self.assertEqual(launches[0].sector_efficiency("result"), 1)

    def test_overlapping_views_stay_within_an_odd_buffer(self):
        x, reads = numbers(4099, BF16), (View(0, (1,), 3), View(0, (1,), 1))
        nest = LoopNest((4096,), traced(jnp.subtract, BF16, BF16), reads, (View(0, (1,)),))
        (got,) = run(kernel_of([x], [(4096, BF16)], nest), x)
        np.testing.assert_array_equal(got, x[3:] - x[1:-2])

    def test_a_run_time_offset_is_clamped_and_updates_in_place(self):
        table, row = numbers((5, 300), F32), numbers(300, F32, 1)
        dynamic = DynamicOffset(traced(lambda i: i - 1, I32), (View(2, ()),), limit=4, stride=300)
        place = View(0, (1,), dynamic_offsets=(dynamic,))
        update = LoopNest((300,), traced(jnp.add, F32, F32), (place, View(1, (1,))), (place,))
        index = np.zeros(1, I32)
        kernel = kernel_of([table, row, index], [(table.size, F32)], update, aliases=((0, 0),))
        for given, used in ((-3, 0), (3, 2), (99, 4)):
            want = table.copy()
            want[used] += row
            np.testing.assert_array_equal(run(kernel, table, row, index + given)[0], want.ravel())
        built = build(kernel)
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 0))

    @parameterized.parameters((8, 64, 1), (3, 21, 1), (37, 216, 2), (64, 21, 4), (131, 64, 8))
    def test_summed_writes_hold_the_sum_over_the_first_axis(self, rows, width, teams):
        x, shape = numbers((5, rows, width), BF16), (rows, 5, width)
        whole = View(0, (width, rows * width, 1))
        writes = (whole, View(1, (0, width, 1)))
        function = traced(lambda v: (-v, v.astype(F32)), BF16)
        nest = LoopNest(shape, function, (whole,), writes, frozenset({1}))
        kernel = kernel_of([x], [(x.size, BF16), (5 * width, F32)], nest)
        self.assertEqual(plan(kernel).parts[0].layout.teams, teams)
        negated, sums = run(kernel, x)
        np.testing.assert_array_equal(negated, -x.ravel())
        np.testing.assert_array_equal(sums, x.astype(F32).sum(1).ravel())

    def test_empty_operands_and_results_are_passed_over(self):
        x, nothing = numbers(40, F32), np.zeros(0, F32)
        negate, run_of = traced(jnp.negative, F32), lambda i: (View(i, (1,)),)
        nests = [LoopNest((n,), negate, run_of(i), run_of(i)) for i, n in enumerate((0, 40))]
        empty, got = run(kernel_of([nothing, x], [(0, F32), (40, F32)], *nests), nothing, x)
        self.assertEqual(empty.size, 0)
        np.testing.assert_array_equal(got, -x)


class ColdPathTest(absltest.TestCase):
    def kernel(self, size):
        def formula(x):
            return intrinsics.rare(x > 1000, cold=jnp.sqrt(x), hot=x + 1)

        return primitive.describe(traced(formula, F32), jax.ShapeDtypeStruct((size,), F32))

    def test_rare_elements_and_their_neighbours_are_right(self):
        x = numbers(4099, F32)
        x[[0, 515, 2000, 4095, 4098]] = 4096
        np.testing.assert_array_equal(run(self.kernel(x.size), x)[0], np.where(x > 1000, 64, x + 1))

    def test_the_main_path_leaves_the_cold_formula_out(self):
        built = build(self.kernel(2**20))
        self.assertEqual(built.hot.count("MUFU"), 0)
        self.assertGreater(built.count("MUFU"), 0)


class TableTest(parameterized.TestCase):
    @parameterized.parameters(I8, np.dtype(jnp.float8_e4m3fn))
    def test_a_long_function_of_a_byte_overwrites_its_operand(self, dtype):
        def long(x, factor):
            bits = jax.lax.bitcast_convert_type(x, I8)
            for _ in range(8):
                bits = bits * factor + (bits >> 3)
            return jax.lax.bitcast_convert_type(bits, dtype)

        x, factor, run_of = numbers(4096 + 777, I8).view(dtype), np.int8([5]), View(0, (1,))
        nest = LoopNest(x.shape, traced(long, dtype, I8), (run_of, View(1, (0,))), (run_of,))
        kernel = kernel_of([x, factor], [(x.size, dtype)], nest, aliases=((0, 0),))
        self.assertEqual(plan(kernel).parts[0].layout.table.key, 0)
        (got,) = run(kernel, x, factor)
        self.assertEqual(got.tobytes(), np.asarray(long(x, factor)).tobytes())

    @parameterized.parameters(BF16, F32, np.dtype("f8"))
    def test_entries_wider_than_a_byte(self, dtype):
        def long(x):
            value = x.astype(I32)
            for _ in range(16):
                value = value * 5 + (value >> 3)
            return (value >> 24).astype(dtype)

        x = numbers(4096 + 777, I8)
        with jax.enable_x64(True):
            kernel = primitive.describe(traced(long, I8), jax.typeof(x))
            self.assertEqual(plan(kernel).parts[0].layout.table, (0, dtype.itemsize))
            np.testing.assert_array_equal(run(kernel, x)[0], long(x))

    def test_a_boolean_is_a_key_too(self):
        def long(flag):
            value = flag.astype(I32) + 9
            for _ in range(16):
                value = value * 5 + (value >> 3)
            return value

        x = numbers(4096 + 777, I8) % 3 == 0
        kernel = primitive.describe(traced(long, x.dtype), jax.typeof(x))
        self.assertEqual(plan(kernel).parts[0].layout.table, (0, 4))
        np.testing.assert_array_equal(run(kernel, x)[0], long(x))


class PlanTest(parameterized.TestCase):
    def part(self, *operands):
        function = traced(lambda *xs: sum(xs), *(dtype for _, dtype in operands))
        kernel = primitive.describe(function, *(jax.ShapeDtypeStruct(*x) for x in operands))
        return plan(kernel).parts[0]

    @parameterized.parameters(
        ((4099, 4097), (4099, 4097), "vector", 8),
        ((16384, 1024), (1, 1024), "vector", 8),
        ((16384, 1024), (16384, 1), "repeated", 1),
        ((16, 256, 56, 56), (256, 1, 1), "repeated", 1),
        ((2, 70000, 4), (2, 1, 4), "vector", 4),
        ((60000, 333), (333,), "gather", 1),
        ((60000, 334), (334,), "gather", 2),
    )
    def test_each_operand_gets_its_widest_access(self, shape, other, kind, width):
        tile = self.part((shape, BF16), (other, BF16)).tile
        self.assertEqual([(s.kind, s.width) for s in tile.reads], [("vector", 8), (kind, width)])
        self.assertEqual(tile.writes[0].width, 8)

    @parameterized.parameters(I8, BF16, F32)
    def test_a_thread_moves_two_vectors(self, dtype):
        part = self.part(((4096, 4096), dtype))
        self.assertEqual((part.layout.unroll, part.tile.points * dtype.itemsize), (2, 16))

    def test_a_batch_axis_changes_nothing(self):
        flat = self.part(((6 * 512, 64), F32), ((64,), F32))
        batched = self.part(((6, 512, 64), F32), ((1, 1, 64), F32))
        self.assertEqual((batched.layout, batched.tile), (flat.layout, flat.tile))


class TargetTest(absltest.TestCase):
    def test_a_kernel_for_the_oldest_gpu_compiles_for_a_newer_one(self):
        operand = jax.ShapeDtypeStruct((3000,), F32)
        kernel = primitive.describe(traced(jnp.abs, F32), operand)

        def call(x):
            return launch.call(kernel, [x])

        with compat.mosaic_architecture(compat.OLDEST_CAPABILITY):
            exported = jax.export.export(jax.jit(call), platforms=["cuda"])(operand)
        self.assertIn(".target sm_100", offline.build(exported.call, operand, target="b200").ptx[0])


if __name__ == "__main__":
    absltest.main()

"""Integer ops against Python's integers: all pairs of 8-bit values, and the edges of wider ones."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import simulator
from tests.support import accuracy, harness, operands, ulps
from tests.support.records import TABLE

ROWS = [r for r in TABLE if len(r.operands) <= 2 and set(r.operands) <= set("ina")]
ROWS = [
    r for r in ROWS if jax.eval_shape(r.theirs, *[np.int8(1)] * len(r.operands)).dtype.kind != "f"
]
DIVISIONS = [r for r in ROWS if r.name.endswith(("divide", "mod", "remainder"))]
FIXED_POINT = [r for r in ROWS if r.name in ("rmulh", "round_shr_saturate")]


def edges(dtype):
    """The ends of the range, powers of two and their neighbours, and small and random values."""
    info = np.iinfo(dtype)
    centres = [0, 3, 7, 2**50, 2**53, info.bits, info.max, *(2**k for k in range(7, info.bits, 8))]
    near = {sign * c + step for c in centres for sign in (1, -1) for step in (-1, 0, 1)}
    chosen = np.array(sorted(n for n in near if info.min <= n <= info.max), dtype)
    return np.concatenate(
        [chosen, ulps.spread(dtype, 24), ulps.spread(dtype, 16, 1) >> info.bits // 2]
    )


def results(rows, x, y):
    """Each row's result. By default they share a kernel, which compiles much faster."""

    def apply(x, y):
        return [row.ours(*(x, y)[: len(row.operands)]) for row in rows]

    return apply(x, y) if harness.FULL else je.fuse(apply)(x, y)


class IntegersTest(parameterized.TestCase):
    def assert_exact(self, rows, x, y, signs=({},)):
        with np.errstate(all="ignore"):
            wanted = [row.value(*np.broadcast_arrays(x, y)[: len(row.operands)]) for row in rows]
        runs = [("xla", {}), ("cpu", {}), *((harness.KERNEL, s) for s in signs)]
        for backend, errors in runs:
            with (
                jax.enable_x64(),
                operands.backend(backend),
                simulator.approximation_errors(errors),
            ):
                found = jax.device_get(results(rows, x, y))
            for row, got, want in zip(rows, found, wanted, strict=True):
                np.testing.assert_array_equal(got, want, f"{row.id} {x.dtype} on {backend}")

    @parameterized.parameters("int8", "uint8")
    def test_all_pairs_of_8_bit_values(self, dtype):
        self.assert_exact(ROWS, *ulps.combinations(ulps.every(dtype), 2), [{"rcp": 1}, {"rcp": -1}])

    @parameterized.parameters(list(operands.INTEGERS[2:]) if harness.FULL else ["int32", "uint64"])
    def test_edges_of_wider_types(self, dtype):
        rows = ROWS if harness.FULL else DIVISIONS + FIXED_POINT
        self.assert_exact(rows, *ulps.combinations(edges(dtype), 2))

    @parameterized.parameters(["int16", "uint16"] if harness.FULL else ["int16"])
    def test_16_bit_division_by_broadcast_divisors_tolerates_the_reciprocal_error(self, dtype):
        info = np.iinfo(dtype)
        x = np.concatenate(
            [np.arange(info.min, info.min + 96), np.arange(info.max - 159, info.max + 1)]
        )
        x = ulps.every(dtype)[::7] if harness.FULL else x.astype(dtype)
        self.assert_exact(DIVISIONS, x, edges(dtype)[:, None], [{"rcp": 1}, {"rcp": -1}])

    def assert_accurate_in_float32(self, row, args, backend):
        exact = accuracy.Reference(row, np.dtype("f4"), [x.astype("f4") for x in args])
        exact.args = args
        worst = exact.worst_on(backend)
        self.assertLessEqual(worst.error, exact.bound, worst.where)

    @parameterized.product(
        name=("sinh", "add_tanh", "logaddexp", "logaddexp2", "scaled_power"),
        dtype=("int8", "uint8") if harness.FULL else ("int8",),
        backend=operands.BACKENDS,
    )
    def test_a_float_function_of_all_bytes(self, name, dtype, backend):
        row = next(row for row in TABLE if row.id == name)
        first, second = ulps.combinations(np.arange(256).astype(dtype), 2)
        factors = np.random.default_rng(0).permutation(first)
        args = [[first], [first, second], [first, factors, second]][len(row.operands) - 1]
        self.assert_accurate_in_float32(row, args, backend)

    @parameterized.product(
        name=("log10", "logit", "add_tanh", "logaddexp2", "scaled_power"),
        dtype=("int16", "uint16", "bool") if harness.FULL else ("int16",),
        backend=operands.BACKENDS,
    )
    def test_a_float_function_of_short_integers(self, name, dtype, backend):
        row = next(row for row in TABLE if row.id == name)
        values = np.int32([*range(-150, 40), 100, 1000, 10000, -(2**15), 2**15 - 1])
        first, second = ulps.combinations(values.astype(dtype), 2)
        factors = np.resize(np.int32([1, -3, 0, 2**15 - 1, -(2**15)]), first.size).astype(dtype)
        every = np.arange(2**16).astype(dtype)
        args = [[every], [first, second], [first, factors, second]][len(row.operands) - 1]
        self.assert_accurate_in_float32(row, args, backend)

    def test_division_by_zero_equals_jax(self):
        for dtype in operands.INTEGERS:
            x = edges(dtype)
            for name in ("floor_divide", "remainder", "fmod"):
                (row,) = (r for r in DIVISIONS if r.name == name)
                with jax.enable_x64(), np.errstate(all="ignore"):
                    want = getattr(jnp, name)(x, x * 0)
                    np.testing.assert_array_equal(row.value(x, x * 0), want, f"{name} {dtype}")

    def test_divmod_is_floor_divide_and_remainder(self):
        x, y = ulps.combinations(edges(np.int32), 2)
        for backend in operands.BACKENDS:
            with operands.backend(backend):
                got = je.divmod(x, y)
            np.testing.assert_array_equal(got, jnp.divmod(x, y))

    @parameterized.parameters(
        [("int32", "uint8"), ("uint32", "int16"), ("int8", "uint32"), ("int64", "int32")]
    )
    def test_round_shr_saturate_clamps_to_the_target(self, source, target):
        x, shift = edges(source), np.array([[0], [1], [5]], np.int8)
        info = np.iinfo(target)
        scaled = [
            [(abs(n) + (1 << k >> 1) >> k) * (-1) ** (n < 0) for n in x.tolist()] for k in (0, 1, 5)
        ]
        want = [[min(max(n, info.min), info.max) for n in line] for line in scaled]
        for backend in operands.BACKENDS:
            with jax.enable_x64(), operands.backend(backend):
                got = je.round_shr_saturate(x, shift, target)
            self.assertEqual((got.dtype, got.tolist()), (target, want))


if __name__ == "__main__":
    absltest.main()

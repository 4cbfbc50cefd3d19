"""The short forms of narrow types: packed lanes, and quotients and roots without a branch."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import offline, simulator
from tests.support import harness, operands, ulps

NARROW = [np.dtype(d).name for d in (*ulps.HALVES, *ulps.FLOAT8)]


def instructions(function, *dtypes):
    """Per element, on the ordinary path."""
    with je.backend("pallas"):
        built = offline.build(function, *(jax.ShapeDtypeStruct((1 << 20,), d) for d in dtypes))
    return built.hot.count() * built.compiled.out_info.dtype.itemsize / built.hot.stored_bytes


def hard_quotients(dtype):
    """Pairs of significands, with quotients that are ordinary, subnormal and near overflow."""
    if dtype.itemsize == 1:
        return ulps.combinations(ulps.every(dtype), 2)
    info = jnp.finfo(dtype)
    significands = 1 + np.arange(2**info.nmant) * float(info.eps)
    x, y = ulps.combinations(significands, 2)
    if not harness.FULL and x.size > 2**15:
        # Those closest to a tie, which the least error would move across it.
        ratio = x / y / ulps.spacing(x / y, dtype)
        x, y = (v[np.argsort(abs(ratio % 1 - 0.5))[: 2**14]] for v in (x, y))
    low, high = info.minexp, info.maxexp - 1
    gaps = range(1, info.nmant + 3) if harness.FULL else (1, info.nmant)
    exponents = [(0, 0), (high, 0), (high, high), (high, -1), (low - 3, low - 4), (0, low - 1)]
    exponents += [(low + e - gap, e) for gap in gaps for e in (0, 9, high)]
    groups = [(x * 2.0**a, y * 2.0**b) for a, b in exponents]
    groups += [ulps.combinations(ulps.special(dtype), 2)]
    groups += [[ulps.spread(dtype, 2**22 if harness.FULL else 2**14, seed) for seed in (0, 1)]]
    return [np.concatenate([v.astype(dtype) for v in side]) for side in zip(*groups, strict=True)]


class NarrowTest(parameterized.TestCase):
    def assert_rounded_once(self, function, exact, *args):
        with np.errstate(all="ignore"):
            unrounded = exact(*map(ulps.widen, args))
            want = ulps.rounded(unrounded, args[0].dtype)
        with operands.backend(harness.KERNEL):
            with simulator.recording() as launches:
                found = [np.asarray(function(*args))]
            for signs in simulator.sign_combinations(launches):
                with simulator.approximation_errors(signs):
                    found.append(np.asarray(function(*args)))
        for got in found:
            wrong = (got.view(f"u{got.itemsize}") != want.view(f"u{got.itemsize}")) & ~(
                np.isnan(got) & np.isnan(want)
            )
            if operands.flushes(harness.KERNEL):
                wrong &= ~np.any(
                    [ulps.subnormal(x, want.dtype) for x in (*args, unrounded)], axis=0
                )
            self.assertFalse(wrong.any(), [x[wrong][:4] for x in (*args, got, want)])

    @parameterized.parameters(NARROW if harness.FULL else NARROW[:3])
    def test_quotients_are_correctly_rounded(self, dtype):
        self.assert_rounded_once(je.divide, np.divide, *hard_quotients(jnp.dtype(dtype)))

    @parameterized.parameters(NARROW if harness.FULL else NARROW[3:])
    def test_every_root_and_reciprocal_is_correctly_rounded(self, dtype):
        x = ulps.every(jnp.dtype(dtype))
        self.assert_rounded_once(je.sqrt, np.sqrt, x)
        self.assert_rounded_once(je.reciprocal, np.reciprocal, x)

    @parameterized.parameters(NARROW[2:])
    def test_one_float8_overflow_leaves_its_neighbours_alone(self, dtype):
        largest = float(jnp.finfo(dtype).max)
        x = np.ones((96, 64), np.float32)
        sizes = np.resize([largest, 1.03 * largest, -1.08 * largest, np.inf, -np.nan], 96)
        x[np.arange(96), np.arange(96) % 64] = sizes
        with operands.backend(harness.KERNEL):
            got = je.astype(x, dtype)
        np.testing.assert_array_equal(ulps.widen(got), ulps.widen(x.astype(dtype)))

    def test_packed_logic_equals_numpy(self):
        def logic(a, b, c, flag):
            return a & ~b, a == b, a < c, jnp.where(a, b, c) | flag, (a | b) ^ c, a

        a, b, c = np.random.default_rng(0).random((3, 9000)) < 0.5
        with operands.backend(harness.KERNEL):
            for flag in np.array([False, True]):
                np.testing.assert_array_equal(je.fuse(logic)(a, b, c, flag), logic(a, b, c, flag))

    def test_every_nonzero_byte_is_true(self):
        x, y = ulps.combinations(ulps.every(np.int8), 2)
        with operands.backend(harness.KERNEL):
            np.testing.assert_array_equal(je.logical_xor(x, y), np.logical_xor(x, y))

    def test_bytes_are_computed_a_word_at_a_time(self):
        if harness.FULL:
            self.assertLess(instructions(je.logical_and, bool, bool), 3)
        self.assertLess(instructions(je.add, jnp.float8_e4m3fn, jnp.float8_e4m3fn), 7)


if __name__ == "__main__":
    absltest.main()

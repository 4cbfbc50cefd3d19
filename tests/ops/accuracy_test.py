"""Every op's values against exact ones, in every float type, on the kernels and on XLA.

The default run takes every unary op through all 16-bit inputs on a GPU kernel and on XLA. Of the
other cases it takes a rotation; `--full` takes them all, with more samples.
"""

import jax
import numpy as np
from absl.testing import absltest, parameterized

from tests.support import accuracy, harness, operands, ulps
from tests.support.records import TABLE

HALVES = tuple(map(np.dtype, ulps.HALVES))
WIDE = (np.dtype(np.float32), np.dtype(np.float64))
ROWS = [row for row in TABLE if row.operands.lstrip("b")[0] in "fna"]
UNARY = [row for row in ROWS if len(row.operands) == 1]
OTHERS = [row for row in ROWS if len(row.operands) > 1]


def each(rows):
    return parameterized.named_parameters((row.id, row) for row in rows)


def rotated(row, choices, salt=0):
    return choices if harness.FULL else [choices[(operands.seed(row) >> salt) % len(choices)]]


def some(rows, one_in):
    """All inexact ops and a few exact ones, which other tests compare bit for bit with JAX."""
    return [r for r in rows if harness.FULL or not r.exact or operands.seed(r) // 64 % one_in == 0]


def backends(row, one_in, salt):
    """A kernel is slower to compile, so the default run tries only some."""
    turn = operands.seed(row) >> salt
    tried = lambda i, name: harness.FULL or name == "xla" or (turn + i) % one_in == 0
    return [name for i, name in enumerate(operands.BACKENDS) if tried(i, name)]


class AccuracyTest(parameterized.TestCase):
    def check(self, row, dtypes, backends):
        for dtype in dtypes:
            if operands.accepted(row, dtype):
                exact = accuracy.reference(row, dtype, 16384 if harness.FULL else 1024)
                for backend in backends:
                    with self.subTest(f"{dtype} {backend}"), jax.enable_x64(dtype == np.float64):
                        self.assert_within_bound(exact, backend)

    def assert_within_bound(self, exact, backend, function=None):
        worst = exact.worst_on(backend, function)
        self.assertLessEqual(worst.error, exact.bound, worst.where)

    @each(UNARY)
    def test_unary_op_on_all_16_bit_inputs(self, row):
        self.check(row, HALVES, [harness.KERNEL, "xla"])
        self.check(row, rotated(row, HALVES), ["cpu"])

    @each(some(OTHERS, 2))
    def test_other_op_on_dense_and_special_16_bit_inputs(self, row):
        self.check(row, rotated(row, HALVES), backends(row, 4 if row.exact else 1, salt=2))

    @each(row for row in ROWS if harness.FULL or operands.seed(row) // 16 % 5 == 0)
    def test_float8(self, row):
        self.check(row, rotated(row, operands.FLOAT8), backends(row, 4, salt=8))

    @each(some(ROWS, 4))
    def test_float32_and_float64_across_the_exponent_range(self, row):
        self.check(row, rotated(row, WIDE, salt=1), backends(row, 6, salt=10))


if __name__ == "__main__":
    absltest.main()

"""Every op's values against exact ones, in every float type, on the kernels and on XLA.

The default run takes every unary op through all 16-bit inputs, on XLA and on one kind of kernel. Of
the other cases it takes a rotation; `--full` takes them all, with more samples.
"""

import itertools

import jax
import numpy as np
from absl.testing import absltest, parameterized

from tests.support import accuracy, harness, operands, table, ulps
from tests.support.records import TABLE

HALVES = tuple(map(np.dtype, ulps.HALVES))
WIDE = (np.dtype(np.float32), np.dtype(np.float64))
ROWS = [row for row in TABLE if row.operands.lstrip("b")[0] in "fna"]
UNARY = [row for row in ROWS if len(row.operands) == 1]
OTHERS = [row for row in ROWS if len(row.operands) > 1]


@table.shared_by_backends
def reference(row, dtype):
    return accuracy.reference(row, dtype, 16384 if harness.FULL else 1024)


def sample(row, dtypes, one_in, salt):
    """One dtype on XLA, and now and then on a kernel, which is slower to compile."""
    turn = operands.seed(row) >> salt + 2
    backends = [x for i, x in enumerate(operands.BACKENDS) if (turn + i) % one_in == 0]
    return itertools.product(table.rotated(row, dtypes, salt), [*backends, "xla"])


def sample_unary(row):
    first, second = HALVES[:: 1 if table.one_in(row, 2) else -1]
    return [(first, harness.KERNEL), (first, "xla"), (second, "cpu"), (second, "xla")]


def some(rows, one_in):
    """All inexact ops and a few exact ones, which other tests compare bit for bit with JAX."""
    return [row for row in rows if harness.FULL or not row.exact or table.one_in(row, one_in, 6)]


class AccuracyTest(parameterized.TestCase):
    def check(self, row, dtype, backend):
        exact = reference(row, dtype)
        with jax.enable_x64(dtype == np.float64):
            worst = exact.worst_on(backend)
        self.assertLessEqual(worst.error, exact.bound, worst.where)

    @table.cases(UNARY, HALVES, sample_unary)
    def test_unary_op_on_all_16_bit_inputs(self, row, dtype, backend):
        self.check(row, dtype, backend)

    @table.cases(some(OTHERS, 2), HALVES, lambda row: sample(row, HALVES, 4 if row.exact else 1, 0))
    def test_other_op_on_dense_and_special_16_bit_inputs(self, row, dtype, backend):
        self.check(row, dtype, backend)

    @table.cases(
        [row for row in ROWS if harness.FULL or table.one_in(row, 5, 4)],
        operands.FLOAT8,
        lambda row: sample(row, operands.FLOAT8, 4, 8),
    )
    def test_8_bit_inputs(self, row, dtype, backend):
        self.check(row, dtype, backend)

    @table.cases(some(ROWS, 4), WIDE, lambda row: sample(row, WIDE, 6, 10))
    def test_wide_inputs_across_the_exponent_range(self, row, dtype, backend):
        self.check(row, dtype, backend)


if __name__ == "__main__":
    absltest.main()

"""Turns rows of the op table into test cases, one for each dtype and backend.

A case's name ends in all three, as in `gelu_float32_cpu`, so `--full -k` can take any slice.
"""

import functools
import itertools

from absl.testing import parameterized

from tests.support import harness, operands


def cases(rows, dtypes, sample, backends=operands.BACKENDS):
    """With `--full`, every case that JAX accepts. Else the (dtype, backend) of `sample(row)`."""

    def pairs(row):
        return itertools.product(dtypes, backends) if harness.FULL else dict.fromkeys(sample(row))

    return parameterized.named_parameters(
        (f"{row.id}_{dtype}_{backend}", row, dtype, backend)
        for row in rows
        for dtype, backend in pairs(row)
        if operands.accepted(row, dtype)
    )


def one_in(row, count, salt=0):
    """Whether the row is in a fixed sample. Salts that are far apart give unrelated samples."""
    return (operands.seed(row) >> salt) % count == 0


def rotated(row, dtypes, salt=0):
    """A list of one of the dtypes that the row accepts, if any. Rows take them in turn."""
    start = (operands.seed(row) >> salt) % len(dtypes)
    accepted = (d for d in dtypes[start:] + dtypes[:start] if operands.accepted(row, d))
    return list(itertools.islice(accepted, 1))


# A row's cases run one after another, and share the exact values, which are slow to compute.
shared_by_backends = functools.lru_cache(maxsize=1)

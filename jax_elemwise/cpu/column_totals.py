"""The running sums down a tile's columns, in scratch memory.

Each keeps its rounding errors beside it. Without them, 32 equal terms could be 4 ULP off.
"""

import dataclasses

import numpy as np

from jax_elemwise.cpu import compensated
from jax_elemwise.cpu.builder import Value


def nbytes(dtype: np.dtype) -> int:
    """What one column takes."""
    return 2 * dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Sums:
    """At `address`, each vector of `lanes` sums is followed by the vector of their errors."""

    address: Value
    dtype: np.dtype
    lanes: int

    def clear(self, columns: Value) -> None:
        self.address.function.call("memset", self.address, 0, columns * nbytes(self.dtype))

    def add(self, terms: Value, column: Value) -> None:
        for i, x in enumerate(compensated.add(*self._load(column), terms)):
            self.address.store(x, column * 2 + i * self.lanes)

    def total(self, column: Value) -> Value:
        return compensated.total(*self._load(column))

    def _load(self, column: Value) -> tuple[Value, Value]:
        total, error = (
            self.address.load(self.dtype, self.lanes, column * 2 + i) for i in (0, self.lanes)
        )
        return total, error

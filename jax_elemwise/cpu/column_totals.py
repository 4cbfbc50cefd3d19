"""The running sums down a tile's columns, on the stack."""

import dataclasses

import numpy as np

from jax_elemwise.cpu import compensated
from jax_elemwise.cpu.builder import Function, Value


@dataclasses.dataclass(frozen=True)
class Sums:
    """If they `keep_errors`, each vector of `lanes` sums is followed by the vector of those."""

    address: Value
    dtype: np.dtype
    lanes: int
    keep_errors: bool

    @classmethod
    def zeros(
        cls, function: Function, columns: Value, dtype: np.dtype, lanes: int, keep_errors: bool
    ) -> "Sums":
        nbytes = columns * (dtype.itemsize << keep_errors)
        address = function.allocate(nbytes)
        function.call("memset", address, 0, nbytes)
        return cls(address, dtype, lanes, keep_errors)

    def add(self, terms: Value, column: Value) -> None:
        total, *error = self._load(column)
        added = compensated.add(total, error[0], terms) if error else [total + terms]
        for x, place in zip(added, self._places(column), strict=True):
            self.address.store(x, place)

    def total(self, column: Value) -> Value:
        total, *error = self._load(column)
        return compensated.total(total, error[0]) if error else total

    def _places(self, column: Value) -> list[Value]:
        return [column * 2, column * 2 + self.lanes] if self.keep_errors else [column]

    def _load(self, column: Value) -> list[Value]:
        return [self.address.load(self.dtype, self.lanes, i) for i in self._places(column)]

"""Moves a block of a row between memory and vectors."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jax_elemwise.cpu import conversions, loops
from jax_elemwise.cpu.builder import U32, Value, joined
from jax_elemwise.ir.dtypes import BF16


@dataclasses.dataclass(frozen=True)
class Block:
    """`size` elements in vectors of `lanes`. If `paired`, the even elements come before the odd
    ones, which is how bfloat16 is widened without a shuffle."""

    size: int
    lanes: int
    paired: bool = False

    @property
    def starts(self) -> range:
        return range(0, self.size, self.lanes)

    @property
    def order(self) -> list[int]:
        return sorted(range(self.size), key=lambda i: i % 2 * self.paired)

    def split(self, whole: Value) -> list[Value]:
        return [whole.shuffle(self.order[i : i + self.lanes]) for i in self.starts]

    def load(self, address: Value, dtype: np.dtype) -> list[Value]:
        if not self.paired:
            return [loops.load(address, dtype, self.lanes, i) for i in self.starts]
        if dtype != BF16:
            whole = address.load(conversions.memory_dtype(dtype), self.size)
            return [conversions.from_memory(x, dtype) for x in self.split(whole)]
        words = (address.load(U32, self.lanes, i) for i in range(0, self.size // 2, self.lanes))
        even, odd = zip(*map(conversions.split_bfloat16, words), strict=True)
        return [*even, *odd]

    def packed(self, vectors: Sequence[Value], dtype: np.dtype) -> Value:
        """As memory holds it."""
        if self.paired and dtype == BF16:
            half = len(vectors) // 2
            return joined(list(map(conversions.join_bfloat16, vectors[:half], vectors[half:])))
        whole = conversions.to_memory(joined(vectors), dtype)
        return whole.shuffle(list(map(self.order.index, range(self.size))))

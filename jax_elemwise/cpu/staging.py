"""Generates the routines that copy a strided tile to contiguous scratch memory, or back.

Each copies two nested loops. It takes the target, the source, the inner and outer counts, and the
inner and outer strides in bytes of the target and then of the source. It touches no byte of a
buffer outside the first and last element, but may write a vector past the end of a row of scratch.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from jax_elemwise.cpu.builder import CACHE_LINE, I64, Function, Module, Value
from jax_elemwise.cpu.compiler import ROUTINE
from jax_elemwise.cpu.isa import InstructionSet

# Within this many bytes, every instruction set interleaves two vectors in one instruction.
TRANSPOSED_BYTES = 16
# Beyond this many bytes a row, a call of `memcpy` costs little.
_LONGEST_WITHOUT_CALL = 1024


class Pattern(enum.Enum):
    """What is known of the inner loop."""

    CONTIGUOUS = "row by row"
    REPEATED = "by repeating an element"
    REVERSED = "in reverse"
    ALTERNATE = "from every other element"
    TRANSPOSED = "by transposing blocks"  # the source is contiguous along the outer loop
    INDICES = "as indices"  # there is no source, and its address is the value
    STRIDED = "element by element"


@dataclasses.dataclass(frozen=True)
class Copy:
    pattern: Pattern
    itemsize: int
    isa: InstructionSet

    def generate(self) -> Module:
        module = Module()
        _GENERATORS[self.pattern](_Tile(module.function(ROUTINE, 8), self))
        return module


class _Tile:
    def __init__(self, function: Function, copy: Copy) -> None:
        self.function, self.dtype = function, np.dtype(f"i{copy.itemsize}")
        self.lanes = copy.isa.vector_bytes // copy.itemsize
        self.target, self.source, self.length, self.count, *strides = function.arguments
        self.target_step, self.target_stride, self.source_step, self.source_stride = strides

    @contextmanager
    def rows(self) -> Iterator[tuple[Value, Value]]:
        with self.function.loop(0, self.count) as row:
            yield self.target + row * self.target_stride, self.source + row * self.source_stride

    def one_by_one(self, target: Value, source: Value, start: Value | int = 0) -> None:
        with self.function.loop(start, self.length) as i:
            (target + i * self.target_step).store((source + i * self.source_step).load(self.dtype))


def _contiguous(tile: _Tile) -> None:
    """A short row is two words that overlap, and the last word of a longer one overlaps too."""
    function, nbytes = tile.function, tile.length * tile.dtype.itemsize
    for size in (2, 4, 8, 16, 32):
        word = np.dtype(f"i{min(size, 8)}"), size // 8
        with function.when((nbytes >= size) & (nbytes < 2 * size)):
            with tile.rows() as (target, source):
                for offset in (0, nbytes - size):
                    (target + offset).store((source + offset).load(*word))
            function.leave()
    with function.when((nbytes >= CACHE_LINE) & (nbytes <= _LONGEST_WITHOUT_CALL)):
        with tile.rows() as (target, source), function.loop(0, nbytes, CACHE_LINE) as start:
            start = start.at_most(nbytes - CACHE_LINE)
            (target + start).store((source + start).load(I64, CACHE_LINE // 8))
        function.leave()
    with tile.rows() as (target, source):
        function.call("memcpy", target, source, nbytes)


def _strided(tile: _Tile) -> None:
    with tile.rows() as (target, source):
        tile.one_by_one(target, source)


def _repeated(tile: _Tile) -> None:
    with tile.rows() as (target, source):
        vector = source.load(tile.dtype).splat(tile.lanes)
        with tile.function.loop(0, tile.length, tile.lanes) as i:
            target.store(vector, i)


def _indices(tile: _Tile) -> None:
    def spread(x: Value) -> Value:
        return x.cast(tile.dtype).splat(tile.lanes)

    steps = tile.function.lane_numbers(tile.dtype, tile.lanes) * spread(tile.source_step)
    with tile.rows() as (target, source), tile.function.loop(0, tile.length, tile.lanes) as i:
        target.store(spread(source + i * tile.source_step) + steps, i)


def _reversed(tile: _Tile) -> None:
    lanes = tile.lanes
    whole = tile.length & -lanes
    with tile.rows() as (target, source):
        with tile.function.loop(0, whole, lanes) as i:
            vector = source.load(tile.dtype, lanes, -i - (lanes - 1))
            target.store(vector.shuffle(range(lanes)[::-1]), i)
        tile.one_by_one(target, source, whole)


def _alternate(tile: _Tile) -> None:
    lanes = tile.lanes
    whole = (tile.length - 1) & -lanes  # a load also takes the element after the last one it needs
    with tile.rows() as (target, source):
        with tile.function.loop(0, whole, lanes) as i:
            target.store(
                source.load(tile.dtype, 2 * lanes, i * 2).shuffle(range(0, 2 * lanes, 2)), i
            )
        tile.one_by_one(target, source, whole)


def _transposed(tile: _Tile) -> None:
    """The last block along each axis overlaps the one before it."""
    function, size = tile.function, tile.dtype.itemsize
    side = TRANSPOSED_BYTES // size
    small, large = function.branches((tile.length < side) | (tile.count < side))
    with small:
        _strided(tile)
    with large, function.loop(0, tile.length, side) as column:
        column = column.at_most(tile.length - side)
        sources = [tile.source + (column + k) * tile.source_step for k in range(side)]
        with function.loop(0, tile.count, side) as row:
            row = row.at_most(tile.count - side)
            block = _transposed_block([x.load(tile.dtype, side, row) for x in sources])
            for k, vector in enumerate(block):
                (tile.target + (row + k) * tile.target_stride).store(vector, column)


def _transposed_block(vectors: list[Value]) -> list[Value]:
    """Interleaving the first half of 2^k vectors with the second, k times, transposes them."""
    side, half = len(vectors), len(vectors) // 2
    picks = [lane + side * which for lane in range(side) for which in (0, 1)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(part, b) for a, b in pairs for part in (picks[:side], picks[side:])]
    return vectors


_GENERATORS: dict[Pattern, Callable[[_Tile], None]] = {
    Pattern.CONTIGUOUS: _contiguous,
    Pattern.REPEATED: _repeated,
    Pattern.REVERSED: _reversed,
    Pattern.ALTERNATE: _alternate,
    Pattern.TRANSPOSED: _transposed,
    Pattern.INDICES: _indices,
    Pattern.STRIDED: _strided,
}

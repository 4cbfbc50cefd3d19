"""Emits the address arithmetic, loads and stores that a plan chose."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jax_elemwise.ir.dtypes import BOOL
from jax_elemwise.ir.program import Program
from jax_elemwise.ir.spec import DynamicOffset, Kernel, LoopNest, View
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas import packing
from jax_elemwise.pallas.access import VECTOR_BYTES, AccessGroup, Chunk
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.convert import convert
from jax_elemwise.pallas.indices import Coordinates, Index
from jax_elemwise.pallas.intrinsics import DIALECT
from jax_elemwise.pallas.scalar import Emitter
from jax_elemwise.pallas.space import ThreadTile

Point = Index | Coordinates

_DYNAMIC_INDEX = -(2**31)  # in `getelementptr`'s list of constant indices


class Memory:
    """Loads and stores thread tiles of `nests[0]`, each given by its first point, the `corner`.

    It evaluates the dynamic offsets of all the `nests` once, when it is made.
    """

    def __init__(
        self,
        kernel: Kernel,
        nests: Sequence[LoopNest],
        operands: Sequence[Value],
        results: Sequence[Value],
        shared: Value | None,
        index_type: Any,
    ) -> None:
        self.shared = shared
        self._operands = [(p, x.dtype) for p, x in zip(operands, kernel.operands, strict=True)]
        self._results = [(p, x.dtype) for p, x in zip(results, kernel.results, strict=True)]
        self._inputs, self._outputs = nests[0].program.inputs, nests[0].program.outputs
        self._index_dtype = np.dtype(f"i{index_type.width // 8}")
        dynamic_offsets = (
            s for x in nests for view in (*x.reads, *x.writes) for s in view.dynamic_offsets
        )
        self._dynamic_offsets = {
            x: x.emit(self._read_element, self._run) for x in dict.fromkeys(dynamic_offsets)
        }

    def pointer(self, written: bool, buffer: int) -> Value:
        return (self._results if written else self._operands)[buffer][0]

    def shifted(self, base: Index, dynamic_offsets: Sequence[DynamicOffset]) -> Index:
        return sum((self._dynamic_offsets[dynamic] for dynamic in dynamic_offsets), base)

    def entry(self, key: Value) -> Value:
        """Looks a byte up in the table at the start of shared memory."""
        dtype = self._outputs[0].dtype
        return llvm.load(b.memory_type(dtype), self._entry_address(key), alignment=dtype.itemsize)

    def set_entry(self, key: Value, value: Value) -> None:
        llvm.store(value, self._entry_address(key), alignment=self._outputs[0].dtype.itemsize)

    def _entry_address(self, key: Value) -> Value:
        element = b.memory_type(self._outputs[0].dtype)
        return address(self.shared, element, Index(arith.extui(b.integer_type(32), key)))

    def _read_element(self, view: View, offsets: list[Index], dtype: np.dtype) -> Value:
        base = sum(offsets, Index(b.constant(self._index_dtype, 0)))
        return self._read(view.buffer, base, Chunk(view.offset, 1), dtype)[0]

    def _run(self, program: Program, inputs: list[Value]) -> Index:
        (start,) = Emitter(program.basic_block(DIALECT))(dict(enumerate(inputs)))
        return Index(convert(start, program.outputs[0].dtype, self._index_dtype))

    def load(self, tile: ThreadTile, corner: Point, row: Index | None) -> list[dict[int, Value]]:
        """The program's inputs at each point of a tile."""
        lanes: dict[int, list[Value]] = {}
        for group in tile.reads:
            lanes |= self._load_group(group, tile.points, corner, row)
        return [{i: values[k] for i, values in lanes.items()} for k in range(tile.points)]

    def _load_group(
        self, group: AccessGroup, points: int, corner: Point, row: Index | None
    ) -> dict[int, list[Value]]:
        fetch = functools.partial(self._load_segment, group, row=row)
        if group.segments == 1 or isinstance(corner, Coordinates):
            segments = [fetch(corner.along(group.axes))]
        elif group.axes[-1].stride == 0 and group.axes[-1].extent >= points:
            # The tile holds at most two distinct elements: those of its first and last points.
            first, last = (fetch((corner + k).along(group.axes)) for k in (0, points - 1))
            extent = group.axes[-1].extent
            inner, segments = corner % extent, []
            for k in range(0, points, points // group.segments):
                early = inner.below(extent - k)
                segments.append(
                    {i: [arith.select(early, x[0], last[i][0])] * len(x) for i, x in first.items()}
                )
        else:
            segments = [fetch(base) for base in _segment_bases(group, points, corner)]
        lanes = {i: [x for segment in segments for x in segment[i]] for i, _ in group.offsets}
        # A space of one point has no axes, and so one offset.
        return {i: values * (points // len(values)) for i, values in lanes.items()}

    def _load_segment(
        self, group: AccessGroup, base: Index, row: Index | None
    ) -> dict[int, list[Value]]:
        base = self._shifted(group, base, row)
        if group.buffer is None:
            return {
                i: [self._read(None, base, Chunk(k, 1), self._inputs[i].dtype)[0] for k in offsets]
                for i, offsets in group.offsets
            }
        elements: dict[int, Value] = {}
        for chunk in group.chunks:
            values = self._read(group.buffer, base, chunk, group=group)
            elements.update(enumerate(values, chunk.start))
        return {i: [elements[k] for k in offsets] for i, offsets in group.offsets}

    def _read(
        self,
        buffer: int | None,
        base: Index,
        chunk: Chunk,
        as_: Any = None,
        group: AccessGroup | None = None,
    ) -> list[Value]:
        if buffer is None:
            return [convert((base + chunk.start).value, self._index_dtype, np.dtype(as_))]
        pointer, dtype = self._operands[buffer]
        element, size = b.memory_type(dtype), chunk.width * dtype.itemsize
        shared = group is not None and group.shared
        at = address(self.shared if shared else pointer, element, base, chunk.start)
        # LLVM would join narrow neighbours and fill their gaps, even past the buffer's end.
        isolated = size < VECTOR_BYTES and (group is None or len(group.chunks) > 1)
        if isolated and not shared:
            at = llvm.inline_asm(at.type, [at], "mov.b64 $0, $1;", "=l,l")
        load = functools.partial(llvm.load, addr=at, alignment=size, volatile_=isolated and shared)
        if chunk.width == 1:
            values = [load(element)]
        else:
            lanes = b.bitcast(ir.VectorType.get([chunk.width], element), load(raw_type(size)))
            values = [vector.extract(lanes, [], [k]) for k in range(chunk.width)]
        return [b.compare("ne", x, 0) for x in values] if dtype == BOOL else values

    def store(
        self, tile: ThreadTile, corner: Point, row: Index | None, points: Sequence[dict[int, Value]]
    ) -> None:
        """Writes those of the program's outputs that `points` holds."""
        for group in tile.writes:
            assert group.buffer is not None
            assert group.segments == 1
            elements = {
                k: convert(point[i], self._outputs[i].dtype, self._results[group.buffer][1])
                for i, offsets in group.offsets
                for k, point in zip(offsets, points, strict=True)
                if i in point
            }
            if not elements:
                continue
            base = self._shifted(group, corner.along(group.axes), row)
            for start, width in group.chunks:
                self._write(group, base, start, [elements[start + k] for k in range(width)])

    def _write(self, group: AccessGroup, base: Index, start: int, values: list[Value]) -> None:
        pointer, dtype = self._results[group.buffer or 0]
        element, size = b.memory_type(dtype), len(values) * dtype.itemsize
        if dtype == BOOL:
            values = [arith.extui(element, x) for x in values]
        raw = values[0]
        if len(values) > 1:
            values = packing.words(values) or values
            lanes = vector.from_elements(ir.VectorType.get([len(values)], values[0].type), values)
            raw = b.bitcast(raw_type(size), lanes)
        at = address(self.shared if group.shared else pointer, element, base, start)
        llvm.store(raw, at, alignment=size)

    def _shifted(self, group: AccessGroup, base: Index, row: Index | None) -> Index:
        base = self.shifted(base, group.dynamic_offsets)
        return base if row is None else base + row * group.row_stride


def _segment_bases(group: AccessGroup, points: int, corner: Index) -> Iterator[Index]:
    """The base of each segment of a gather, with one division for each row that the tile meets."""
    *outer, (extent, stride) = group.axes
    first_row, inner = corner // extent, corner % extent
    row_base = functools.cache(lambda n: (first_row + n).along(outer) + inner * stride)
    for k in range(0, points, points // group.segments):
        rows, along = divmod(k, extent)
        wrapped = row_base(rows + 1) + -extent * stride
        base = arith.select(inner.below(extent - along), row_base(rows).value, wrapped.value)
        yield (Index(base) if along else row_base(rows)) + along * stride


def raw_type(size: int) -> Any:
    """Whole words, so that LLVM keeps an access in one piece whatever is done with its lanes."""
    return (
        ir.VectorType.get([size // 4], b.integer_type(32)) if size > 4 else b.integer_type(8 * size)
    )


def address(pointer: Value, element: Any, base: Index, start: int = 0) -> Value:
    # Two steps, so that `start` becomes the instruction's immediate offset.
    wide = b.integer_type(64)
    for offset in (b.resize(wide, base.value, signed=True), b.integer(wide, start)):
        pointer = llvm.getelementptr(
            pointer.type, pointer, [offset], [_DYNAMIC_INDEX], element, llvm.GEPNoWrapFlags.none
        )
    return pointer

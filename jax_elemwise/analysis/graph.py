"""An array-level jaxpr as a graph of flat arrays, in which a reshape is no operation at all."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from jax_elemwise.analysis import indexing, sums
from jax_elemwise.analysis.indexing import Index, Shape, Start
from jax_elemwise.ir import jaxprs
from jax_elemwise.ir.axes import Axis, broadcast_strides, coalesced, row_major
from jax_elemwise.ir.jaxprs import dtype_of, shape_of

# Nodes compare by identity, and their default `repr` would recurse through the whole graph.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    sources: tuple["Node", ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """An operand, or with no `position` the array of its own element numbers."""

    position: int | None
    dtype: np.dtype

    @property
    def is_iota(self) -> bool:
        return self.position is None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    """An array with one value throughout."""

    value: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Unsupported(Node):
    """An error only if a result depends on it."""

    reason: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mapped(Node):
    """An elementwise primitive of sources of one size. With several results, see `Picked`."""

    primitive: core.Primitive
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Picked(Node):
    position: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Moved(Node, abc.ABC):
    """Each element is an element of one of the sources."""

    @abc.abstractmethod
    def locate(self, index: Index, shape: Shape) -> tuple[Node, Index]:
        """The source that holds the element `index` at every point of `shape`, and where."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Strided(Moved):
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dynamic_offsets: tuple[tuple[Start, int], ...]

    def locate(self, index: Index, shape: Shape) -> tuple[Node, Index]:
        found = indexing.zero(shape).shifted(self.offset, self.dynamic_offsets)
        digits = indexing.digits(index, self.extents, shape)
        for digit, stride in zip(digits, self.strides, strict=True):
            found = found.plus(digit, stride)
        return self.sources[0], found


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Joined(Moved):
    """Each row holds a row of every source; source `i` ends at column `ends[i]`."""

    ends: tuple[int, ...]

    def locate(self, index: Index, shape: Shape) -> tuple[Node, Index]:
        row, column = indexing.divide(index, self.ends[-1], shape)
        i = next(i for i, end in enumerate(self.ends) if indexing.is_below(column, end, shape))
        begin = self.ends[i - 1] if i else 0
        return self.sources[i], column.shifted(-begin).plus(row, self.ends[i] - begin)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Overlaid(Moved):
    """The first source, with the second laid over it: a `pad`, or an update at a known place.

    Each of `axes` is the extent, then the overlay's first position, extent and step.
    """

    axes: tuple[tuple[int, int, int, int], ...]

    def locate(self, index: Index, shape: Shape) -> tuple[Node, Index]:
        base, overlay = self.sources
        digits = indexing.digits(index, [axis[0] for axis in self.axes], shape)
        found = indexing.zero(shape)
        for digit, (_, first, count, step) in zip(digits, self.axes, strict=True):
            end = first + (count - 1) * step + 1
            if indexing.is_below(digit, first, shape) or not indexing.is_below(digit, end, shape):
                return base, index
            position, gap = indexing.divide(digit.shifted(-first), step, shape)
            if not indexing.is_below(gap, 1, shape):
                return base, index
            found = position.plus(found, count)
        return overlay, found


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Updated(Node):
    """The first source with the second, of `size` elements, written to a run-time `window`."""

    size: int
    window: Strided


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summed(Node):
    layout: sums.Layout


def build(closed: core.ClosedJaxpr) -> list[Node]:
    """The nodes of the jaxpr's results."""
    inputs: list[Node] = [Input((), i, np.dtype(a.dtype)) for i, a in enumerate(closed.in_avals)]
    return jaxprs.interpret(closed, inputs, _equation, _constant)


def _constant(value: Any, aval: Any) -> Node:
    if math.prod(aval.shape) != 1:
        return Unsupported((), f"the constant {aval.str_short()} is not an operand")
    with np.errstate(over="ignore"):
        return Constant((), np.asarray(value).astype(aval.dtype).reshape(()))


def _equation(eqn: core.JaxprEqn, sources: list[Node]) -> Sequence[Node]:
    name, shape = eqn.primitive.name, shape_of(eqn.outvars[0]) if eqn.outvars else ()
    if jaxprs.is_elementwise(eqn):
        return _mapped(eqn, sources, shape)
    if jaxprs.is_reshape(eqn):
        return sources
    if name in ("split", "unstack"):
        return _parts(eqn, sources[0])
    if name in jaxprs.VIEWS:
        return [_view(eqn, sources, shape)]
    if name == "gather" and _has_one_index(eqn):
        return [_gathered(eqn, *sources)]
    if name == "reduce_sum" and (layout := _short_sum(eqn)):
        return [Summed(tuple(sources), layout)]
    if eqn.primitive is sums.partial_sum_p:
        return [Summed(tuple(sources), eqn.params["layout"])]
    return [Unsupported((), f"{name} is not elementwise")] * len(eqn.outvars)


def _has_one_index(eqn: core.JaxprEqn) -> bool:
    """Whether a gather is a dynamic slice, as `vmap` makes of one whose start is not mapped."""
    clamps = eqn.params["mode"].name in ("CLIP", "PROMISE_IN_BOUNDS")
    return clamps and len(shape_of(eqn.invars[1])) == 1


def _gathered(eqn: core.JaxprEqn, source: Node, index: Node) -> Node:
    own = shape_of(eqn.invars[0])
    starts: list[Node] = [Constant((), np.zeros((), np.int32))] * len(own)
    for position, axis in enumerate(eqn.params["dimension_numbers"].start_index_map):
        starts[axis] = _strided(index, (), position)
    return _window(source, own, eqn.params["slice_sizes"], starts)


def _short_sum(eqn: core.JaxprEqn) -> sums.Layout | None:
    """The layout of a sum along one axis that a single thread can walk."""
    own = shape_of(eqn.invars[0])
    axis, *others = (i for i in eqn.params["axes"] if own[i] != 1)
    if (
        others
        or not 0 < own[axis] <= sums.LONGEST_RUN
        or dtype_of(eqn.invars[0]) not in sums.DTYPES
    ):
        return None
    return sums.Layout(math.prod(own[:axis]), own[axis], math.prod(own[axis + 1 :]), own[axis])


def _mapped(eqn: core.JaxprEqn, sources: list[Node], shape: Shape) -> Sequence[Node]:
    params = dict(eqn.params)
    if eqn.primitive.name == "convert_element_type":
        params["sharding"] = None
    pairs = zip(sources, map(shape_of, eqn.invars), strict=True)
    full = [_broadcast(x, own, shape, range(len(shape) - len(own), len(shape))) for x, own in pairs]
    node = Mapped(tuple(full), eqn.primitive, params)
    if eqn.primitive.multiple_results:
        return [Picked((node,), i) for i in range(len(eqn.outvars))]
    return [node]


def _view(eqn: core.JaxprEqn, sources: list[Node], shape: Shape) -> Node:
    name, params = eqn.primitive.name, eqn.params
    if name == "empty":
        return Constant((), np.zeros((), dtype_of(eqn.outvars[0])))
    if name == "iota":
        return _iota(shape, params["dimension"], dtype_of(eqn.outvars[0]))
    source, own = sources[0], shape_of(eqn.invars[0])
    strides = row_major(own)
    match name:
        case "broadcast_in_dim":
            return _broadcast(source, own, shape, params["broadcast_dimensions"])
        case "reshape" | "transpose":
            order = params["permutation" if name == "transpose" else "dimensions"]
            return _strided(source, [(own[i], strides[i]) for i in order])
        case "rev":
            signed = [-s if i in params["dimensions"] else s for i, s in enumerate(strides)]
            last = sum((own[i] - 1) * strides[i] for i in params["dimensions"])
            return _strided(source, zip(own, signed, strict=True), last)
        case "slice":
            steps = np.multiply(params["strides"] or 1, strides)
            first = _dot(params["start_indices"], strides)
            return _strided(source, zip(shape, steps, strict=True), first)
        case "tile":
            repeats = zip(params["reps"], own, strides, strict=True)
            return _strided(source, [axis for k, n, s in repeats for axis in ((k, 0), (n, s))])
        case "concatenate" | "stack":
            outer = math.prod(shape[: params["dimension" if name == "concatenate" else "axis"]])
            widths = [math.prod(shape_of(x)) // max(outer, 1) for x in eqn.invars]
            ends = itertools.accumulate(filter(None, widths))
            return Joined(tuple(itertools.compress(sources, widths)), tuple(ends))
        case "pad":
            config = params["padding_config"]
            placed = [(low, interior + 1) for low, _, interior in config]
            return _overlaid(_broadcast(sources[1], (), shape, ()), shape, source, own, placed)
        case "dynamic_slice":
            return _window(source, own, shape, sources[1:])
    update, extents, starts = sources[1], shape_of(eqn.invars[1]), sources[2:]
    window = _window(source, own, extents, starts)
    if window.dynamic_offsets:
        return Updated((source, update), math.prod(extents), window)
    firsts = [_known(*each) for each in zip(starts, np.subtract(own, extents), strict=True)]
    return _overlaid(source, own, update, extents, [(first or 0, 1) for first in firsts])


def _dot(a: Iterable[int], b: Iterable[int]) -> int:
    return sum(int(x) * int(y) for x, y in zip(a, b, strict=True))


def _strided(
    source: Node,
    axes: Iterable[tuple[Any, Any]],
    offset: int = 0,
    dynamic_offsets: Sequence[tuple[Start, int]] = (),
) -> Strided:
    """Merges neighbouring `(extent, stride)` axes: each one left may force a finer space."""
    merged = coalesced(Axis(int(n), int(s)) for n, s in axes if n != 1)
    extents, strides = tuple(x.extent for x in merged), tuple(x.stride for x in merged)
    return Strided((source,), extents, strides, int(offset), tuple(dynamic_offsets))


def _broadcast(source: Node, own: Shape, shape: Shape, axes: Iterable[int]) -> Node:
    if math.prod(own) == math.prod(shape) or isinstance(source, Constant):
        return source
    strides = dict(zip(axes, broadcast_strides(own), strict=True))
    return _strided(source, [(n, strides.get(i, 0)) for i, n in enumerate(shape)])


@functools.cache
def _element_numbers(dtype: np.dtype) -> Input:
    """One node for all iotas, so that what is computed from equal ones is computed once."""
    return Input((), None, dtype)


def _iota(shape: Shape, axis: int, dtype: np.dtype) -> Node:
    counter = np.dtype(np.int32 if shape[axis] <= 2**31 else np.int64)
    params = {"new_dtype": dtype, "weak_type": False, "sharding": None}
    line = Mapped((_element_numbers(counter),), core.primitives.convert_element_type_p, params)
    return _broadcast(line, (shape[axis],), shape, (axis,))


def _parts(eqn: core.JaxprEqn, source: Node) -> list[Node]:
    own, axis = shape_of(eqn.invars[0]), eqn.params["axis"]
    sizes, strides = eqn.params.get("sizes", (1,) * own[axis]), row_major(own)
    firsts = itertools.accumulate(sizes, initial=0)
    return [
        _strided(source, zip((*own[:axis], n, *own[axis + 1 :]), strides, strict=True), first * s)
        for n, first, s in zip(sizes, firsts, itertools.repeat(strides[axis]), strict=False)
    ]


def _known(start: Node, limit: int) -> int | None:
    """A clamped start index, unless it is known only at run time."""
    # Under `vmap`, JAX concatenates constant starts into the index vector of a gather.
    index = indexing.zero(())
    while isinstance(start, Moved) and not index.dynamic_offsets:
        start, index = start.locate(index, ())
    if isinstance(start, Constant):
        return min(max(int(start.value), 0), int(limit))
    return None if limit else 0


def _window(source: Node, own: Shape, extents: Shape, starts: Sequence[Node]) -> Strided:
    offset, dynamic_offsets, strides = 0, [], row_major(own)
    for start, n, extent, stride in zip(starts, own, extents, strides, strict=True):
        if (first := _known(start, n - extent)) is None:
            dynamic_offsets.append((Start(start, n - extent), stride))
        else:
            offset += first * stride
    return _strided(source, zip(extents, strides, strict=True), offset, dynamic_offsets)


def _overlaid(
    base: Node, shape: Shape, overlay: Node, own: Shape, placed: Sequence[tuple[int, int]]
) -> Node:
    if not math.prod(own):
        return base
    axes: list[tuple[int, int, int, int]] = []
    for n, count, (first, step) in zip(shape, own, placed, strict=True):
        axis = (int(n), int(first), int(count), int(step) if count > 1 else 1)
        if axes and axes[-1][3] == 1 and axis == (n, 0, n, 1):
            axes[-1] = (axes[-1][0] * n, axes[-1][1] * n, axes[-1][2] * n, 1)
        else:
            axes.append(axis)
    return Overlaid((base, overlay), tuple(axes))

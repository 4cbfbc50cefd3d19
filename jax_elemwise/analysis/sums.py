"""Sums in two steps: the kernel adds short runs of terms, and XLA adds the few that remain.

The kernel then writes a thirtieth of the terms instead of all, with no atomics, so the result is
deterministic.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import mlir

# Longer runs write less, but leave too few threads to fill a GPU at the sizes of a model's layers.
_RUN = 32
LONGEST_RUN = 256
DTYPES = (jnp.float32, jnp.float64)
# A sum along the last axis adds elements this far apart, so that neighbouring threads read
# neighbouring elements and a warp's loads coalesce.
_LANES = 256

# Sums the runs of a float32 or float64 array of the layout's size. A kernel can write its result,
# but cannot compute further with it.
partial_sum_p = core.Primitive("partial_sum")


@dataclasses.dataclass(frozen=True)
class Layout:
    """An array seen as `[outer, rows, inner]`, whose rows are added in runs of `run`.

    The last run may be shorter: 100 rows in runs of 32 give sums of 32, 32, 32 and 4 rows. If
    `outer` is 1, the array may end in a `tail` of elements that fill no row, which are copied.
    """

    outer: int
    rows: int
    inner: int
    run: int
    tail: int = 0

    @property
    def size(self) -> int:
        return self.outer * self.rows * self.inner + self.tail

    @property
    def runs(self) -> int:
        return -(-self.rows // self.run)

    @property
    def partial_shape(self) -> tuple[int, int, int]:
        if self.tail:
            return 1, 1, self.runs * self.inner + self.tail
        return self.outer, self.runs, self.inner


def partial_sum(x: Array, axes: Sequence[int], layout: Layout | None = None) -> Array:
    """A smaller array of the same rank with the same sum over `axes`, which a kernel can write.

    Sums with one `layout` share a pass over their operands; it is used if it suits this sum.
    """
    if not x.size or all(x.shape[i] == 1 for i in axes):
        return x
    if layout is None or not suits(layout, x.shape, axes):
        layout = layout_for(x.shape, axes)
    axis = _axis_holding(layout, x.shape)
    assert axis is not None
    partial = partial_sum_p.bind(x, layout=layout)
    return partial.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def layout_for(shape: Sequence[int], axes: Sequence[int]) -> Layout:
    """Runs lie along the outermost long axis of `axes`.

    Within one axis every operand has a constant stride, whatever it is broadcast over.
    """
    axis = max(sorted(axes), key=lambda i: min(shape[i], _RUN))
    outer, rows, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    tail, folded = 0, _LANES >> (inner - 1).bit_length()
    if outer == 1 and folded > 1 and rows >= _RUN * _RUN * folded:
        # Short rows are taken several at a time. For [100003, 3], 64 of them make one row of 192
        # elements, and the last 35 are the tail.
        rows, inner, tail = rows // folded, inner * folded, rows % folded * inner
    elif inner == 1:
        inner = math.gcd(rows, _LANES)
        while inner > 1 and rows // inner < (8 if inner > 16 else 2):
            inner //= 2
        rows //= inner
    even = [k for k in range(_RUN // 2, 2 * _RUN + 1) if rows % k == 0]
    run = min(even, key=lambda k: abs(math.log(k / _RUN)), default=min(_RUN, rows))
    return Layout(outer, rows, inner, run, tail)


def suits(layout: Layout, shape: Sequence[int], axes: Sequence[int]) -> bool:
    return layout.size == math.prod(shape) and _axis_holding(layout, shape) in axes


def _axis_holding(layout: Layout, shape: Sequence[int]) -> int | None:
    """The axis within which the layout's rows lie."""
    for axis in range(len(shape)):
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if layout.outer % before == 0 and layout.inner % after == layout.tail % after == 0:
            return axis
    return None


def _on_xla(x: Array, *, layout: Layout) -> Array:
    outer, runs, inner = layout.outer, layout.runs, layout.inner
    whole_rows, tail = jnp.split(x.reshape(-1), [x.size - layout.tail])
    rows = whole_rows.reshape(outer, layout.rows, inner)
    padded = jnp.pad(rows, ((0, 0), (0, runs * layout.run - layout.rows), (0, 0)))
    totals = lax.reduce_sum(padded.reshape(outer, runs, layout.run, inner), (2,))
    return jnp.append(totals, tail).reshape(layout.partial_shape)


def _result_type(x: Any, *, layout: Layout) -> Any:
    if x.dtype not in DTYPES or x.size != layout.size:
        raise TypeError(f"cannot take partial sums of {x.str_short()} with {layout}")
    whole = x.sharding.update(spec=jax.P(None, None, None))
    return x.update(shape=layout.partial_shape, sharding=whole)


partial_sum_p.def_abstract_eval(_result_type)
partial_sum_p.def_impl(_on_xla)
mlir.register_lowering(partial_sum_p, mlir.lower_fun(_on_xla, multiple_results=False))

"""The shapes, dtypes and layouts of a traced function's operands and results."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jax_elemwise.ir import jaxprs
from jax_elemwise.quantization import layouts


@dataclasses.dataclass(frozen=True)
class Description:
    """An array as it is stored. Its `layout` is `None` unless `binary` or `reorder` names one."""

    shape: tuple[int, ...]
    dtype: Any
    layout: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + (f" in {self.layout}" if self.layout else "")


@dataclasses.dataclass(eq=False)
class _Array:
    """`relatives` are arrays with the same elements in the same places, and so the same layout."""

    shape: tuple[int, ...]
    layout: str | None = None
    relatives: list["_Array"] = dataclasses.field(default_factory=list)


def layouts_in(closed: core.ClosedJaxpr) -> tuple[list[str | None], list[str | None]]:
    """The layout of each operand and result: that of the nearest mark, by elementwise steps."""

    def apply(eqn: core.JaxprEqn, operands: list[_Array]) -> Sequence[_Array]:
        results = [_Array(getattr(y.aval, "shape", ()), layouts.mark_of(eqn)) for y in eqn.outvars]
        if jaxprs.is_elementwise(eqn) or eqn.primitive.name in jaxprs.IDENTITIES:
            for x in operands:
                for y in (y for y in results if len(y.shape) == len(x.shape) > 0):
                    x.relatives.append(y)
                    y.relatives.append(x)
        return results

    inputs = [_Array(aval.shape) for aval in closed.in_avals]
    outputs = jaxprs.interpret(closed, inputs, apply, lambda value, aval: _Array(()))
    return [*map(_nearest_layout, inputs)], [*map(_nearest_layout, outputs)]


def _nearest_layout(start: _Array) -> str | None:
    queue, seen = [start], {start}
    for array in queue:
        if array.layout:
            return array.layout
        queue += [x for x in array.relatives if x not in seen]
        seen.update(array.relatives)
    return None

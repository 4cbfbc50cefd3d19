"""Reductions along the last axis whose results are used again, as in a softmax.

Such a jaxpr is first cut open: each reduction's terms become one more result, and its totals one
more operand. What remains is elementwise. Its loop nests are then closed again, which is possible
if each covers whole rows and reads only their own totals.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jax_elemwise.analysis import loop_nests, sums
from jax_elemwise.ir import jaxprs, program, spec
from jax_elemwise.ir.errors import UnsupportedError
from jax_elemwise.ir.jaxprs import shape_of, variables

# A row's terms should stay in the second-level cache.
LONGEST_ROW = 1 << 18
# Shorter rows do not fill a block of vectors. Longer ones are added in runs, which threads share.
_CLOSING_ROWS = range(32, 2048)
_KINDS: dict[str, spec.Reduction] = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min"}


def reductions(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """Those that are broadcast back along their rows, and any others over rows like theirs.

    Those inside a call count too, as newer JAX gives `softmax` and `logsumexp` a derivative rule.
    """
    bodies = (jaxprs.body_of(eqn) for eqn in jaxpr.eqns if eqn.primitive.name in jaxprs.CALLS)
    inner = [eqn for body in bodies for eqn in reductions(getattr(body, "jaxpr", body))]
    candidates = [(eqn, found) for eqn in jaxpr.eqns if (found := _rows_of(eqn))]
    if not candidates:
        return inner
    reach: dict[Any, int] = {}  # the largest array that is computed elementwise from each
    for eqn in reversed(jaxpr.eqns):
        name = eqn.primitive.name
        maps = name in (*jaxprs.VIEWS, *jaxprs.CALLS) or jaxprs.is_elementwise(eqn)
        if maps or jaxprs.is_reshape(eqn):
            size = max((max(reach.get(y, 0), jaxprs.size_of(y)) for y in eqn.outvars), default=0)
            reach.update((x, max(reach.get(x, 0), size)) for x in variables(eqn.invars))
    reused = {x for eqn, x in candidates if reach.get(eqn.outvars[0], 0) >= math.prod(x)}
    shapes = {*reused, *map(_rows_of, inner)}
    return inner + [eqn for eqn, found in candidates if found in shapes]


def closing_sums(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """The jaxpr's sums, if all are along rows of one shape that a kernel adds faster as rows."""
    eqns = list(filter(jaxprs.is_sum, jaxpr.eqns))
    shape, *others = set(map(_rows_of, eqns)) or [None]
    return eqns if shape and not others and shape[1] in _CLOSING_ROWS else []


def common_shape(eqns: Sequence[core.JaxprEqn]) -> tuple[int, int] | None:
    """The number and length of the rows of these `reductions`, if there are any."""
    first, *others = set(map(_rows_of, eqns)) or [None]
    if others:
        raise UnsupportedError("it reduces rows of several lengths")
    return first


def _rows_of(eqn: core.JaxprEqn) -> tuple[int, int] | None:
    """The number and length of the rows, if it reduces floats along the last axes."""
    if eqn.primitive.name not in _KINDS or not jaxprs.size_of(eqn.invars[0]):
        return None
    shape, axes = shape_of(eqn.invars[0]), eqn.params["axes"]
    reduced = [i in axes for i, n in enumerate(shape) if n > 1]
    length = math.prod(shape[i] for i in axes)
    floats = jnp.issubdtype(jaxprs.dtype_of(eqn.invars[0]), jnp.floating)
    if floats and reduced == sorted(reduced) and 1 < length <= LONGEST_ROW:
        return math.prod(shape) // length, length
    return None


def describe(name: str, closed: core.ClosedJaxpr, shape: tuple[int, int]) -> spec.Kernel:
    """As `loop_nests.describe`, for a jaxpr whose reductions are all over rows of this `shape`."""
    count, length = shape
    eqns = [eqn for eqn in closed.eqns if _rows_of(eqn) == shape]
    made: dict[Any, core.Primitive] = {y: eqn.primitive for eqn in closed.eqns for y in eqn.outvars}
    per_row = [
        jaxprs.size_of(y) == count and not (variables([y]) and made.get(y) is sums.partial_sum_p)
        for y in closed.jaxpr.outvars
    ]

    def opened(operands: Sequence[Array], totals: Sequence[Array]) -> list[Array]:
        terms: list[Array] = []

        def apply(eqn: core.JaxprEqn, arrays: list[Any]) -> list[Array]:
            if _rows_of(eqn) != shape:
                return jaxprs.bind(eqn, arrays)
            total = totals[len(terms)]
            terms.append(lax.convert_element_type(arrays[0], total.dtype))
            return [
                lax.convert_element_type(total, arrays[0].dtype).reshape(shape_of(eqn.outvars[0]))
            ]

        results = jaxprs.interpret(closed, operands, apply, jaxprs.typed)
        spread = (
            lax.broadcast_in_dim(lax.reshape(y, (count,)), shape, (0,)) if flag else y
            for y, flag in zip(results, per_row, strict=True)
        )
        return [*spread, *terms]

    wide = ("f8" if jaxprs.dtype_of(x.invars[0]).itemsize == 8 else "f4" for x in eqns)
    with jax.enable_x64(True):
        totals = [jax.ShapeDtypeStruct((count,), dtype) for dtype in wide]
        traced = jax.make_jaxpr(opened)(closed.in_avals, totals)
    kernel = loop_nests.describe(name, traced, together=count * length)
    kinds = tuple(_KINDS[eqn.primitive.name] for eqn in eqns)
    closing = _Closing(len(closed.in_avals), per_row, kinds, length)
    results = zip(kernel.results, per_row, strict=False)
    # Rows that are sliced away leave a nest that only has terms.
    nests = tuple(nest for nest in map(closing.nest, kernel.nests) if nest.writes)
    return spec.Kernel(
        name,
        kernel.operands[: len(closed.in_avals)],
        tuple(spec.Buffer(count, x.dtype) if flag else x for x, flag in results),
        nests,
    )


@dataclasses.dataclass(frozen=True)
class _Closing:
    """Totals follow the `operand_count` operands, and terms follow the results."""

    operand_count: int
    per_row: Sequence[bool]
    kinds: tuple[spec.Reduction, ...]
    length: int

    def nest(self, opened: spec.LoopNest) -> spec.LoopNest:
        first_total, first_terms = self.operand_count, len(self.per_row)
        is_total = [x.buffer is not None and x.buffer >= first_total for x in opened.reads]
        terms = {
            x.buffer - first_terms: j
            for j, x in enumerate(opened.writes)
            if x.buffer is not None and x.buffer >= first_terms
        }
        kept = [j for j, x in enumerate(opened.writes) if (x.buffer or 0) < first_terms]
        if not (terms or any(is_total) or any(self.per_row[x.buffer or 0] for x in opened.writes)):
            return opened
        if len(terms) < len(self.kinds) or len(kept) + len(terms) < len(opened.writes):
            raise UnsupportedError("a result needs the totals of rows that it does not cover")
        for view in (view for view, flag in zip(opened.reads, is_total, strict=True) if flag):
            own = self._of_rows(opened, opened.writes[terms[(view.buffer or 0) - first_total]])
            if dataclasses.replace(own, buffer=view.buffer) != view:
                raise UnsupportedError("an element needs the total of another row")

        def compute(*scalars: Array) -> list[Array]:
            given, totals = iter(scalars), scalars[-len(terms) :]
            values = opened.program(
                *(
                    totals[(view.buffer or 0) - first_total] if flag else next(given)
                    for view, flag in zip(opened.reads, is_total, strict=True)
                )
            )
            return [values[j] for j in (*kept, *ordered)]

        ordered = [terms[k] for k in range(len(terms))]
        inputs = [x for x, flag in zip(opened.program.inputs, is_total, strict=True) if not flag]
        inputs += [opened.program.outputs[j] for j in ordered]
        with jax.enable_x64(True):
            code = program.trace(opened.program.name, compute, inputs)
        writes = (opened.writes[j] for j in kept)
        return spec.LoopNest(
            opened.shape,
            code,
            tuple(view for view, flag in zip(opened.reads, is_total, strict=True) if not flag),
            tuple(self._of_rows(opened, x) if self.per_row[x.buffer or 0] else x for x in writes),
            frozenset(kept.index(j) for j in opened.summed),
            self.kinds,
        )

    def _of_rows(self, nest: spec.LoopNest, view: spec.View) -> spec.View:
        """From a view of elements in whole rows to the view of their row numbers."""
        *outer, inner = view.strides or (0,)
        steps = [stride * (n > 1) for stride, n in zip(outer, nest.shape, strict=False)]
        whole = inner == 1 and nest.shape[-1] == self.length and not view.dynamic_offsets
        if not whole or any(n % self.length for n in (view.offset, *steps)):
            raise UnsupportedError("the rows that it reduces are cut or rearranged")
        return spec.View(
            view.buffer, (*(n // self.length for n in steps), 0), view.offset // self.length
        )

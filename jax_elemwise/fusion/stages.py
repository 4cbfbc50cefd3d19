"""Divides a jaxpr into its kernel and the little that XLA does before and after it.

Before the kernel, XLA unwraps PRNG keys and finds the device's place in the mesh. After it, XLA
finishes sums, gathers shards, places updates at run-time indices, and computes what needs those.

For `sqrt((x * x).sum(0))` with x of shape [4096, 8], the kernel squares x and adds runs of 32 rows,
and so writes [128, 8] partial sums. XLA then adds those 128 rows and takes the square root.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.analysis import aliasing, loop_nests, rows, sums
from jax_elemwise.core import primitive
from jax_elemwise.fusion import precision
from jax_elemwise.ir import jaxprs, spec
from jax_elemwise.ir.errors import UnsupportedError
from jax_elemwise.ir.jaxprs import needed, shape_of, variables

Values = dict[Any, Any]  # by variable

# The operations that XLA runs after the kernel, each with the position of the operand that the
# kernel computes for it. A scatter is what `vmap` makes of a dynamic update.
_TERMS = {"reduce_sum": 0, "psum": 0, "all_gather": 0}
_TERMS |= {"dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}


@dataclasses.dataclass(frozen=True)
class Stages:
    """A jaxpr, with the kernel that computes most of it.

    The kernel reads the variables `operands`. It writes the variables `results`, and after them
    the partial sums for the equations `summed`. `shapes` has the shape of each of these buffers.
    """

    closed: core.ClosedJaxpr
    kernel: spec.Kernel
    operands: Sequence[Any]
    results: Sequence[Any]
    summed: Sequence[core.JaxprEqn]
    shapes: Sequence[tuple[int, ...]]

    def run(self, launch: Callable[..., list[Array]], arrays: Sequence[Array]) -> list[Array]:
        jaxpr = self.closed.jaxpr
        values = dict(zip(jaxpr.invars, arrays, strict=True))
        values.update(zip(jaxpr.constvars, self.closed.consts, strict=True))
        if self.kernel.nests:
            flat = launch(*_evaluate(jaxpr, values, self.operands, _on_xla))
            written = [x.reshape(shape) for x, shape in zip(flat, self.shapes, strict=True)]
            values.update(zip(self.results, written, strict=False))
            for eqn, partial in zip(self.summed, written[len(self.results) :], strict=True):
                values[eqn.outvars[0]] = _total(eqn, partial)
        return _evaluate(jaxpr, values, jaxpr.outvars, _on_xla)


def divide(
    name: str,
    closed: core.ClosedJaxpr,
    aliases: Sequence[tuple[int, int]],
    *,
    with_rows: bool,
    needs_rows: bool,
) -> Stages:
    """The stages of a jaxpr without calls. An alias that would not be safe is left out.

    `with_rows` says that the target can reduce rows inside a kernel, and `needs_rows` that the
    user's function does so. If it does not, every sum is a closing one or comes from a derivative,
    and XLA can finish it after the kernel instead.
    """
    reducing = rows.reductions(closed.jaxpr) if with_rows else []
    if with_rows and not (reducing or aliases):
        reducing = rows.closing_sums(closed.jaxpr)
    if reducing:
        try:
            # The end of a ragged row is computed twice, so such a kernel overwrites nothing.
            return _divide_with_retries(name, closed, [], reducing)
        except UnsupportedError:
            if needs_rows:
                raise
    return _divide_with_retries(name, closed, aliases, [])


def _divide_with_retries(
    name: str,
    closed: core.ClosedJaxpr,
    aliases: Sequence[tuple[int, int]],
    reducing: Sequence[core.JaxprEqn],
) -> Stages:
    wanted, partial_sums = list(aliases), True
    while True:
        try:
            return _divide(name, closed, wanted, partial_sums, reducing)
        except _UnsafeAliasesError as error:
            wanted = [pair for pair in wanted if pair not in error.args]
        except UnsupportedError:
            if not partial_sums or not any(map(jaxprs.is_sum, closed.eqns)):
                raise
            partial_sums = False  # a run of terms may cross a concatenation, so write them all


class _UnsafeAliasesError(Exception):
    """Its arguments are pairs of positions among the jaxpr's operands and results."""


def _divide(
    name: str,
    closed: core.ClosedJaxpr,
    aliases: Sequence[tuple[int, int]],
    partial_sums: bool,
    reducing: Sequence[core.JaxprEqn],
) -> Stages:
    jaxpr = closed.jaxpr
    # A reshape shares its operand's buffer. `first` maps it to the variable that owns the buffer.
    first: Values = {}
    for eqn in filter(jaxprs.is_reshape, jaxpr.eqns):
        if source := variables(eqn.invars):
            first[eqn.outvars[0]] = first.get(source[0], source[0])
    outputs = [first.get(y, y) if isinstance(y, core.Var) else None for y in jaxpr.outvars]
    in_place = {outputs[j]: (i, j) for i, j in reversed(aliases)}

    def overwrites_its_operand(eqn: core.JaxprEqn) -> bool:
        pair = in_place.get(eqn.outvars[0]) if eqn.primitive.name in jaxprs.VIEWS else None
        return pair is not None and any(
            first.get(x, x) is jaxpr.invars[pair[0]] for x in variables(eqn.invars[:1])
        )

    # Variables are `given` before the kernel, `late` after it, or else computed by it.
    given = [*jaxpr.invars, *jaxpr.constvars]
    given += [y for eqn in jaxpr.eqns if _comes_before(eqn) for y in eqn.outvars]
    late: set[Any] = set()
    summed, handed_over = [], []
    shape = rows.common_shape(reducing)
    for eqn in needed(jaxpr, given, jaxpr.outvars):
        if not late.isdisjoint(variables(eqn.invars)):
            late.update(eqn.outvars)
        elif any(eqn is x for x in reducing):
            continue
        elif jaxprs.is_sum(eqn) and partial_sums and not (shape and _size(eqn) == shape[0]):
            late.update(eqn.outvars)
            summed.append(eqn)
        elif _comes_after(eqn) and not overwrites_its_operand(eqn):
            late.update(eqn.outvars)
            handed_over += variables([eqn.invars[_TERMS[eqn.primitive.name]]])
    # The kernel writes the outputs that are neither, and what the late equations read from it.
    known = {*given, *late, None}
    made = (first.get(y, y) for y in (*outputs, *handed_over))
    results = [y for y in dict.fromkeys(made) if y not in known]
    roots = [*results, *(eqn.invars[0] for eqn in summed)]
    read = {*variables(roots)}
    read.update(x for eqn in needed(jaxpr, given, roots) for x in variables(eqn.invars))
    overwritten = [jaxpr.invars[in_place[y][0]] for y in results if y in in_place]
    operands = [x for x in given if x in read or x in overwritten]

    def body(*arrays: Array) -> list[Array]:
        found = _evaluate(jaxpr, dict(zip(operands, arrays, strict=True)), roots, jaxprs.bind)
        return [*found[: len(results)], *_partial_sums(summed, found[len(results) :])]

    with compat.single_device():
        traced = jax.make_jaxpr(body)(*(x.aval for x in operands))  # type: ignore[attr-defined]
    # From each alias in the kernel's numbering to the same alias in the jaxpr's.
    pairs = {
        (operands.index(jaxpr.invars[in_place[y][0]]), j): in_place[y]
        for j, y in enumerate(results)
        if y in in_place
    }
    try:
        if shape:
            kernel = rows.describe(name, traced, shape)
        else:
            kernel = loop_nests.describe(name, traced, aliases=list(pairs))
    except aliasing.UnsafeAliasError as error:
        raise _UnsafeAliasesError(*(pairs[pair] for pair in error.aliases)) from None
    return Stages(closed, kernel, operands, results, summed, [y.shape for y in traced.out_avals])


def _size(eqn: core.JaxprEqn) -> int:
    return math.prod(shape_of(eqn.invars[0]))


def _comes_before(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "axis_index" or jaxprs.handles_keys(eqn)


def _comes_after(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "dynamic_update_slice":
        whole, part, *_ = map(shape_of, eqn.invars)
        starts = zip(eqn.invars[2:], whole, part, strict=True)
        return any(isinstance(start, core.Var) and n != k for start, n, k in starts)
    return eqn.primitive.name in _TERMS and not jaxprs.is_reshape(eqn)


def _partial_sums(eqns: Sequence[core.JaxprEqn], terms: Sequence[Array]) -> list[Array]:
    """Prefers the layout that suits the most sums, because sums with one layout share one pass."""
    pairs = [(x, eqn.params["axes"]) for x, eqn in zip(terms, eqns, strict=True)]
    summable = [(x.shape, axes) for x, axes in pairs if x.size and x.dtype in sums.DTYPES]
    layouts = [sums.layout_for(*each) for each in summable]
    layouts.sort(key=lambda layout: -sum(sums.suits(layout, *each) for each in summable))
    return [
        sums.partial_sum(x, axes, next(k for k in layouts if sums.suits(k, x.shape, axes)))
        if (x.shape, axes) in summable and x.dtype in sums.DTYPES
        else x
        for x, axes in pairs
    ]


def _total(eqn: core.JaxprEqn, partial: Array) -> Array:
    if partial.dtype != jnp.float32:
        return jaxprs.bind(eqn, [partial])[0]
    # The runs' own errors mostly cancel, so the total is then little more than rounded once.
    # There are few of them, so that float64 is cheap even where it is slow.
    with jax.enable_x64(True):
        return jaxprs.bind(eqn, [partial.astype(jnp.float64)])[0].astype(jnp.float32)


def _on_xla(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Array]:
    # These may widen a narrow operand, and XLA would then drop the cast that rounded it.
    if eqn.primitive.name in ("elementwise", "convert_element_type"):
        operands = [
            precision.rounding_barrier(x) if precision.is_narrow(x.dtype) else x for x in operands
        ]
    if eqn.primitive is primitive.elementwise_p:
        return primitive.inline(eqn.params["program"], *operands)
    return jaxprs.bind(eqn, operands)


def _evaluate(
    jaxpr: core.Jaxpr, values: Values, targets: Sequence[Any], apply: Callable[..., list[Array]]
) -> list[Array]:
    """The targets' values. What is computed on the way is added to `values`."""
    jaxprs.run(needed(jaxpr, values, targets), values, apply, jaxprs.typed)
    found = (jaxprs.read(values, y, jaxprs.typed) for y in targets)
    return [x if isinstance(x, Array) else jnp.asarray(x) for x in found]

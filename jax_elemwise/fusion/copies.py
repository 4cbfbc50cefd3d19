"""Finds the fused calls that repeat a value of the program around them, and decide by it.

Under `jit`, an expression that is written twice has one value. A kernel rounds differently, so
`score(x) >= t` inside one could miss a threshold `t` that was picked from `score(x)` outside it.
The pass keeps XLA's own copies equal, but cannot see into a kernel that is already built.

Such a call loses its kernel and its wider intermediates, so only two cases count: two copies are
tested against each other, or the same decision is taken on each.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.analysis import numbering
from jax_elemwise.core.primitive import op_name
from jax_elemwise.fusion import precision
from jax_elemwise.fusion.origins import Origin, as_written
from jax_elemwise.ir import jaxprs

REASON = "one of its values is computed outside it too, and the last bit decides something"

_AS_PRIMITIVES = {"astype": "convert_element_type", "clip": "clamp", "divide": "div"}
_AS_PRIMITIVES |= {"maximum": "max", "minimum": "min", "multiply": "mul", "negative": "neg"}
_AS_PRIMITIVES |= {"subtract": "sub", "where": "select_n"}
_CASTS = {"convert_element_type", "recast", "widen"}
_SORTS = {"approx_top_k", "sort", "top_k"}
# Each result has all the elements of the operand at its position.
_LAYOUTS = {*jaxprs.IDENTITIES, "broadcast_in_dim", "device_put", "optimization_barrier"}
_LAYOUTS |= {"reshape", "squeeze", "transpose"}
# The results have some elements of the first operand.
_PICKS = {"abs", "all_gather", "cummax", "cummin", "dynamic_slice", "gather", "neg", "pad", "pmax"}
_PICKS |= {"pmin", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "rev"}
_PICKS |= {"slice", "split", "tile", "unstack", *_SORTS}
# Each element of the result is one of any operand.
_MERGES = {"clamp", "concatenate", "dynamic_update_slice", "max", "min", "scatter", "scatter-max"}
_MERGES |= {"scatter-min", "select_n", "stack"}
# These are correctly rounded everywhere, but a kernel does not round 16-bit intermediates.
_EXACT = {"add", "add_any", "ceil", "floor", "mul", "rem", "round", "sign", "square", "sub"}
_COUNTING = {*_CASTS, *_LAYOUTS, "jit", "reduce_sum"}
_SCALAR = 0  # the number of every constant scalar
_MOST_SOURCES = 64  # to follow from a test, so that an unrolled running maximum takes linear time

# The fused calls around an equation, from the outermost in.
_Calls = tuple[Origin, ...]


@compat.weak_cache
def repeating(program: core.Jaxpr) -> set[Origin | None]:
    """The origins whose calls in the program must compute as the code around them does."""
    return _Walk(program).repeating


@dataclasses.dataclass(eq=False)
class _Value(numbering.Array):
    """Its `sources` are the values that its elements are picked from, unchanged.

    `exact` is a second number, in which a part of an array differs from the whole. `rounders` have
    rounded it or its operands in a way of their own, and `None` among them is XLA.
    """

    exact: Hashable = None
    rounders: frozenset[Origin | None] = frozenset()
    calls: _Calls = ()


class _Walk:
    """Numbers the values of a jaxpr and of all those in it."""

    def __init__(self, program: core.Jaxpr) -> None:
        self._numbers = numbering.Numbers({"scalar": _SCALAR})
        self._products: set[int] = set()
        self._masks: set[int] = set()
        self._masked: set[Hashable] = set()
        self._used: set[Hashable] = set()  # outside any fused call, and not just by counting
        self._tests: list[tuple[str, _Value, _Value]] = []
        self._decisions: dict[tuple[Hashable, ...], list[_Value]] = collections.defaultdict(list)
        results = self._walk(program, [self._new() for _ in program.invars], ())
        self._used.update(x.exact for x in results)
        self.repeating: set[Origin | None] = set()
        for test in self._tests:
            self._match_tested(*test)
        for (kind, decided, *_), copies in self._decisions.items():
            # Two kernels agree. If one is left to XLA after all, only a step is far off.
            matters = kind == "order" or decided in self._used
            if kind == "step" or (matters and not all(x.calls for x in copies)):
                self._match(copies, copies)

    def _match_tested(self, name: str, a: _Value, b: _Value) -> None:
        """A difference is seldom a test, so it needs the very same value on both sides."""
        left, right = (numbering.ancestors([x], _MOST_SOURCES) for x in (a, b))
        sides: dict[Hashable, tuple[list[_Value], ...]] = collections.defaultdict(lambda: ([], []))
        for x in left ^ right:
            sides[x.exact if name == "sub" else x.number][x in right].append(x)
        for each in sides.values():
            self._match(*each)

    def _match(self, *sides: Sequence[_Value]) -> None:
        distinct = ({(x.rounders, x.calls) for x in side} for side in sides)
        for (first, inner), (second, outer) in itertools.product(*distinct):
            if first != second:
                self.repeating.update(first ^ second, inner, outer)

    def _new(self) -> _Value:
        return self._one_of([])

    def _constant(self, value: Any, aval: Any) -> _Value:
        """A scalar is known only to bfloat16's precision, as an argument is not yet rounded."""
        if value is None or np.ndim(value):
            return _Value(self._numbers["array", getattr(aval, "size", None)], exact=object())
        with np.errstate(over="ignore"):
            scalar = np.asarray(value).astype(jnp.bfloat16 if _is_float(aval) else object)
        return _Value(_SCALAR, exact=("scalar", scalar.item()))

    def _walk(self, closed: Any, arguments: Sequence[_Value], calls: _Calls) -> list[_Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = {x: self._constant(None, x.aval) for x in jaxpr.constvars}
        values.update(zip(jaxpr.invars, arguments, strict=True))
        jaxprs.run(jaxpr.eqns, values, functools.partial(self._apply, calls), self._constant)
        return [jaxprs.read(values, y, self._constant) for y in jaxpr.outvars]

    def _apply(self, calls: _Calls, eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name, params = _name(eqn), eqn.params
        if not calls and name not in _COUNTING:
            self._used.update(x.exact for x in operands)
        if name == "fused":
            inner = calls if params["kind"] == "op" else (*calls, params["origin"])
            return self._walk(as_written(params["jaxpr"]), operands, inner)
        if name == "concatenate":  # a copy may have lost its empty parts
            operands = [x for x, v in zip(operands, eqn.invars) if jaxprs.size_of(v, 1)] or operands
            if len(operands) == 1:
                return operands
        if name == "cond":
            runs = [self._walk(x, operands[1:], calls) for x in params["branches"]]
            return [self._one_of(each) for each in zip(*runs, strict=True)]
        if name in ("scan", "while"):
            return self._looped(eqn, operands, calls)
        if name in (*jaxprs.CALLS, "shard_map") and _fits(body := jaxprs.body_of(eqn), eqn):
            return self._walk(body, operands, calls)
        for body in core.jaxprs_in_params(params):
            self._walk(body, [self._new() for _ in body.invars], calls)
        results = [self._result(name, eqn, i, operands, calls) for i in range(len(eqn.outvars))]
        if operands and results and _is_float(eqn.invars[0].aval):
            self._note_decision(name, eqn, operands, results[0], calls)
        return results

    def _one_of(self, values: Sequence[_Value], key: Hashable = None) -> _Value:
        """Without a `key`, it is the copy of no other value."""
        self._used.update(x.exact for x in values)
        rounders = frozenset().union(*(x.rounders for x in values))
        return _Value(self._numbers[key or object()], [*values], object(), rounders)

    def _looped(self, eqn: core.JaxprEqn, operands: list[_Value], calls: _Calls) -> list[_Value]:
        params = eqn.params
        body = params.get("body_jaxpr") or params["jaxpr"]
        given = [x.aval for x in eqn.invars][params.get("cond_nconsts", 0) :]
        arguments = operands[len(operands) - len(given) :]
        # What a `scan` slices or stacks has one more axis outside its body.
        end = len(given) - _count_stacked(given, body.in_avals)
        count = len(eqn.outvars) - _count_stacked([y.aval for y in eqn.outvars], body.out_avals)
        loop = self._numbers[*map(_name, body.eqns), *(x.number for x in operands)]
        carries = [self._one_of([x], (loop, i)) for i, x in enumerate(arguments[end - count : end])]
        arguments[end - count : end] = carries
        arguments[end:] = [dataclasses.replace(x, exact=object()) for x in arguments[end:]]
        results = self._walk(body, arguments, calls)
        for carry, result in zip(carries, results):
            carry.sources.append(result)
        if "cond_jaxpr" in params:
            self._walk(params["cond_jaxpr"], [*operands[: params["cond_nconsts"]], *carries], calls)
        last = zip(carries, results)
        return [*(self._one_of(x, (loop, i, "last")) for i, x in enumerate(last)), *results[count:]]

    def _result(
        self, name: str, eqn: core.JaxprEqn, i: int, operands: list[_Value], calls: _Calls
    ) -> _Value:
        aval: Any = eqn.outvars[i].aval
        if name in _LAYOUTS and i < len(operands):
            return operands[i]
        to_float = name in _CASTS and _is_float(aval)
        if to_float and (operands[0].number == _SCALAR or _is_float(eqn.invars[0].aval)):
            return operands[0]
        # In a call, the indices of a scatter and of its derivative's gather have become a constant.
        if name.startswith("scatter") or (name == "gather" and not _is_float(aval)):
            operands = operands[::2]
        details = name, i, _details(eqn)
        exact: Hashable = self._numbers[details, *_ordered(name, [x.exact for x in operands])]
        if name in _CASTS and not _is_float(eqn.invars[0].aval):
            exact = operands[0].exact
        if _is_float(aval) and (whole := self._picked_from(name, operands)):
            if name in ("mul", "select_n"):
                self._masked.add(exact)
            return dataclasses.replace(whole, sources=[whole], exact=exact)
        numbers = [x.number for x in operands]
        if set(numbers) == {_SCALAR} and eqn.primitive.name in jaxprs.ELEMENTWISE:
            return _Value(_SCALAR, exact=exact)
        result = _Value(self._numbers[details, *_ordered(name, numbers)], exact=exact, calls=calls)
        if to_float and getattr(eqn.invars[0].aval, "dtype", None) == np.bool_:
            self._masks.add(result.number)
        if not _is_float(aval) or jaxprs.size_of(eqn.outvars[i]) == 1:
            return result
        if name in _MERGES:
            result.sources += operands
        if name in _MERGES or name == "reduce_sum" or eqn.primitive.name in jaxprs.ELEMENTWISE:
            result.rounders = result.rounders.union(*(x.rounders for x in operands))
        if name in ("mul", "square"):
            self._products.add(result.number)
        contracts = name in ("add", "add_any", "sub") and not self._products.isdisjoint(numbers)
        inexact = contracts or name not in _EXACT or precision.is_narrow(aval.dtype)
        if inexact and name not in (*_MERGES, *_CASTS, *jaxprs.VIEWS):
            result.rounders |= {calls[0] if calls else None}
        return result

    def _picked_from(self, name: str, operands: list[_Value]) -> _Value | None:
        """The one operand that the result has elements of, beside constants."""
        if name in _PICKS or (name == "reduce_sum" and operands[0].exact in self._masked):
            return operands[0]  # a masked sum may be that of a single element
        kept = []
        if name == "select_n":
            kept = [x for x in operands[1:] if x.number != _SCALAR]
        if name == "mul":
            kept = [x for x in operands if x.number not in self._masks]
        return kept[0] if len(kept) == 1 else None

    def _note_decision(
        self, name: str, eqn: core.JaxprEqn, operands: list[_Value], result: _Value, calls: _Calls
    ) -> None:
        """Keeps it if its result can jump when the last bit of an operand changes."""
        is_test = eqn.primitive.name in jaxprs.ELEMENTWISE and not _is_float(eqn.outvars[0].aval)
        if len(operands) == 2 and (is_test or (name == "sub" and calls)):
            self._tests.append((name, operands[0], operands[1]))
        if name == "rem" or numbering.has_jumps(name) or (is_test and name in _CASTS):
            keys: list[tuple[Hashable, ...]] = [("step", operands[0].exact)]
        elif name in ("argmax", "argmin", *_SORTS):
            keys = [("order", operands[0].exact)]
        elif is_test and len({x.exact for x in operands}) == 2:
            keys = [("test", result.exact, side) for side in range(2)]
        else:
            return
        for key, x in zip(keys, operands):
            self._decisions[key].append(x)


def _name(eqn: core.JaxprEqn) -> str:
    """That of its primitive, or of our op if JAX has no such primitive."""
    name = op_name(eqn)
    return _AS_PRIMITIVES.get(name, name)


def _details(eqn: core.JaxprEqn) -> Hashable:
    """What tells it from another use of its primitive on the same operands."""
    if eqn.primitive.name in jaxprs.ELEMENTWISE:
        return eqn.params.get("y")
    return tuple((key, x) for key, x in eqn.params.items() if isinstance(x, int | tuple))


def _ordered(name: str, numbers: Sequence[Hashable]) -> Sequence[Hashable]:
    return [frozenset(numbers)] if name in ("add", "mul") else numbers


def _fits(body: Any, call: core.JaxprEqn) -> bool:
    jaxpr = getattr(body, "jaxpr", body)
    return (len(jaxpr.invars), len(jaxpr.outvars)) == (len(call.invars), len(call.outvars))


def _count_stacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    pairs = zip(outside, inside, strict=True)
    return sum(getattr(x, "ndim", 0) != getattr(y, "ndim", 0) for x, y in pairs)


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and bool(jax.dtypes.issubdtype(aval.dtype, jnp.floating))

"""Scalar primitives that give formulas what `lax` lacks: GPU instructions and cold paths.

They live only inside scalar programs. Each has a meaning in a kernel and a portable one for XLA.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jax_elemwise._jax import compat
from jax_elemwise.ir.tags import apart

native_p = core.Primitive("native")
recast_p = core.Primitive("recast")
routed_p = core.Primitive("routed")
rare_p = core.Primitive("rare")


@dataclasses.dataclass(frozen=True)
class Native:
    """A PTX instruction, or a libdevice function if `name` starts with `__nv_`.

    `portable` computes the same on arrays for XLA, and supplies the derivative. Operands have 16,
    32 or 64 bits; Python scalars take the dtype of the first array. The result has `dtype`, by
    default the operands'.
    """

    name: str
    portable: Callable[..., Array] = dataclasses.field(repr=False)
    dtype: DTypeLike | None = None

    def __call__(self, *operands: ArrayLike) -> Array:
        like = next(x.dtype for x in operands if isinstance(x, Array))
        arrays = [x if isinstance(x, Array) else np.asarray(x, like) for x in operands]
        return native_p.bind(*arrays, native=self)


# Each flushes subnormal operands and results to zero. PTX bounds the error at 2 ULP for exp2,
# 1 ULP for the reciprocal, and 2^-22 for log2 (absolute in (0.5, 2), relative elsewhere).
approx_exp2 = Native("ex2.approx.ftz.f32", lambda x: lax.exp(apart(x * math.log(2))))
approx_log2 = Native("lg2.approx.ftz.f32", lambda x: lax.log(apart(x)) * (1 / math.log(2)))
approx_reciprocal = Native("rcp.approx.ftz.f32", lambda x: 1 / apart(x))
approx_sqrt = Native("sqrt.approx.ftz.f32", lambda x: lax.sqrt(apart(x)))
approx_rsqrt = Native("rsqrt.approx.ftz.f32", lambda x: lax.rsqrt(apart(x)))
approx_tanh = Native("tanh.approx.f32", lambda x: lax.tanh(apart(x)))  # within 2^-11

# Without `.ftz`, three more instructions scale a subnormal operand or result into range.
full_range_exp2 = Native("ex2.approx.f32", approx_exp2.portable)
full_range_log2 = Native("lg2.approx.f32", approx_log2.portable)
full_range_rsqrt = Native("rsqrt.approx.f32", approx_rsqrt.portable)

_MULTIPLY_ADD = {size: Native(f"fma.rn.f{8 * size}", lambda a, b, c: a * b + c) for size in (4, 8)}


def mad(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """`a * b + c` in float32 or float64: one rounding in a kernel, one or two on XLA."""
    size = next(x.dtype.itemsize for x in (a, b, c) if isinstance(x, Array))
    return _MULTIPLY_ADD[size](a, b, c)


def recast(x: Array, dtype: DTypeLike) -> Array:
    """Enters or leaves a working precision. Unlike a cast, fusion may skip its rounding."""
    return x if x.dtype == dtype else recast_p.bind(x, dtype=np.dtype(dtype))


def routed(*, kernel: Array, xla: Array) -> Array:
    """One value by two formulas. Only the route's own is compiled; `xla` gives the derivative."""
    return routed_p.bind(kernel, xla)


def rare(condition: Array, *, cold: Array, hot: Array) -> Array:
    """`where(condition, cold, hot)`, for a condition that ordinary inputs never meet.

    A kernel leaves `cold` out of its main path. A thread that meets the condition redoes its
    elements one by one, with both values. XLA always computes both. `cold` gives the derivative.
    """
    return rare_p.bind(condition, cold, hot)


def _scalar(dtype: DTypeLike) -> Any:
    return jax.core.ShapedArray((), np.dtype(dtype))


def _agreeing(*avals: Any) -> Any:
    *_, first, second = avals
    if first.dtype != second.dtype:
        raise TypeError(f"both formulas must have one dtype, got {first.dtype} and {second.dtype}")
    return _scalar(first.dtype)


def _native_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, native: Native) -> Any:
    result = native(*primals)

    def term(i: int) -> Array:
        def along(x: Array) -> Array:
            return native.portable(*map(jnp.asarray, (*primals[:i], x, *primals[i + 1 :])))

        return jax.jvp(along, (primals[i],), (tangents[i],))[1]

    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    terms = [term(i) for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]
    return result, functools.reduce(operator.add, terms)


def _second_operand_jvp(primitive: core.Primitive, primals: Any, tangents: Any) -> Any:
    return primitive.bind(*primals), tangents[1]


native_p.def_abstract_eval(lambda x, *_, native: _scalar(native.dtype or x.dtype))
ad.primitive_jvps[native_p] = _native_jvp

recast_p.def_abstract_eval(lambda x, *, dtype: _scalar(dtype))
ad.deflinear2(recast_p, lambda t, x, *, dtype: [recast(t, x.aval.dtype)])

for _primitive in (routed_p, rare_p):
    _primitive.def_abstract_eval(_agreeing)
    ad.primitive_jvps[_primitive] = functools.partial(_second_operand_jvp, _primitive)

# What each computes on arrays, for XLA. `routed` is resolved before this, when a program is listed.
PORTABLE: dict[core.Primitive, Callable[..., Array]] = {
    native_p: lambda *xs, native: native.portable(*xs),
    recast_p: lambda x, *, dtype: compat.convert(x, dtype),
    rare_p: lax.select,
}

"""Scalar primitives that give formulas what `lax` lacks: intrinsics, recasts and cold paths.

They live only inside scalar programs. An intrinsic is a meaning with an error bound. Each target
has a table that implements them.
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
from jax_elemwise.ir import casts
from jax_elemwise.ir.dtypes import signed

intrinsic_p = core.Primitive("intrinsic")
recast_p = core.Primitive("recast")
rare_p = core.Primitive("rare")


@dataclasses.dataclass(frozen=True, eq=False)
class Intrinsic:
    """One of the operations below. Python scalars take the dtype of the first array.

    `portable` computes the same on arrays for XLA, and supplies the derivative. Without it there
    is no equivalent in HLO, so a formula must choose the intrinsic by a feature. `error` bounds
    the relative error of every implementation, and is 0 if the result is exact or correctly
    rounded. `result` gives the result's dtype from the first operand's.
    """

    name: str
    portable: Callable[..., Array] | None = dataclasses.field(default=None, repr=False)
    error: float = dataclasses.field(default=0.0, repr=False)
    result: Callable[[np.dtype], DTypeLike] = dataclasses.field(default=np.dtype, repr=False)

    def __call__(self, *operands: ArrayLike) -> Array:
        like = next(x.dtype for x in operands if isinstance(x, Array))
        arrays = [x if isinstance(x, Array) else np.asarray(x, like) for x in operands]
        return intrinsic_p.bind(*arrays, intrinsic=self)


ALL: dict[str, Intrinsic] = {}


def _define(name: str, *args: Any, **kwargs: Any) -> Intrinsic:
    return ALL.setdefault(name, Intrinsic(name, *args, **kwargs))


def _exp2(x: Array) -> Array:
    return lax.exp(x * math.log(2))


def _log2(x: Array) -> Array:
    return lax.log(x) * (1 / math.log(2))


def _of_flushed(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`function`, with a subnormal operand taken for a zero of its sign."""
    return lambda x: function(jnp.where(abs(x) < 2.0**-126, _copysign(x, jnp.zeros_like(x)), x))


def _copysign(source: Array, x: Array) -> Array:
    limits = jnp.iinfo(signed(x.dtype))
    sign, size = (lax.bitcast_convert_type(v, signed(x.dtype)) for v in (source, x))
    return lax.bitcast_convert_type(size & limits.max | sign & limits.min, x.dtype)


def portable_high_product(a: Array, b: Array) -> Array:
    """Schoolbook multiplication of half words. Arithmetic shifts carry the signs."""
    half = 4 * a.dtype.itemsize
    mask = np.asarray((1 << half) - 1, a.dtype)
    (a_high, a_low), (b_high, b_low) = ((x >> half, x & mask) for x in (a, b))
    first = a_high * b_low + ((a_low * b_low >> half) & mask)
    second = a_low * b_high + (first & mask)
    return a_high * b_high + (first >> half) + (second >> half)


# Approximations of float32, which may flush subnormal operands and results to zero. The error of
# the logarithm is absolute in (0.5, 2), and that of the sine and cosine is absolute in [-π, π].
approx_exp2 = _define("approx_exp2", _exp2, 2.0**-22)
approx_log2 = _define("approx_log2", _log2, 2.0**-22)
approx_reciprocal = _define("approx_reciprocal", lambda x: 1 / x, 2.0**-23)  # float64: 2^-19
approx_sqrt = _define("approx_sqrt", lax.sqrt, 2.0**-23)
approx_rsqrt = _define("approx_rsqrt", lax.rsqrt, 2.0**-22.9)
approx_tanh = _define("approx_tanh", lax.tanh, 2.0**-11)
approx_sin = _define("approx_sin", lax.sin, 2.0**-20.5)
approx_cos = _define("approx_cos", lax.cos, 2.0**-20.5)
# These keep subnormals where the route does. On a GPU that takes three more instructions.
full_range_exp2 = _define("full_range_exp2", _exp2, approx_exp2.error)
full_range_log2 = _define("full_range_log2", _log2, approx_log2.error)
full_range_sqrt = _define("full_range_sqrt", lax.sqrt, approx_sqrt.error)
full_range_rsqrt = _define("full_range_rsqrt", lax.rsqrt, approx_rsqrt.error)
# These always take a subnormal operand for zero.
flushing_sqrt = _define("flushing_sqrt", _of_flushed(lax.sqrt), approx_sqrt.error)
flushing_rsqrt = _define("flushing_rsqrt", _of_flushed(lax.rsqrt), approx_rsqrt.error)

# For float32 and float64. `mad` is `a * b + c`, rounded once with `Feature.FMA` and else twice.
mad = _define("mad", lambda a, b, c: a * b + c)
log2 = _define("log2", jnp.log2, 2.0**-23)
with_sign_of = _define("with_sign_of", _copysign)  # the first operand gives the sign
truncate = _define("truncate", jnp.trunc)
# To the signed integer of the same width, which must hold the result.
truncate_to_integer = _define(
    "truncate_to_integer", lambda x: x.astype(signed(x.dtype)), result=signed
)
# Returns its operand, and keeps the code generator from optimising across it.
barrier = _define("barrier", lambda x: x)
# The upper half of the double-width product of 32-bit or 64-bit integers.
high_product = _define("high_product", portable_high_product)
# With `Feature.VECTOR_MATH`: the one of eight int32 constants that an index's last three bits name.
one_of_eight = _define("one_of_eight", lambda index, *table: lax.select_n(index & 7, *table))

# With `Feature.DIRECTED_ROUNDING`. The roots are keyed by the mode, and by whether they flush.
mad_down, mad_up = _define("mad_down"), _define("mad_up")
ROUNDED_SQRT = {
    (mode, flush): _define(f"sqrt_{mode}{'_flushing' * flush}")
    for mode in ("rn", "rz", "rm", "rp")
    for flush in (False, True)
}
# With `Feature.SPECIAL_FUNCTION_UNIT`: a float32 `mad` limited to [0, 1], where NaN becomes 0.
saturated_mad = _define("saturated_mad")
# With `Feature.SPECIAL_FUNCTION_UNIT`: two float32 values as saturated float8 codes in a uint16.
SATURATED_PAIR = {
    np.dtype(dtype): _define(f"saturated_{name}_pair", result=lambda _: np.uint16)
    for name, dtype in (("e4m3", jnp.float8_e4m3fn), ("e5m2", jnp.float8_e5m2))
}
# With `Feature.VECTOR_MATH` and `Feature.STRICT`: the C library's float64 function. It runs one
# element at a time, so it is for cold paths.
LIBM = {name: _define(f"libm_{name}", error=2.0**-52) for name in ("sin", "cos", "tan", "fmod")}


def recast(x: Array, dtype: DTypeLike) -> Array:
    """Enters or leaves a working precision. Unlike a cast, fusion may skip its rounding."""
    return x if x.dtype == dtype else recast_p.bind(x, dtype=np.dtype(dtype))


def rare(condition: Array, *, cold: Array, hot: Array) -> Array:
    """`where(condition, cold, hot)`, for a condition that ordinary inputs never meet.

    A kernel leaves `cold` out of its main path, and computes it only for a GPU thread or a vector
    that meets the condition. XLA always computes both. `cold` gives the derivative.
    """
    return rare_p.bind(condition, cold, hot)


def _scalar(dtype: DTypeLike) -> Any:
    return jax.core.ShapedArray((), np.dtype(dtype))


def _rare_type(_: Any, cold: Any, hot: Any) -> Any:
    if cold.dtype != hot.dtype:
        raise TypeError(f"both paths must have one dtype, got {cold.dtype} and {hot.dtype}")
    return _scalar(hot.dtype)


def _intrinsic_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, intrinsic: Intrinsic
) -> Any:
    result, portable = intrinsic(*primals), intrinsic.portable
    if portable is None or not jnp.issubdtype(result.dtype, jnp.floating):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())

    def term(i: int) -> Array:
        def along(x: Array) -> Array:
            return portable(*map(jnp.asarray, (*primals[:i], x, *primals[i + 1 :])))

        return jax.jvp(along, (primals[i],), (tangents[i],))[1]

    terms = [term(i) for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]
    return result, functools.reduce(operator.add, terms)


def _portable(*operands: Array, intrinsic: Intrinsic) -> Array:
    if intrinsic.portable is None:
        raise TypeError(f"HLO has no equivalent of {intrinsic.name}; choose it by a feature")
    return intrinsic.portable(*operands)


intrinsic_p.def_abstract_eval(lambda x, *_, intrinsic: _scalar(intrinsic.result(x.dtype)))
ad.primitive_jvps[intrinsic_p] = _intrinsic_jvp

recast_p.def_abstract_eval(lambda x, *, dtype: _scalar(dtype))
ad.deflinear2(recast_p, lambda t, x, *, dtype: [recast(t, x.aval.dtype)])

rare_p.def_abstract_eval(_rare_type)
ad.primitive_jvps[rare_p] = lambda primals, tangents: (rare_p.bind(*primals), tangents[1])

# What each computes on arrays, for XLA.
PORTABLE: dict[core.Primitive, Callable[..., Array]] = {
    intrinsic_p: _portable,
    recast_p: lambda x, *, dtype: compat.convert(x, dtype),
    rare_p: lax.select,
    core.primitives.convert_element_type_p: casts.convert,
}

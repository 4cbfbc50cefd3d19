"""The activations of `jax.nn`, and a few that it lacks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_elemwise._jax import compat
from jax_elemwise._jax.compat import original_nn
from jax_elemwise.formulas import (
    algebraic,
    exponential_units,
    hyperbolic,
    log_differences,
    logistic,
    ordering,
)
from jax_elemwise.formulas import gelu as gelu_forms
from jax_elemwise.formulas.derivatives import Formula, with_tangents
from jax_elemwise.formulas.precision import is_float, widen
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ops.define import (
    as_array,
    elementwise,
    floating,
    for_every_real,
    is_literal,
    op,
    real_operand,
    with_options,
)


def _with_parameter(
    name: str, formula: Formula, x: ArrayLike, parameter: ArrayLike, like: Formula
) -> Array:
    """As `floating`. A default becomes a constant of the formula instead of an operand."""
    if not is_literal(parameter):
        return floating(name, formula, x, parameter, like=like)

    def fixed(x: Array, dtype: np.dtype) -> Array:
        return formula(x, jnp.full_like(x, parameter), dtype=dtype)

    return floating(name, fixed, x, like=lambda x: like(x, parameter))


@op()
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. The gradient at 0 is 0.

    >>> je.relu(jnp.array([-2.0, 0.0, 3.0]))
    Array([0., 0., 3.], dtype=float32)
    """
    return elementwise("relu", original_nn.relu, x)


@op()
def relu6(x: ArrayLike) -> Array:
    """`min(max(x, 0), 6)`. The gradient at 0 and at 6 is 0.

    >>> je.relu6(jnp.array([-2.0, 3.0, 8.0]))
    Array([0., 3., 6.], dtype=float32)
    """
    return elementwise("relu6", original_nn.relu6, x)


@op()
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 1e-2) -> Array:
    """`x` where `x >= 0`, else `negative_slope * x`.

    >>> je.leaky_relu(jnp.array([-2.0, 3.0]), 0.25)
    Array([-0.5,  3. ], dtype=float32)
    """
    like = original_nn.leaky_relu
    return with_options("leaky_relu", _sloped(like), x, like, negative_slope=negative_slope)


def _sloped(like: Formula) -> Formula:
    """A vector unit multiplies float16 in float32, and selecting there saves narrowing a mask."""

    def formula(x: Array, negative_slope: ArrayLike) -> Array:
        plain = like(x, negative_slope)
        if {x.dtype, plain.dtype} != {np.dtype(np.float16)}:
            return plain
        slope = compat.convert(jnp.asarray(negative_slope), x.dtype)
        wide = intrinsics.recast(like(widen(x), widen(slope)), x.dtype)
        return if_feature(Feature.VECTOR_MATH, then=wide, otherwise=plain)

    return formula


@op("axis")
def prelu(x: ArrayLike, weight: ArrayLike, *, axis: int | None = 1) -> Array:
    """`x` where `x > 0`, else `weight * x`.

    A 1-D `weight` runs along `axis` of `x`, or has one element for all of `x`. With `axis=None`,
    or with another rank, it broadcasts as in NumPy.

    >>> je.prelu(jnp.array([[-2.0, -2.0], [1.0, -4.0]]), jnp.array([0.5, 0.25]))
    Array([[-1. , -0.5],
           [ 1. , -1. ]], dtype=float32)
    """
    x, weight = as_array("prelu", x), as_array("prelu", weight, 1)
    if axis is not None and weight.ndim == 1:
        weight = weight.reshape(_channel_shape(x.shape, weight.shape[0], axis))
    return elementwise("prelu", _sloped(_plain_prelu), x, weight, like=_plain_prelu)


def _plain_prelu(x: Array, weight: Array) -> Array:
    return jnp.where(x > 0, x, weight * x)


def _channel_shape(shape: tuple[int, ...], channels: int, axis: int) -> tuple[int, ...]:
    rank = len(shape)
    if channels == 1:
        return ()
    if not -rank <= axis < rank:
        raise ValueError(f"prelu: axis {axis} is out of bounds for x of shape {shape}")
    if shape[axis] != channels:
        raise ValueError(
            f"prelu: weight has {channels} elements, but x of shape {shape} has {shape[axis]} "
            f"along axis {axis}"
        )
    return tuple(channels if i == axis % rank else 1 for i in range(rank))


@op()
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where `x > 0`, else `alpha * expm1(x)`.

    The error bounds hold for an `alpha` of a size between 2^-16 and 2^16.

    >>> je.elu(jnp.array([-jnp.inf, 0.0, 2.0]))
    Array([-1.,  0.,  2.], dtype=float32)
    """
    return _with_parameter("elu", exponential_units.elu, x, alpha, original_nn.elu)


@op()
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """`x` where `x > 0`, else `alpha * expm1(x / alpha)`.

    The error bounds hold for an `alpha` of a size between 2^-16 and 2^16.

    >>> je.celu(jnp.array([-jnp.inf, 0.0, 2.0]), 0.5)
    Array([-0.5,  0. ,  2. ], dtype=float32)
    """
    # With the default alpha it is elu, whose formula has no quotient.
    formula = exponential_units.elu if is_literal(alpha) and alpha == 1 else exponential_units.celu
    return _with_parameter("celu", formula, x, alpha, original_nn.celu)


@op()
def selu(x: ArrayLike) -> Array:
    """`1.0507... * elu(x, 1.6732...)`, which preserves a zero mean and unit variance.

    >>> je.selu(jnp.array([-1.0, 1.0], jnp.float16))
    Array([-1.111,  1.051], dtype=float16)
    """
    return floating("selu", exponential_units.selu, x, like=original_nn.selu)


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """`x` times the normal distribution function at `x`, or by default its tanh approximation.

    Both forms keep their relative accuracy in the negative tail.

    >>> je.gelu(jnp.array([-3.0, 0.0, 1.0], jnp.float16), approximate=False)
    Array([-0.00405,  0.     ,  0.8413 ], dtype=float16)
    """
    # JAX's version is not under `jit`, so it accepts objects with `__jax_array__`. `jit` does not.
    return _gelu(real_operand("gelu", x), bool(approximate))


@op("approximate")
def _gelu(x: ArrayLike, approximate: bool) -> Array:
    like = functools.partial(original_nn.gelu, approximate=approximate)
    if approximate:
        return floating("gelu_tanh", gelu_forms.tanh_form, x, like=like)
    return floating("gelu", gelu_forms.erf_form, x, like=like)


@op()
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`.

    >>> je.sigmoid(jnp.array([-jnp.inf, 0.0, 1.0], jnp.float16))
    Array([0.   , 0.5  , 0.731], dtype=float16)
    """
    return floating("sigmoid", logistic.sigmoid, x, like=original_nn.sigmoid)


@op()
def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`.

    >>> je.log_sigmoid(jnp.array([-200.0, 0.0], jnp.float16))
    Array([-200.   ,   -0.6934], dtype=float16)
    """
    return floating("log_sigmoid", logistic.log_sigmoid, x, like=original_nn.log_sigmoid)


@op()
def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`, also called `swish`.

    >>> je.silu(jnp.array([-jnp.inf, 0.0, 1.0], jnp.float16))
    Array([-0.   ,  0.   ,  0.731], dtype=float16)
    """
    return floating("silu", logistic.silu, x, like=original_nn.silu)


swish = silu


@op()
def mish(x: ArrayLike) -> Array:
    """`x * tanh(softplus(x))`.

    >>> je.mish(jnp.array([-1.0, 0.0, 1.0], jnp.float16))
    Array([-0.3035,  0.    ,  0.865 ], dtype=float16)
    """
    return floating("mish", logistic.mish, x, like=original_nn.mish)


@op()
def softplus(x: ArrayLike, *, beta: ArrayLike = 1, threshold: ArrayLike | None = None) -> Array:
    """`log1p(exp(beta * x)) / beta`, or `x` where `beta * x > threshold`.

    It does not overflow, so a threshold is needed only to match another library. A Python number
    given for `beta` or `threshold` is not rounded to a 16-bit or 8-bit dtype of `x`. The error
    bounds hold for a `beta` of a size between 2^-16 and 2^16.

    >>> je.softplus(jnp.array([0.0, 3.0], jnp.float16), beta=2.0, threshold=5.0)
    Array([0.3467, 3.    ], dtype=float16)
    """
    plain = is_literal(beta) and beta == 1

    def like(x: Array, beta: Any, threshold: Any) -> Array:
        y = original_nn.softplus(x) if plain else original_nn.softplus(beta * x) / beta
        return y if threshold is None else jnp.where(beta * x > threshold, x, y)

    def formula(x: Array, beta: Any, threshold: Any) -> Array:
        dtype = jax.eval_shape(functools.partial(like, threshold=None), x, beta).dtype
        x = widen(x.astype(dtype))
        beta = _unrounded(beta, x.dtype)
        if plain:
            y, scaled = logistic.softplus(x, dtype=dtype), x
        else:
            y, scaled = logistic.scaled_softplus(x, beta, dtype=dtype), beta * x
        if threshold is not None:
            y = jnp.where(scaled > _unrounded(threshold, x.dtype), x, y)
        return intrinsics.recast(y, dtype)

    return with_options("softplus", formula, x, like, beta=beta, threshold=threshold)


def _unrounded(parameter: ArrayLike, dtype: np.dtype) -> Array:
    array = jnp.asarray(parameter)
    return (widen(array) if is_float(array) else array).astype(dtype)


@op()
def soft_sign(x: ArrayLike) -> Array:
    """`x / (1 + abs(x))`.

    >>> je.soft_sign(jnp.array([-jnp.inf, 1.0, 3.0]))
    Array([-1.  ,  0.5 ,  0.75], dtype=float32)
    """
    return floating("soft_sign", algebraic.soft_sign, x, like=original_nn.soft_sign)


@op()
def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """`(x + sqrt(x**2 + b)) / 2`, without overflow or cancellation.

    >>> je.squareplus(jnp.array([-1.5, 0.0, 1.5]))
    Array([0.5, 1. , 2. ], dtype=float32)
    """
    return _with_parameter("squareplus", algebraic.squareplus, x, b, original_nn.squareplus)


@op()
def sparse_plus(x: ArrayLike) -> Array:
    """0 up to -1, `x` from 1 on, and `(x + 1)**2 / 4` between them.

    >>> je.sparse_plus(jnp.array([-2.0, 0.0, 3.0]))
    Array([0.  , 0.25, 3.  ], dtype=float32)
    """
    return floating("sparse_plus", algebraic.sparse_plus, x, like=original_nn.sparse_plus)


@op()
def sparse_sigmoid(x: ArrayLike) -> Array:
    """`(x + 1) / 2` limited to `[0, 1]`: the derivative of `sparse_plus`.

    >>> je.sparse_sigmoid(jnp.array([-2.0, 0.0, 3.0]))
    Array([0. , 0.5, 1. ], dtype=float32)
    """
    return floating("sparse_sigmoid", algebraic.sparse_sigmoid, x, like=original_nn.sparse_sigmoid)


@op()
def log1mexp(x: ArrayLike) -> Array:
    """`log(1 - exp(-x))`, accurate for small and for large `x`. It is NaN below 0.

    >>> je.log1mexp(jnp.array([0.0, 1.0], jnp.float16))
    Array([   -inf, -0.4587], dtype=float16)
    """
    return floating("log1mexp", log_differences.log1mexp, x, like=original_nn.log1mexp)


@op()
def hard_sigmoid(x: ArrayLike) -> Array:
    """`relu6(x + 3) / 6`.

    >>> je.hard_sigmoid(jnp.array([-4.0, 0.0, 4.0]))
    Array([0. , 0.5, 1. ], dtype=float32)
    """
    return floating("hard_sigmoid", algebraic.hard_sigmoid, x, like=original_nn.hard_sigmoid)


@op()
def hard_swish(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x)`, also called `hard_silu`.

    >>> je.hard_swish(jnp.array([-1.5, 0.0, 4.0]))
    Array([-0.375,  0.   ,  4.   ], dtype=float32)
    """
    return floating("hard_swish", algebraic.hard_swish, x, like=original_nn.hard_swish)


hard_silu = hard_swish


@op()
def hard_tanh(x: ArrayLike, *, min_val: ArrayLike = -1, max_val: ArrayLike = 1) -> Array:
    """`x` limited to `[min_val, max_val]`. At either end the gradient goes to `x`, as in JAX.

    As with `clip`, `max_val` wins if the two cross.

    >>> je.hard_tanh(jnp.array([-3.0, 0.5, 3.0]), max_val=2)
    Array([-1. ,  0.5,  2. ], dtype=float32)
    """

    # The default bounds are in order, so x itself can be compared: in bfloat16 on a CPU that is far
    # faster than comparing `raised`.
    defaults = is_literal(min_val) and is_literal(max_val) and min_val <= max_val

    def like(x: Array, min_val: Any, max_val: Any) -> Array:
        raised = jnp.where(x < min_val, min_val, x)
        return jnp.where((x if defaults else raised) > max_val, max_val, raised)

    def formula(x: Array, min_val: Any, max_val: Any) -> Array:
        return ordering.bounded(like, x, min_val, max_val)

    plain = for_every_real(formula, like)
    return with_options("hard_tanh", formula, x, plain, min_val=min_val, max_val=max_val)


@op()
def fast_tanh(x: ArrayLike) -> Array:
    """`x (27 + x**2) / (27 + 9 x**2)`, which is within 0.024 of `tanh` on [-3, 3] and unbounded.

    >>> je.fast_tanh(jnp.array([0.0, 1.0, 3.0], jnp.float16))
    Array([0.   , 0.778, 1.   ], dtype=float16)
    """

    def like(x: Array) -> Array:
        return x * (27.0 + x * x) / (27.0 + 9.0 * x * x)

    return floating("fast_tanh", algebraic.fast_tanh, x, like=like)


def _of_sum(activation: Callable[[Array], Array]) -> Formula:
    return lambda a, b: activation(jnp.add(a, b))


@op()
def add_relu(a: ArrayLike, b: ArrayLike) -> Array:
    """`relu(a + b)`.

    >>> je.add_relu(jnp.array([-2.0, 1.0]), 0.5)
    Array([0. , 1.5], dtype=float32)
    """
    plain = _of_sum(original_nn.relu)

    def passed(tangent: Array, a: Array, b: Array) -> Array:
        return jnp.where(a > -b, tangent, 0)  # the sum may be subnormal, and flushed to zero

    @with_tangents(passed, passed)
    def of_floats(a: Array, b: Array) -> Array:
        if a.dtype.itemsize > 1:
            return plain(a, b)
        # float8_e4m3fn has no infinity, so a sum that is too negative would be rounded to NaN.
        return intrinsics.recast(plain(widen(a), widen(b)), a.dtype)

    def formula(a: Array, b: Array) -> Array:
        a, b = (compat.convert(x, jnp.result_type(a, b)) for x in (a, b))
        return of_floats(a, b) if is_float(a) else plain(a, b)

    return elementwise("add_relu", formula, a, b, like=plain)


@op()
def add_sigmoid(a: ArrayLike, b: ArrayLike) -> Array:
    """`sigmoid(a + b)`, without rounding the sum.

    >>> je.add_sigmoid(jnp.array([-1.0, 99.0]), 1.0)
    Array([0.5, 1. ], dtype=float32)
    """
    return floating("add_sigmoid", logistic.sigmoid_of_sum, a, b, like=_of_sum(original_nn.sigmoid))


@op()
def add_tanh(a: ArrayLike, b: ArrayLike) -> Array:
    """`tanh(a + b)`, with an error bound that covers the sum too.

    >>> je.add_tanh(jnp.array([-1.0, 99.0]), 1.0)
    Array([0., 1.], dtype=float32)
    """

    def exact(a: Array, b: Array, dtype: np.dtype) -> Array:
        return hyperbolic.tanh(a + b, dtype=dtype)

    formula = exponential_units.tanh_of_sum
    return floating("add_tanh", formula, a, b, like=_of_sum(jnp.tanh), of_integers=exact)


@op()
def add_hard_swish(a: ArrayLike, b: ArrayLike) -> Array:
    """`hard_swish(a + b)`, without rounding the sum.

    >>> je.add_hard_swish(jnp.array([-2.5, 3.0]), 1.0)
    Array([-0.375,  4.   ], dtype=float32)
    """
    like = _of_sum(original_nn.hard_swish)
    return floating("add_hard_swish", algebraic.hard_swish_of_sum, a, b, like=like)

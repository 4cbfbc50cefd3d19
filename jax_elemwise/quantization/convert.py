"""To quantized arrays, from them, and between them through an op."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_elemwise._jax import compat
from jax_elemwise.core import caching, primitive
from jax_elemwise.formulas import affine
from jax_elemwise.fusion import api
from jax_elemwise.ir import dtypes, intrinsics, program
from jax_elemwise.ops import activations, define, powers, special, trigonometry
from jax_elemwise.quantization import arrays, operators
from jax_elemwise.quantization.arrays import Parameters, QuantizedArray
from jax_elemwise.quantization.operators import Operator

_NAME = "quantized"
# These are continuous and give no NaN from finite operands, which allows shorter conversions.
_CONTINUOUS = ("add", "subtract", "multiply", "maximum", "minimum")
# Between 8-bit arrays these need only their 16-bit formulas, which err by a fraction of a step.
_LOW_PRECISION = (
    *(activations.sigmoid, activations.silu, activations.gelu, activations.mish, activations.elu),
    *(activations.selu, activations.softplus, activations.log_sigmoid, activations.soft_sign),
    *(trigonometry.tanh, trigonometry.sin, trigonometry.cos, powers.exp, powers.log, special.erf),
)
# Keywords of these types are immutable and keep nothing alive, so they can be cache keys.
_PLAIN = (int, float, str, np.generic)


def quantize(
    x: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, dtype: DTypeLike
) -> QuantizedArray:
    """`clamp(rint(x / scale) + zero_point)`, with ties to even and NaN at the zero point.

    The quotient is correctly rounded to float32, or to float64 if x is, on every backend.

    Args:
      x: Real numbers.
      scale: Positive numbers that broadcast to x.
      zero_point: Integers in the range of `dtype` that broadcast to x.
      dtype: int8 or uint8.

    Examples:
      >>> je.quantize(jnp.array([-1.0, 0.25, 99.0]), 0.5, 1, jnp.int8).values
      Array([ -1,   1, 127], dtype=int8)
    """
    name = "quantize"
    array, dtype = define.as_array(name, x), arrays.storage_dtype(name, dtype)
    target = arrays.aligned(name, arrays.parameters(name, scale, zero_point, dtype), array.shape)
    return QuantizedArray.tree_unflatten(None, (_quantize(array, target, dtype), *target))


@define.op("dtype")
def _quantize(x: Array, target: Parameters, dtype: np.dtype) -> Array:
    def formula(x: Array, scale: Array, zero_point: Array) -> Array:
        """It widens x itself, or XLA could skip the rounding of the op that made x."""
        wide = real_array("quantize", x, define.working(x.dtype))
        return affine.exactly(wide, scale, zero_point, dtype=dtype)

    covered = x if x.dtype in dtypes.ALL else real_array("quantize", x)
    return api.apply("quantize", lambda: mapped("quantize", formula, covered, *target))


def dequantize(q: QuantizedArray, dtype: DTypeLike = jnp.float32) -> Array:
    """`(values - zero_point) * scale`, computed in float32, or in float64 if `dtype` is.

    Examples:
      >>> je.dequantize(je.QuantizedArray(jnp.array([0, 130], jnp.uint8), 0.25, 128))
      Array([-32. ,   0.5], dtype=float32)
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"dequantize needs a QuantizedArray, got {type(q).__name__}")
    wanted = compat.user_dtype(dtype, "dequantize")
    if not jnp.issubdtype(wanted, jnp.floating):
        raise TypeError(f"dequantize: the result must be a float, not {wanted}")
    return _dequantize(q, wanted)


@define.op("dtype")
def _dequantize(q: QuantizedArray, dtype: np.dtype) -> Array:
    return _real(q, affine.real, dtype)


def _real(q: QuantizedArray, convert: define.Formula, dtype: np.dtype) -> Array:
    def formula(values: Array, scale: Array, zero_point: Array) -> Array:
        wide = scale.astype(define.working(dtype))
        return convert(values, wide, zero_point.astype(np.int32)).astype(dtype)

    values, *given = q.tree_flatten()[0]
    arrays.storage_dtype("dequantize", values.dtype)
    source = arrays.aligned("dequantize", Parameters(*given), values.shape)
    return mapped("dequantize", formula, values, *source)


def quantized(
    op: Operator | str, scale: ArrayLike, zero_point: ArrayLike, dtype: DTypeLike
) -> Callable[..., Any]:
    """Turns an op or elementwise function into one kernel from and to quantized arrays.

    Quantized arguments are dequantized, `op` runs in float32, and each of its results is quantized
    to within 1 step. Plain arrays and numbers may be among the arguments. Keywords go to `op` as
    static arguments. A new scale or zero point compiles nothing.

    Args:
      op: The function on floats.
      scale: The result's scale, which broadcasts to it.
      zero_point: The result's zero point, which broadcasts to it.
      dtype: int8 or uint8.

    Examples:
      >>> a = je.quantize(jnp.array([1.0, -2.0]), 0.125, 0, jnp.int8)
      >>> je.dequantize(je.quantized(je.multiply, 0.25, 3, jnp.int8)(a, a))
      Array([1., 4.], dtype=float32)
    """
    function, stored = operators.resolve(_NAME, op), arrays.storage_dtype(_NAME, dtype)
    return _Quantized(function, stored, arrays.parameters(_NAME, scale, zero_point, stored))


class _Quantized:
    """What `quantized` returns. It is pickled without its traces and its arrays on devices."""

    def __init__(self, op: Operator, dtype: np.dtype, target: Parameters) -> None:
        self.__name__ = self.__qualname__ = f"quantized_{api.name_of(op)}"
        self._op, self._dtype, self._target = op, dtype, target
        self._own = caching.jit_with_own_traces(_quantized)
        self._shared = _compiled_quantized if operators.is_fixed(op) else self._own
        self._on_device: dict[Hashable, Parameters] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return quantized, (self._op, *self._target, self._dtype)

    def __call__(self, /, *operands: Any, **keywords: Any) -> Any:
        given = [
            x if isinstance(x, QuantizedArray | None) else define.operand(_NAME, x, position)
            for position, x in enumerate(operands)
        ]
        for key, value in keywords.items():
            if isinstance(value, Array | np.ndarray | QuantizedArray):
                raise TypeError(f"{_NAME}: the keyword {key!r} is static; pass arrays by position")
        items = tuple(sorted(keywords.items()))
        recipe = _Recipe(self._op, self._dtype, items, caching.exact_key(items))
        plain = all(isinstance(value, _PLAIN) for value in jax.tree.leaves(keywords))
        call = self._shared if plain else self._own
        return jax.tree.map(self._attach, call(recipe, given, self._target))

    def _attach(self, values: Array) -> QuantizedArray:
        # What is made under a mesh is committed to it, so the key has the placement.
        key = None if isinstance(values, jax.core.Tracer) else (values.shape, values.sharding)
        held = self._on_device.get(key)
        # Donating an earlier result deletes the parameters that it held.
        if held is None or any(x.is_deleted() for x in held):
            held = arrays.aligned(_NAME, self._target, values.shape)
            if key and not any(isinstance(x, jax.core.Tracer) for x in held):
                self._on_device[key] = held
        return QuantizedArray.tree_unflatten(None, (values, *held))


class _Recipe(NamedTuple):
    """The static part of a call. `key` tells apart keywords that are equal, like 0.0 and -0.0."""

    op: Operator
    dtype: np.dtype
    keywords: tuple[tuple[str, Any], ...]
    key: Hashable


def _quantized(recipe: _Recipe, operands: list[Any], target: Parameters) -> Any:
    op, dtype, keywords, _ = recipe
    name = f"quantized_{api.name_of(op)}"
    finite = all(isinstance(x, QuantizedArray) for x in operands)
    continuous = finite and any(op is operators.NAMED[known] for known in _CONTINUOUS)
    low_precision = (
        finite
        and len(operands) == 1
        and any(op is known for known in _LOW_PRECISION)
        and all(key == "approximate" for key, _ in keywords)
        # With one scale and zero point a kernel tabulates the op, and a long formula costs nothing.
        and any(np.size(x) > 1 for x in (*target, *operands[0].tree_flatten()[0][1:]))
    )

    def load(x: Any) -> Array | None:
        if x is None:
            return None
        if isinstance(x, QuantizedArray):
            real = _real(x, affine.nearly_real if continuous else affine.real, np.dtype(np.float32))
            return mapped("low_precision", _as_low_precision, real) if low_precision else real
        array = define.as_array(name, x)
        return array if array.dtype == bool else real_array(name, array)

    def store(y: Any) -> Array:
        wide = real_array(name, define.as_array(name, y))
        formula = functools.partial(affine.nearly, dtype=dtype, may_be_nan=not continuous)
        return mapped("quantize", formula, wide, *arrays.aligned(name, target, wide.shape))

    return api.apply(name, lambda: jax.tree.map(store, op(*map(load, operands), **dict(keywords))))


_compiled_quantized = define.op("recipe")(_quantized)


def _as_low_precision(x: Array) -> Array:
    """A cast that `fuse` does not round. It only makes the next op choose that dtype's formula."""
    return intrinsics.recast(x, jnp.bfloat16)


def real_array(name: str, x: Array, dtype: DTypeLike = np.float32) -> Array:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"{name} works on real numbers, not {x.dtype}")
    return compat.convert(x, dtype)


def mapped(name: str, formula: define.Formula, *operands: Array) -> Array:
    """Maps a scalar formula that has no counterpart in JAX to take its conventions from."""
    return primitive.bind(program.trace(name, formula, operands), *operands)[0]

"""What is checked and timed: a sample of every family of ops, dtype, kind of access and route."""

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

import jax_elemwise as je
from jax_elemwise.diagnostics.operands import Operand

# "demanded" is under the backend that demands a kernel. The others are under `auto`: a direct call,
# the same on imported memory, a call inside `jit`, and plain JAX inside `jit` after `install`.
Route = Literal["demanded", "eager", "imported", "jit", "install"]

BF16, F16, F32, F64 = "bfloat16", "float16", "float32", "float64"
_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_POSITIVE = (0.1, 4.0)
_SPECIAL = (0.0, -0.0, 1.0, -2.5, 60000.0, math.inf, -math.inf, math.nan)
_ROUNDED = 0.5


@dataclasses.dataclass(frozen=True)
class Case:
    """`reference` gives the right results from NumPy arrays, of which floats are in float64.

    `bound` is in ULP, and is by default the contract's for the result's dtype. Below `floor` in
    magnitude the ULP stops shrinking. With a `baseline` function, the case is timed beside that.
    """

    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    operands: tuple[Operand, ...]
    route: Route = "demanded"
    bound: float | None = None
    floor: float = 0.0
    baseline: Callable[..., Any] | None = None

    @property
    def id(self) -> str:
        return f"{self.name}({', '.join(dict.fromkeys(map(str, self.operands)))})"


def catalogue(backend: str) -> list[Case]:
    """The cases for the backend that demands this device's kernels, with the timed ones last."""
    # Odd sizes leave a tail, and these are large enough for several blocks or threads.
    shape = (7, 331) if backend == "simulate" else (257, 1031)
    cases = [*_dtypes(shape), *_families(shape), *_accesses(shape), *_gradients(shape)]
    if backend == "simulate":  # `auto` never simulates, and a simulation has no speed
        return cases
    # On a GPU an array must be far larger than the cache, and outlast the host's dispatch.
    return [*cases, *_routes(), *_timed(2**15 if backend == "pallas" else 2**10)]


def _gelu(x: Any) -> Any:
    return x * special.ndtr(x)


def _silu(x: Any) -> Any:
    return x * special.expit(x)


def _softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


def _mish(x: Any) -> Any:
    return x * np.tanh(_softplus(x))


_exact_gelu = functools.partial(je.gelu, approximate=False)


def _dtypes(shape: tuple[int, int]) -> Iterator[Case]:
    yield Case("dtype/logical_xor", je.logical_xor, np.logical_xor, (Operand(shape, "bool"),) * 2)
    for dtype in (*_INTEGERS, "float8_e4m3fn", "float8_e5m2", F16, BF16, F32, F64):
        operands = (Operand(shape, dtype),) * 2
        yield Case("dtype/multiply", je.multiply, np.multiply, operands, bound=_ROUNDED)


def _families(shape: tuple[int, int]) -> Iterator[Case]:
    def op(name: str, dtype: str, reference: Any = None, arity: int = 1, **options: Any) -> Case:
        bound = options.pop("bound", None)
        operands = (Operand(shape, dtype, **options),) * arity
        function = _exact_gelu if name == "gelu" else getattr(je, name)
        return Case(f"op/{name}", function, reference or getattr(np, name), operands, bound=bound)

    # Each precision has formulas of its own.
    for dtype in (BF16, F32, F64):
        yield op("exp", dtype, domain=(-60, 60))
        yield op("log", dtype, domain=(0, 100))
        yield op("sin", dtype, domain=(-100, 100))
    for dtype in (BF16, F32):
        yield op("gelu", dtype, _gelu)
        yield op("mish", dtype, _mish)
        yield op("power", dtype, arity=2, domain=_POSITIVE)
    yield op("divide", F32, arity=2, bound=_ROUNDED)
    yield op("sqrt", F32, domain=_POSITIVE, bound=_ROUNDED)
    yield op("floor_divide", "int32", arity=2)
    yield op("remainder", F16, arity=2, bound=_ROUNDED)
    yield op("arctan2", F32, arity=2)
    yield op("erf", F32, special.erf)
    yield op("silu", F16, _silu)
    yield op("rint", F32, bound=0)
    yield op("bitwise_xor", "int64", arity=2)
    yield op("tanh", F16, choices=_SPECIAL)
    yield op("log1p", F32, choices=_SPECIAL)
    yield op("maximum", BF16, arity=2, choices=_SPECIAL, bound=0)
    yield op("less", F16, arity=2, choices=_SPECIAL)

    x, mask, q = Operand(shape, F32), Operand(shape, "bool"), Operand(shape, "int8")
    yield Case("op/where", je.where, np.where, (mask, x, x), bound=0)
    yield Case("op/fma", je.fma, lambda a, b, c: a * b + c, (x, x, x), bound=_ROUNDED)
    yield Case("op/astype", lambda x: je.astype(x, BF16), np.positive, (x,), bound=_ROUNDED)
    yield Case(
        "op/silu_and_mul",
        je.silu_and_mul,
        lambda x: _silu(x[:, : shape[1]]) * x[:, shape[1] :],
        (Operand((shape[0], 2 * shape[1]), BF16),),
    )
    steps, slopes = np.arange(33), 2.0 ** -np.arange(1, 9)[:, None, None]
    yield Case(
        "op/alibi", lambda: je.alibi(33, 8), lambda: -slopes * abs(steps[:, None] - steps), ()
    )
    yield Case(
        "op/quantize",
        lambda x: je.quantize(x, 2.0**-6, 3, np.int8).values,
        lambda x: np.clip(np.rint(x * 64) + 3, -128, 127),
        (x,),
    )
    yield Case(
        "op/dequantize",
        lambda q: je.dequantize(je.QuantizedArray(q, 0.25, 3)),
        lambda q: (q - 3.0) / 4,
        (q,),
        bound=0,
    )
    yield Case(
        "op/reorder",
        lambda x: je.reorder(x, "nchw", "nhwc"),
        lambda x: x.transpose(0, 2, 3, 1),
        (Operand((2, 24, 9, 11), F16),),
        bound=0,
    )


def _accesses(shape: tuple[int, int]) -> Iterator[Case]:
    rows, columns = shape

    def access(name: str, function: Callable[..., Any], *shapes: Any, **options: Any) -> Case:
        ours = je.fuse(functools.partial(function, jnp), **options)
        operands = tuple(Operand(own, BF16) for own in shapes)
        return Case(
            f"access/{name}", ours, functools.partial(function, np), operands, bound=_ROUNDED
        )

    def subtract(_: types.ModuleType, a: Any, b: Any) -> Any:
        return a - b

    yield access("scalar", subtract, shape, ())
    yield access("row", subtract, shape, (columns,))
    yield access("outer", subtract, (rows, 1), (1, columns))
    yield access("short rows", subtract, (rows * columns // 3, 3), (3,))
    yield access("channel", subtract, (2, rows, 5, 7), (rows, 1, 1))
    yield access("offset", lambda _, a: a[1:, 3:] - a[:-1, 1:-2], shape)
    yield access("stride and flip", lambda _, a: a[:, 1::2] - a[::-1, :-1:2], shape)
    yield access("transpose", lambda _, a, b: a.T - b, (131, 67), (67, 131))
    yield access("join", lambda xp, a, b: xp.concatenate([-b, a - b], axis=1), shape, shape)
    yield access("in place", subtract, shape, shape, donate_argnums=0)
    yield Case(
        "access/traced index",
        je.fuse(lambda a, i: -lax.dynamic_slice_in_dim(a, i % 4, 2)),
        lambda a, i: -a[i % 4 :][:2],
        (Operand(shape, F32), Operand((), "uint8")),
        bound=0,
    )
    yield Case(
        "fuse/two results",
        je.fuse(lambda x, bias: (_exact_gelu(x + bias), x > bias)),
        lambda x, bias: (_gelu(x + bias), x > bias),
        (Operand(shape, BF16), Operand((columns,), BF16)),
    )


def _gradients(shape: tuple[int, int]) -> Iterator[Case]:
    def backward(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: jax.vjp(function, *arrays[:-1])[1](arrays[-1])

    def gelu_slope(x: Any, g: Any) -> Any:
        return g * (special.ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))

    def tanh_slopes(x: Any, bias: Any, g: Any) -> Any:
        slope = g / np.cosh(x + bias) ** 2
        return slope, slope.sum(axis=0)

    for dtype, floor in ((BF16, 0.25), (F32, 4.0)):
        operands = (Operand(shape, dtype),) * 2
        yield Case("gradient/gelu", backward(_exact_gelu), gelu_slope, operands, floor=floor)
    x, bias = Operand(shape, BF16), Operand(shape[1:], BF16)
    with_bias = backward(je.fuse(lambda x, bias: je.tanh(x + bias)))
    # The terms of a sum are positive, so that it does not cancel.
    yield Case("gradient/bias", with_bias, tanh_slopes, (x, bias, Operand(shape, BF16, _POSITIVE)))


def _routes() -> Iterator[Case]:
    x, wide = (Operand((2048, 2048), dtype) for dtype in (BF16, F32))
    yield Case("auto/eager", je.mish, _mish, (x,), "eager")
    yield Case("auto/imported", je.exp, np.exp, (wide,), "imported")
    yield Case("pass/op", lambda x: -je.mish(x * 2), lambda x: -_mish(x * 2), (x,), "jit")
    yield Case(
        "pass/loop",
        lambda x: lax.fori_loop(0, 3, lambda _, y: je.silu(y), x),
        lambda x: _silu(_silu(_silu(x))),
        (x,),
        "jit",
        bound=8,  # It is rounded three times, and the function magnifies each error.
    )
    yield Case("pass/install", lambda x: jax.nn.mish(x), _mish, (x,), "install")


def _timed(rows: int) -> Iterator[Case]:
    def timed(name: str, dtype: str, reference: Any, baseline: Any, **options: Any) -> Case:
        function = _exact_gelu if name == "gelu" else getattr(je, name)
        operands = (Operand((rows, 2**14 // jnp.dtype(dtype).itemsize), dtype, **options),)
        return Case(f"speed/{name}", function, reference, operands, "eager", baseline=baseline)

    yield timed("gelu", BF16, _gelu, functools.partial(jax.nn.gelu, approximate=False))
    yield timed("mish", BF16, _mish, jax.nn.mish)
    yield timed("softplus", BF16, _softplus, jax.nn.softplus)
    yield timed("silu", F16, _silu, jax.nn.silu)
    yield timed("relu", BF16, lambda x: np.maximum(x, 0), jax.nn.relu)
    yield timed("mish", F32, _mish, jax.nn.mish)
    yield timed("sin", F32, np.sin, jnp.sin)
    yield timed("log", F64, np.log, jnp.log, domain=_POSITIVE)

"""The cases: single ops from `workloads.json`, gradients, chains, quantized ops and scaling."""

import functools
import json
import math
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_elemwise as je
from benchmarks import references
from benchmarks.case import Case
from benchmarks.peers.call import QUANTIZED_CONVERSION, QUANTIZED_OPERANDS, QUANTIZED_RESULTS
from jax_elemwise.diagnostics.operands import Operand

_POSITIVE = (0.1, 4.0)
_SPECIAL = (0.0, 1.0, -2.5, math.inf, -math.inf, math.nan)
_NEED_POSITIVE = ("log", "log1p", "sqrt", "rsqrt", "power")
# On uniform inputs these give one answer everywhere, and a wrong kernel could pass.
_CHOICES = {
    **dict.fromkeys(("isnan", "isinf", "isfinite", "equal", "not_equal"), _SPECIAL),
    **dict.fromkeys(("logical_and", "logical_or", "logical_not"), (0.0, 1.5)),
    "nan_to_num": (1.0, -2.5, math.nan),
}
# 1 + tanh cancels in the tail even in float64, and a sine near zero is a difference of angles.
_FLOORS = {"gelu_tanh_and_mul": 2.0**-20, "sinusoidal": 2.0**-6}

SMOKE = (
    "op/relu(bf16[2048x4096])",
    "op/gelu(bf16[2048x14336],approximate=False)",
    "op/mish(bf16[16x256x80x80])",
    "op/softplus(bf16[2048x8192])",
    "op/silu(bf16[4099x4097])",
    "op/tanh(f32[4096x4096])",
    "op/add(f32[16384x1024],f32[1x1024])",
    "op/add(i8[4099x4097],i8[4099x4097])",
    "op/power(bf16[16x256x56x56],bf16[256x1x1])",
    "op/where(bool[4096x4096],f16[4096x4096],f16[4096x4096])",
    "gradient/gelu(bf16[8192x8192],bf16[8192x8192],approximate=False)",
    "chain/swiglu(bf16[8192x4096],bf16[8192x4096])",
    "quantized/add(i8[8192x8192],i8[8192x8192])",
)


def cases() -> list[Case]:
    return [*_workloads(), *_gradients(), *_chains(), *_quantized(), *_scaling()]


def _workloads() -> Iterator[Case]:
    for row in json.loads(pathlib.Path(__file__).with_name("workloads.json").read_text()):
        op, keywords = row["op"], row.get("kwargs", {})
        for dtype in row["dtypes"]:
            arguments = tuple(_argument(op, i, x, dtype) for i, x in enumerate(row["args"]))
            # A generator has no operands to give it a shape and a dtype.
            options = (keywords, {}) if arguments else ({"dtype": dtype}, keywords)
            floor = _FLOORS.get(op, 0.0)
            yield Case(
                "op", op, getattr(je, op), references.function(op), arguments, *options, floor
            )


def _argument(op: str, position: int, written: Any, dtype: str) -> Any:
    if not isinstance(written, dict):
        return written
    domain = _POSITIVE if op in _NEED_POSITIVE and position == 0 else Operand.domain
    shape = tuple(written["shape"])
    return Operand(shape, written.get("dtype", dtype), domain, _CHOICES.get(op, ()))


def _backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass alone, as a function of the inputs and then the cotangent."""

    def backward(*arrays: Array, **keywords: Any) -> Any:
        return jax.vjp(functools.partial(function, **keywords), *arrays[:-1])[1](arrays[-1])

    return backward


def _gradients() -> Iterator[Case]:
    names = ("gelu", "silu", "mish", "softplus", "sigmoid", "tanh", "elu", "relu")
    rows = [("gelu", {"approximate": False}), *((name, {}) for name in names)]
    for op, keywords in rows:
        for dtype in ("bfloat16", "float32"):
            x = Operand((8192, 8192), dtype)
            pair = _backward(getattr(je, op)), _backward(references.function(op))
            yield Case(
                "gradient", op, *pair, (x, x), keywords, floor=4.0 if "32" in dtype else 0.25
            )
    a = Operand((8192, 4096), "bfloat16")
    pair = _backward(fused(swiglu)), _backward(functools.partial(swiglu, jax.nn))
    yield Case("gradient", "swiglu", *pair, (a, a, a), floor=0.25)
    g = Operand((8192, 2, 4096), "bfloat16")
    pair = _backward(fused(_geglu)), _backward(functools.partial(_geglu, jax.nn))
    yield Case("gradient", "geglu", *pair, (g, a), floor=0.25)


def fused(chain: Callable[..., Any]) -> Callable[..., Any]:
    return je.fuse(functools.partial(chain, je))


def _bias_gelu_residual(nn: Any, x: Array, bias: Array, residual: Array) -> Array:
    return nn.gelu(x + bias, approximate=False) + residual


def swiglu(nn: Any, gate: Array, value: Array) -> Array:
    return nn.silu(gate) * value


def _geglu(nn: Any, g: Array) -> Array:
    return nn.gelu(g[..., 0, :]) * g[..., 1, :]


def _rope(nn: Any, x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-b, a], axis=-1) * sin


def _adamw(nn: Any, weight: Array, grad: Array, m: Array, v: Array) -> tuple[Array, ...]:
    m, v = 0.9 * m + 0.1 * grad, 0.99 * v + 0.01 * grad * grad
    return weight - 1e-3 * (m / (jnp.sqrt(v) + 1e-8) + 0.01 * weight), m, v


def _chains() -> Iterator[Case]:
    def bf16(*shape: int) -> Operand:
        return Operand(shape, "bfloat16")

    x, table = bf16(8192, 4096), Operand((4096, 1, 128), "bfloat16", (-1.0, 1.0))
    state = Operand((8192, 4096), "float32")
    chains: dict[Callable[..., Any], tuple[Operand, ...]] = {
        _bias_gelu_residual: (x, bf16(4096), x),
        swiglu: (x, x),
        _geglu: (bf16(8192, 2, 4096),),
        _rope: (bf16(4, 4096, 32, 128), table, table),
        _adamw: (state, state, state, Operand(state.shape, "float32", _POSITIVE)),
    }
    for chain, operands in chains.items():
        name, floor = chain.__name__.lstrip("_"), 1.0 if chain is _adamw else 0.25
        pair = fused(chain), functools.partial(chain, jax.nn)
        yield Case("chain", name, *pair, operands, floor=floor)


def _real(q: Array, scale: float, zero_point: int) -> Array:
    return (q.astype(float) - zero_point) * scale


def _stored(x: Array, scale: float, zero_point: int) -> Array:
    return jnp.clip(jnp.rint(x / scale) + zero_point, -128, 127).astype(jnp.int8)


def _quantized() -> Iterator[Case]:
    q, x = Operand((8192, 8192), "int8"), Operand((8192, 8192), "bfloat16")

    def requantized(op: str, arity: int) -> Case:
        def ours(*values: Array) -> Array:
            operands = (je.QuantizedArray(v, *s) for v, s in zip(values, QUANTIZED_OPERANDS))
            return je.quantized(getattr(je, op), *QUANTIZED_RESULTS[op], jnp.int8)(*operands).values

        def plain(*values: Array) -> Array:
            reals = (_real(v, *s) for v, s in zip(values, QUANTIZED_OPERANDS))
            return _stored(references.function(op)(*reals), *QUANTIZED_RESULTS[op])

        return Case("quantized", op, ours, plain, (q,) * arity)

    def post_ops(a: Array, b: Array, previous: Array, factor: Array) -> Array:
        steps = (je.Sum(previous, 0.5), je.relu, (je.multiply, factor))
        return je.binary(je.add, a, b, scales=(0.25, 0.5), post_ops=steps, dtype=jnp.int8)

    def plain_post_ops(a: Array, b: Array, previous: Array, factor: Array) -> Array:
        total = _real(a, 0.25, 0) + _real(b, 0.5, 0) + _real(previous, 0.5, 0)
        return _stored(jax.nn.relu(total) * factor, 1.0, 0)

    yield requantized("add", 2)
    yield requantized("multiply", 2)
    yield requantized("sigmoid", 1)
    yield Case(
        "quantized",
        "quantize",
        lambda x: je.quantize(x, *QUANTIZED_CONVERSION, jnp.int8).values,
        lambda x: _stored(x.astype(float), *QUANTIZED_CONVERSION),
        (x,),
    )
    yield Case(
        "quantized",
        "dequantize",
        lambda q: je.dequantize(je.QuantizedArray(q, *QUANTIZED_CONVERSION)),
        lambda q: _real(q, *QUANTIZED_CONVERSION),
        (q,),
    )
    yield Case(
        "quantized", "post_ops", post_ops, plain_post_ops, (q, q, q, Operand((8192,), "float32"))
    )


def _scaling() -> Iterator[Case]:
    for rows in (10**4, 10**5, 10**6):
        x, row = Operand((rows, 1000), "bfloat16"), Operand((1000,), "bfloat16")
        yield Case("scaling", "mish", je.mish, jax.nn.mish, (x,))
        yield Case("scaling", "add", je.add, jnp.add, (x, row))

"""The `fused` set: whole functions as people write them, on 16 MB.

A case that ends in `_and_vjp` times both passes in one call, and gives the gradients and the value.
The backward pass alone would favour whichever library saves the most in its forward pass.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import mpmath
import numpy as np
from jax import Array

import jax_elemwise as je
from benchmarks.case import Case
from benchmarks.peers.call import BOTH_PASSES, NORM_EPSILON
from jax_elemwise.diagnostics.operands import Operand
from jax_elemwise.scipy import special

_BYTES = 16 << 20
_ROW = 4096
# A Python float would draw other bits where 64-bit types are on, as they are for the reference.
_KEPT = np.float32(0.875)
_LARGEST_COUNT = 32


def _widened(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def rms_norm(x: Array, weight: Array) -> Array:
    wide = _widened(x)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + NORM_EPSILON)
    return (wide * scale * weight).astype(x.dtype)


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    centred = _widened(x) - _widened(x).mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + NORM_EPSILON)
    return (centred * scale * weight + bias).astype(x.dtype)


def softmax(x: Array) -> Array:
    return jax.nn.softmax(x)


def dropout_block(nn: Any, x: Array, bias: Array, residual: Array, key: Array) -> Array:
    kept = jax.random.bernoulli(jax.random.wrap_key_data(key), _KEPT, x.shape)
    return jnp.where(kept, nn.gelu(x + bias, approximate=False) / float(_KEPT), 0) + residual


def negative_binomial(functions: Any, log_mean: Array, size: Array, counts: Array) -> Array:
    """The log-likelihood of a regression with a log link."""
    y, gammaln = counts.astype(log_mean.dtype), functions.gammaln
    ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    log_total = jnp.log(size + jnp.exp(log_mean))
    return jnp.sum(ways + size * (jnp.log(size) - log_total) + y * (log_mean - log_total))


def _exact_slope(log_mean: float, size: float, count: int, cotangent: float) -> Any:
    mean = mpmath.exp(log_mean)
    return (count - mean) * size / (size + mean) * cotangent


def _both_passes(function: Callable[..., Array]) -> Callable[..., Any]:
    """It takes the operands, of which the floats come first, and then the cotangent."""

    def run(*arrays: Array) -> tuple[Array, ...]:
        *operands, cotangent = arrays
        count = sum(jnp.issubdtype(x.dtype, jnp.floating) for x in operands)
        value, backward = jax.vjp(lambda *xs: function(*xs, *operands[count:]), *operands[:count])
        return *backward(cotangent), value

    return run


def _passes(
    name: str, ours: Callable[..., Array], reference: Callable[..., Array], *operands: Operand
) -> Iterator[Case]:
    fused = je.fuse(ours)
    yield Case("fused", name, fused, reference, operands, normwise=True)
    both = _both_passes(fused), _both_passes(reference)
    yield Case("fused", name + BOTH_PASSES, *both, (*operands, operands[0]), normwise=True)


def cases() -> Iterator[Case]:
    for dtype in ("bfloat16", "float32"):
        x = Operand((_BYTES // jnp.dtype(dtype).itemsize // _ROW, _ROW), dtype, (-4, 4))
        row = Operand((_ROW,), dtype, (0.5, 1.5))
        yield from _passes("rms_norm", rms_norm, rms_norm, x, row)
        yield from _passes("layer_norm", layer_norm, layer_norm, x, row, row)
        yield from _passes("softmax", softmax, softmax, x)
        ours, reference = (functools.partial(dropout_block, nn) for nn in (je, jax.nn))
        yield from _passes("dropout_block", ours, reference, x, row, x, Operand((2,), "uint32"))

    shape = (_BYTES // 8,)
    yield Case(
        "fused",
        "negative_binomial" + BOTH_PASSES,
        _both_passes(je.fuse(functools.partial(negative_binomial, special))),
        _both_passes(functools.partial(negative_binomial, jax.scipy.special)),
        (
            Operand(shape, "float64", (0, 3)),
            Operand((), "float64", (2, 8)),
            Operand(shape, "int32", choices=tuple(range(_LARGEST_COUNT))),
            Operand((), "float64", choices=(1,)),
        ),
        floor=_LARGEST_COUNT,
        exact=_exact_slope,
    )
    for name, exact in (("gammaln", mpmath.loggamma), ("digamma", mpmath.digamma)):
        pair = getattr(special, name), getattr(jax.scipy.special, name)
        # Libraries change their method near 10, so the operands lie on both sides.
        x = Operand(shape, "float64", (0.1, 20))
        yield Case("fused", name, *pair, (x,), floor=1.0, exact=exact)

"""The models, in plain JAX. Each takes its activations from `nn`: `jax.nn` or `jax_elemwise.nn`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

BF16, F32 = jnp.bfloat16, jnp.float32
Weights = Any


@dataclasses.dataclass(frozen=True)
class Size:
    batch: int
    length: int
    width: int
    layers: int
    head: int = 64


@dataclasses.dataclass(frozen=True)
class Model:
    """`forward(nn, weights, inputs)` on arguments shaped like `weights` and `inputs`."""

    forward: Callable[[Any, Weights, Any], Any]
    weights: Weights
    inputs: Any
    trainable: bool = True

    @property
    def steps(self) -> tuple[str, ...]:
        return ("forward", "training") if self.trainable else ("forward",)

    def step(self, kind: str, nn: Any) -> tuple[Callable[[Weights, Any], Any], tuple[int, ...]]:
        """A function of the weights and inputs, and the arguments that it may overwrite."""

        def forward(weights: Weights, inputs: Any) -> Any:
            return self.forward(nn, weights, inputs)

        def training(weights: Weights, inputs: Any) -> Any:
            loss, grads = jax.value_and_grad(
                lambda w: jnp.mean(jnp.square(forward(w, inputs).astype(F32)))
            )(weights)
            return jax.tree.map(lambda w, g: w - 1e-3 * g, weights, grads), loss

        if kind == "training":
            return training, (0,)
        return forward, () if self.trainable else (1,)


def _array(*shape: int, dtype: Any = F32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _dense(x: Array, w: Array, b: Array | None = None) -> Array:
    y = x @ w.astype(x.dtype)
    return y if b is None else y + b.astype(x.dtype)


def _rms_norm(x: Array, scale: Array) -> Array:
    wide = x.astype(F32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return (normed * scale).astype(x.dtype)


def _layer_norm(x: Array, scale: Array, shift: Array) -> Array:
    wide = x.astype(F32)
    return (_rms_norm(wide - jnp.mean(wide, -1, keepdims=True), scale) + shift).astype(x.dtype)


def _rope(x: Array, start: Any = 0) -> Array:
    half = x.shape[-1] // 2
    positions = (start + jnp.arange(x.shape[1]))[:, None, None]
    angles = positions * 10_000 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(F32), jnp.sin(angles).astype(F32)
    a, b = jnp.split(x.astype(F32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _attend(q: Array, k: Array, v: Array, start: Any = 0) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(F32) * q.shape[-1] ** -0.5
    visible = start + jnp.arange(q.shape[1])[:, None] >= jnp.arange(k.shape[1])
    weights = jax.nn.softmax(jnp.where(visible, scores, -1e30)).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(*q.shape[:2], -1)


def _heads(qkv: Array, head: int) -> list[Array]:
    return [x.reshape(*x.shape[:2], -1, head) for x in jnp.split(qkv, 3, axis=-1)]


def gpt2(size: Size) -> Model:
    """Unrolled blocks with layer norms, biases and the exact gelu."""
    d = size.width

    def forward(nn: Any, weights: Weights, x: Array) -> Array:
        for w in weights:
            qkv = _dense(_layer_norm(x, *w["norm1"]), *w["qkv"])
            x = x + _dense(_attend(*_heads(qkv, size.head)), *w["out"])
            hidden = nn.gelu(_dense(_layer_norm(x, *w["norm2"]), *w["up"]), approximate=False)
            x = x + _dense(hidden, *w["down"])
        return x

    products = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    block = {name: (_array(m, n), _array(n)) for name, (m, n) in products.items()}
    block |= dict.fromkeys(("norm1", "norm2"), (_array(d), _array(d)))
    return Model(forward, [block] * size.layers, _array(size.batch, size.length, d, dtype=BF16))


def _gated_weights(size: Size, dtype: Any) -> Weights:
    d = size.width
    shapes = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 6 * d), "down": (3 * d, d)}
    shapes_and_norms = {**shapes, "norm1": (d,), "norm2": (d,)}
    return {name: _array(size.layers, *s, dtype=dtype) for name, s in shapes_and_norms.items()}


def _gated_mlp(activation: Callable[[Array], Array], w: Weights, x: Array) -> Array:
    gate, up = jnp.split(_dense(_rms_norm(x, w["norm2"]), w["up"]), 2, axis=-1)
    return x + _dense(activation(gate) * up, w["down"])


def _scanned(activation: str, size: Size) -> Model:
    def forward(nn: Any, weights: Weights, x: Array) -> Array:
        @jax.checkpoint
        def block(x: Array, w: Weights) -> tuple[Array, None]:
            q, k, v = _heads(_dense(_rms_norm(x, w["norm1"]), w["qkv"]), size.head)
            x = x + _dense(_attend(_rope(q), _rope(k), v), w["out"])
            return _gated_mlp(getattr(nn, activation), w, x), None

        return lax.scan(block, x, weights)[0]

    inputs = _array(size.batch, size.length, size.width, dtype=BF16)
    return Model(forward, _gated_weights(size, F32), inputs)


def decode(size: Size) -> Model:
    """One token for each sequence through Llama style blocks, updating a key and value cache."""

    def forward(nn: Any, weights: Weights, state: Any) -> Any:
        x, position, caches = state
        updated = []
        for layer, cache in enumerate(caches):
            w = {name: stacked[layer] for name, stacked in weights.items()}
            q, k, v = _heads(_dense(_rms_norm(x, w["norm1"]), w["qkv"]), size.head)
            keys, values = (
                lax.dynamic_update_slice_in_dim(old, new, position, axis=1)
                for old, new in zip(cache, (_rope(k, position), v), strict=True)
            )
            x = x + _dense(_attend(_rope(q, position), keys, values, position), w["out"])
            x = _gated_mlp(nn.silu, w, x)
            updated.append((keys, values))
        return x, position + 1, updated

    cache = _array(size.batch, size.length, size.width // size.head, size.head, dtype=BF16)
    token = _array(size.batch, 1, size.width, dtype=BF16)
    state = (token, _array(dtype=jnp.int32), [(cache, cache)] * size.layers)
    return Model(forward, _gated_weights(size, BF16), state, trainable=False)


def convolutional(size: Size) -> Model:
    """Residual 3 by 3 convolutions with a folded batch norm and mish. `length` is the side."""

    def forward(nn: Any, weights: Weights, x: Array) -> Array:
        for kernel, scale, shift in weights:
            y = lax.conv_general_dilated(
                x, kernel.astype(BF16), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = x + nn.mish(y * scale.astype(BF16) + shift.astype(BF16))
        return x

    c = size.width
    inputs = _array(size.batch, size.length, size.length, c, dtype=BF16)
    return Model(forward, [(_array(3, 3, c, c), _array(c), _array(c))] * size.layers, inputs)


def gelu_mlp(size: Size) -> Model:
    """Residual layers that widen four times, with biases and the exact gelu."""

    def forward(nn: Any, weights: Weights, x: Array) -> Array:
        for up, down in weights:
            x = x + _dense(nn.gelu(_dense(x, *up), approximate=False), *down)
        return x

    d = size.width
    layer = [(_array(m, n, dtype=BF16), _array(n, dtype=BF16)) for m, n in ((d, 4 * d), (4 * d, d))]
    return Model(forward, [layer] * size.layers, _array(size.batch * size.length, d, dtype=BF16))


def mish_mlp(size: Size) -> Model:
    """Square layers with mish."""

    def forward(nn: Any, weights: Weights, x: Array) -> Array:
        for w in weights:
            x = nn.mish(x @ w)
        return x

    d = size.width
    weights = [_array(d, d, dtype=BF16)] * size.layers
    return Model(forward, weights, _array(size.batch * size.length, d, dtype=BF16))


# Each model's constructor, and the size at which it is measured.
MODELS: dict[str, tuple[Callable[[Size], Model], Size]] = {
    "gpt2": (gpt2, Size(16, 1024, 768, 2)),
    "llama": (functools.partial(_scanned, "silu"), Size(8, 1024, 2048, 4, head=128)),
    "gemma": (functools.partial(_scanned, "gelu"), Size(8, 1024, 2048, 4, head=256)),
    "conv": (convolutional, Size(32, 56, 256, 2)),
    "decode": (decode, Size(32, 2048, 2048, 2, head=128)),
    "gelu_mlp": (gelu_mlp, Size(16, 1024, 768, 4)),
    "mish_mlp": (mish_mlp, Size(16, 1024, 1024, 4)),
}

"""Embeds sentences with all-MiniLM-L6-v2, in plain JAX and with `fuse`, and times both.

    pip install huggingface_hub safetensors "tokenizers>=1"
    python examples/minilm.py

The first run downloads the model, which is 90 MB. The two versions share all their code: one wraps
the three functions between the matrix products in `je.fuse`.
"""

import functools
import json
import pathlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_elemwise as je

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (
    "The kettle is boiling.",
    "The water for the tea is hot now.",
    "Our train leaves at noon.",
    "We depart by rail at twelve.",
)
# The timed batch repeats the sentences, each of which the tokenizer pads to 128 tokens.
BATCH = 16
EPSILON = 1e-12

Weights = Mapping[str, Array]


def add_and_normalize(x: Array, bias: Array, residual: Array, gain: Array, shift: Array) -> Array:
    x = x + bias + residual
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.mean(centred * centred, -1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + EPSILON) * gain + shift


def masked_softmax(scores: Array, mask: Array) -> Array:
    return jax.nn.softmax(jnp.where(mask[:, None, None], scores, -jnp.inf))


def biased_gelu(x: Array, bias: Array) -> Array:
    return jax.nn.gelu(x + bias, approximate=False)


STOCK = (add_and_normalize, masked_softmax, biased_gelu)
FUSED = tuple(map(je.fuse, STOCK))


def embed(
    functions: Sequence[Callable[..., Array]],
    config: Mapping[str, Any],
    weights: Weights,
    tokens: Array,
    mask: Array,
) -> Array:
    """A unit vector for each sentence: the mean of BERT's last states over its tokens."""
    normalize, softmax, gelu = functions

    def dense(name: str, x: Array) -> tuple[Array, Array]:
        """The product, and the bias that is still to be added."""
        return x @ weights[f"{name}.weight"].T, weights[f"{name}.bias"]

    def normalized(name: str, *terms: Array) -> Array:
        return normalize(*terms, *(weights[f"{name}.LayerNorm.{x}"] for x in ("weight", "bias")))

    def heads(name: str, x: Array) -> Array:
        return jnp.add(*dense(name, x)).reshape(*tokens.shape, config["num_attention_heads"], -1)

    words, places, types = (
        weights[f"embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type")
    )
    x = normalized("embeddings", words[tokens], types[0], places[: tokens.shape[1]])
    for i in range(config["num_hidden_layers"]):
        layer, attention = f"encoder.layer.{i}", f"encoder.layer.{i}.attention"
        q, k, v = (heads(f"{attention}.self.{name}", x) for name in ("query", "key", "value"))
        shares = softmax(jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k), mask)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape)
        x = normalized(f"{attention}.output", *dense(f"{attention}.output.dense", mixed), x)
        hidden = gelu(*dense(f"{layer}.intermediate.dense", x))
        x = normalized(f"{layer}.output", *dense(f"{layer}.output.dense", hidden), x)
    total = (x * mask[..., None]).sum(1)
    return total / jnp.linalg.norm(total, axis=-1, keepdims=True)


def compare(
    config: Mapping[str, Any], weights: Weights, tokens: Array, mask: Array, rounds: int = 9
) -> tuple[Array, Array]:
    """Gives the embeddings of plain JAX and ours. They take turns, so that a load slows both."""
    models = [jax.jit(functools.partial(embed, x, config)) for x in (STOCK, FUSED)]
    stock, ours = jax.block_until_ready([model(weights, tokens, mask) for model in models])

    def milliseconds(model: Callable[..., Array]) -> float:
        start = time.perf_counter()
        model(weights, tokens, mask).block_until_ready()
        return 1e3 * (time.perf_counter() - start)

    turns = [list(map(milliseconds, models)) for _ in range(rounds)]
    before, after = map(statistics.median, zip(*turns, strict=True))
    print(f"{len(tokens)} sentences of {tokens.shape[1]} tokens, on {jax.default_backend()}")
    print(f"plain JAX {before:.1f} ms, fused {after:.1f} ms: {before / after:.2f} times as fast")
    print(f"largest difference between the embeddings: {abs(ours - stock).max():.1e}")
    return stock, ours


def main() -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config = json.loads(pathlib.Path(hf_hub_download(MODEL, "config.json")).read_text())
    weights = jax.device_put(load_file(hf_hub_download(MODEL, "model.safetensors")))
    texts = [SENTENCES[i % len(SENTENCES)] for i in range(BATCH)]
    encoded = Tokenizer.from_pretrained(MODEL).compile().encode_batch(texts)
    tokens = jnp.array([x.ids for x in encoded])
    mask = jnp.array([x.attention_mask for x in encoded], bool)

    _, ours = compare(config, weights, tokens, mask)
    vectors = np.asarray(ours)[: len(SENTENCES)]
    print("cosine similarities:")
    for sentence, row in zip(SENTENCES, vectors @ vectors.T, strict=True):
        print(*(f"{x:5.2f}" for x in row), sentence)


if __name__ == "__main__":
    main()

"""Compiles one step of a model in each variant, and times it where there is a device to run it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jax_elemwise as je
from benchmarks.models import figures, networks
from jax_elemwise import offline
from jax_elemwise.diagnostics import measuring
from jax_elemwise.plugin.passes import swap

VARIANTS = ("stock", "drop-in", "install")
SMALL = networks.Size(batch=2, length=8, width=32, layers=2, head=16)
NAMES = tuple(
    f"{name}-{step}" for name, (make, _) in networks.MODELS.items() for step in make(SMALL).steps
)
# Without a device nothing can be tuned, and no figure depends on the machine code.
_OFFLINE = {
    "xla_gpu_autotune_level": 0,
    "xla_dump_to": "",
    "xla_dump_emitter_re": "",
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_llvm_disable_expensive_passes": True,
}
# The variants round differently, and bfloat16 has 8 bits.
_TOLERANCE = 0.05


def measure(
    name: str,
    *,
    timed: bool,
    target: str = "h100",
    small: bool = False,
    size: networks.Size | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> dict[str, dict[str, float]]:
    """Each variant's figures (see `figures.of`) for one of `NAMES`.

    If `timed`, the step runs on the default device, and its wall-clock `microseconds` are added.
    Otherwise it is only compiled, for the GPU called `target`. `size` replaces the model's own.
    """
    if name not in NAMES:
        raise ValueError(f"Unknown model {name!r}; choose from {', '.join(NAMES)}.")
    family, kind = name.split("-")
    make, own_size = networks.MODELS[family]
    model = make(SMALL if small else size or own_size)
    arguments, options = (model.weights, model.inputs), dict(compiler_options or {})
    results, steps = {}, {}
    for variant in VARIANTS:
        with using(variant) as nn, swap.recording() as decisions:
            step, donated = model.step(kind, nn)
            if timed:
                compiled = jax.jit(step, donate_argnums=donated).lower(*arguments).compile(options)
            else:
                compiled = offline.build(
                    step,
                    *arguments,
                    target=target,
                    donate_argnums=donated,
                    compiler_options={**_OFFLINE, **options},
                ).compiled
        results[variant], steps[variant] = figures.of(compiled, decisions), compiled
    if timed:
        compare(name, {v: steps[v](*_random(arguments)) for v in VARIANTS}, _TOLERANCE)
        repeated = [_repeatable(steps[v], _random(arguments), donated) for v in VARIANTS]
        seconds = measuring.seconds_per_call(repeated, seconds=0.05 if small else 2)
        for variant, time in zip(VARIANTS, seconds, strict=True):
            results[variant]["microseconds"] = 1e6 * time
    return results


@contextlib.contextmanager
def using(variant: str) -> Iterator[Any]:
    """The module from which the variant takes its activations."""
    if variant == "install":
        je.install()
    try:
        yield je.nn if variant == "drop-in" else jax.nn
    finally:
        if variant == "install":
            je.uninstall()


def _random(like: Any) -> Any:
    """Scaled so that a product keeps its operand's size. Equal on every call."""
    weights, inputs = like
    keys = iter(jax.random.split(jax.random.key(0), len(jax.tree.leaves(like))))

    def draw(x: jax.ShapeDtypeStruct, scale: float = 1) -> jax.Array:
        return (jax.random.normal(next(keys), x.shape) * scale).astype(x.dtype)

    def weight(x: jax.ShapeDtypeStruct) -> jax.Array:
        terms = math.prod(x.shape[:-1]) if x.ndim == 4 else x.shape[-2] if x.ndim > 1 else 4
        return draw(x, terms**-0.5)

    return jax.tree.map(weight, weights), jax.tree.map(draw, inputs)


def compare(name: str, results: Mapping[str, Any], tolerance: float) -> None:
    """Raises unless every variant's results are near stock's, array by array."""
    for variant, arrays in results.items():
        pairs = zip(jax.tree.leaves(arrays), jax.tree.leaves(results["stock"]), strict=True)
        for pair in pairs:
            got, want = (x.astype(jnp.promote_types(x.dtype, jnp.float32)).ravel() for x in pair)
            if not jnp.linalg.norm(got - want) <= tolerance * jnp.linalg.norm(want):
                raise AssertionError(f"{name}: the {variant} results differ from stock's.")


def _repeatable(step: Any, arguments: Any, donated: tuple[int, ...]) -> Callable[[], Any]:
    """Feeds a step what it made of the argument that it consumed."""
    state = list(arguments)

    def call() -> Any:
        result = step(*state)
        if donated == (0,):
            state[0] = result[0]
        elif donated == (1,):
            state[1] = result
        return result

    return call

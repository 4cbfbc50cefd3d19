"""Evaluates a scalar program as plain JAX operations on arrays: the route without a kernel."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise._jax import compat
from jax_elemwise.ir import intrinsics, listing, tags
from jax_elemwise.ir.features import Feature
from jax_elemwise.ir.program import Program

ANY_PLATFORM = listing.Dialect(frozenset())
_BY_PLATFORMS: dict[tuple[str, ...], listing.Dialect] = {
    ("cpu",): listing.Dialect(
        frozenset({Feature.FAST_DIVISION, Feature.FAST_FLOAT64, Feature.VECTOR_MATH})
    )
}
# Elementwise `lax` primitives broadcast their operands, except these.
_EQUAL_SHAPES = {"select_n", "clamp", "add_any"}

_dialect = contextvars.ContextVar("dialect", default=ANY_PLATFORM)


@contextlib.contextmanager
def compiled_for(platforms: Sequence[str]) -> Iterator[None]:
    """Lets `evaluate` use the features that XLA has on these platforms."""
    token = _dialect.set(_BY_PLATFORMS.get(tuple(platforms), ANY_PLATFORM))
    try:
        yield
    finally:
        _dialect.reset(token)


def evaluate(program: Program, *arrays: Array) -> list[Array]:
    """The program's results from arrays that are 0-d or of one rank.

    A result that does not depend on every operand may have less than their broadcast shape.
    """
    code = program.listing(_dialect.get())
    # A formula may use float64 whatever the setting is, and a weak type would then widen.
    strong = [compat.convert(x, x.dtype) if jax.typeof(x).weak_type else x for x in arrays]
    values: dict[listing.Operand, Any] = dict(zip(code.inputs, strong, strict=True))

    def read(operand: listing.Operand) -> Any:
        return operand.value if isinstance(operand, listing.Constant) else values[operand]

    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(True):
        for step in code.steps:
            operands = [read(x) for x in step.operands]
            if step.primitive in intrinsics.PORTABLE or step.primitive.name in _EQUAL_SHAPES:
                operands = list(jnp.broadcast_arrays(*operands))
            apply = intrinsics.PORTABLE.get(step.primitive, step.primitive.bind)
            with tags.step(_role(step)):
                values[step.result] = apply(*compat.match_varying(*operands), **dict(step.params))
        return [jnp.asarray(read(x), np.dtype(x.dtype)) for x in code.outputs]


def _role(step: listing.Step) -> str | None:
    """What the plugin pass needs to know of a step, and HLO cannot say."""
    return step.name if step.primitive in (intrinsics.intrinsic_p, intrinsics.rare_p) else None

"""Evaluates a scalar program as plain JAX operations on arrays: the route without a kernel."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise._jax import compat
from jax_elemwise.ir import barriers, basic_block, intrinsics, markers, placement, refinement
from jax_elemwise.ir.features import Feature
from jax_elemwise.ir.program import Program


def _portable_form(inst: basic_block.Instruction) -> Callable[..., Array] | None:
    return inst.intrinsic.portable if inst.intrinsic else None


ANY_PLATFORM = basic_block.Dialect(frozenset(), _portable_form)
_CPU = basic_block.Dialect(
    frozenset({Feature.FAST_DIVISION, Feature.FAST_FLOAT64, Feature.VECTOR_MATH}), _portable_form
)
_CUDA = basic_block.Dialect(frozenset({Feature.SLOW_FLOAT64}), _portable_form)
_BY_PLATFORMS: dict[tuple[str, ...], basic_block.Dialect] = {("cpu",): _CPU, ("cuda",): _CUDA}
# Elementwise `lax` primitives broadcast their operands, except these.
_EQUAL_SHAPES = {"select_n", "clamp", "add_any"}

_platforms: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar(
    "platforms", default=()
)


@contextlib.contextmanager
def compiled_for(platforms: Sequence[str]) -> Iterator[None]:
    """Lets `evaluate` use the features that XLA has on these platforms."""
    token = _platforms.set(tuple(platforms))
    try:
        yield
    finally:
        _platforms.reset(token)


def evaluate(program: Program, *arrays: Array) -> list[Array]:
    """The program's results from arrays that are 0-d or of one rank, computed as it is written.

    A result that does not depend on every operand may have less than their broadcast shape.
    """
    code = _basic_block(program)
    placed = placement.place(code)
    marking = markers.plan(program, code, placed)
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(True):
        pairs = zip(code.inputs, _strong(arrays), strict=True)
        operands = [_barrier(x, marking.scope) if var in placed.inputs else x for var, x in pairs]
        outputs = zip(code.outputs, _run(code, operands, placed), strict=True)
        # The barrier comes first, as on a CPU a costly operation with two users ends a fusion.
        results = [_barrier(y) if var in placed.outputs else y for var, y in outputs]
        return marking.apply(results, operands)


def interpret(program: Program, *arrays: Array) -> list[Array]:
    """As `evaluate` without barriers, for an interpreter that is not XLA."""
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(True):
        return _run(program.basic_block(ANY_PLATFORM), _strong(arrays), placement.Placement())


def _basic_block(program: Program) -> basic_block.BasicBlock:
    platforms = _platforms.get()
    dialect = _BY_PLATFORMS.get(platforms, ANY_PLATFORM)
    code = program.basic_block(dialect)
    in_float32 = any(y.dtype == np.float32 for y in code.outputs)
    if "cuda" in platforms and in_float32 and not placement.is_plain(code):
        refined = basic_block.Dialect(dialect.features, refinement.formula_for)
        return basic_block.expand(program.basic_block(refined), dialect)
    return code


def _barrier(x: Array, scope: int = 0) -> Array:
    """The float `x`, rounded to its dtype, and hidden from XLA's simplifier."""
    # Only on a GPU does XLA leave `reduce_precision` of a narrow float in its dtype.
    if x.dtype.itemsize < 4 and _platforms.get() != ("cuda",):
        return barriers.through_bits(x, scope)
    return barriers.through_rounding(x, scope)


def _strong(arrays: Sequence[Array]) -> list[Array]:
    """A formula may use float64 whatever the setting is, and a weak type would then widen."""
    return [compat.convert(x, x.dtype) if jax.typeof(x).weak_type else x for x in arrays]


def _alike(arrays: Sequence[Any]) -> list[Array]:
    """In one shape and one sharding. `broadcast_arrays` leaves one that has the shape already."""
    full = jnp.broadcast_arrays(*arrays)
    if len({jax.typeof(x).sharding.spec for x in full}) == 1:
        return list(full)
    common = compat.broadcast_aval("select", [jax.typeof(x) for x in compat.match_varying(*full)])
    return [jax.reshard(x, common.sharding) for x in full]


def _run(
    code: basic_block.BasicBlock, arrays: Sequence[Array], placed: placement.Placement
) -> list[Array]:
    def run(inst: basic_block.Instruction, given: Sequence[Any]) -> Any:
        operands = [
            barriers.through_sum(value) if (inst.result, x) in placed.terms else value
            for x, value in zip(inst.operands, given, strict=True)
        ]
        tied = inst.result in placed.tied
        if tied or inst.primitive in intrinsics.PORTABLE or inst.name in _EQUAL_SHAPES:
            operands = _alike(operands)
        operands = list(compat.match_varying(*operands))
        apply = intrinsics.PORTABLE.get(inst.primitive, inst.primitive.bind)
        result = apply(*(barriers.tied(*operands) if tied else operands), **dict(inst.params))
        return _barrier(result) if inst.result in placed.intermediates else result

    results = basic_block.replay(code, arrays, run, lambda x: x.value)
    return [jnp.asarray(y, x.dtype) for x, y in zip(code.outputs, results, strict=True)]

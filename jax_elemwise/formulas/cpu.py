"""Gives a float32 formula another form for the CPU.

A GPU pays little for extra steps and much for float64. On a CPU it is the other way round, and XLA
splits a loop there whenever a quotient is used twice.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jax_elemwise._jax import interop
from jax_elemwise.ir import program
from jax_elemwise.ir.hardware import Native, routed

# On arrays. Its first operand is the value that every other platform uses.
_on_cpu_p = core.Primitive("on_cpu")
_on_cpu_p.multiple_results = True


def on_cpu(formula: Callable[..., Array], *operands: Array, elsewhere: Array) -> Array:
    """`formula(*operands)` on a CPU, where it may use float64 even if x64 is not enabled.

    `elsewhere` depends on the same operands, and gives the derivative. If it is not float32, it
    serves on a CPU too.
    """
    if elsewhere.dtype != np.float32:
        return elsewhere
    choice = Native("on_cpu", lambda *xs: _on_cpu_p.bind(*xs, formula=formula)[0])
    return routed(kernel=elsewhere, xla=choice(elsewhere, *operands))


def in_float64(formula: Callable[..., Array], *operands: Array, elsewhere: Array) -> Array:
    """As `on_cpu`, with the operands widened. A product of two of them is then exact."""

    def widened(*scalars: Array) -> Array:
        return formula(*(x.astype(np.float64) for x in scalars))

    return on_cpu(widened, *operands, elsewhere=elsewhere)


def _lower_for_cpu(ctx: mlir.LoweringRuleContext, *values: Any, formula: Any) -> Any:
    def compute(_: Array, *operands: Array) -> list[Array]:
        arrays = [x.astype(x.dtype) for x in operands]  # a weak type would widen under x64
        code = program.trace("on_cpu", lambda *xs: formula(*xs).astype(np.float32), arrays)
        return program.evaluate(code, *arrays)

    with jax.enable_x64():
        return mlir.lower_fun(compute)(ctx, *values)


def _first(elsewhere: Any, *_: Any, formula: Any) -> Any:
    return [elsewhere]


_on_cpu_p.def_abstract_eval(_first)
_on_cpu_p.def_impl(_first)
ad.primitive_jvps[_on_cpu_p] = lambda xs, ts, **params: (_on_cpu_p.bind(*xs, **params), ts[:1])
batching.primitive_batchers[_on_cpu_p] = lambda xs, axes, formula: (xs[:1], axes[:1])
mlir.register_lowering(_on_cpu_p, lambda ctx, *xs, **params: _first(*xs, **params))
mlir.register_lowering(_on_cpu_p, _lower_for_cpu, platform="cpu")
interop.register(_on_cpu_p, _first)

"""Chooses a route once the platform is known, and lowers a computation along it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from jax import Array
from jax.interpreters import mlir

from jax_elemwise.backends import Backend
from jax_elemwise.pallas import spec

P = ParamSpec("P")
T = TypeVar("T")

_WHOLE_PROGRAM = "elemwise_"


@dataclasses.dataclass(frozen=True)
class Computation:
    """One computation in the form that each route needs.

    `inline` computes it from arrays with plain JAX operations. `describe` gives its kernel from
    the operands' shapes and dtypes, or raises `NotImplementedError` with the reason there is none.
    """

    name: str
    inline: Callable[..., Sequence[Array]]
    describe: Callable[..., spec.Kernel]


def whole_program(function: Callable[P, T], name: str) -> Callable[P, T]:
    """Renames `function` so that lowering can tell when its own `jit` is the outermost one.

    That is the case for an eager call, also under `grad` or `vmap`. Deciding it during lowering
    leaves nothing but `jit`'s own dispatch on the path of a call.
    """

    @functools.wraps(function)
    def renamed(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    renamed.__name__ = _WHOLE_PROGRAM + name
    return renamed


def is_whole_program(ctx: mlir.LoweringRuleContext) -> bool:
    module_name = ctx.module_context.module.operation.attributes["sym_name"]
    return str(module_name).startswith(f'"jit_{_WHOLE_PROGRAM}')


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    computation: Computation,
    backend: Backend,
    *,
    alone: bool,
) -> Any:
    """`alone` says that `auto` should prefer a kernel to XLA's fusion with the neighbours."""
    return mlir.lower_fun(computation.inline)(ctx, *values)

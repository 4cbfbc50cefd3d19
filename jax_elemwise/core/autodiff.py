"""The JVP, transpose and dead-code rules of a primitive that calls a body.

An op's body is a scalar program, and a fused function's is a jaxpr on arrays. In both cases a
derivative is one more call of the same primitive, with a derived body that recomputes what it needs
from the operands. So the operands are the only residuals, and a backward pass is one kernel.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad


class Body(Protocol):
    """What a primitive calls. Equal requests must give equal bodies, or JAX's caches would miss."""

    def forwarded(self) -> list[int | None]:
        """For each output, the position of the input that it merely returns, if any."""

    def pruned(
        self, used_outputs: Sequence[bool], *, keep_inputs: bool = False
    ) -> tuple[Self, list[bool]]:
        """The body for some of the outputs, and which inputs it still takes."""

    def tangent(self, perturbed: Sequence[bool]) -> tuple[Self, list[bool]]:
        """The map from the inputs and the perturbed ones' tangents to the nonzero tangents of the
        outputs, and which outputs those are."""

    def transposed(self, linear: Sequence[bool]) -> Self:
        """The map from the other inputs and all cotangents to the linear inputs' cotangents."""


B = TypeVar("B", bound=Body)
# Binds the primitive with a derived body.
Call = Callable[[B, list[Any]], Sequence[Array]]
# Gives a derived result the type that JAX expects of it.
Fit = Callable[[Array, Any], Array]


def _unchanged(x: Array, aval: Any) -> Array:
    return x


def jvp(
    body: B,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    results: Sequence[Array],
    call: Call[B],
    fit: Fit = _unchanged,
) -> list[Any]:
    """The tangents of the `results` that `body` gave for `primals`."""
    perturbed = list(map(is_perturbed, tangents))
    linear, nonzero = body.tangent(perturbed)
    found = iter(_call_needed(linear, [*primals, *itertools.compress(tangents, perturbed)], call))
    avals = (jax.typeof(y).to_tangent_aval() for y in results)
    return [
        fit(next(found), aval) if flag else ad.Zero(aval)
        for flag, aval in zip(nonzero, avals, strict=True)
    ]


def transpose(
    body: B,
    cotangents: Sequence[Any],
    operands: Sequence[Any],
    call: Call[B],
    fit: Fit = _unchanged,
) -> list[Any]:
    """The cotangent of each operand in which `body` is linear, and `None` for the others."""
    linear = [ad.is_undefined_primal(x) for x in operands]
    nonzero = [not isinstance(c, ad.Zero) for c in cotangents]
    if not any(nonzero):
        return [None] * len(operands)
    backward = body.pruned(nonzero, keep_inputs=True)[0].transposed(linear)
    fixed = [x for x in operands if not ad.is_undefined_primal(x)]
    found = iter(_call_needed(backward, [*fixed, *itertools.compress(cotangents, nonzero)], call))

    def fitted(y: Array, aval: Any) -> Array:
        """`jax.linear_transpose` of integers says that it wants `float0`, and takes integers."""
        is_integer = aval.dtype == jax.dtypes.float0
        return fit(y, aval.update(dtype=jax.typeof(y).dtype) if is_integer else aval)

    return [
        fitted(next(found), x.aval.to_ct_aval()) if flag else None
        for flag, x in zip(linear, operands, strict=True)
    ]


def remove_dead_code(
    prune: Callable[[core.JaxprEqn, list[bool]], tuple[dict[str, Any], list[bool]]],
    used_results: list[bool],
    eqn: core.JaxprEqn,
) -> tuple[list[bool], core.JaxprEqn | None]:
    """`prune` gives the parameters that change, and says which operands are still read."""
    if not any(used_results):
        return [False] * len(eqn.invars), None
    with eqn.ctx.manager:  # types are valid only under the mesh that they were made with
        changes, used = prune(eqn, used_results)
    return used, eqn.replace(
        invars=list(itertools.compress(eqn.invars, used)),
        outvars=list(itertools.compress(eqn.outvars, used_results)),
        params={**eqn.params, **changes},
    )


def is_perturbed(tangent: Any) -> bool:
    # A tangent may be a Python number, which has no `dtype`.
    return not isinstance(tangent, ad.Zero) and jax.typeof(tangent).dtype != jax.dtypes.float0


def _call_needed(body: B, operands: Sequence[Any], call: Call[B]) -> list[Array]:
    """Calls a derived body without the operands that it ignores or the results that it copies."""
    sources = body.forwarded()
    computed = [i is None for i in sources]
    results: Sequence[Array] = ()
    if any(computed):
        pruned, used = body.pruned(computed)
        results = call(pruned, list(itertools.compress(operands, used)))
    found = iter(results)
    return [next(found) if i is None else operands[i] for i in sources]

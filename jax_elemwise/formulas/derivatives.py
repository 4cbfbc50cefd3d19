"""Replaces a formula's automatic derivative, where that is unstable or slow."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_elemwise.formulas.precision import digits, is_float, widen
from jax_elemwise.ir import intrinsics

Formula = Callable[..., Any]


def with_derivatives(*partials: Formula | None) -> Callable[[Formula], Formula]:
    """Gives a formula its partial derivatives, which take its arguments; `None` stands for zero.

    Keywords are static. A partial may have derivatives of its own, for the second order.
    """
    return with_tangents(*(partial and scaling_by(partial) for partial in partials))


def scaling_by(partial: Formula, *, flat: Formula | None = None) -> Formula:
    """A rule for `with_tangents`, which drops the tangent where `flat(*primals)` holds.

    JAX does so where it selects a constant. A zero slope would turn an infinite cotangent to NaN.
    """

    def rule(tangent: Array, *primals: Array, **static: Any) -> Array:
        scaled = partial(*primals, **static) * tangent
        return scaled if flat is None else jnp.where(flat(*primals), 0, scaled)

    return rule


def decaying(order: float) -> Callable[[Formula], Formula]:
    """For a formula of one operand that falls as `x ** -order` for a large x.

    Its automatic derivative would underflow too early there, and be NaN at infinity.
    """

    def decorate(formula: Formula) -> Formula:
        def slope(x: Array) -> Array:
            far = x > 2.0 ** (digits(x) + 4)
            _, tangent = jax.jvp(formula, (jnp.where(far, 1, x),), (jnp.ones_like(x),))
            large = jnp.where(far, x, 1)
            return jnp.where(far, -order * decorated(large) / large, tangent)

        decorated = with_derivatives(slope)(formula)
        return decorated

    return decorate


def with_tangents(*rules: Formula | None) -> Callable[[Formula], Formula]:
    """As `with_derivatives`, for rules `f(tangent, *arguments)` that are linear in the tangent.

    The rules see floats in their working precision, and their sum is rounded once.
    """

    def decorate(formula: Formula) -> Formula:
        @functools.wraps(formula)
        def differentiable(*scalars: Array, **static: Any) -> Array:
            function = jax.custom_jvp(lambda *xs: formula(*xs, **static))

            def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Any]:
                result = function(*primals)
                wide = [widen(x) if is_float(x) else x for x in map(jnp.asarray, primals)]
                terms = [
                    rule(widen(tangent), *wide, **static)
                    for rule, tangent in zip(rules, tangents, strict=True)
                    if rule is not None and not isinstance(tangent, SymbolicZero)
                ]
                if not terms:
                    return result, SymbolicZero(jax.typeof(result).to_tangent_aval())
                return result, intrinsics.recast(
                    functools.reduce(operator.add, terms), result.dtype
                )

            function.defjvp(jvp, symbolic_zeros=True)
            return function(*scalars)

        return differentiable

    return decorate

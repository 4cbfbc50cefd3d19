"""Which operations an array-level jaxpr may hold, and one way to walk it."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core, source_info_util

from jax_elemwise.ir import dtypes

T = TypeVar("T")
# An interpreter's two rules: for an equation and its operands, and for a constant and its type.
Apply = Callable[[core.JaxprEqn, list[T]], Sequence[T]]
Constant = Callable[[Any, Any], T]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# `remat_opt` is the forward rule of a `custom_vjp` with `optimize_remat`.
PLAIN_CALLS = _names("checkpoint closed_call composite eval_jaxpr fused jit remat2 remat_opt")
CUSTOM_DERIVATIVES = _names("custom_jvp_call custom_vjp_call")
CALLS = PLAIN_CALLS | CUSTOM_DERIVATIVES
ELEMENTWISE = _names("""
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type cos cosh digamma div
    eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac
    imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul mulhi ne
    neg nextafter not one_minus_square or polygamma polynomial population_count pow real
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta
    elementwise intrinsic recast choice variant rare
""")
# These move elements, or number them, without changing any.
VIEWS = _names("""
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice empty iota pad reshape rev
    slice split squeeze stack tile transpose unstack
""")
# These return their operand, with at most another type or derivative.
IDENTITIES = _names("copy name pvary reshard sharding_constraint stage stop_gradient")


def body_of(call: core.JaxprEqn) -> Any:
    """The jaxpr, closed or not, of one of `CALLS`. JAX's versions differ on its parameter."""
    return next(call.params[k] for k in ("jaxpr", "call_jaxpr", "fwd_jaxpr") if k in call.params)


def nested_equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Its equations, and those inside its calls."""
    for eqn in jaxpr.eqns:
        yield eqn
        if eqn.primitive.name in CALLS:
            yield from nested_equations(body_of(eqn))


def has_custom_derivatives(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in CUSTOM_DERIVATIVES for eqn in nested_equations(jaxpr))


def has_64_bits(jaxpr: Any) -> bool:
    """Whether it, or a call in it, has a type that needs `enable_x64`."""
    atoms = (x for eqn in nested_equations(jaxpr) for x in (*eqn.invars, *eqn.outvars))
    return dtypes.need_x64(x.aval for x in atoms)


def is_elementwise(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "bitcast_convert_type":  # between widths it adds or drops an axis
        return shape_of(eqn.invars[0]) == shape_of(eqn.outvars[0])
    return eqn.primitive.name in ELEMENTWISE


def is_reshape(eqn: core.JaxprEqn) -> bool:
    """Whether the result holds the operand's elements in their order."""
    name = eqn.primitive.name
    if name == "reduce_sum":
        return all(shape_of(eqn.invars[0])[axis] == 1 for axis in eqn.params["axes"])
    if name == "reshape":
        return eqn.params["dimensions"] is None
    return name == "squeeze" or name in IDENTITIES


def is_sum(eqn: core.JaxprEqn) -> bool:
    """Whether it adds elements up. A sum over axes of extent 1 is only a reshape."""
    return eqn.primitive.name == "reduce_sum" and not is_reshape(eqn)


def handles_keys(eqn: core.JaxprEqn) -> bool:
    atoms: list[Any] = [*eqn.invars, *eqn.outvars]
    found = (x.aval.dtype for x in atoms if hasattr(x.aval, "dtype"))
    return any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in found)


def shape_of(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def size_of(atom: Any, symbolic: float = 0) -> Any:
    """Its number of elements, or `symbolic` if that is not known. A token has one."""
    size = math.prod(getattr(atom.aval, "shape", ()))
    return symbolic if jax.export.is_symbolic_dim(size) else size


def dtype_of(atom: Any) -> np.dtype:
    return np.dtype(atom.aval.dtype)


def is_known(x: Any) -> bool:
    """Whether its elements can be read here: it is neither traced nor on another host."""
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [x for x in atoms if isinstance(x, core.Var)]


def readers(eqns: Iterable[core.JaxprEqn]) -> dict[Any, list[core.JaxprEqn]]:
    """The equations that read each variable, which is none for any other."""
    found = collections.defaultdict(list)
    for eqn in eqns:
        for x in variables(eqn.invars):
            found[x].append(eqn)
    return found


def needed(jaxpr: core.Jaxpr, known: Iterable[Any], targets: Iterable[Any]) -> list[core.JaxprEqn]:
    """The equations that lead from the known variables to the targets."""
    have = set(known)
    missing, found = set(variables(targets)) - have, []
    for eqn in reversed(jaxpr.eqns):
        if not missing.isdisjoint(eqn.outvars):
            missing.update(x for x in variables(eqn.invars) if x not in have)
            found.append(eqn)
    return found[::-1]


def _as_it_is(value: Any, aval: Any) -> Any:
    return value


def typed(value: Any, aval: Any) -> Any:
    """A jaxpr's constant in a form whose dtype depends on no setting."""
    return value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)


def bind(eqn: core.JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies an equation's primitive, with some parameters changed, to other operands."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    if eqn.primitive.name == "concatenate":  # XLA crashes on an empty slice at an empty operand
        operands = [x for x in operands if np.shape(x)[params["dimension"]] != 0] or operands[:1]
    with source_info_util.user_context(eqn.source_info.traceback):
        results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def bind_in_context(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """As `bind`, under the mesh and the metadata with which the equation was traced."""
    with eqn.ctx.manager:
        return bind(eqn, operands)


def read(values: Mapping[Any, T], atom: Any, constant: Constant[T] = _as_it_is) -> T:
    return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]


def run(
    eqns: Iterable[core.JaxprEqn],
    values: dict[Any, T],
    apply: Apply[T] = bind_in_context,
    constant: Constant[T] = _as_it_is,
) -> None:
    """Adds the equations' results to `values`, where it does not have them yet."""
    for eqn in eqns:
        results = apply(eqn, [read(values, x, constant) for x in eqn.invars])
        for y, value in zip(eqn.outvars, results, strict=True):
            values.setdefault(y, value)


def interpret(
    closed: Any,
    arguments: Sequence[T],
    apply: Apply[T],
    constant: Constant[T] = _as_it_is,
    calls: Collection[str] = CALLS,
) -> list[T]:
    """Evaluates a jaxpr with `apply(equation, operands)`, entering the bodies of `calls`."""
    jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    values: dict[Any, T] = dict(zip(jaxpr.invars, arguments, strict=True))
    values.update((v, constant(c, v.aval)) for v, c in zip(jaxpr.constvars, consts, strict=True))

    def enter(eqn: core.JaxprEqn, operands: list[T]) -> Sequence[T]:
        if eqn.primitive.name not in calls:
            return apply(eqn, operands)
        return interpret(body_of(eqn), operands, apply, constant, calls)

    run(jaxpr.eqns, values, enter, constant)
    return [read(values, y, constant) for y in jaxpr.outvars]

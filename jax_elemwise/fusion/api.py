"""`fuse`: traces a function, checks that it is elementwise, and binds it as one call."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, cast, overload

import jax
import numpy as np
from jax import Array
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.analysis import jaxprs
from jax_elemwise.core import backends, primitive
from jax_elemwise.fusion import precision, refusals
from jax_elemwise.fusion.call import Aliases, fused_p
from jax_elemwise.ir import intrinsics, program
from jax_elemwise.ir.spec import MAX_BUFFERS

P = ParamSpec("P")
T = TypeVar("T")
Positions = int | Sequence[int] | None
Names = str | Iterable[str] | None


@overload
def fuse(
    function: Callable[P, T],
    /,
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
) -> Callable[P, T]: ...
@overload
def fuse(
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def fuse(
    function: Any = None,
    /,
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
) -> Any:
    """Compiles an elementwise function to one kernel, and its backward pass to another.

    The function may slice, broadcast, reshape, transpose, join and pad, all of which happen in
    place. Intermediates narrower than float32 are not rounded, except by a cast. A derivative
    keeps only the function's inputs.

    Args:
      function: Takes and returns pytrees of arrays. Without it, `fuse` returns a decorator.
      static_argnums: As for `jax.jit`, and so is `static_argnames`.
      donate_argnums: Arguments that results of the same shape and dtype overwrite, paired in
        order. As with `jax.jit`, and likewise for `donate_argnames`, an eager call deletes them.

    Raises:
      TypeError: when called, if the function is not elementwise.
      ValueError: when called, if it has more than 256 operands and results together.

    Examples:
      >>> @je.fuse
      ... def block(x, bias, residual):
      ...     return je.relu(x + bias) + residual
      >>> block(jnp.array([[-2.0, 1.0]]), jnp.array([1.0, 1.0]), 0.5)
      Array([[0.5, 2.5]], dtype=float32)
    """
    options: dict[str, Any] = {
        "static_argnums": static_argnums,
        "static_argnames": _names(static_argnames) or None,
        "donate_argnums": donate_argnums,
        "donate_argnames": _names(donate_argnames) or None,
    }
    if function is None:
        return functools.partial(fuse, **options)
    if not callable(function):
        raise TypeError(f"fuse needs a function, got {type(function).__name__}")
    name = name_of(function)

    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        donated = _donated(function, args, kwargs, donate_argnums, options["donate_argnames"])
        return apply(name, lambda: function(*args, **kwargs), donated=donated)

    fused.__name__ = name
    compiled = jax.jit(fused, inline=True, **options)
    if donate_argnums is None and not options["donate_argnames"]:
        return compiled
    static = {key: value for key, value in options.items() if key.startswith("static")}
    return _Donating(compiled, jax.jit(fused, inline=True, **static))


class _Donating:
    """Donates only in a direct call.

    Outside `jit`, JAX would do so even under `grad`, whose backward pass needs the inputs.
    """

    __slots__ = ("__dict__", "__weakref__", "_direct", "_transformed")  # kept from `wraps`

    def __init__(self, direct: Any, transformed: Any) -> None:
        self._direct, self._transformed = direct, transformed
        functools.update_wrapper(self, direct, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._direct if compat.is_eager() else self._transformed)(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._direct.trace(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self._direct.lower(*args, **kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._direct.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._direct.clear_cache()
        self._transformed.clear_cache()


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def apply(
    name: str, compute: Callable[[], T], *, donated: Sequence[Any] = (), single_op: bool = False
) -> T:
    """`compute()` as one fused call. Its operands are the arrays that it closes over."""
    compute.__name__ = name  # for JAX's own errors
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    closed, _ = compat.prune_jaxpr(traced, [True] * len(traced.out_avals))
    operands = list(closed.consts)
    if len(operands) + len(closed.out_avals) > MAX_BUFFERS:
        raise ValueError(
            f"cannot fuse {name}: it has {len(operands)} operands and {len(closed.out_avals)}"
            f" results, and the limit is {MAX_BUFFERS} together. Split it, for example with"
            " jax.tree.map over a function of single arrays."
        )
    refusals.check(name, closed)
    results = fused_p.bind(
        *operands,
        jaxpr=_prepared(closed),
        name=name,
        aliases=_aliases(donated, operands, closed.out_avals),
        backend=backends.current(),
        single_op=single_op,
    )
    return cast(T, jax.tree.unflatten(jax.tree.structure(shapes), results))


def _prepared(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The jaxpr with its constants as operands, and no calls but those with a derivative rule."""
    casts: dict[int, Any] = {}

    def rebind(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        is_cast = eqn.primitive is core.primitives.convert_element_type_p
        with eqn.ctx.manager:
            if is_cast and _is_promotion(eqn) and id(operands[0]) not in casts:
                return primitive.bind(_promotion(operands[0].dtype), *operands)
            results = jaxprs.bind(eqn, operands)
        if is_cast:
            casts[id(results[0])] = results[0]
        return results

    def body(*operands: Array) -> list[Array]:
        with_operands = types.SimpleNamespace(jaxpr=closed.jaxpr, consts=operands)
        return jaxprs.interpret(with_operands, (), rebind, calls=jaxprs.PLAIN_CALLS)

    return jax.make_jaxpr(body)(*(x.aval for x in closed.jaxpr.constvars))


def _is_promotion(eqn: core.JaxprEqn) -> bool:
    source: Any = eqn.invars[0]
    wanted = (eqn.params["new_dtype"], eqn.params["weak_type"], eqn.params["sharding"])
    is_narrow = isinstance(source, core.Var) and precision.is_narrow(source.aval.dtype)  # type: ignore[attr-defined]
    return is_narrow and wanted == (np.float32, False, None)


@functools.cache
def _promotion(dtype: np.dtype) -> program.Program:
    """Widening as one of our ops, because the transpose of a cast would round the gradient."""
    like = [jax.ShapeDtypeStruct((), dtype)]
    return program.trace("widen", lambda x: [intrinsics.recast(x, np.float32)], like)


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _donated(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], positions: Positions, names: Names
) -> list[Any]:
    """The donated arrays. As in `jax.jit`, a position also names a keyword, and the reverse."""
    numbers = {positions} if isinstance(positions, int) else set(positions or ())
    numbers = {i + len(args) if i < 0 else i for i in numbers}
    keywords = set(_names(names))
    if bool(numbers) != bool(keywords):
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # some built-in functions have no signature
            parameters = []
        for i, parameter in enumerate(parameters):
            either_way = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if either_way and (i in numbers or parameter.name in keywords):
                numbers.add(i)
                keywords.add(parameter.name)
    positional = [x for i, x in enumerate(args) if i in numbers]
    return jax.tree.leaves([positional, {k: x for k, x in kwargs.items() if k in keywords}])


def _aliases(donated: Sequence[Any], operands: Sequence[Any], results: Sequence[Any]) -> Aliases:
    """Pairs in the order that `jax.jit` does, since XLA would copy to undo any other."""
    positions = {id(x): i for i, x in enumerate(operands)}
    free = list(dict.fromkeys(positions[id(x)] for x in donated if id(x) in positions))
    pairs = []
    for j, result in enumerate(results):
        wanted = result.update(weak_type=False)
        fitting = (i for i in free if jax.typeof(operands[i]).update(weak_type=False) == wanted)
        if (i := next(fitting, None)) is not None:
            free.remove(i)
            pairs.append((i, j))
    return tuple(pairs)

"""`fuse`: traces a function, and binds each region that a kernel can hold as one call."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, cast, overload

import jax
from jax import Array
from jax.extend import core

from jax_elemwise._jax import compat
from jax_elemwise.analysis import rows
from jax_elemwise.core import backends, lowering, targets
from jax_elemwise.fusion import fusibility, inlining, origins, picks, regions
from jax_elemwise.fusion.call import Aliases, Kind, fused_p
from jax_elemwise.ir import jaxprs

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
    keeps only the function's inputs. What no kernel can hold, such as a matrix product, runs on
    XLA between the kernels.

    Args:
      function: Takes and returns pytrees of arrays. Without it, `fuse` returns a decorator.
      static_argnums: As for `jax.jit`, and so is `static_argnames`.
      donate_argnums: Arguments that results of the same shape and dtype overwrite, paired in
        order. As with `jax.jit`, and likewise for `donate_argnames`, an eager call deletes them.

    Raises:
      TypeError: when called under a backend that demands a kernel, if no kernel can hold it.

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
        # `jit` calls this outside any trace to find the op that made a NaN.
        if jax.config.jax_disable_jit or compat.is_eager():
            return function(*args, **kwargs)
        donated = _donated(function, args, kwargs, donate_argnums, options["donate_argnames"])
        closed, structure, arrays = _traced(function, args, kwargs)
        return jax.tree.unflatten(structure, _bind(name, closed, arrays, donated, "function"))

    fused.__name__ = name
    compiled = jax.jit(fused, inline=compat.INLINE_WHEN_TRACED, **options)
    if donate_argnums is None and not options["donate_argnames"]:
        return compiled
    static = {key: value for key, value in options.items() if key.startswith("static")}
    return _Donating(compiled, jax.jit(fused, inline=compat.INLINE_WHEN_TRACED, **static))


class _Donating:
    """Donates only in a direct call.

    Outside `jit`, JAX would do so even under `grad`, whose backward pass needs the inputs.
    """

    __slots__ = ("__dict__", "__weakref__", "_direct", "_transformed")  # `wraps` copies no slots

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


def _traced(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[core.ClosedJaxpr, Any, list[Any]]:
    """The jaxpr, its results' structure and its operands, from the arguments that `jit` passes.

    It is traced with its own name and parameters, which JAX's errors cite.
    """

    def is_static(x: Any) -> bool:
        return not all(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))

    fixed = {key: x for key, x in kwargs.items() if is_static(x)}
    named = {key: x for key, x in kwargs.items() if key not in fixed}
    static = [i for i, x in enumerate(args) if is_static(x)]
    trace = jax.make_jaxpr(functools.partial(function, **fixed), static, return_shape=True)
    closed, shapes = trace(*args, **named)
    arrays = jax.tree.leaves(([x for i, x in enumerate(args) if i not in static], named))
    return closed, jax.tree.structure(shapes), arrays


def apply(
    name: str, compute: Callable[[], T], *, single_op: bool = False, elementwise: bool = False
) -> T:
    """`compute()`, fused. Its operands are the arrays that it closes over.

    `single_op` lets XLA fuse it with its neighbours inside `jit`. `elementwise` makes an operation
    that is not elementwise a `TypeError` on every backend.
    """
    compute.__name__ = name  # for JAX's own errors
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()
    for eqn in regions.outsiders(inlining.flattened(closed).jaxpr, False) if elementwise else ():
        if eqn.primitive.name != "dim_as_value":
            raise TypeError(f"{name}: {fusibility.operation(eqn)} is not elementwise")
    results = _bind(name, closed, [], [], "op" if single_op else "function")
    return cast(T, jax.tree.unflatten(jax.tree.structure(shapes), results))


def _bind(
    name: str, traced: core.ClosedJaxpr, arrays: Sequence[Any], donated: Any, kind: Kind
) -> list[Array]:
    closed, used = compat.prune_jaxpr(traced, [True] * len(traced.out_avals))
    operands = [*closed.consts, *itertools.compress(arrays, used)]
    flat, backend = inlining.flattened(closed), backends.current()
    aliases = _aliases(donated, operands, flat.out_avals)
    with_rows = targets.reduces_rows(backend)

    def call(*arrays: Any, jaxpr: core.ClosedJaxpr, **params: Any) -> list[Array]:
        params["origin"] = origins.new()
        params["needs_rows"] = with_rows and bool(rows.reductions(jaxpr.jaxpr))
        return fused_p.bind(*arrays, jaxpr=jaxpr, name=name, backend=backend, **params)

    if with_rows and (picking := picks.as_reductions(flat)):
        picking = inlining.flattened(picking)
        flat = flat if regions.outsiders(picking.jaxpr, with_rows) else picking
    others = regions.outsiders(flat.jaxpr, with_rows)
    if not others and all(map(_is_array, flat.in_avals)):
        origins.remember(flat, closed)
        return call(*operands, jaxpr=flat, aliases=aliases, kind=kind)
    if others and backend in backends.DEMANDING_KERNELS:
        raise fusibility.error(name, others[0], backend)
    for eqn in others if lowering.is_reporting() else ():
        what = f"{name}, {fusibility.operation(eqn)}"
        lowering.record(lowering.Route(what, None, "it is not elementwise"))
    return _bind_regions(call, inlining.flattened(closed, for_regions=True), operands, aliases)


def _is_array(aval: Any) -> bool:
    """Not a reference, or a type of the user's own, which a function may merely pass on."""
    return isinstance(aval, jax.core.ShapedArray)


def _bind_regions(
    call: Callable[..., Any], flat: core.ClosedJaxpr, operands: Sequence[Any], aliases: Aliases
) -> list[Array]:
    jaxpr = flat.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*flat.consts, *operands), strict=True))
    overwritten = {id(jaxpr.outvars[j]): jaxpr.invars[i] for i, j in aliases}
    steps = list(regions.divide(jaxpr, targets.reduces_rows(backends.current())))
    for step in steps:
        if not isinstance(step, regions.Region):
            is_nested = step.primitive is fused_p
            kept = step.replace(params={**step.params, "kind": "kernel"}) if is_nested else step
            jaxprs.run([kept], values)
            continue
        # Only the last step may overwrite an operand, as a later one could still read it.
        dead = {x: i for i, x in enumerate(step.operands)} if step is steps[-1] else {}
        written = enumerate(overwritten.get(id(y)) for y in step.results)
        traced = step.jaxpr()
        origins.remember(body := inlining.flattened(traced), traced)
        results = call(
            *(values[x] for x in step.operands),
            jaxpr=body,
            aliases=tuple((dead[x], j) for j, x in written if x in dead),
            kind="function",
        )
        values.update(zip(step.results, results, strict=True))
    return [jaxprs.read(values, y) for y in jaxpr.outvars]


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
    """Gives each result the first free donated operand of its type.

    `jax.jit` pairs them in the same order. With any other, XLA would copy between the buffers.
    """
    positions = {id(x): i for i, x in enumerate(operands)}
    arrays = (x for x in donated if id(x) in positions and _is_array(jax.typeof(x)))
    free = list(dict.fromkeys(positions[id(x)] for x in arrays))
    pairs = []
    for j, result in enumerate(results):
        if not free or not _is_array(result):
            continue
        wanted = result.update(weak_type=False)
        fitting = (i for i in free if jax.typeof(operands[i]).update(weak_type=False) == wanted)
        if (i := next(fitting, None)) is not None:
            free.remove(i)
            pairs.append((i, j))
    return tuple(pairs)

"""What all ops share: JAX's conventions around a scalar formula."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise._jax import compat
from jax_elemwise.core import backends, lowering, primitive
from jax_elemwise.formulas import ordering
from jax_elemwise.formulas.derivatives import Formula
from jax_elemwise.formulas.precision import working
from jax_elemwise.ir import dtypes, intrinsics, program

P = ParamSpec("P")
T = TypeVar("T")
# Built once: making a union on each call slows small eager calls.
_OPERAND_TYPES = (Array, np.ndarray, np.generic, bool, int, float, complex)


def op(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes a public function: compiled like `jnp`'s, with the `static` arguments fixed."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        body = lowering.entry_point(function)
        compiled: Any = jax.jit(body, static_argnames=static, inline=compat.INLINE_WHEN_TRACED)
        compiled._definition = (function, static)
        # As for a plain function, pickling stores the name and copying returns the object itself.
        compiled.__reduce_ex__ = lambda protocol: function.__qualname__
        return cast(Callable[P, T], compiled)

    return decorate


def alias(name: str, original: Callable[P, T]) -> Callable[P, T]:
    """`original` under another name. As in `jnp`, it is a function of its own."""
    function, static = getattr(original, "_definition", (original, None))

    @functools.wraps(function)
    def renamed(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    renamed.__name__ = renamed.__qualname__ = name
    renamed.__doc__ = f"Another name for `{original.__name__}`."
    return renamed if static is None else op(*static)(renamed)


class Ufunc(jnp.ufunc, Generic[P]):
    """An op that is a `jnp.ufunc` in JAX. Reductions, scans and scatters remain JAX's own."""

    __name__: str

    def __init__(self, function: Callable[P, Array]) -> None:
        reference, compiled = getattr(jnp, function.__name__), op()(function)
        super().__init__(
            compiled,
            reference.nin,
            reference.nout,
            identity=reference.identity,
            call=compiled,
            reduce=reference.reduce,
            accumulate=reference.accumulate,
            at=functools.partial(reference.at, inplace=False),
            reduceat=reference.reduceat,
        )
        functools.update_wrapper(self, function)

    def __reduce__(self) -> str:
        return self.__name__

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array: ...  # type: ignore[override]


def elementwise(name: str, formula: Formula, *operands: Any, like: Formula | None = None) -> Any:
    """Maps `formula`, a function of scalars in the operands' own dtypes, over the operands.

    `like`, by default the formula, is the plain JAX function whose conventions hold. It decides
    the results' dtypes and weak types and which errors are raised, and it computes the dtypes that
    kernels do not cover. The formula's results are cast to its dtypes.
    """
    return _apply(name, lambda _: formula, operands, like or formula)


def floating(
    name: str, formula: Formula, *operands: Any, like: Formula, of_integers: Formula | None = None
) -> Array:
    """As `elementwise`, for a formula `f(*operands, dtype)` in float32 or float64.

    The operands are promoted to the result's `dtype`, widened, and the result is rounded once.
    Where `like` yields no float, it is its own formula. `of_integers` is a shorter formula for
    booleans and integers of up to 16 bits, which are finite and have exact sums.
    """

    def for_result(dtype: np.dtype) -> Formula:
        def rounded_once(*scalars: Array) -> Array:
            wide = [intrinsics.recast(compat.convert(x, dtype), working(dtype)) for x in scalars]
            short = all(x.dtype.kind in "biu" and x.dtype.itemsize <= 2 for x in scalars)
            chosen = of_integers if of_integers and short else formula
            return intrinsics.recast(chosen(*wide, dtype=dtype), dtype)

        return rounded_once if jnp.issubdtype(dtype, jnp.floating) else like

    return _apply(name, for_result, operands, like)


def promoted(name: str, formula: Formula, *operands: Any, like: Formula) -> Any:
    """As `elementwise`, for a formula whose operands are all promoted to the result's dtype."""

    def for_result(dtype: np.dtype) -> Formula:
        return lambda *scalars: formula(*(compat.convert(x, dtype) for x in scalars))

    return _apply(name, for_result, operands, like)


def by_order(name: str, like: Formula, *operands: Any) -> Array:
    """As `elementwise`, for a function that selects by order. No operand wraps around."""
    formula = functools.partial(ordering.bounded, like)
    return elementwise(name, formula, *operands, like=for_every_real(formula, like))


def for_every_real(formula: Formula, like: Formula) -> Formula:
    """`like`, with `formula` in its place on arrays of the real dtypes that kernels lack."""

    def chosen(*operands: Any, **options: Any) -> Any:
        conventional = like(*operands, **options)
        given = [jax.typeof(x).dtype for x in (*operands, *options.values())]
        if dtypes.unsupported_reason(given) and all(map(dtypes.is_real, given)):
            return formula(*operands, **options)
        return conventional

    return chosen


def is_literal(parameter: Any) -> TypeGuard[float]:
    """A parameter that the caller gives is traced, so only a default is still a Python number."""
    return type(parameter) in (int, float)


def with_options(
    name: str, formula: Formula, x: Any, like: Formula | None = None, **options: Any
) -> Array:
    """As `elementwise`, for functions `f(x, **options)`. Defaults and `None` are not operands."""
    given = {k: v for k, v in options.items() if v is not None and not is_literal(v)}
    fixed = {k: v for k, v in options.items() if k not in given}
    ours, theirs = (positional(f, given, **fixed) for f in (formula, like or formula))
    return elementwise(name, ours, x, *given.values(), like=theirs)


def positional(function: Formula, keywords: Iterable[str], **fixed: Any) -> Formula:
    """`function(x, **fixed)`, taking these keyword arguments by position after x."""
    names = [*keywords]  # a formula outlives its trace, so it must not hold a dict of tracers
    return lambda x, *values: function(x, **fixed, **dict(zip(names, values, strict=True)))


def _apply(
    name: str, formula_for: Callable[[np.dtype], Formula], operands: Sequence[Any], like: Formula
) -> Any:
    arrays = [as_array(name, x, position) for position, x in enumerate(operands)]
    avals = [jax.typeof(x) for x in arrays]
    expected, structure = jax.tree.flatten(_conventional_result(name, like, avals))
    if reason := dtypes.unsupported_reason(x.dtype for x in (*avals, *expected)):
        if (backend := backends.current()) in backends.DEMANDING_KERNELS:
            raise lowering.unsupported(name, backend, reason)
        return like(*arrays)

    def typed(*scalars: Array) -> list[Array]:
        results = jax.tree.leaves(formula_for(expected[0].dtype)(*scalars))
        pairs = zip(results, expected, strict=True)
        return [compat.convert(y, want.dtype, want.weak_type) for y, want in pairs]

    traced = program.trace(name, typed, avals, reference=lambda *xs: jax.tree.leaves(like(*xs)))
    return jax.tree.unflatten(structure, primitive.bind(traced, *arrays))


def operand(name: str, x: Any, position: int = 0) -> Any:
    """Checks an argument, and follows `__jax_array__`. It launches nothing."""
    if isinstance(x, _OPERAND_TYPES):
        return x
    if getattr(x, "__jax_array__", None) is not None:
        return x.__jax_array__()
    raise TypeError(
        f"{name} requires ndarray or scalar arguments, got {type(x)} at position {position}."
    )


def real_operand(name: str, x: Any) -> Any:
    """As `operand`, for a function that takes a Python integer of any size, unlike `jit`."""
    if type(x) is int and x.bit_length() >= (64 if jax.config.jax_enable_x64 else 32):
        return float(x)
    return operand(name, x)


def as_array(name: str, x: Any, position: int = 0) -> Array:
    checked = operand(name, x, position)
    return checked if isinstance(checked, Array) else jnp.asarray(checked)


def result_dtype(name: str, like: Formula, *operands: Any) -> np.dtype:
    """The dtype that JAX's function `like` gives, or its error."""
    avals = [jax.typeof(as_array(name, x, position)) for position, x in enumerate(operands)]
    return _conventional_result(name, like, avals).dtype


def promote(*operands: Array) -> list[Array]:
    """The operands in their common dtype."""
    dtype, weak_type = jax.dtypes.result_type(*operands, return_weak_type_flag=True)
    return [compat.convert(x, dtype, weak_type) for x in operands]


def integers_only(formula: Formula) -> Formula:
    """Gives a formula on integers of one dtype `jnp`'s promotion and broadcasting."""

    def checked(*operands: Array) -> Array:
        common = promote(*operands)
        if not jnp.issubdtype(common[0].dtype, jnp.integer):
            raise TypeError(f"the operands must be integers, got {common[0].dtype}")
        aval = jax.typeof(common[0])
        return compat.convert(formula(*broadcast(*common)), aval.dtype, aval.weak_type)

    return checked


def broadcast(*operands: Array) -> list[Array]:
    """The operands in their common shape, under the user's setting for rank promotion."""
    shape = functools.reduce(jnp.logical_and, (jnp.zeros(x.shape, bool) for x in operands)).shape
    return [jnp.broadcast_to(x, shape) for x in operands]


def _conventional_result(name: str, like: Formula, avals: Sequence[Any]) -> Any:
    """What JAX's function returns. Its errors keep their type, and gain the op and operands."""
    try:
        with compat.single_device():
            # JAX 0.10 would narrow the explicit 64-bit dtype of a `ShapeDtypeStruct`.
            operands = [jax.core.ShapedArray(a.shape, a.dtype, a.weak_type) for a in avals]
            return jax.eval_shape(like, *operands)
    except (TypeError, ValueError) as error:
        if isinstance(error, jax.errors.JAXTypeError):
            raise
        described = ", ".join(f"{a.dtype}{list(a.shape)}" for a in avals)
        raise type(error)(f"{name}({described}): {error}") from None

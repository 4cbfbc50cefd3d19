"""Chooses a route once the platform is known, and lowers a computation along it."""

import contextlib
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.extend import source_info_util
from jax.interpreters import mlir

from jax_elemwise._jax import compat, passes
from jax_elemwise.core import obstacles, sharding, targets
from jax_elemwise.core.backends import Backend
from jax_elemwise.ir import markers, portable, spec, tags
from jax_elemwise.ir.errors import UnsupportedError
from jax_elemwise.ir.target import Site, Target

P = ParamSpec("P")
T = TypeVar("T")

# An op is not marked for the pass if even a fusion this many times its size would be too small.
_FUSION_GROWTH = 16
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Computation:
    """One computation in the form that each route needs.

    `inline` computes it from arrays with plain JAX operations. `describe` gives its kernel from
    the operands' shapes and dtypes, or raises `UnsupportedError` with the reason there is none.
    `per_shard` serves explicit sharding. From the types of the operands and results, it gives the
    operands' partition specs and the computation that turns their shards into the results' shards.
    `around` is for a kernel that XLA must prepare or finish: it gets a function that launches the
    kernel, and the operands, and returns the results.
    """

    name: str
    inline: Callable[..., Sequence[Array]]
    describe: Callable[..., spec.Kernel]
    per_shard: Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], "Computation"]] | None = (
        None
    )
    around: Callable[[Callable[..., list[Array]], Sequence[Array]], list[Array]] | None = None


@dataclasses.dataclass(frozen=True)
class Route:
    """What a computation was lowered to: a kernel, or XLA for the given reason."""

    name: str
    kernel: spec.Kernel | None
    reason: str = ""
    target: Target | None = None


_routes: contextvars.ContextVar[list[Route] | None] = contextvars.ContextVar("routes", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Route]]:
    """Collects the routes that this thread takes. A lowering that JAX has cached takes none."""
    routes: list[Route] = []
    token = _routes.set(routes)
    try:
        yield routes
    finally:
        _routes.reset(token)


_for_recording = contextvars.ContextVar("for_recording", default=False)


@contextlib.contextmanager
def for_recording() -> Iterator[None]:
    """Exports a kernel that is not exportable as plain HLO, tagged for the pass to compile."""
    token = _for_recording.set(True)
    try:
        yield
    finally:
        _for_recording.reset(token)


def is_reporting() -> bool:
    """Whether anybody would see a route that is recorded now."""
    return _routes.get() is not None or _log.isEnabledFor(logging.DEBUG)


def record(route: Route) -> None:
    if route.kernel is None:
        _log.debug("%s stays with XLA: %s", route.name, route.reason)
    if (routes := _routes.get()) is not None:
        routes.append(route)


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Marks the body of one of our own `jit`s, so that lowering can tell when it is the outermost.

    The mark is the frame of `_marked` in the traceback of each equation. Transformations keep that,
    and JAX replaces it with the caller's when it inlines the body in another `jit`. Deciding during
    lowering leaves nothing but `jit`'s own dispatch on the path of a call.
    """

    @functools.wraps(function)
    def entered(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.config.jax_disable_jit:  # then any trace under way is the caller's
            return function(*args, **kwargs)
        return _marked(function, args, kwargs)

    return entered


def _marked(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    # In a backward pass, JAX would give new equations the traceback of the forward one.
    inherited = source_info_util.current().traceback
    fresh = None if inherited is None or _is_marked(inherited) else inherited.get_traceback()
    with source_info_util.user_context(fresh):
        return function(*args, **kwargs)


def is_eager(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the equation is from a direct call of an entry point, also under `grad` or `vmap`.

    JAX gives the traceback only to a rule that is registered with `cacheable=False`.
    """
    return ctx.traceback is not None and _is_marked(ctx.traceback)


def _is_marked(traceback: Any) -> bool:
    return any(code is _marked.__code__ for code in traceback.raw_frames()[0])


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[Any],
    computation: Computation,
    backend: Backend,
    *,
    site: Site,
) -> Any:
    reason = "the backend is 'xla'"
    if backend != "xla":
        rule = _kernel_rule(ctx, computation, backend, site)
        if not isinstance(rule, str):
            return rule(*values)
        if backend != "auto":
            raise unsupported(computation.name, backend, rule)
        reason = rule
    record(Route(computation.name, None, reason))
    is_offloaded = site.obstacle == obstacles.OFFLOADED
    meets_pass = backend == "auto" and not is_offloaded
    inline = _tagged(ctx, computation) if meets_pass else computation.inline
    with portable.compiled_for((*compat.lowering_platforms(ctx), *["cpu"] * is_offloaded)):
        return mlir.lower_fun(inline)(obstacles.in_device_memory(ctx), *values)


def unsupported(name: str, backend: str, reason: str) -> UnsupportedError:
    """The error of a backend that promises a kernel and cannot make one."""
    return UnsupportedError(
        f"{name} cannot run on the {backend!r} backend: {reason}. The 'auto' backend uses XLA here."
    )


def pass_target(ctx: mlir.LoweringRuleContext) -> Target | None:
    """The target for which the pass will see this program, if it will."""
    platform, *others = compat.lowering_platforms(ctx)
    target = None if others else targets.for_pass(compat.lowering_client(ctx), platform)
    return None if target is None or passes.unavailable_reason(platform) else target


def _tagged(ctx: mlir.LoweringRuleContext, computation: Computation) -> Callable[..., Any]:
    """The inline form, with what it traces marked for the pass if that will see this program."""
    if (target := pass_target(ctx)) is None:
        return computation.inline

    small = target.screen(_FUSION_GROWTH * _nbytes(ctx), Site("fusion"))

    def marked(*operands: Array) -> Sequence[Array]:
        marking = contextlib.nullcontext() if small else markers.enabled(target.dialect)
        with tags.op(computation.name, target.version), marking:
            return computation.inline(*operands)

    return marked


def _lower_for_recording(
    ctx: mlir.LoweringRuleContext, computation: Computation, *values: Any
) -> Any:
    """Plain HLO with tags but no markers, since a marker names a program of this process."""

    def tagged(*operands: Array) -> Sequence[Array]:
        with tags.op(computation.name, tags.RECORDED):
            return computation.inline(*operands)

    with portable.compiled_for(compat.lowering_platforms(ctx)):
        return mlir.lower_fun(tagged)(ctx, *values)


def _nbytes(ctx: mlir.LoweringRuleContext) -> int:
    """The size of the operands and results. One with a symbolic shape counts as empty."""
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    return sum(x.size * x.dtype.itemsize for x in avals if isinstance(x.size, int))


def _failure(name: str, backend: Backend, step: str, error: Exception) -> str:
    """The reason to use XLA after an unforeseen error. Only `auto` may go on, with a warning."""
    if backend != "auto":
        raise error
    _log.warning("Leaving %s to XLA.", name, exc_info=error)
    return f"{step} its kernel failed with {type(error).__name__}: {error}"


def _kernel_rule(
    ctx: mlir.LoweringRuleContext, computation: Computation, backend: Backend, site: Site
) -> Callable[..., Any] | str:
    """A function that lowers the kernel, or the reason why there is none. This emits no code."""
    target = targets.for_lowering(ctx, backend)
    if isinstance(target, str):
        return target
    if site.obstacle:
        return site.obstacle
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    if not all(isinstance(n, int) for x in avals for n in x.shape):
        return "kernels need fixed shapes, and these are symbolic"
    if backend == "auto" and (reason := target.screen(_nbytes(ctx), site)):
        return reason
    if not any(y.size for y in ctx.avals_out):
        return functools.partial(mlir.lower_fun(computation.inline), ctx)

    split = sharding.split_of(ctx)
    if backend == "simulate" and split == "automatic":
        split = "none"  # JAX runs a callback on one device, which is slow but gives the same values
    if split == "automatic":
        return (
            "XLA partitions this program automatically, and would gather a kernel's operands on"
            " every device; use explicit sharding or shard_map"
        )
    operands, results = ctx.avals_in, ctx.avals_out
    if split == "explicit":
        if backend == "auto" or computation.per_shard is None:
            return "the operands are sharded; call it inside shard_map"
        specs, computation = computation.per_shard(operands, results)
        mesh = results[0].sharding.mesh
        operands, results = sharding.shards(mesh, operands, specs), sharding.shards(mesh, results)

    try:
        kernel = computation.describe(*operands)
        if reason := target.unsupported_reason(kernel):
            return reason
        if backend == "auto" and not (verdict := target.verdict(kernel, site)).pays:
            return verdict.reason
    except UnsupportedError as error:
        return str(error)
    except Exception as error:
        return _failure(computation.name, backend, "describing", error)
    if compat.lowering_client(ctx) is None and not target.exportable:
        if _for_recording.get():
            return functools.partial(_lower_for_recording, ctx, computation)
        return "an exported program must run on other machines, so it holds no code for this one"
    try:
        built = target.build(kernel)
    except Exception as error:
        return _failure(computation.name, backend, "building", error)

    def launch(*arrays: Array) -> list[Array]:
        return built([x.reshape(-1) for x in arrays])

    def call(*arrays: Array) -> list[Array]:
        if computation.around:
            return computation.around(launch, arrays)
        return [x.reshape(y.shape) for x, y in zip(launch(*arrays), results, strict=True)]

    def rule(*values: Any) -> Any:
        record(Route(computation.name, kernel, target=target))
        with targets.lowering_for(target):
            if split == "explicit":
                return mlir.lower_fun(sharding.on_each_shard(call, specs, ctx.avals_out))(
                    ctx, *values
                )
            with compat.single_device():
                return mlir.lower_fun(call)(sharding.without_mesh(ctx), *values)

    return rule

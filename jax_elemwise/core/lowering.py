"""Chooses a route once the platform is known, and lowers a computation along it."""

import contextlib
import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from jax import Array
from jax.interpreters import mlir

from jax_elemwise._jax import compat
from jax_elemwise.core import sharding
from jax_elemwise.core.backends import Backend
from jax_elemwise.ir import spec
from jax_elemwise.pallas import support
from jax_elemwise.plugin import hook

P = ParamSpec("P")
T = TypeVar("T")

_WHOLE_PROGRAM = "elemwise_"
_SIMULATED = (9, 0)
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Computation:
    """One computation in the form that each route needs.

    `inline` computes it from arrays with plain JAX operations. `describe` gives its kernel from
    the operands' shapes and dtypes, or raises `NotImplementedError` with the reason there is none.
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


def record(route: Route) -> None:
    if route.kernel is None:
        _log.debug("%s stays with XLA: %s", route.name, route.reason)
    if (routes := _routes.get()) is not None:
        routes.append(route)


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
    if backend == "xla":
        reason = "the backend is 'xla'"
    elif backend == "auto" and not alone:
        reason = "inside jit, XLA fuses it with its neighbours"
    else:
        try:
            rule = _kernel_rule(ctx, computation, backend)
        except NotImplementedError as obstacle:
            reason = str(obstacle)
            if backend != "auto":
                raise support.refusal(computation.name, backend, reason) from None
        else:
            return rule(*values)
    record(Route(computation.name, None, reason))
    inline = computation.inline
    if backend == "auto":
        inline = hook.tagged(ctx, computation.name, inline)
    return mlir.lower_fun(inline)(ctx, *values)


def _kernel_rule(
    ctx: mlir.LoweringRuleContext, computation: Computation, backend: Backend
) -> Callable[..., Any]:
    """What lowers the kernel. Every obstacle is found first, before anything is emitted."""
    capability = _SIMULATED if backend == "simulate" else _target_capability(ctx, backend)
    avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    if not all(isinstance(n, int) for x in avals for n in x.shape):
        raise NotImplementedError("kernels need fixed shapes, and these are symbolic")
    if not any(y.size for y in ctx.avals_out):
        return functools.partial(mlir.lower_fun(computation.inline), ctx)

    split = sharding.split_of(ctx)
    if backend == "simulate" and split == "automatic":
        split = "none"  # JAX runs a callback on one device, which is slow but gives the same values
    if split == "automatic":
        raise NotImplementedError(
            "XLA partitions this program automatically, and would gather a kernel's operands on"
            " every device; use explicit sharding or shard_map"
        )
    operands, results = ctx.avals_in, ctx.avals_out
    if split == "explicit":
        if backend == "auto" or computation.per_shard is None:
            raise NotImplementedError("the operands are sharded; call it inside shard_map")
        specs, computation = computation.per_shard(operands, results)
        operands, results = sharding.shards(operands, specs), sharding.shards(results)

    kernel = computation.describe(*operands)
    if reason := support.kernel_obstacle(kernel, capability):
        raise NotImplementedError(reason)

    def launch(*arrays: Array) -> list[Array]:
        return _launcher(backend)(kernel, [x.reshape(-1) for x in arrays])

    def call(*arrays: Array) -> list[Array]:
        if computation.around:
            return computation.around(launch, arrays)
        return [x.reshape(y.shape) for x, y in zip(launch(*arrays), results, strict=True)]

    def rule(*values: Any) -> Any:
        record(Route(computation.name, kernel))
        with compat.mosaic_architecture(capability):
            if split == "explicit":
                return mlir.lower_fun(sharding.on_each_shard(call, specs, ctx.avals_out))(
                    ctx, *values
                )
            with compat.single_device():
                return mlir.lower_fun(call)(sharding.without_mesh(ctx), *values)

    return rule


def _target_capability(ctx: mlir.LoweringRuleContext, backend: Backend) -> tuple[int, int]:
    """The compute capability to lower for. Mosaic aborts the process on a GPU older than that."""
    platforms = compat.lowering_platforms(ctx)
    if platforms != ("cuda",):
        raise NotImplementedError(
            f"kernels need an NVIDIA GPU, but the program is compiled for {', '.join(platforms)}"
        )
    capability = min(compat.target_capabilities(ctx), default=None) or compat.forced_architecture()
    if capability is None and backend == "auto":
        raise NotImplementedError("the GPU that will run the program is not known")
    return capability or compat.OLDEST_CAPABILITY


def _launcher(backend: Backend) -> Callable[[spec.Kernel, Sequence[Array]], list[Array]]:
    # Imported late: these load Mosaic, which a process without a GPU never needs.
    if backend == "simulate":
        from jax_elemwise import simulator

        return simulator.call
    from jax_elemwise.pallas import launch

    return launch.call

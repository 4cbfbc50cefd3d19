"""Connects the pass to XLA, and says which compiles it applies to."""

import contextlib
import contextvars
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from jax.extend import backend as clients
from jax.extend import xla
from jax.interpreters import mlir

from jax_elemwise._jax import compat
from jax_elemwise.core import backends
from jax_elemwise.ir import tags

P = ParamSpec("P")
T = TypeVar("T")
Capability = tuple[int, int]

log = logging.getLogger("jax_elemwise.plugin")

_lock = threading.RLock()
_everything = False
_observed = contextvars.ContextVar("observed", default=False)
# The targets of the compiles under way that take every fusion. XLA may call from another thread.
_compiling: list[Capability] = []


def obstacle() -> str | None:
    """Registers the pass if it is not yet, which initialises JAX's backends. Why it cannot run."""
    with _lock:
        return _register()


@functools.cache
def _register() -> str | None:
    if not compat.HAS_GPU_PASSES:
        reason = "it needs JAX 0.11 or later"
    else:
        try:
            xla.register_hlo_module_transformation(
                _transform,
                name="jax_elemwise",
                stage=xla.PipelineStage.POST_SCHEDULER,
                platforms="cuda",
            )
            return None
        except Exception as error:
            reason = f"XLA did not accept it ({type(error).__name__}: {error})"
    log.warning("Inside jit, XLA's kernels stay in place. The pass is off: %s.", reason)
    return reason


def _transform(serialized: bytes) -> bytes | None:
    everything = _target(None) if _takes_everything() else None
    if not (everything or _observed.get() or tags.OP.encode() in serialized):
        return None
    try:
        from jax_elemwise.plugin.passes import swap  # loads protobuf and Mosaic

        return swap.run(serialized, everything)
    except Exception:
        log.warning("The pass failed, so this program keeps all of XLA's kernels.", exc_info=True)
        return None


def tagged(ctx: mlir.LoweringRuleContext, name: str, function: Callable[P, T]) -> Callable[P, T]:
    """`function` with what it traces marked for the pass, if that will see this program."""
    client = compat.lowering_client(ctx)
    capability = _target(client) if client and compat.lowering_platforms(ctx) == ("cuda",) else None
    if capability is None or obstacle():
        return function

    def marked(*args: P.args, **kwargs: P.kwargs) -> T:
        with tags.op(name, capability):
            return function(*args, **kwargs)

    return marked


def _target(client: Any) -> Capability | None:
    """The GPU generation that `client` compiles for, or by default that a compile under way is for.

    Mosaic serves one generation in a process. So a described GPU is a target only in an offline
    build, which keeps Mosaic in another process, and mixed GPUs are none.
    """
    if forced := compat.forced_architecture():
        return forced
    if client is None:
        return min(_compiling, default=None)
    try:
        if client is not clients.get_backend("cuda"):
            return None
    except RuntimeError:
        return None
    name, *others = {device.compute_capability for device in client.local_devices()}
    major, minor = map(int, name.split("."))
    return None if others else (major, minor)


def take_everything(enabled: bool) -> None:
    """Extends the pass to fusions without our ops, or stops. It initialises no backend."""
    global _everything
    with _lock:
        _intercept()
        _everything = enabled


def _takes_everything() -> bool:
    return _everything and backends.current() != "xla"


@contextlib.contextmanager
def observing() -> Iterator[None]:
    """Shows the pass every GPU program that this thread compiles, and none from the cache."""
    with _lock:
        _intercept()
    token = _observed.set(True)
    try:
        yield
    finally:
        _observed.reset(token)


@functools.cache
def _intercept() -> None:
    compat.intercept_compiles(_around_compile, _cache_salt)


@contextlib.contextmanager
def _around_compile(client: Any) -> Iterator[None]:
    target = _target(client) if _takes_everything() and client.platform != "cpu" else None
    with contextlib.ExitStack() as stack:
        if target and not obstacle() and not compat.forced_architecture():
            _compiling.append(target)
            stack.callback(_compiling.remove, target)
        yield


def _cache_salt() -> str | None:
    """The persistent cache's key ignores passes, and only our own ops carry tags."""
    if _observed.get():
        return None
    return f"jax_elemwise {tags.version()}" if _takes_everything() else ""

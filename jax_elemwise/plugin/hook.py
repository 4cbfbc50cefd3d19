"""Hooks into JAX's compiles, to tell the pass which of them it applies to."""

import contextlib
import contextvars
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any

from jax_elemwise._jax import compat, passes
from jax_elemwise.core import backends, targets
from jax_elemwise.cpu import isa
from jax_elemwise.ir import tags
from jax_elemwise.ir.target import Target

log = logging.getLogger("jax_elemwise.plugin")

_lock = threading.RLock()
_installed = False
_observed = contextvars.ContextVar("observed", default=False)
# The platform and target of each compile under way while `install` is on. XLA may call the pass
# from another thread.
_compiling: list[tuple[str, Target]] = []
# The context of each observed compile under way, for a pass that runs on such a thread.
_observers: list[contextvars.Context] = []
_in_compile = contextvars.ContextVar("in_compile", default=False)


def callers_context() -> contextvars.Context:
    """The context in which to run the pass.

    XLA may call the pass on a thread of its own. That then gets the context of the latest compile
    that is being observed, so that its decisions are recorded.
    """
    if not _in_compile.get() and (contexts := _observers[-1:]):
        return contexts[0].copy()
    return contextvars.copy_context()


def is_observed() -> bool:
    return _observed.get()


def installed_target(platform: str) -> Target | None:
    """While `install` is on, the target of the compile under way."""
    if not _is_installed():
        return None
    if platform == "cuda" and (forced := compat.forced_architecture()):
        return targets.gpu(forced)
    return next((target for name, target in _compiling if name == platform), None)


def set_installed(enabled: bool) -> None:
    """Extends the pass to fusions without our ops, or stops. It initialises no backend."""
    global _installed
    with _lock:
        _intercept()
        _installed = enabled


def _is_installed() -> bool:
    return _installed and backends.current() != "xla"


@contextlib.contextmanager
def observing() -> Iterator[None]:
    """Shows the pass every program that this thread compiles, and none from the cache."""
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
    platform = "cpu" if client.platform == "cpu" else "cuda"
    target = targets.for_pass(client, platform) if _is_installed() else None
    with contextlib.ExitStack() as stack:
        stack.callback(_in_compile.reset, _in_compile.set(True))
        if _observed.get():
            _observers.append(context := contextvars.copy_context())
            stack.callback(_observers.remove, context)
        if target and not passes.unavailable_reason(platform) and not compat.forced_architecture():
            _compiling.append((platform, target))
            stack.callback(_compiling.remove, (platform, target))
        yield


def _cache_salt() -> str | None:
    """What to add to the persistent cache's key, or `None` to bypass the cache.

    The key ignores passes. A program with our ops differs by their tags, but one that only
    `install` changes would otherwise share its key with the plain program.
    """
    if _observed.get():
        return None
    return f"jax_elemwise {tags.version()} {isa.cap()}" if _is_installed() else ""

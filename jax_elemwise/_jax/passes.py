"""Registers the HLO pass with XLA. The package's `__init__` supplies the pass itself."""

import functools
import logging
import threading
from collections.abc import Callable

from jax.extend import xla

from jax_elemwise._jax import compat

# From the platform and a serialized, scheduled module to the edited one, or `None` to keep it.
Transform = Callable[[str, bytes], bytes | None]

_log = logging.getLogger("jax_elemwise.plugin")
_lock = threading.RLock()
_transform: Transform


def connect(transform: Transform) -> None:
    global _transform
    _transform = transform


def unavailable_reason(platform: str) -> str | None:
    """Why the pass cannot run. It is registered now if it can, which initialises JAX's backends."""
    with _lock:
        return _register(platform)


@functools.cache
def _register(platform: str) -> str | None:
    if not (reason := compat.pass_unsupported_reason(platform)):
        try:
            xla.register_hlo_module_transformation(
                lambda module: _transform(platform, module),
                name=f"jax_elemwise_{platform}",
                stage=xla.PipelineStage.POST_SCHEDULER,
                platforms=platform,
            )
            return None
        except Exception as error:
            reason = f"XLA did not accept it ({type(error).__name__}: {error})"
    _say_once(reason)
    return reason


@functools.cache
def _say_once(reason: str) -> None:
    _log.warning("Inside jit, XLA's kernels stay in place. The pass is off: %s.", reason)

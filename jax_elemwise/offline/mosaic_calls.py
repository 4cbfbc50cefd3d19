"""Finds Mosaic's custom calls, and keeps XLA from compiling them in this process.

A process can assemble Mosaic kernels only for the first GPU generation that it meets, so one
offline compile would break later ones, even for a real device. A call is therefore renamed at the
last moment, XLA is told to skip calls that it does not know, and a worker compiles the kernel.
"""

import contextlib
import contextvars
import functools
import re
import threading
from collections.abc import Iterator
from typing import Any

from jax.extend import xla
from jax.extend.mlir import ir

from jax_elemwise._jax import compat, passes
from jax_elemwise.pallas.target import CALL_PREFIX, CALL_TARGET

# As long as the real target, so that it can replace that inside a serialized proto.
_HIDDEN = f"{CALL_PREFIX}_--"
COMPILER_OPTIONS = {"xla_gpu_mock_custom_calls": True}

_CONFIG = re.compile(
    rf'custom_call_target="{CALL_TARGET}".*?backend_config=(\{{(?:[^"}}]|"[^"]*")*\}})'
)

_lock = threading.Lock()
_hiding = contextvars.ContextVar("hiding", default=False)


def in_module(module: Any) -> list[Any]:
    """The calls in a StableHLO module."""
    calls = []

    def visit(op: Any) -> ir.WalkResult:
        if (
            op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value == CALL_TARGET
        ):
            calls.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return calls


def configs_in_hlo(hlo: str) -> list[str]:
    """Each call's configuration, as MLIR text."""
    return _CONFIG.findall(hlo)


def revealed(hlo: str) -> str:
    """HLO text with the calls under their own name again."""
    return hlo.replace(_HIDDEN, CALL_TARGET)


@contextlib.contextmanager
def hidden(module: Any) -> Iterator[None]:
    """Renames the calls of `module` for this thread's compile, and any that a pass adds."""
    if not compat.HAS_GPU_PASSES:
        for op in in_module(module):
            op.attributes["call_target_name"] = ir.StringAttr.get(_HIDDEN, module.context)
        yield
        return

    with _lock:
        _register_renaming()
    token = _hiding.set(True)
    try:
        yield
    finally:
        _hiding.reset(token)


@functools.cache
def _register_renaming() -> None:
    """It is never unregistered, as that would free it while another thread may be compiling."""

    def rename(proto: bytes) -> bytes | None:
        if not _hiding.get() or CALL_TARGET.encode() not in proto:
            return None
        return proto.replace(CALL_TARGET.encode(), _HIDDEN.encode())

    # Passes run in the order of registration, and the plugin's must come first.
    passes.unavailable_reason("cuda")
    xla.register_hlo_module_transformation(
        rename,
        name="jax_elemwise_offline",
        stage=xla.PipelineStage.POST_SCHEDULER,
        platforms="cuda",
    )

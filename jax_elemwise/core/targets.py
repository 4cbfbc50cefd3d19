"""Finds the target that a program is compiled for."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import backend as clients
from jax.interpreters import mlir

from jax_elemwise._jax import compat
from jax_elemwise.core.backends import Backend
from jax_elemwise.cpu import isa, launch
from jax_elemwise.cpu.target import Cpu
from jax_elemwise.ir import spec, tags
from jax_elemwise.ir.target import Target
from jax_elemwise.pallas.target import CALL_PREFIX, Capability, Gpu

# Global, because XLA runs the pass on threads of its own.
_substitutes: list[Callable[[Target], Target]] = [lambda target: target]
_described_as_present: list[Any] = []


@contextlib.contextmanager
def substituted(substitute: Callable[[Target], Target]) -> Iterator[None]:
    """Compiles for `substitute(target)` in place of each target, to try another rule or generator.

    It does not reach the programs that JAX has already compiled.
    """
    _substitutes.append(substitute)
    try:
        yield
    finally:
        _substitutes.remove(substitute)


def _chosen(target: Target) -> Target:
    return _substitutes[-1](target)


@dataclasses.dataclass(frozen=True)
class _SimulatedGpu(Gpu):
    def build(self, kernel: spec.Kernel) -> Callable[[Sequence[Array]], list[Array]]:
        from jax_elemwise import simulator  # loads Mosaic and the CUDA compiler

        return lambda operands: simulator.call(kernel, operands)


@dataclasses.dataclass(frozen=True)
class _PresentGpu(Gpu):
    """Tries each kernel's compile as it is built, while XLA's code can still take its place."""

    device: Any = None

    def build(self, kernel: spec.Kernel) -> Callable[[Sequence[Array]], list[Array]]:
        _try_compile(kernel, self)
        return super().build(kernel)


@functools.lru_cache(maxsize=64)
def _try_compile(kernel: spec.Kernel, target: _PresentGpu) -> None:
    from jax_elemwise.pallas import launch  # loads Mosaic

    def compile_() -> None:
        with compat.single_device(), jax.disable_jit(False):
            built = Gpu.build(target, kernel)
            launch.lower_standalone(built, kernel, target.capability, target.device).compile()

    compat.outside_any_trace(compile_)


@contextlib.contextmanager
def as_present(device: Any) -> Iterator[None]:
    """Treats a described GPU as this process's own, so that a compile goes as it would with one.

    Mosaic then compiles in this process, which it ties to that GPU's generation.
    """
    _described_as_present.append(device)
    try:
        yield
    finally:
        _described_as_present.remove(device)


def _own_gpus() -> list[Any]:
    try:
        return _described_as_present or clients.get_backend("cuda").local_devices()
    except RuntimeError:
        return []


def _present_gpus(client: Any) -> list[Any]:
    """The client's GPUs if they are this process's own, and not merely described."""
    return [] if client is None else [x for x in _own_gpus() if x.client is client]


def trial_device(target: Target) -> Any:
    """The GPU to try a kernel's compile for. An offline build has none, and a CPU needs none."""
    return _own_gpus()[0] if isinstance(target, Gpu) and not compat.forced_architecture() else None


def for_lowering(ctx: mlir.LoweringRuleContext, backend: Backend) -> Target | str:
    """The target of a kernel that is lowered now, or the reason why there is none."""
    if backend == "simulate":
        return _chosen(_SimulatedGpu((9, 0), "simulate"))
    platforms = compat.lowering_platforms(ctx)
    if platforms == ("cpu",) and backend != "pallas":
        return host()
    if platforms != ("cuda",) or backend == "cpu":
        needed = {"cpu": "a CPU", "pallas": "an NVIDIA GPU"}.get(backend, "a CPU or an NVIDIA GPU")
        return f"kernels need {needed}, but the program is compiled for {', '.join(platforms)}"
    capability = min(compat.target_capabilities(ctx), default=None) or compat.forced_architecture()
    if capability is None and backend == "auto":
        return "the GPU that will run the program is not known"
    capability = capability or compat.OLDEST_CAPABILITY
    if backend == "auto" and (gpus := _present_gpus(compat.lowering_client(ctx))):
        return _chosen(_PresentGpu(capability, device=gpus[0]))
    return gpu(capability)


def gpu(capability: Capability) -> Target:
    return _chosen(Gpu(capability))


def host() -> Target | str:
    """This machine's CPU, or the reason why it has no kernels."""
    found = isa.for_host()
    return found if isinstance(found, str) else _chosen(Cpu(found))


def reduces_rows(backend: Backend) -> bool:
    """Whether a kernel traced now may reduce rows, as only a CPU kernel can.

    The platform is not known until lowering. If this guess is wrong, XLA runs the function.
    """
    if backend != "auto":
        return backend == "cpu"
    return jax.default_backend() == "cpu" and not compat.forced_architecture()


def _host_for_pass() -> Target | None:
    if isinstance(found := host(), str):
        return None
    if jax.config.jax_compilation_cache_dir:
        try:
            launch.register()  # the cache may hold the program, and then no kernel is built
        except Exception:
            logging.getLogger("jax_elemwise").warning("Leaving the CPU to XLA.", exc_info=True)
            return None
    return found


def for_pass(client: Any, platform: str) -> Target | None:
    """The target for which the pass may swap kernels into what `client` compiles.

    Mosaic serves one generation in a process. So a described GPU is a target only in an offline
    build, which keeps Mosaic in another process, and mixed GPUs are none.
    """
    if client is None or platform not in ("cpu", "cuda"):
        return None
    if platform == "cpu":
        return _host_for_pass()
    if forced := compat.forced_architecture():
        return gpu(forced)
    names = {device.compute_capability for device in _present_gpus(client)}
    return named(*names) if len(names) == 1 else None


def named(version: str) -> Target | None:
    """The target that a tag names, if this process has it."""
    if version == tags.RECORDED or version in isa.BY_NAME:
        return None if isinstance(found := host(), str) else found
    return gpu(capability) if (capability := compat.parse_capability(version)) else None


def is_kernel_call(call_target: str) -> bool:
    """Whether a custom call runs one of our kernels, on any target."""
    return call_target.startswith((CALL_PREFIX, launch.TARGET))


def lowering_for(target: Target) -> contextlib.AbstractContextManager[None]:
    """The context in which to lower a target's calls."""
    if isinstance(target, Gpu):
        return compat.mosaic_architecture(target.capability)
    return contextlib.nullcontext()

"""Runs cases on the device, in a process that may crash without ending the check."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jax_elemwise as je
from jax_elemwise import simulator
from jax_elemwise._jax import passes
from jax_elemwise.core import backends
from jax_elemwise.diagnostics import launches, measuring
from jax_elemwise.diagnostics.check.cases import Case
from jax_elemwise.ir import dtypes
from jax_elemwise.ir.errors import UnsupportedError

Catalogue = Callable[[str], list[Case]]

# Of a timed case, this many elements at each end are checked.
_SAMPLE = 2**19
_IMPORT_OFFSET = 16


@dataclasses.dataclass(frozen=True)
class Device:
    """`unsupported_reason` says why there are no kernels here, if there are none."""

    name: str
    backend: str
    case_ids: list[str]
    unsupported_reason: str = ""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`error` is the largest, in ULP. `microseconds` has the times of "ours", "jax" and "copy"."""

    case: str
    status: Literal["passed", "failed", "crashed", "skipped"]
    reason: str = ""
    error: float | None = None
    kernels: int = 0
    microseconds: dict[str, float] = dataclasses.field(default_factory=dict)


def serve(connection: Connection, catalogue: Catalogue) -> None:
    """Sends the `Device`, and then an `Outcome` for each index of a case that it receives."""
    chosen = backends.current()
    if chosen in ("cpu", "simulate"):
        jax.config.update("jax_platforms", "cpu")
    measuring.select_platform()
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    backend = chosen if chosen in backends.DEMANDING_KERNELS else "cpu" if on_cpu else "pallas"
    name = measuring.processor() if on_cpu else device.device_kind
    cases, unsupported_reason = catalogue(backend), ""
    try:
        with je.backend(backend):
            jax.jit(je.relu).lower(np.ones(8, np.float32))
    except (UnsupportedError, ImportError, ValueError) as error:
        unsupported_reason = str(error)
    connection.send(Device(name, backend, [case.id for case in cases], unsupported_reason))
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            connection.send(_outcome(cases[connection.recv()], backend))


def _outcome(case: Case, backend: backends.Backend) -> Outcome:
    platform = "cuda" if backend == "pallas" else "cpu"
    if case.route in ("jit", "install") and (reason := passes.unavailable_reason(platform)):
        return Outcome(case.id, "skipped", f"the pass is off: {reason}")
    try:
        with jax.enable_x64(any(x.dtype.endswith("64") for x in case.operands)):
            return _checked(case, backend)
    except Exception as error:
        has_float8 = any(jnp.dtype(x.dtype) in dtypes.FLOAT8 for x in case.operands)
        if has_float8 and isinstance(error, UnsupportedError):  # before Ada, GPUs lack it
            return Outcome(case.id, "skipped", str(error))
        return Outcome(case.id, "failed", f"{type(error).__name__}: {error}"[:2000])


def _checked(case: Case, backend: backends.Backend) -> Outcome:
    arrays = [operand.draw(seed) for seed, operand in enumerate(case.operands)]
    operands = list(map(_imported if case.route == "imported" else jnp.array, arrays))
    with _on_route(case, backend):
        results, kernels = _run(case, operands, simulated=backend == "simulate")
    if case.baseline:
        arrays, results = ([_ends(x) for x in group] for group in (arrays, results))
    with np.errstate(all="ignore"):
        expected = jax.tree.leaves(case.reference(*measuring.widened(arrays)))
    error = measuring.distance(results, expected, floor=case.floor)
    bound = measuring.promised_ulp(results[0].dtype) if case.bound is None else case.bound
    failed = functools.partial(Outcome, case.id, "failed", error=error, kernels=kernels)
    if not error <= bound:
        return failed(f"the error is {error:.3g} ULP, and the bound is {bound}")
    if not kernels:
        return failed("none of our kernels ran")
    with _on_route(case, backend):
        times = _microseconds(case.function, case.baseline, *operands) if case.baseline else {}
    return Outcome(case.id, "passed", "", error, kernels, times)


def _ends(x: Any) -> np.ndarray:
    flat = np.asarray(x).ravel()
    return np.concatenate([flat[:_SAMPLE], flat[-_SAMPLE:]])


@contextlib.contextmanager
def _on_route(case: Case, backend: backends.Backend) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(je.backend(backend if case.route == "demanded" else "auto"))
        if case.route == "install":
            je.install()
            stack.callback(je.uninstall)
        yield


def _run(case: Case, operands: Sequence[jax.Array], simulated: bool) -> tuple[list[Any], int]:
    """The results, and how many of our kernels are in the very executable that gave them."""
    direct = case.route != "jit" and isinstance(case.function, jax.stages.Wrapped)
    function: Any = case.function if direct else jax.jit(lambda *arrays: case.function(*arrays))
    compiled = function.lower(*operands).compile()
    with simulator.recording() as simulations:
        results = jax.block_until_ready(jax.tree.leaves(compiled(*operands)))
    found = launches.Launches(compiled)
    return results, len(simulations) if simulated else found.pallas_kernels + found.cpu_kernels


def _imported(array: np.ndarray) -> jax.Array:
    """The array in another owner's memory, a few bytes past the start, as a sliced tensor is."""
    skipped = _IMPORT_OFFSET // array.itemsize
    padded = np.concatenate([np.zeros(skipped, array.dtype), array.ravel()])
    if jax.default_backend() == "cpu":
        return jnp.from_dlpack(padded[skipped:].reshape(array.shape))
    owner = jnp.array(padded).block_until_ready()
    address = owner.unsafe_buffer_pointer() + _IMPORT_OFFSET
    view = dict(shape=array.shape, typestr=array.dtype.str, data=(address, False), version=2)
    imported = jnp.asarray(types.SimpleNamespace(__cuda_array_interface__=view))
    _owners.append(owner)
    return imported


# The interface for CUDA arrays does not keep their memory alive.
_owners: list[jax.Array] = []


def _microseconds(
    ours: Callable[..., Any], baseline: Callable[..., Any], x: jax.Array
) -> dict[str, float]:
    """Wall-clock times, interleaved. The copy is the faster of XLA's and ours."""
    words = jnp.zeros(x.nbytes // 4, np.uint32)
    jitted, copies = jax.jit(baseline), (jax.jit(jnp.invert), je.invert)
    calls = [lambda: ours(x), lambda: jitted(x), *(functools.partial(f, words) for f in copies)]
    own, reference, *copying = measuring.seconds_per_call(calls, seconds=0.25)
    return {"ours": 1e6 * own, "jax": 1e6 * reference, "copy": 1e6 * min(copying)}

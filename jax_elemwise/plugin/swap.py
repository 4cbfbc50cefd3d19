"""The pass: decides each fusion of a scheduled module, and swaps those that gain."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import jax

from jax_elemwise import compat
from jax_elemwise.fusion import aliasing
from jax_elemwise.pallas import spec, support
from jax_elemwise.plugin import buffers, calls, hlo, hook, rule, translate
from jax_elemwise.plugin.hook import Capability, log

T = TypeVar("T")

# The pass runs inside XLA's compile, so a step that never ended would hang the user's program.
_PATIENCE_SECONDS = 120
_REMEMBERED = 512


@dataclasses.dataclass(frozen=True)
class Decision:
    """What became of the fusion called `name`, which a swap does not rename.

    `kernel` is its translation if it has one, swapped or not. `nbytes` is what that moves, or else
    the size of the operands and results. `ops` names the ops of ours that it holds.
    """

    name: str
    swapped: bool
    reason: str
    nbytes: int
    kernel: spec.Kernel | None
    ops: tuple[str, ...]
    kind: str


_record: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar("record")


@contextlib.contextmanager
def recording() -> Iterator[list[Decision]]:
    """Collects a decision for every fusion that this thread compiles for a GPU in the block.

    There are none if this JAX cannot run the pass; `hook.obstacle()` then says why.
    """
    decisions: list[Decision] = []
    token = _record.set(decisions)
    try:
        with hook.observing():
            yield decisions
    finally:
        _record.reset(token)


def run(serialized: bytes, everything: Capability | None) -> bytes | None:
    """The edited module, or `None` to leave it as it is.

    With a capability in `everything`, it also considers fusions that hold none of our ops.
    """
    record = _record.get(None)
    graph = hlo.Graph(serialized)
    # XLA's autotuner compiles fusions alone, to choose among its own kernels for them.
    if not graph.module.name.startswith(("jit_", "pmap_")):
        return None
    module = _Module(graph, everything, explained=record is not None)
    fusions = list(graph.fusions())
    outcomes = [module.decide(fusion) for fusion in fusions]
    for fusion, (_, call) in zip(fusions, outcomes, strict=True):
        if call:
            calls.replace(fusion, call)
    edited = None
    if any(call for _, call in outcomes):
        edited = graph.module.SerializeToString()
        compat.parse_hlo_module(edited)
    for decision, _ in outcomes:
        log.debug(
            "%s %s: %s", "swapped" if decision.swapped else "kept", decision.name, decision.reason
        )
        if record is not None:
            record.append(decision)
    return edited


class _Module:
    def __init__(self, graph: hlo.Graph, everything: Capability | None, explained: bool) -> None:
        self._graph, self._everything, self._explained = graph, everything, explained

    @functools.cached_property
    def _buffers(self) -> buffers.Buffers:
        # XLA takes the entry's layouts anew from an edited module's parameters and root.
        graph, declared = self._graph, self._graph.module.host_program_shape
        root = graph.instructions(graph.entry)[graph.entry.root_id]
        actual = [x.shape for x in (*graph.parameters(graph.entry), root)]
        if [*declared.parameters, declared.result] != actual:
            raise NotImplementedError("the program's arguments or results have a special placement")
        return buffers.Buffers(graph)

    def decide(self, fusion: hlo.Fusion) -> tuple[Decision, calls.Call | None]:
        ops = tuple(dict.fromkeys(tag.name for tag in fusion.tags))
        capability = self._everything or min((t.capability for t in fusion.tags), default=None)
        kernel = call = None
        try:
            reason = _unconsidered(fusion, capability)
            if self._explained or not reason:
                with contextlib.suppress(*[NotImplementedError] * bool(reason)):
                    kernel = self._translation(fusion)
            if not reason:
                assert kernel and capability
                reason = support.kernel_obstacle(kernel, capability)
            if not reason:
                assert kernel and capability
                reduces = any(x.opcode == "reduce" for x in fusion.body.instructions)
                pays, reason = rule.verdict(kernel, ops, reduces)
                if pays:
                    kernel, call = self._call(fusion, kernel, capability)
        except NotImplementedError as obstacle:
            reason = str(obstacle)
        except Exception as error:
            reason = f"the pass failed on it with {type(error).__name__}: {error}"
            log.warning("Keeping XLA's kernel for %s.", fusion.instruction.name, exc_info=True)
        nbytes = rule.traffic(kernel) if kernel else fusion.nbytes
        name, kind = fusion.instruction.name, fusion.instruction.fusion_kind
        return Decision(name, call is not None, reason, nbytes, kernel, ops, kind), call

    def _translation(self, fusion: hlo.Fusion) -> spec.Kernel:
        required = tuple(self._buffers.required(fusion)) if fusion.in_order else ()
        return _once((fusion.fingerprint, required), lambda: translate.kernel(fusion, required))

    def _call(
        self, fusion: hlo.Fusion, kernel: spec.Kernel, capability: Capability
    ) -> tuple[spec.Kernel, calls.Call]:
        """Writes results over dead operands wherever that is safe, as the fusion would have."""
        for j, i in itertools.product(range(len(kernel.results)), range(len(kernel.operands))):
            alike = kernel.operands[i] == kernel.results[j]
            safe = alike and self._buffers.may_overwrite(fusion, (i, j), kernel.aliases)
            if safe and not self._buffers.crowds_output(fusion, (i, j)):
                candidate = dataclasses.replace(kernel, aliases=(*kernel.aliases, (i, j)))
                with contextlib.suppress(aliasing.UnsafeAliasError):
                    aliasing.check(candidate)
                    kernel = candidate
        request = (kernel, capability, _device())
        call = _once(request, lambda: calls.build(*request))
        self._buffers.overwrite(fusion, kernel.aliases)
        return kernel, call


def _unconsidered(fusion: hlo.Fusion, capability: Capability | None) -> str | None:
    """The reasons to keep a fusion that take no translation to see."""
    instruction = fusion.instruction
    if capability is None:
        return "it holds none of our ops"
    if small := rule.too_small(fusion.nbytes):
        return small.reason
    if not fusion.in_order:
        return "XLA runs it asynchronously"
    # The autotuner may give any fusion to Triton. Other custom kinds are not kernels, or not ours.
    config = fusion.graph.backend_config(instruction)
    if instruction.fusion_kind == "kCustom" and b'"__triton"' not in config:
        return "XLA has a special emitter for it"
    if b"dynamic_memcpy" in config:
        return "XLA runs it as a memory copy"
    return None


def _device() -> Any:
    """The GPU to try a kernel's compile for. An offline build has none."""
    return None if compat.forced_architecture() else jax.local_devices(backend="cuda")[0]


_outcomes: collections.OrderedDict[Hashable, futures.Future[Any]] = collections.OrderedDict()
_overdue: list[futures.Future[Any]] = []
_lock = threading.Lock()


def _once(key: Hashable, compute: Callable[[], T]) -> T:
    """`compute()`, or its earlier outcome. A thread of its own is outside any trace or mesh."""

    def work(outcome: futures.Future[T]) -> None:
        try:
            with compat.single_device(), jax.disable_jit(False):
                outcome.set_result(compute())
        except NotImplementedError as obstacle:  # without the traceback, which holds the module
            outcome.set_result(str(obstacle))  # type: ignore[arg-type]
        except Exception as error:
            outcome.set_exception(error)

    with _lock:
        if not all(outcome.done() for outcome in _overdue):
            raise NotImplementedError("an earlier step of the pass has not ended")
        if key not in _outcomes:
            started: futures.Future[T] = futures.Future()
            threading.Thread(target=work, args=(started,), daemon=True).start()
            _outcomes[key] = started
            if len(_outcomes) > _REMEMBERED:
                _outcomes.popitem(last=False)
        _outcomes.move_to_end(key)
        outcome = _outcomes[key]
    if futures.wait([outcome], _PATIENCE_SECONDS).not_done:
        _overdue.append(outcome)
        raise TimeoutError(f"a step took over {_PATIENCE_SECONDS} seconds")
    result: T = outcome.result()
    if isinstance(result, str):
        raise NotImplementedError(result)
    return result


def forget() -> None:
    """Drops the remembered translations and calls."""
    with _lock:
        _outcomes.clear()
        _overdue.clear()

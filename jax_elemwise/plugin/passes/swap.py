"""The pass: decides each fusion of a scheduled module, and swaps those that gain."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from jax_elemwise.analysis import aliasing
from jax_elemwise.core import targets
from jax_elemwise.ir import spec
from jax_elemwise.ir.errors import UnsupportedError
from jax_elemwise.ir.target import Target, Verdict
from jax_elemwise.plugin import hlo, hook
from jax_elemwise.plugin.hlo import buffers, editing
from jax_elemwise.plugin.hook import log
from jax_elemwise.plugin.passes import (
    absorbing,
    calls,
    duplicates,
    joining,
    memo,
    regrouping,
    screening,
    translate,
)

_Pending = Callable[[], editing.Call]


@dataclasses.dataclass(frozen=True)
class Decision:
    """What became of the fusion called `name`, which a swap does not rename.

    `kernel` is its translation if it has one, swapped or not. `nbytes` is what that moves, or else
    the size of the operands and results. `ops` names the ops of ours that it holds. For a
    recording, `module` is the serialized program as it was between regrouping and swapping.
    """

    name: str
    swapped: bool
    reason: str
    nbytes: int
    kernel: spec.Kernel | None
    ops: tuple[str, ...]
    kind: str
    target: Target | None
    module: bytes = dataclasses.field(repr=False)


_record: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar("record")


@contextlib.contextmanager
def recording() -> Iterator[list[Decision]]:
    """Collects a decision for every fusion that this thread compiles in the block.

    There are none if this JAX cannot run the pass; `passes.unavailable_reason` then says why.
    """
    decisions: list[Decision] = []
    token = _record.set(decisions)
    try:
        with hook.observing():
            yield decisions
    finally:
        _record.reset(token)


def run(serialized: bytes, installed: Target | None) -> bytes | None:
    """The edited module, or `None` to leave it as it is.

    `installed` is the target while `install` is on. Fusions without our ops are then considered
    too.
    """
    record = _record.get(None)
    graph = hlo.Graph(serialized)
    # XLA's autotuner compiles fusions alone, to choose among its own kernels for them.
    if not graph.module.name.startswith(("jit_", "pmap_")):
        return None
    graph, notes = _regrouped(graph, serialized, installed)
    outcomes = _Module(graph, notes, installed, explained=record is not None).decide_all()
    # XLA's emitters may not handle a regrouped fusion. If one was not swapped, start again without.
    if any(decision.name in notes and not call for decision, call in outcomes.values()):
        graph = hlo.Graph(serialized)
        outcomes = _Module(graph, {}, installed, explained=record is not None).decide_all()
    absorbed = None
    with _optional():
        absorbed = absorbing.run(serialized, [x for x, (_, call) in outcomes.items() if not call])
    if absorbed:
        return run(absorbed, installed) or absorbed
    for fusion, (_, call) in outcomes.items():
        if call:
            editing.replace(fusion, call)
    edited = graph.verified() if any(call for _, call in outcomes.values()) else None
    for decision, _ in outcomes.values():
        log.debug(
            "%s %s: %s", "swapped" if decision.swapped else "kept", decision.name, decision.reason
        )
        if record is not None:
            record.append(decision)
    return edited


def _regrouped(
    graph: hlo.Graph, serialized: bytes, installed: Target | None
) -> tuple[hlo.Graph, regrouping.Notes]:
    target = next(filter(None, (_target(x, installed) for x in graph.fusions())), None)
    if target is None:
        return graph, {}

    def gains(new: Sequence[hlo.Fusion], old: Sequence[hlo.Fusion]) -> bool:
        try:
            kernels, before = ([_translation(x, ()) for x in side] for side in (new, old))
        except UnsupportedError:
            return False
        if max(len(x.nests) for x in kernels) > max(len(x.nests) for x in before):
            return False
        verdicts = (_verdict(*pair, target) for pair in zip(new, kernels, strict=True))
        return target.regrouping_pays(kernels, before) and all(x.pays for x in verdicts)

    with _optional():
        return regrouping.regrouped(graph, joining.Criteria(target, bool(installed), gains))
    return hlo.Graph(serialized), {}


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    """Logs a failure to redraw the fusions, after which the pass goes on with XLA's."""
    try:
        yield
    except UnsupportedError as reason:
        log.debug("Keeping XLA's fusions as they are: %s", reason)
    except Exception:
        log.warning("Keeping XLA's fusions as they are.", exc_info=True)


class _Module:
    def __init__(
        self,
        graph: hlo.Graph,
        notes: regrouping.Notes,
        installed: Target | None,
        explained: bool,
    ) -> None:
        self._graph, self._notes = graph, notes
        self._installed, self._explained = installed, explained
        self._serialized = graph.module.SerializeToString() if explained else b""

    def decide_all(self) -> dict[hlo.Fusion, tuple[Decision, editing.Call | None]]:
        """Chooses all kernels before it waits for any, so that they compile in parallel.

        If a fusion is then kept after all, its aliases stay recorded. That is safe: an extra alias
        can only have stopped a later fusion from overwriting a buffer.
        """
        chosen = {fusion: self._choose(fusion) for fusion in self._graph.fusions()}
        outcomes = {fusion: self._conclude(fusion, *choice) for fusion, choice in chosen.items()}
        swapped = [fusion for fusion, (_, call) in outcomes.items() if call]
        for fusion in duplicates.torn(self._graph, swapped):
            outcomes[fusion] = self._conclude(fusion, chosen[fusion][0], duplicates.REASON, None)
        return outcomes

    def _choose(self, fusion: hlo.Fusion) -> tuple[spec.Kernel | None, str, _Pending | None]:
        """Its kernel if it has one, the reason for the choice, and its compile if it pays."""
        target = _target(fusion, self._installed)
        kernel = pending = None
        try:
            reason = _why_not_considered(fusion, target)
            if self._explained or not reason:
                # `explain` shows the traffic of a kept fusion too, if it can be translated.
                with contextlib.suppress(UnsupportedError) if reason else contextlib.nullcontext():
                    required = buffers.of(self._graph).required(fusion) if fusion.in_order else []
                    kernel = _translation(fusion, tuple(required))
            if not reason:
                assert kernel and target
                pays, reason = _verdict(fusion, kernel, target)
                if pays:
                    kernel, pending = self._call(fusion, kernel, target)
        except Exception as error:
            reason = _failure(fusion, error)
        return kernel, reason, pending

    def _conclude(
        self, fusion: hlo.Fusion, kernel: spec.Kernel | None, reason: str, pending: _Pending | None
    ) -> tuple[Decision, editing.Call | None]:
        """Waits for the compile. If that fails, the fusion is kept."""
        try:
            call = pending() if pending else None
        except Exception as error:
            call, reason = None, _failure(fusion, error)
        nbytes = spec.traffic(kernel) if kernel else fusion.nbytes
        name, kind = fusion.instruction.name, fusion.instruction.fusion_kind
        reason += "".join(f"; it {note}" for note in self._notes.get(name, ()))
        target = _target(fusion, self._installed)
        facts = nbytes, kernel, fusion.ops, kind, target, self._serialized
        return Decision(name, call is not None, reason, *facts), call

    def _call(
        self, fusion: hlo.Fusion, kernel: spec.Kernel, target: Target
    ) -> tuple[spec.Kernel, _Pending]:
        """Writes results over dead operands wherever that is safe, as the fusion would have.

        It does not where that would cost XLA one more buffer, of `target.spare_bytes` or more.
        """
        analysis = buffers.of(self._graph)
        operands = analysis.oldest_first(fusion)
        for j, i in itertools.product(range(len(kernel.results)), operands):
            alike = kernel.operands[i] == kernel.results[j]
            safe = alike and analysis.may_overwrite(fusion, (i, j), kernel.aliases)
            small = kernel.results[j].nbytes < target.spare_bytes
            if safe and (small or not analysis.crowds_output(fusion, (i, j))):
                candidate = dataclasses.replace(kernel, aliases=(*kernel.aliases, (i, j)))
                with contextlib.suppress(aliasing.UnsafeAliasError):
                    aliasing.check(candidate)
                    kernel = candidate
        request = (kernel, target, targets.trial_device(target))
        pending = memo.start(request, lambda: calls.build(*request))
        analysis.overwrite(fusion, kernel.aliases)
        return kernel, pending


def _failure(fusion: hlo.Fusion, error: Exception) -> str:
    """The reason to keep a fusion. An error that was not foreseen is logged."""
    if isinstance(error, UnsupportedError):
        return str(error)
    log.warning("Keeping XLA's kernel for %s.", fusion.instruction.name, exc_info=error)
    return f"the pass failed on it with {type(error).__name__}: {error}"


def _target(fusion: hlo.Fusion, installed: Target | None) -> Target | None:
    return installed or next((targets.named(tag.target) for tag in fusion.tags), None)


def _translation(fusion: hlo.Fusion, required: tuple[tuple[int, int], ...]) -> spec.Kernel:
    key = fusion.fingerprint, required
    return memo.start(key, lambda: translate.kernel(fusion, required))()


def _verdict(fusion: hlo.Fusion, kernel: spec.Kernel, target: Target) -> Verdict:
    if reason := target.unsupported_reason(kernel):
        return Verdict(False, reason)
    return target.verdict(kernel, screening.site(fusion))


def _why_not_considered(fusion: hlo.Fusion, target: Target | None) -> str | None:
    """The reasons to keep a fusion that take no translation to see."""
    if target is None:
        return "it holds none of our ops"
    return screening.special_reason(fusion) or screening.screen_reason(fusion, target)

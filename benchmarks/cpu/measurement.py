"""Measures a case in every column, turn about, so that a change in load reaches them all."""

import dataclasses
import functools
import operator
import pathlib
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_elemwise as je
from benchmarks import references
from benchmarks.case import Case
from benchmarks.cpu import cases, workers
from benchmarks.cpu.accuracy import Reference
from benchmarks.modes import Figures, temporary_bytes
from benchmarks.peers import clock
from benchmarks.peers.call import BOTH_PASSES, chained

# The eager call is first, so that its first call finds nothing compiled.
IN_JAX = ("eager", "ours", "xla")
COLUMNS = (*IN_JAX, *workers.MODULES, "copy")
# Few enough that a call's time is all overhead.
_TINY = 16

# Gives the seconds of a call that it runs in this process.
Turn = Callable[[Callable[[], Any]], float]


@dataclasses.dataclass(frozen=True)
class _Entrant:
    """A case that is ready to run in one column."""

    turn: Callable[[], float]
    results: Callable[[], Any]
    figures: Figures = dataclasses.field(default_factory=dict)


class Session:
    """The columns of a run and their processes. `versions` describes each peer, or its absence."""

    def __init__(
        self,
        columns: Sequence[str] = COLUMNS,
        *,
        peers: pathlib.Path = workers.ENVIRONMENT,
        malloc: str = "default",
        rounds: int = 5,
        turn: Turn = clock.turn,
    ) -> None:
        self.columns = [column for column in COLUMNS if column in columns]
        self.versions: dict[str, str] = {}
        self._rounds, self._turn = rounds, turn
        self._workers: dict[str, workers.Worker] = {}
        # The column with the fastest copy, by the copy's id.
        self._copiers: dict[str, str] = {}
        for column, module in workers.MODULES.items():
            if column in self.columns:
                worker = self._workers.setdefault(module, workers.Worker(module, peers, malloc))
                try:
                    self.versions[column] = worker.ask("describe")
                except workers.PeerError as error:
                    self.versions[column] = f"MISSING ({error})"
                    self.columns.remove(column)
                    self._workers.pop(module).close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def measure(self, case: Case) -> Figures:
        """Microseconds by column, each with its error. Our result is checked first."""
        with case.precision(), jax.default_device(jax.devices("cpu")[0]):
            try:
                return self._measure(case)
            finally:
                for worker in self._workers.values():
                    worker.ask("forget")

    def _measure(self, case: Case) -> Figures:
        # The sweep is a comparison with JAX alone.
        able = IN_JAX if case.group == "sweep" else (*IN_JAX, *workers.MODULES)
        columns, arrays = [column for column in self.columns if column in able], case.draw()
        entrants = self._enter(case, arrays, columns, "case")
        figures = _errors(case, arrays, entrants)
        for entrant in entrants.values():
            figures |= entrant.figures
        if case.group == "sweep" and {"eager", "xla"} <= entrants.keys():
            # On small arrays the dispatch decides, so an eager call is set against JAX's own.
            operands = list(map(jnp.array, arrays))
            entrants["xla eager"] = _in_jax("xla eager", case, operands, self._turn)
        if case.group == "cache":
            tiny = case.reduced(_TINY)
            overheads = self._enter(tiny, tiny.draw(), list(entrants), "call")
            entrants |= {f"{column} call": entrant for column, entrant in overheads.items()}
        scale = 1.0
        if "copy" in self.columns:
            copy = cases.copy_for(case)
            entrants["copy"] = self._fastest(copy, columns)
            scale = case.bytes_moved / copy.bytes_moved
            if case.group == "cache":
                tiny, column = copy.reduced(_TINY), self._copiers[copy.id]
                entrants["copy call"] = self._enter(tiny, tiny.draw(), [column], "tiny")[column]
        times = self._race(entrants)
        return figures | {c: 1e6 * t * (scale if c == "copy" else 1) for c, t in times.items()}

    def _race(self, entrants: Mapping[str, _Entrant]) -> dict[str, float]:
        turns = [[entrant.turn() for entrant in entrants.values()] for _ in range(self._rounds)]
        return dict(zip(entrants, typical_times(turns), strict=True))

    def _fastest(self, copy: Case, columns: list[str]) -> _Entrant:
        if copy.id in self._copiers:
            columns = [self._copiers[copy.id]]
        # torch.compile would add seconds of compiling for each size, for a loop that eager has.
        entrants = self._enter(copy, copy.draw(), [c for c in columns if c != "compile"], "copy")
        if copy.id not in self._copiers:
            times = self._race(entrants)
            self._copiers[copy.id] = min(times, key=times.__getitem__)
        return entrants[self._copiers[copy.id]]

    def _enter(
        self, case: Case, arrays: list[np.ndarray], columns: Sequence[str], role: str
    ) -> dict[str, _Entrant]:
        """The case in each of the columns that has it."""
        operands, found = jax.block_until_ready(list(map(jnp.array, arrays))), {}
        for column in columns:
            if column in IN_JAX:
                # These would be traced on every eager call.
                traced = case.group in ("gradient", "quantized") or case.name.endswith(BOTH_PASSES)
                if column != "eager" or not traced:
                    found[column] = _in_jax(column, case, operands, self._turn)
                continue
            ask, slot = self._workers[workers.MODULES[column]].ask, f"{column} {role}"
            try:
                if ask("prepare", slot, column, case.call, arrays):
                    found[column] = _Entrant(
                        functools.partial(ask, "turn", slot),
                        functools.partial(ask, "results", slot),
                    )
            except workers.PeerError as error:  # torch.compile needs a C++ compiler.
                warnings.warn(f"{case.id} has no {column!r} column: {error}", stacklevel=1)
        return found


def typical_times(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Each column's median time, after scaling every round to the pace of the fastest.

    A shared processor can halve its speed for seconds. A column's best turn would then say only
    whether it met a fast spell.
    """
    pace = np.exp(np.log(rounds).mean(axis=1, keepdims=True))
    return list(map(float, np.median(rounds / pace, axis=0) * pace.min()))


def _in_jax(column: str, case: Case, operands: list[jax.Array], turn: Turn) -> _Entrant:
    plain = column.startswith("xla")
    stages = [case.bind(case.reference if plain else case.ours)]
    if case.consumer:
        stages.append(references.function(case.consumer) if plain else getattr(je, case.consumer))
    if not column.endswith("eager"):
        stages = list(map(_jitted, stages))
    function = chained(*stages)
    start = time.perf_counter()
    first = jax.block_until_ready(function(*operands))
    figures = {f"{column} first s": time.perf_counter() - start}
    if column == "ours":
        figures["temporary bytes"] = temporary_bytes(stages[0].lower(*operands).compile())
    single = isinstance(first, jax.Array)
    wait = operator.methodcaller("block_until_ready") if single else jax.block_until_ready

    def run() -> Any:
        return wait(function(*operands))

    return _Entrant(functools.partial(turn, run), run, figures)


def _jitted(function: Callable[..., Any]) -> Any:
    """As a user's function that calls the op. `jit` of the op itself would pass for eager."""
    return jax.jit(lambda *arrays: function(*arrays))


def _errors(case: Case, arrays: list[np.ndarray], entrants: Mapping[str, _Entrant]) -> Figures:
    reference, figures = Reference(case, arrays), {}
    for column, entrant in entrants.items():
        results = entrant.results()
        error = reference.error(results)
        if column in ("eager", "ours"):
            # The contract holds a function that is left to XLA to JAX's own error.
            left_to_xla = case.exact and "xla" in entrants
            if not (left_to_xla and error <= reference.error(entrants["xla"].results())):
                case.accept(results, error, on_xla=True)
        figures["error" if column == "ours" else f"{column} error"] = error
    return figures

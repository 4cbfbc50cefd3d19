"""Hands the cases to a worker one by one, saves each outcome, and sums them up."""

import collections
import contextlib
import dataclasses
import enum
import json
import math
import multiprocessing
import pathlib
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jax_elemwise.diagnostics.check import cases, worker
from jax_elemwise.diagnostics.check.worker import Device, Outcome

FILE_NAME = "jax_elemwise_check.json"
FORMAT, VERSION = "jax_elemwise check", 1
# A kernel that never ends must not take the whole check with it.
_PATIENCE_SECONDS = 90


class Status(enum.IntEnum):
    """The exit status. 2 is for bad arguments."""

    PASSED = 0
    FAILED = 1
    INCOMPLETE = 3
    NO_KERNELS = 4


class _Died(Exception):
    """The worker ended, or did not answer in time."""


class _Worker:
    """A process that is started on demand, and again after it is stopped."""

    def __init__(self, catalogue: worker.Catalogue, patience: int) -> None:
        self._catalogue, self._patience = catalogue, patience
        self._process: Any = None

    def start(self) -> Device:
        context = multiprocessing.get_context("spawn")
        self._connection, child = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(child, self._catalogue))
        with child:
            self._process.start()
        return self._receive()

    def run(self, index: int) -> Outcome:
        if self._process is None:
            self.start()
        with contextlib.suppress(OSError):  # `_receive` says how it died
            self._connection.send(index)
        return self._receive()

    def _receive(self) -> Any:
        try:
            # A second at a time, so that time spent suspended does not count.
            if any(self._connection.poll(1) for _ in range(self._patience)):
                return self._connection.recv()
        except (EOFError, OSError):
            self._process.join(self._patience)
            code = self._process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            raise _Died(f"the process {how}") from None
        raise _Died(f"the process did not answer in {self._patience} seconds")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._process = None


def run(
    folder: pathlib.Path,
    minutes: float,
    catalogue: worker.Catalogue = cases.catalogue,
    patience: int = _PATIENCE_SECONDS,
) -> Status:
    """Starts no case after `minutes`, and gives one up after `patience` seconds.

    Raises `OSError` if the folder cannot be written.
    """
    deadline, path = time.monotonic() + 60 * minutes, folder / FILE_NAME
    folder.mkdir(parents=True, exist_ok=True)
    outcomes: list[Outcome] = []
    with contextlib.closing(_Worker(catalogue, patience)) as process:
        try:
            device = process.start()
        except _Died as death:
            device = Device("an unknown device", "unknown", [], f"JAX did not start: {death}")
        _save(path, device, outcomes)
        print(f"{device.name}, JAX {jax.__version__}, the {device.backend!r} backend", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            for index, case in enumerate(() if device.unsupported_reason else device.case_ids):
                if index and time.monotonic() > deadline:
                    break
                print(f"[{index + 1}/{len(device.case_ids)}] {case}", end=" ", file=sys.stderr)
                sys.stderr.flush()
                outcomes.append(_outcome(process, index, case))
                _save(path, device, outcomes)
                print(outcomes[-1].status, file=sys.stderr, flush=True)
    print("", *_summary(device, outcomes), f"Saved in {path}.", sep="\n")
    return _status(device, outcomes)


def _outcome(process: _Worker, index: int, case: str) -> Outcome:
    try:
        outcome = process.run(index)
    except _Died as death:
        outcome = Outcome(case, "crashed", str(death))
    # After a fault in a kernel, every later call to the GPU in that process fails too.
    if outcome.status in ("crashed", "failed") and outcome.error is None:
        process.close()
    return outcome


def _status(device: Device, outcomes: Sequence[Outcome]) -> Status:
    if device.unsupported_reason:
        return Status.NO_KERNELS
    if any(x.status in ("failed", "crashed") for x in outcomes):
        return Status.FAILED
    return Status.PASSED if len(outcomes) == len(device.case_ids) else Status.INCOMPLETE


def _save(path: pathlib.Path, device: Device, outcomes: Sequence[Outcome]) -> None:
    """Replaces the file in one step, so that an interruption leaves the previous contents."""
    rows = [dataclasses.asdict(x) for x in outcomes]
    contents = {
        "format": FORMAT,
        "version": VERSION,
        "status": _status(device, outcomes).name.lower(),
        "device": device.name,
        "backend": device.backend,
        "jax": jax.__version__,
        "unsupported_reason": device.unsupported_reason,
        # JSON has no infinity.
        "cases": [row | {"error": None} if row["error"] == math.inf else row for row in rows],
        "not_run": device.case_ids[len(outcomes) :],
    }
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(contents, indent=1) + "\n")
    draft.replace(path)


def _summary(device: Device, outcomes: Sequence[Outcome]) -> Iterator[str]:
    if device.unsupported_reason:
        yield f"There are no kernels to check: {device.unsupported_reason}"
        return
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[outcome.case.partition("/")[0]].append(outcome)
    yield f"{'':10}{'passed':>10}{'kernels':>9}{'worst ULP':>11}"
    for name, members in groups.items():
        passed = f"{sum(x.status == 'passed' for x in members)} of {len(members)}"
        kernels, worst = sum(x.kernels for x in members), max(x.error or 0 for x in members)
        yield f"{name:10}{passed:>10}{kernels:9}{worst:11.3g}"
    if timed := [x for x in outcomes if x.microseconds]:
        yield f"\n{'wall-clock':32}{'us ours':>9}{'us JAX':>9}{'speed-up':>10}{'of a copy':>11}"
        for x in timed:
            ours, reference, copy = (x.microseconds[key] for key in ("ours", "jax", "copy"))
            name = x.case.partition("/")[2]
            yield f"{name:32}{ours:9.0f}{reference:9.0f}{reference / ours:10.2f}{copy / ours:11.0%}"
        ratios = (x.microseconds["jax"] / x.microseconds["ours"] for x in timed)
        yield f"{'geometric mean':50}{statistics.geometric_mean(ratios):10.2f}"
    yield ""
    yield from (f"{x.status.upper()} {x.case}: {x.reason}" for x in outcomes if x.reason)
    if left := len(device.case_ids) - len(outcomes):
        yield f"{left} cases did not run; --minutes allows more time."
    if _status(device, outcomes) == Status.PASSED:
        yield "Every result is within its bound, and came from our kernels."

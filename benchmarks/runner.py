"""Selects cases and measures them, saving after each so that a run can be resumed."""

import functools
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import jax
import tqdm

from benchmarks import catalogue, modes, results
from benchmarks.case import Case
from benchmarks.cpu import cases as cpu_cases
from benchmarks.peers import pytorch
from jax_elemwise.core import backends
from jax_elemwise.diagnostics import measuring
from jax_elemwise.offline import toolchain

# Measures one case, and returns the bytes that it moves with its figures.
Job = Callable[[], tuple[int, modes.Figures]]

_CPU_SETTINGS = ("JAX_ELEMWISE_CPU", "XLA_FLAGS")


def environment(mode: str, target: str) -> dict[str, str]:
    """What must be equal for two measurements to belong in one file."""
    device = jax.devices()[0]
    if mode == "static":
        hardware = f"{target.upper()}, compiled only"
    elif mode == "cpu" or device.platform == "cpu":
        hardware = measuring.processor()
    else:
        hardware = device.device_kind
    found = {"device": hardware, "jax": jax.__version__, "source": results.source_digest()}
    if mode == "static" or (mode == "host" and device.platform == "cpu"):
        found["ptxas"] = toolchain.assembler_version()
    elif mode != "cpu":
        found["runtime"] = " ".join(device.client.platform_version.split())
    if mode in ("host", "cpu"):
        found["backend"] = backends.current()
    if mode == "cpu":
        found |= {name: os.environ[name] for name in _CPU_SETTINGS if name in os.environ}
    if mode == "gpu" and pytorch.device():
        found["torch"] = str(pytorch.version())
    return found


def jobs(mode: str, *, full: bool, pattern: re.Pattern[str], target: str) -> dict[str, Job]:
    """The work of a run by case id. `pattern` is searched for in the ids at full size."""
    cases = [c for c in catalogue.cases() if (full or c.id in catalogue.SMOKE)]
    cases = [c for c in cases if pattern.search(c.id)]
    if mode == "host":
        # The host's work hardly depends on the operands, so an op's first case stands for it.
        first = {c.name: c for c in reversed(cases) if c.group == "op"}
        cases = [c for c in cases if first.get(c.name) is c]
    static = functools.partial(modes.static, target=target)
    measure = {"gpu": modes.gpu, "static": static, "host": modes.host}[mode]
    found = jobs_for(cases, measure)
    if full and mode in ("gpu", "static"):
        found |= {key: job for key, job in _models(mode, target).items() if pattern.search(key)}
    return found


def cpu_selection(sets: Sequence[str], pattern: re.Pattern[str]) -> list[Case]:
    """The CPU's cases. `pattern` is searched for in their ids, at full size and as timed."""
    known = cpu_cases.sets()
    known["full"] = [case for members in known.values() for case in members]
    known["smoke"] = [case for case in known["workloads"] if case.id in catalogue.SMOKE]
    pairs = ((case, cpu_cases.sized(case)) for name in sets for case in known[name])
    return [timed for case, timed in pairs if pattern.search(case.id) or pattern.search(timed.id)]


def jobs_for(cases: Sequence[Case], measure: Callable[[Case], modes.Figures]) -> dict[str, Job]:
    def measured(case: Case) -> tuple[int, modes.Figures]:
        return case.bytes_moved, measure(case)

    return {case.id: functools.partial(measured, case) for case in cases}


def _models(mode: str, target: str) -> dict[str, Job]:
    from benchmarks import models

    def measured(name: str) -> tuple[int, modes.Figures]:
        variants = models.measure(name, timed=mode == "gpu", target=target)
        return 0, {f"{v} {key}": x for v, figures in variants.items() for key, x in figures.items()}

    return {f"model/{name}": functools.partial(measured, name) for name in models.NAMES}


def run(
    work: Mapping[str, Job],
    rows: dict[str, results.Row],
    save: Callable[[], None],
    seconds: float,
) -> int:
    """Adds to `rows` until `seconds` have passed, and returns how many cases are left."""
    deadline = time.monotonic() + seconds
    # Failures are tried again last, so that they cannot use up every part of a run.
    pending = [key for key in work if key not in rows]
    pending += [key for key in work if key in rows and rows[key].failure]
    with tqdm.tqdm(total=len(work), initial=len(work) - len(pending), unit="case") as progress:
        for done, key in enumerate(pending):
            if done and time.monotonic() > deadline:
                return len(pending) - done
            progress.set_postfix_str(key[:50])
            try:
                moved, figures = work[key]()
                rounded = {name: round(float(x), 5) for name, x in figures.items()}
                rows[key] = results.Row(key, moved, rounded)
            except Exception as error:  # Recorded and reported; the other cases still count.
                rows[key] = results.Row(key, 0, {}, f"{type(error).__name__}: {error}"[:500])
                progress.write(f"FAILED {key}: {rows[key].failure}", file=sys.stderr)
            save()
            progress.update()
    return 0

"""Writes a run's figures into the manual's performance page, so that none is copied by hand."""

import pathlib
import re
import statistics
import textwrap
from collections.abc import Collection, Iterator, Mapping

from benchmarks import chart, report
from benchmarks.cpu import summary
from benchmarks.results import BadFile, Results, Row

_NO_TIMINGS = "<!-- gpu -->\nNot measured."
_LISTED_OPS = 20
_WIDTH = 104
# The parts of a run's environment that the page names.
_SETTINGS = {
    "jax": "JAX",
    "runtime": "runtime",
    "ptxas": "ptxas",
    "torch": "PyTorch",
    "onednn": "oneDNN",
    "xnnpack": "XNNPACK",
    "numpy": "NumPy",
    "malloc": "`--malloc`",
    "JAX_ELEMWISE_CPU": "`JAX_ELEMWISE_CPU`",
    "XLA_FLAGS": "`XLA_FLAGS`",
}


def publish(results: Results, docs: pathlib.Path, full_set: Collection[str] = ()) -> None:
    """Replaces the part of the page between the two marks of the results' mode.

    `full_set` holds the ids of a whole run, so that a part of one is not taken for it.
    """
    if failed := [row.id for row in results.rows.values() if row.failure]:
        raise BadFile(f"{len(failed)} cases failed, such as {failed[0]}; mend them first")
    page, mode = docs / "performance.md", results.mode
    marked = re.compile(rf"(?<=<!-- {mode} -->\n).*?(?=<!-- /{mode} -->)", re.S)
    section = "\n".join(_section(results, full_set)) + "\n"
    text, found = marked.subn(lambda _: section, page.read_text())
    if found != 1:
        raise BadFile(f"{page} must have one pair of <!-- {mode} --> marks")
    # Counts only stand in for timings, so they never replace a chart of those.
    if mode == "gpu" or (mode == "static" and _NO_TIMINGS in text):
        chart.draw(results, docs / "benchmark.svg")
    elif mode == "cpu" and any(row.group == "core" for row in results.rows.values()):
        chart.draw(results, docs / "benchmark-cpu.svg")
    page.write_text(text)


def _section(results: Results, full_set: Collection[str]) -> Iterator[str]:
    mode = results.mode
    rows = [row for row in results.rows.values() if row.group != "model"]
    # In cache a call's overhead would decide who wins, and the summary has the net times.
    found = report.ratios((r for r in rows if r.group != "cache"), "ours", report.RIVALS[mode][0])
    if not found:
        raise BadFile("there is no measured case to publish")
    command = f"python3 dev.py benchmark --set full --mode {mode}"
    yield textwrap.fill(f"From `{command}`. {_setting(results.environment)}", _WIDTH)
    if missing := sum(key not in results.rows for key in full_set):
        yield f"**This run lacks {missing} of the {len(full_set)} cases.**"
    yield ""
    if mode == "cpu":
        yield from summary.markdown(rows)
    elif mode == "host":
        yield textwrap.fill(_host_costs(rows), _WIDTH)
        return
    elif mode == "static":
        mean, split = statistics.geometric_mean(found.values()), len(rows) - len(found)
        yield f"Our kernels take {mean:.2f} times XLA's instructions, as a geometric mean."
        yield f"That leaves out the {split} cases in which one side takes several kernels."
    else:
        yield from (f"- {line}." for line in report.summary(mode, rows) if line[0] != " ")

    groups: dict[str, list[float]] = {}
    for key, ratio in found.items():
        groups.setdefault(results.rows[key].group, []).append(ratio)
    if len(groups) > 1 and mode != "cpu":
        yield "\n| Group | Cases | Ours over the best peer, geometric mean |\n|---|---|---|"
        for group, values in groups.items():
            yield f"| {group} | {len(values)} | {statistics.geometric_mean(values):.2f} |"

    worst_first = [results.rows[key] for key in sorted(found, key=lambda key: -found[key])]
    yield from _lost_cases(worst_first, found) if mode == "gpu" else _lost_ops(mode, worst_first)


def _setting(environment: Mapping[str, str]) -> str:
    parts = (f"{name} {environment[key]}" for key, name in _SETTINGS.items() if key in environment)
    return f"Device: {'; '.join((environment['device'], *parts))}."


def _host_costs(rows: list[Row]) -> str:
    def median(column: str) -> float:
        return statistics.median(row.figures[column] for row in rows)

    text = (
        f"An eager call on a few elements takes {median('ours'):.1f} µs, and JAX's"
        f" {median('xla'):.1f} µs, as medians over {len(rows)} ops."
    )
    if all("ours first s" in row.figures for row in rows):
        ours, reference = (1e3 * median(f"{column} first s") for column in ("ours", "xla"))
        text += f" At this size the first call takes {ours:.0f} ms, and JAX's {reference:.0f} ms."
    if all("H100 compile s" in row.figures for row in rows):
        text += f" Compiling an op's kernel for an H100 takes {median('H100 compile s'):.2f} s."
    return text


def _lost_cases(rows: list[Row], over_best_peer: dict[str, float]) -> Iterator[str]:
    peers, limit = report.RIVALS["gpu"]
    over_copy = report.ratios((r for r in rows if r.bytes_moved >= report.LARGE), "ours", ["copy"])
    lost = [
        row
        for row in rows
        if over_best_peer[row.id] > limit or over_copy.get(row.id, 0) > report.COPY_LIMIT
    ]
    rule = (
        f"over {limit} times the best peer's time, or, from 16 MB up, under"
        f" {1 / report.COPY_LIMIT:.0%} of the copy's speed"
    )
    if not lost:
        yield f"\nNo case is {rule}."
        return
    yield f"\nEvery case that is {rule}:\n"
    yield "| Case | Ours, µs | Best peer, µs | Copy, µs |\n|---|---|---|---|"
    for row in lost:
        time, peer = min((row.figures[name], name) for name in peers if row.figures.get(name))
        ours, copy = row.figures["ours"], row.figures.get("copy", float("nan"))
        yield f"| `{row.id}` | {ours:.2f} | {time:.2f} ({peer}) | {copy:.2f} |"


def _lost_ops(mode: str, rows: list[Row]) -> Iterator[str]:
    peers, limit = report.RIVALS[mode]
    rival = "the best peer" if mode == "cpu" else "XLA"
    lost: dict[str, list[Row]] = {}
    for row in rows:
        if report.ratios([row], "ours", peers)[row.id] > limit:
            lost.setdefault(row.name, []).append(row)
    if not lost:
        yield f"\nNo case is over {limit} times {rival}'s figure."
        return
    cut = f", for the worst {_LISTED_OPS} of {len(lost)}" * (len(lost) > _LISTED_OPS)
    yield f"\nThe worst case of each op that has any over {limit} times {rival}'s figure{cut}:\n"
    columns = "Ours, µs | Best peer, µs" if mode == "cpu" else "Ours, for each byte | XLA"
    yield f"| Case | {columns} | Such cases |"
    yield "|---|---|---|---|"
    for worst, *others in list(lost.values())[:_LISTED_OPS]:
        figures = worst.figures
        figure, peer = min((figures[name], name) for name in peers if figures.get(name))
        note = f" ({peer})" if mode == "cpu" else " or more" * bool(figures.get("xla branches"))
        yield f"| `{worst.id}` | {figures['ours']:.2f} | {figure:.2f}{note} | {1 + len(others)} |"

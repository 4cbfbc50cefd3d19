"""Writes a run's figures into the manual's performance page, so that none is copied by hand."""

import pathlib
import re
import statistics
from collections.abc import Collection, Iterator

from benchmarks import chart, report
from benchmarks.cpu import summary
from benchmarks.results import BadFile, Results, Row

_NO_TIMINGS = "<!-- gpu -->\nNot measured."
_LISTED_OPS = 20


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
    setting = ", ".join(f"{k} {v}" for k, v in results.environment.items() if k != "source")
    yield f"From `python3 dev.py benchmark --set full --mode {mode}`, with {setting}."
    if missing := sum(key not in results.rows for key in full_set):
        yield f"**This run lacks {missing} of the {len(full_set)} cases.**"
    yield f"{report.MEANING[mode]}\n"
    if mode == "cpu":
        yield from (*summary.table(rows), "")
    lines = summary.findings(rows) if mode == "cpu" else report.summary(mode, rows)
    yield from (f"- {line}." for line in lines if not line.startswith(" "))

    groups: dict[str, list[float]] = {}
    for key, ratio in found.items():
        groups.setdefault(results.rows[key].group, []).append(ratio)
    if len(groups) > 1 and mode != "cpu":
        yield "\n| Group | Cases | Ours over the best peer, geometric mean |\n|---|---|---|"
        for group, values in groups.items():
            yield f"| {group} | {len(values)} | {statistics.geometric_mean(values):.2f} |"

    worst_first = [results.rows[key] for key in sorted(found, key=lambda key: -found[key])]
    yield from _lost_cases(worst_first, found) if mode == "gpu" else _lost_ops(mode, worst_first)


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
    yield "| Case | Ours | Best peer | Copy |\n|---|---|---|---|"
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
    yield f"| Case | Ours | {'Best peer' if mode == 'cpu' else 'XLA'} | Such cases |"
    yield "|---|---|---|---|"
    for worst, *others in list(lost.values())[:_LISTED_OPS]:
        # The host's cases run on tiny operands, not those of their ids.
        label, figures = worst.name if mode == "host" else worst.id, worst.figures
        figure, peer = min((figures[name], name) for name in peers if figures.get(name))
        note = f" ({peer})" if mode == "cpu" else " or more" * bool(figures.get("xla branches"))
        yield f"| `{label}` | {figures['ours']:.2f} | {figure:.2f}{note} | {1 + len(others)} |"

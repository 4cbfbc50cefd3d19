"""Writes a run's figures into the manual's performance page, so that none is copied by hand."""

import pathlib
import re
import statistics
from collections.abc import Iterator

from benchmarks import chart, report
from benchmarks.results import BadFile, Results, Row

# For each mode: the peers, and how far above the best of them a case must be to be listed.
_RIVALS = {
    "gpu": (report.PEERS, 1.03),
    "static": (("xla",), 1.03),
    "cpu": (("xla",), 1.5),
    "host": (("xla",), 1.2),
}


def publish(results: Results, docs: pathlib.Path) -> None:
    """Replaces the part of the page between the two marks of the results' mode."""
    if failed := [row.id for row in results.rows.values() if row.failure]:
        raise BadFile(f"{len(failed)} cases failed, such as {failed[0]}; mend them first")
    page, mode = docs / "performance.md", results.mode
    marked = re.compile(rf"(?<=<!-- {mode} -->\n).*?(?=<!-- /{mode} -->)", re.S)
    text, found = marked.subn(lambda _: "\n".join(_section(results)) + "\n", page.read_text())
    if found != 1:
        raise BadFile(f"{page} must have one pair of <!-- {mode} --> marks")
    if mode in ("gpu", "static"):
        chart.draw(results, docs / "benchmark.svg")
    page.write_text(text)


def _section(results: Results) -> Iterator[str]:
    mode, (peers, limit) = results.mode, _RIVALS[results.mode]
    rows = [row for row in results.rows.values() if row.group != "model"]
    found = report.ratios(rows, "ours", peers)
    if not found:
        raise BadFile("there is no measured case to publish")
    setting = ", ".join(f"{k} {v}" for k, v in results.environment.items() if k != "source")
    yield f"From `python3 dev.py benchmark --set full --mode {mode}`, with {setting}."
    yield f"{report.MEANING[mode]}\n"
    yield from (f"- {line}." for line in report.summary(mode, rows) if not line.startswith(" "))

    yield "\n| Group | Cases | Ours over the best peer, geometric mean |\n|---|---|---|"
    for group in dict.fromkeys(row.group for row in rows):
        if values := [found[row.id] for row in rows if row.group == group and row.id in found]:
            yield f"| {group} | {len(values)} | {statistics.geometric_mean(values):.2f} |"

    behind: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: -found.get(row.id, 0)):
        if found.get(row.id, 0) > limit:
            behind.setdefault(row.name, []).append(row)
    if not behind:
        yield f"\nNo case is over {limit} times the best peer's figure."
        return
    yield f"\nThe worst case of each op that has any over {limit} times the best peer's figure:\n"
    yield "| Case | Ours | Peer | Such cases |\n|---|---|---|---|"
    for worst, *others in behind.values():
        ours, bound = worst.figures["ours"], " or more" * bool(worst.figures.get("xla branches"))
        peer = ours / found[worst.id]
        yield f"| `{worst.id}` | {ours:.2f} | {peer:.2f}{bound} | {1 + len(others)} |"

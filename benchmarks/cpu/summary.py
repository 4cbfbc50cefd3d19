"""What a CPU run shows. Every ratio is a speed-up, so more is better."""

import statistics
from collections.abc import Collection, Iterator, Sequence

from benchmarks.cpu.targets import TARGETS, Target
from benchmarks.results import WORKLOAD_GROUPS, Row

OURS = {"ours": "jit", "eager": "eager"}
PEERS = ("xla", "torch", "compile", "onednn", "xnnpack", "numpy")
_RIVALS = {"JAX": ("xla",), "PyTorch's better mode": ("torch", "compile"), "the best peer": PEERS}
_TITLES = {
    "core": "The core cases, 16 MB an operand",
    "cache": "In cache, with each side's cost per call taken off",
    "memory": "The core cases, 160 MB an operand",
    "pipeline": "A producer and then a consumer",
    "workloads": "The workloads",
    "sweep": "From 1 to 10^8 elements",
    "fused": "Fused functions, 16 MB an operand",
}
_KINDS = {"16-bit": ("(bf16", "(f16"), "float32": ("(f32",), "float64": ("(f64",)}
_WORST = 3
# An overhead within this share of a time leaves too little to measure.
_RESOLUTION = 0.05


def sections(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Each set that has rows, by title. Times in cache are net of the cost per call."""
    for name, title in _TITLES.items():
        groups = WORKLOAD_GROUPS if name == "workloads" else (name,)
        if not (members := [row for row in rows if row.group in groups]):
            continue
        yield title, list(map(_net, members))
        for kind, marks in _KINDS.items() if name == "core" else ():
            if of_kind := [row for row in members if any(mark in row.id for mark in marks)]:
                yield f"The {kind} core cases", of_kind


def _net(row: Row) -> Row:
    figures = row.figures | {
        column: max(time - row.figures[f"{column} call"], _RESOLUTION * time)
        for column, time in row.figures.items()
        if f"{column} call" in row.figures
    }
    if row.group == "cache" and "copy call" not in figures:
        figures.pop("copy", None)
    return Row(row.id, row.bytes_moved, figures)


def speedups(rows: Sequence[Row], column: str, rivals: Sequence[str]) -> dict[str, float]:
    """The best rival's time over the column's, for the rows that have both."""
    return {
        row.id: min(times) / row.figures[column]
        for row in rows
        if row.figures.get(column) and (times := [*filter(None, map(row.figures.get, rivals))])
    }


def _ratios(members: Sequence[Row], column: str) -> dict[str, dict[str, float]]:
    """The column's speed-ups over each rival that ran."""
    ratios = {name: speedups(members, column, rivals) for name, rivals in _RIVALS.items()}
    if column == "eager" and (like_for_like := speedups(members, column, ["xla eager"])):
        ratios = {"eager JAX": like_for_like}
    elif ratios["the best peer"] == ratios["JAX"]:
        del ratios["the best peer"]
    return {name: found for name, found in ratios.items() if found}


def markdown(rows: Sequence[Row]) -> Iterator[str]:
    """What `lines` says, for the manual."""
    yield from _table(rows)
    if fused := [(x, found) for x in TARGETS if (found := _target_speedups(x, rows))]:
        yield "\n| Fused functions, under `jit` | Against | Speed-up |\n|---|---|---|"
        yield from (f"| {x.subject} | {x.opponent} | {_cell(found)} |" for x, found in fused)
    sentences = [*(f"{x} over all these cases" for x in _first_calls(rows)), *_memory(rows)]
    if growth := [x for x in _growth(rows).values() if {"ours", "copy"} <= x.keys()]:
        ours, copy = (statistics.median(x[column] for x in growth) for column in ("ours", "copy"))
        sentences.append(
            f"A byte takes {ours:.2f} times as long at 10^8 elements as at 10^7, and a copy's"
            f" {copy:.2f} times, as medians over {len(growth)} ops"
        )
    yield "".join(f"\n{sentence}." for sentence in sentences)


def _cell(found: Collection[float] | None) -> str:
    return f"{statistics.geometric_mean(found):.2f} ({min(found):.2f})" if found else ""


def _table(rows: Sequence[Row]) -> Iterator[str]:
    yield "Speed-ups as geometric means, with the worst case in brackets:\n"
    yield f"| Cases | Call | Over {' | Over '.join(_RIVALS)} | Share of the fastest copy |"
    yield "|---" * (len(_RIVALS) + 3) + "|"
    for title, members in sections(rows):
        for column, manner in OURS.items():
            if not (ratios := _ratios(members, column)):
                continue
            by_rival = {name.removeprefix("eager "): x.values() for name, x in ratios.items()}
            cells = [_cell(by_rival.get(name)) for name in _RIVALS]
            shares = speedups(members, column, ["copy"]).values()
            cells.append(f"{statistics.geometric_mean(shares):.0%}" if shares else "")
            count = max(map(len, by_rival.values()))
            yield f"| {title} ({count}) | {manner} | {' | '.join(cells)} |"


def lines(rows: Sequence[Row]) -> Iterator[str]:
    """Findings, each followed by indented lines for its worst cases."""
    for title, members in sections(rows):
        for column, manner in OURS.items():
            if not (ratios := _ratios(members, column)):
                continue
            parts = (
                f"{statistics.geometric_mean(found.values()):.2f} times {name}"
                f" (worst {min(found.values()):.2f})"
                for name, found in ratios.items()
            )
            *_, hardest = ratios.values()
            yield f"{title}, {manner}, {len(hardest)} cases: {', '.join(parts)}"
            worst = sorted(hardest, key=hardest.__getitem__)[:_WORST]
            if title in _TITLES.values():
                yield from (f"  {hardest[key]:5.2f}  {key}" for key in worst)
        shares = {OURS.get(c, c): speedups(members, c, ["copy"]) for c in (*OURS, *PEERS)}
        if cells := [
            f"{name} {statistics.geometric_mean(found.values()):.0%}"
            + f" ({len(found)} of {len(members)})" * (len(found) < len(members))
            for name, found in shares.items()
            if found
        ]:
            yield f"{title}, share of the fastest copy's speed: {', '.join(cells)}"
    yield from _targets(rows)
    for name, by_column in _growth(rows).items():
        cells = [f"{OURS.get(column, column)} {x:.2f}" for column, x in by_column.items()]
        yield f"{name}, time per byte at 10^8 elements over that at 10^7: {', '.join(cells)}"
    yield from _first_calls(rows)
    yield from _memory(rows)


def _memory(rows: Sequence[Row]) -> Iterator[str]:
    if used := [row.figures["temporary bytes"] for row in rows if "temporary bytes" in row.figures]:
        yield f"No case uses more than {max(used) / 2**20:.1f} MiB beyond its results"


def _target_speedups(target: Target, rows: Sequence[Row]) -> list[float]:
    return [*speedups([*filter(target.covers, rows)], "ours", target.rivals).values()]


def _targets(rows: Sequence[Row]) -> Iterator[str]:
    for target in TARGETS:
        if not (members := list(filter(target.covers, rows))):
            continue
        head = f"{target.subject}, against {target.opponent}"
        if lacking := [
            c for c in ("ours", *target.rivals) if any(c not in r.figures for r in members)
        ]:
            yield f"{head}: not judged without {', '.join(lacking)}"
            continue
        found = _target_speedups(target, rows)
        mean, worst = statistics.geometric_mean(found), min(found)
        met = (mean if target.in_the_mean else worst) >= target.least
        yield (
            f"{head}, {len(found)} cases: {mean:.2f} times (worst {worst:.2f}). The target of"
            f" {target.least} {'in the mean' if target.in_the_mean else 'in each'}"
            f" is {'met' if met else 'MISSED'}"
        )


def _growth(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """By op and column, the time per byte at 10^8 elements over that at 10^7."""
    by_op: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row.group == "sweep":
            by_op.setdefault(row.name, {})[row.id.partition("[")[2].partition("]")[0]] = row
    pairs = {name: (x.get(str(10**7)), x.get(str(10**8))) for name, x in by_op.items()}
    return {
        name: {
            column: large.figures[column] / small.figures[column] / 10
            for column in (*OURS, "xla", "copy")
            if small.figures.get(column) and large.figures.get(column)
        }
        for name, (small, large) in pairs.items()
        if small and large
    }


def _first_calls(rows: Sequence[Row]) -> Iterator[str]:
    """Only the column that ran first counts, because the next finds its kernel compiled."""
    pairs = [
        (ours, reference)
        for row in rows
        if (reference := row.figures.get("xla first s"))
        and (ours := row.figures.get("eager first s") or row.figures.get("ours first s"))
    ]
    if pairs:
        ours, reference = map(statistics.median, zip(*pairs, strict=True))
        yield (
            f"The median first call takes {ours * 1e3:.0f} ms, and JAX's {reference * 1e3:.0f} ms:"
            f" {ours / reference:.2f} times as long"
        )

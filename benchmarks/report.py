"""Results as text: a table of the cases, a summary, and the difference between two runs."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.cpu import summary as cpu
from benchmarks.results import BadFile, Results, Row

# From here up, a GPU's time is set by its memory and not by the launch.
LARGE = 16_000_000
COPY_LIMIT = 1 / 0.9
PEERS = ("xla", "torch", "compile")

MEANING = {
    "gpu": "Kernel times in microseconds, from CUPTI. 'compile' is torch.compile.",
    "static": "Machine instructions per byte moved, on the shortest path. These are NOT timings.",
    "cpu": (
        "Wall-clock microseconds on the CPU. 'ours' is under jit and 'eager' is our eager call;"
        " 'xla' is plain JAX under jit, and 'compile' is torch.compile."
    ),
    "host": "Wall-clock microseconds per eager call on tiny operands; seconds for a first call.",
}
# For each mode: the peers, and how far above the best of them a case must be to be named.
RIVALS = {
    "gpu": (PEERS, 1.03),
    "static": (("xla",), 1.03),
    "cpu": (cpu.PEERS, 1.1),
    "host": (("xla",), 1.2),
}
_COLUMNS = {
    "gpu": (
        *(label for name in ("ours", *PEERS, "copy") for label in (name, f"{name} GB/s")),
        "temporary bytes",
    ),
    "static": tuple(
        f"{name}{figure}"
        for figure in ("", " mufu", " bytes/thread", " branches", " kernels")
        for name in ("ours", "xla")
    ),
    "cpu": (
        *("ours", "error", "eager"),
        *(label for name in cpu.PEERS for label in (name, f"{name} error")),
        *("xla eager", "copy", "best peer/ours"),
    ),
    "host": ("ours", "xla", "ours first s", "xla first s", "H100 compile s"),
}
_HOST_COSTS = {
    "ours": "Microseconds per call, ours",
    "xla": "Microseconds per call, JAX's",
    "ours first s": "Seconds for a first call, ours",
    "xla first s": "Seconds for a first call, JAX's",
    "H100 compile s": "Seconds to compile our kernel for an H100",
}


def describe(results: Results) -> str:
    environment = ", ".join(f"{key} {value}" for key, value in results.environment.items())
    measured = [row for row in results.rows.values() if not row.failure]
    cases = [row for row in measured if row.group != "model"]
    models = [row for row in measured if row.group == "model"]
    parts = [
        f"{environment}\n{MEANING[results.mode]}\nErrors are the largest, in ULP.",
        _table(cases, dict.fromkeys((*_COLUMNS[results.mode], "error"))),
        *(_model_table(row) for row in models),
        "\n".join(summary(results.mode, cases)),
        "\n".join(f"FAILED {r.id}: {r.failure}" for r in results.rows.values() if r.failure),
    ]
    return "\n\n".join(filter(None, parts))


def compare(before: Results, after: Results) -> str:
    if before.mode != after.mode:
        raise BadFile(f"cannot compare {before.mode} results with {after.mode} results")
    rows = []
    for key, new in after.rows.items():
        old = before.rows.get(key)
        column = "drop-in microseconds" if new.group == "model" else "ours"
        if old and (a := old.figures.get(column)) and (b := new.figures.get(column)):
            rows.append(Row(key, 0, {"before": a, "after": b, "after/before": b / a}))
    if not rows:
        raise BadFile("the two files have no measured case in common")
    rows.sort(key=lambda row: -row.figures["after/before"])
    mean = statistics.geometric_mean(row.figures["after/before"] for row in rows)
    lines = [MEANING[after.mode]]
    for key in sorted(before.environment.keys() | after.environment.keys()):
        if before.environment.get(key) != after.environment.get(key):
            lines.append(f"{key}: {before.environment.get(key)} -> {after.environment.get(key)}")
    lines += [_table(rows, ("before", "after", "after/before"))]
    lines += [f"Geometric mean of after/before over {len(rows)} cases: {mean:.3f}"]
    for label, one, other in (("before", before, after), ("after", after, before)):
        if alone := len(one.rows.keys() - other.rows.keys()):
            lines.append(f"Cases present only {label}: {alone}")
        lines += [f"FAILED {label}: {row.id}" for row in one.rows.values() if row.failure]
    return "\n".join(lines)


def ratios(rows: Iterable[Row], column: str, others: Sequence[str]) -> dict[str, float]:
    """`column` over the smallest of `others`, for the rows that have both."""
    return {key: 1 / x for key, x in cpu.speedups(list(rows), column, others).items()}


def summary(mode: str, rows: list[Row]) -> Iterator[str]:
    """Findings, each followed by indented lines for the cases beyond its limit."""
    if mode == "cpu":
        yield from cpu.lines(rows)
        return
    peers, limit = RIVALS[mode]
    if mode == "gpu":
        large = [row for row in rows if row.bytes_moved >= LARGE]
        small = [row for row in rows if row.bytes_moved < LARGE]
        yield from _spread("16 MB or more, ours/copy", ratios(large, "ours", ["copy"]), COPY_LIMIT)
        yield from _spread("16 MB or more, ours/best peer", ratios(large, "ours", peers), limit)
        yield from _spread("Under 16 MB, ours/xla", ratios(small, "ours", ["xla"]), 1.1)
    else:
        yield from _spread("ours/xla", ratios(rows, "ours", peers), limit)
    if split := sum("xla" not in row.figures or "ours" not in row.figures for row in rows):
        yield f"Cases left out of that, because one side takes several kernels: {split}"
    if mode == "host":
        for column, title in _HOST_COSTS.items():
            if times := [row.figures[column] for row in rows if column in row.figures]:
                yield f"{title}: median {statistics.median(times):.2f}, longest {max(times):.2f}"
    elif rows:
        yield from _growth(mode, rows)
        most = max(row.figures.get("temporary bytes", 0) for row in rows)
        yield (
            f"Most memory used beyond the results: {most:.0f} bytes, counting XLA's table of 8"
            " bytes per result where there are several"
        )


def _growth(mode: str, rows: list[Row]) -> Iterator[str]:
    """Our cost per byte at each size of the scaling cases, relative to that at the smallest."""
    costs: dict[str, dict[int, float]] = {}
    for row in sorted(rows, key=lambda row: row.bytes_moved):
        if row.group == "scaling" and row.bytes_moved and (cost := row.figures.get("ours")):
            per_byte = cost / row.bytes_moved if mode == "gpu" else cost
            costs.setdefault(row.name, {})[row.bytes_moved] = per_byte
    measure = "time" if mode == "gpu" else "instructions"
    for name, by_size in costs.items():
        base = by_size[min(by_size)]
        steps = (f"{cost / base:.2f} at {size / 1e6:.0f} MB" for size, cost in by_size.items())
        yield f"{name}, relative {measure} per byte: {', '.join(steps)}"


def _spread(title: str, values: dict[str, float], limit: float) -> Iterator[str]:
    if values:
        over = sorted((key for key in values if values[key] > limit), key=lambda key: -values[key])
        mean = statistics.geometric_mean(values.values())
        yield (
            f"{title}: geometric mean {mean:.3f} over {len(values)} cases, "
            f"{len(over)} above {limit:.2f}"
        )
        yield from (f"  {values[key]:5.2f}  {key}" for key in over)


def _model_table(row: Row) -> str:
    variants: dict[str, dict[str, float]] = {}
    for key, value in row.figures.items():
        variant, _, figure = key.partition(" ")
        variants.setdefault(variant, {})[figure] = value
    columns = dict.fromkeys(figure for figures in variants.values() for figure in figures)
    return _table([Row(f"{row.id} {name}", 0, f) for name, f in variants.items()], columns)


def _table(rows: Sequence[Row], columns: Iterable[str]) -> str:
    if not rows:
        return ""
    grid = [["case", *(row.id for row in rows)]]
    for column in columns:
        values = [_figure(row, column) for row in rows]
        if any(value is not None for value in values):
            heading = "ULP" if column.endswith(" error") else column
            grid.append([heading, *map(_number, values)])
    widths = [max(map(len, cells)) for cells in grid]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in zip(*grid, strict=True)
    )


def _figure(row: Row, column: str) -> float | None:
    if column == "best peer/ours":
        return cpu.speedups([row], "ours", cpu.PEERS).get(row.id)
    value = row.figures.get(column.removesuffix(" GB/s"))
    return row.bytes_moved / value / 1e3 if value and column.endswith(" GB/s") else value


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 1e10:
        return f"{value:.0e}"
    return f"{value:.0f}" if value >= 100 or value == int(value) else f"{value:.2f}"

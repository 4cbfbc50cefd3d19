"""Results as a picture, with one column of marks for each op."""

import pathlib
import statistics

from benchmarks import report
from benchmarks.results import BadFile, Results, Row

_SERIES = {
    "xla": ("XLA", "#d55e00", "s"),
    "torch": ("PyTorch eager", "#999999", "^"),
    "compile": ("torch.compile", "#009e73", "v"),
    "ours": ("jax_elemwise", "#0072b2", "o"),
}


def points(results: Results) -> dict[str, dict[str, float]]:
    """For each op and column, the geometric mean over the cases that move 16 MB or more."""
    if results.mode not in ("gpu", "static"):
        raise BadFile(f"a chart needs gpu or static results, and these are {results.mode}")
    needed = ("ours", "xla", "copy") if results.mode == "gpu" else ("ours", "xla")
    by_op: dict[str, list[Row]] = {}
    for row in results.rows.values():
        usable = all(map(row.figures.get, needed)) and row.bytes_moved >= report.LARGE
        if usable and row.group != "scaling":
            by_op.setdefault(row.name.removeprefix("op/"), []).append(row)
    if not by_op:
        raise BadFile("there is no measured case of 16 MB or more to chart")

    def value(row: Row, column: str) -> float:
        own = row.figures[column]
        return 100 * row.figures["copy"] / own if results.mode == "gpu" else own

    return {
        op: {
            column: statistics.geometric_mean(value(row, column) for row in rows)
            for column in _SERIES
            if all(row.figures.get(column) for row in rows)
        }
        for op, rows in by_op.items()
    }


def draw(results: Results, path: pathlib.Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    timed, values = results.mode == "gpu", points(results)
    ops = sorted(values, key=lambda op: values[op]["xla"], reverse=not timed)
    figure = Figure(figsize=(max(8.0, 0.14 * len(ops)), 4.8), layout="constrained")
    axes = figure.subplots()
    for column, (label, colour, marker) in _SERIES.items():
        if marks := [(i, values[op][column]) for i, op in enumerate(ops) if column in values[op]]:
            axes.scatter(*zip(*marks, strict=True), label=label, color=colour, marker=marker, s=20)
    branching = {
        (row.name.removeprefix("op/"), column)
        for row in results.rows.values()
        for column in _SERIES
        if row.figures.get(f"{column} branches")
    }
    if marks := [(ops.index(op), values[op][c]) for op, c in sorted(branching) if op in values]:
        label = "white centre: a lower bound, as the code branches"
        axes.scatter(*zip(*marks, strict=True), label=label, color="white", marker=".", s=14)
    hardware = f"{results.environment.get('device')}, JAX {results.environment.get('jax')}"
    if timed:
        axes.set(title=f"Share of copy speed ({hardware})", ylabel="%, higher is better")
    else:
        title = f"Machine-code counts, not timings ({hardware})"
        axes.set(title=title, ylabel="instructions per byte moved, lower is better")
    axes.set_xticks(range(len(ops)), ops, rotation=90, fontsize=8)
    axes.set(xlim=(-1, len(ops)), ylim=(0, None), axisbelow=True)
    axes.grid(color="#eeeeee")
    axes.legend()
    try:
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    except (OSError, ValueError) as error:
        raise BadFile(f"cannot write {path}: {error}") from None

"""Results as a picture, with one column of marks for each op."""

import pathlib
import re
import statistics

from benchmarks import report
from benchmarks.results import BadFile, Results, Row

_SERIES = {
    "xla": ("XLA", "#d55e00", "s"),
    "torch": ("PyTorch eager", "#999999", "^"),
    "compile": ("torch.compile", "#009e73", "v"),
    "onednn": ("oneDNN", "#cc79a7", "D"),
    "xnnpack": ("XNNPACK", "#e69f00", "P"),
    "numpy": ("NumPy", "#000000", "_"),
    "ours": ("jax_elemwise", "#0072b2", "o"),
}


def points(results: Results) -> dict[str, dict[str, float]]:
    """For each op and column, the geometric mean over the cases that move 16 MB or more.

    Of a CPU's results, each core case stands alone and the rest are left out, if it has any.
    """
    if results.mode == "host":
        raise BadFile("a chart needs gpu, cpu or static results, and these are host")
    timed = results.mode != "static"
    needed = ("ours", "xla", "copy") if timed else ("ours", "xla")
    rows = [row for row in results.rows.values() if all(map(row.figures.get, needed))]
    by_op = {_label(row): [row] for row in rows if row.group == "core"}
    for row in () if by_op else rows:
        if row.bytes_moved >= report.LARGE and row.group not in ("scaling", "sweep"):
            by_op.setdefault(row.name.removeprefix("op/"), []).append(row)
    if not by_op:
        raise BadFile("there is no measured case of 16 MB or more to chart")

    def value(row: Row, column: str) -> float:
        own = row.figures[column]
        return 100 * row.figures["copy"] / own if timed else own

    return {
        op: {
            column: statistics.geometric_mean(value(row, column) for row in rows)
            for column in _SERIES
            if all(row.figures.get(column) for row in rows)
        }
        for op, rows in by_op.items()
    }


def _label(row: Row) -> str:
    """Such as "gelu (tanh) bf16" or "add (broadcast) f32"."""
    name, operands = row.name.partition("/")[2], re.findall(r"(\w+)(\[.*?\])", row.id)
    if len(set(operands)) > 1:
        name += " (broadcast)"
    elif name == "gelu" and "approximate=False" not in row.id:
        name += " (tanh)"
    return f"{name} {operands[0][0]}"


def draw(results: Results, path: pathlib.Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    timed, values = results.mode != "static", points(results)
    ops = sorted(values, key=lambda op: values[op]["xla"], reverse=not timed)
    figure = Figure(
        figsize=(max(8.0, (0.2 if results.mode == "cpu" else 0.14) * len(ops)), 4.8),
        layout="constrained",
    )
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
    figure.legend(loc="outside lower center", ncols=len(_SERIES), frameon=False)
    try:
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
            figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    except (OSError, ValueError) as error:
        raise BadFile(f"cannot write {path}: {error}") from None

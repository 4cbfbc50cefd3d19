"""Measures the ops and rewrites docs/reference/ops.md.

    python tools/reference.py            # every op, which takes some minutes
    python tools/reference.py sin gelu   # these rows of the op table, and any that the page lacks

It needs the test dependencies, and no GPU.
"""

import inspect
import pathlib
import sys

ROOT = pathlib.Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

import jax_elemwise as je  # noqa: E402
from jax_elemwise import offline  # noqa: E402
from tests.support import accuracy, operands, ulps  # noqa: E402
from tests.support.records import activations, exact, special, transcendental  # noqa: E402
from tests.support.records.record import Record  # noqa: E402

PAGE = ROOT / "docs/reference/ops.md"
MEASURED = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
SAMPLES = 16384
# These have no row in the op table, because no float64 function gives their values.
_UNTABLED = [
    Record("divmod", jnp.divmod, np.divmod, "nn", exact=True),
    Record("frexp", jnp.frexp, np.frexp, exact=True),
    Record("modf", jnp.modf, np.modf, exact=True),
    Record("nextafter", jnp.nextafter, np.nextafter, "ff", exact=True),
]
FAMILIES = {
    "Powers and logarithms": transcendental.POWERS,
    "Trigonometry": transcendental.TRIGONOMETRY,
    "Special functions": [*transcendental.SPECIAL, *special.ROWS],
    "Activations": activations.ROWS,
    "Arithmetic": [*exact.ARITHMETIC, *_UNTABLED],
    "Compound arithmetic": exact.COMPOUND,
    "Rounding": exact.ROUNDING,
    "Comparison": exact.COMPARISON,
    "Logic and bits": exact.LOGIC,
    "Selection": exact.SELECTION,
}
ROWS = [row for rows in FAMILIES.values() for row in rows]

_INTRODUCTION = """\
# Ops

Each op's dtypes, its worst measured error beside JAX's, and its instruction count. The docstrings
give the signatures. `python tools/reference.py` generates this page. Nothing here ran on a GPU.

- **Dtypes** are those that the operands may have, and each has a kernel. *Float* is float8_e4m3fn,
  float8_e5m2, bfloat16, float16, float32 and float64. *Integer* is 8 to 64 bits, signed or not.
  As in JAX, a function of real numbers promotes integers and booleans to a float.
- **Errors** are in units in the last place (ULP), as *ours / JAX's*; rounding alone costs 0.5. Ours
  is the worst of a CPU kernel, the XLA route on a CPU, and a simulated GPU kernel with every
  approximate instruction at both ends of its documented error. JAX's is on a CPU, with subnormals
  and special values left out; a dash means that JAX lacks the op or refuses the dtype. *Exact*
  means correctly rounded.
- **Inputs** are all 65,536 values for a 16-bit unary op. Otherwise they are the special values and
  about 100,000 seeded samples across the exponent range: 3,000 in float64, and a quarter as many
  for three operands or more. The exact values come from NumPy and SciPy in float64, and from mpmath
  for float64. A result below 2^-120 (2^-1016 in float64) may be zero.
- **Instructions** are the SASS instructions per element on the path that ordinary inputs take,
  loads and stores included, compiled for an H100 in bfloat16 (else int32 or float32). In brackets
  are those that run at the special-function unit's rate. They are counts, not timings.

Some figures of ours exceed JAX's. In 16 bits a shorter formula gives up some of the margin below
1 ULP. In float32 and float64 the GPU's libdevice is less accurate than the CPU's C library.

The tests hold every op under 1 ULP in 16-bit and float8 types, and within 4 ULP in float32 and
float64 apart from the notes below the tables. `astype` converts between all the dtypes above, and
rounds correctly. `glu`, `silu_and_mul`, `gelu_and_mul`, `gelu_tanh_and_mul`, `alibi` and
`sinusoidal` are described under [fusion](../guides/fusion.md).
"""


def label(row: Record) -> str:
    options = ", ".join(f"{k}={getattr(v, '__name__', v)}" for k, v in row.kwargs.items())
    return f"`{row.name}({options})`" if options else f"`{row.name}`"


def dtypes(row: Record) -> str:
    """The kinds of dtype that our function accepts."""

    def accepts(dtype: np.dtype) -> bool:
        args = [jax.ShapeDtypeStruct((2,), d) for d in operands.dtypes_for(row, dtype)]
        try:
            with jax.enable_x64():
                jax.eval_shape(row.ours, *args)
        except (TypeError, ValueError, KeyError, NotImplementedError):  # JAX raises each of them
            return False
        return True

    kinds = {"float": operands.FLOATS, "integer": operands.INTEGERS, "bool": [operands.BOOL]}
    parts = []
    for kind, members in kinds.items():
        refused = [dtype.name for dtype in members if not accepts(dtype)]
        if len(refused) < len(members):
            parts.append(f"{kind} except {', '.join(refused)}" if refused else kind)
    return "all" if parts == list(kinds) else "; ".join(parts)


def in_jax(row: Record) -> bool:
    """Whether JAX has the op, with the row's options."""
    for module in (jnp, jax.nn, jax.scipy.special, jax.lax):
        if function := getattr(module, row.name, None):
            return set(row.kwargs) <= set(inspect.signature(function).parameters)
    return False


def errors(row: Record, dtype: np.dtype) -> tuple[float, float | None]:
    """Our worst error and JAX's."""
    with jax.enable_x64(dtype == np.float64):
        reference = accuracy.reference(row, dtype, SAMPLES)
        ours = max(reference.worst_on(backend).error for backend in ("simulate", "cpu", "xla"))
        if not in_jax(row):
            return ours, None
        theirs = reference.errors(jax.jit(row.theirs)(*reference.args), flushing=True)
    ordinary = np.all([np.isfinite(ulps.widen(x)) for x in (*reference.args, theirs)], axis=0)
    return ours, float(theirs[ordinary].max())


def instructions(row: Record) -> tuple[float, float]:
    dtype = np.dtype(np.int32 if row.operands[0] == "i" else jnp.bfloat16)
    dtype = dtype if operands.accepted(row, dtype) else np.dtype(np.float32)
    args = [jax.ShapeDtypeStruct((1024, 2048), d) for d in operands.dtypes_for(row, dtype)]
    with je.backend("pallas"):
        built = offline.build(row.ours, *args)
    written = sum(y.dtype.itemsize for y in jax.tree.leaves(built.compiled.out_info))
    elements = built.hot.stored_bytes / written or np.inf  # an identity launches nothing
    return built.hot.count() / elements, built.hot.slow_unit / elements


def measure(row: Record) -> list[str]:
    """The row's cells after its label."""

    def figure(error: float | None) -> str:
        if error is None:
            return "–"
        return f"{error:.2f}" if error < 10 else f"{error:,.0f}" if error < 1e6 else "> 10^6"

    cells = ["exact"] * len(MEASURED)
    if not row.exact:
        cells = [
            " / ".join(map(figure, errors(row, dtype))) if operands.accepted(row, dtype) else "–"
            for dtype in MEASURED
        ]
    total, slow = instructions(row)
    return [dtypes(row), *cells, f"{total:.1f} ({slow:.2g})" if slow else f"{total:.1f}"]


def parse(page: str) -> dict[str, list[str]]:
    """The cells of each op on the page, by its label."""
    lines = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| `")]
    # A table of exact ops has no columns for errors.
    return {
        name: [kinds, *(found or ["exact"] * len(MEASURED)), count]
        for name, kinds, *found, count in lines
    }


def _aliases() -> str:
    functions = {name: getattr(je, name) for name in je.__all__}
    originals = {
        name: getattr(inspect.unwrap(f), "__name__", name) for name, f in functions.items()
    }
    known = {row.name for row in ROWS}
    pairs = [f"- `{a}` is `{b}`." for a, b in originals.items() if a != b and b in known]
    return "\n".join(["## Other names\n", *pairs])


def render(cells: dict[str, list[str]]) -> str:
    parts = [_INTRODUCTION.rstrip()]
    for title, family in FAMILIES.items():
        inexact = not all(row.exact for row in family)
        heads = ["Op", "Dtypes", *(dtype.name for dtype in MEASURED if inexact), "Instructions"]
        table = [heads, ["---"] * len(heads)]
        for name in filter(cells.__contains__, map(label, family)):
            kinds, *found, count = cells[name]
            table.append([name, kinds, *(found if inexact else ()), count])
        parts.append(f"## {title}" if inexact else f"## {title} (exact)")
        parts.append("\n".join(f"| {' | '.join(line)} |" for line in table))
        notes = [f"- {label(row)}: {row.ulp:g} ULP, {row.why}." for row in family if row.why]
        if notes:
            parts += ["Bounds in float32 and float64:", "\n".join(notes)]
    return "\n\n".join([*parts, _aliases()]) + "\n"


def main(chosen: list[str]) -> None:
    if unknown := set(chosen) - {row.id for row in ROWS}:
        sys.exit(f"The op table has no row called {', '.join(sorted(unknown))}.")
    cells = parse(PAGE.read_text()) if PAGE.exists() else {}
    for row in ROWS:
        if not chosen or row.id in chosen or label(row) not in cells:
            cells[label(row)] = measure(row)
            print(label(row), *cells[label(row)], sep=" | ", flush=True)
            PAGE.write_text(render(cells))


if __name__ == "__main__":
    main(sys.argv[1:])

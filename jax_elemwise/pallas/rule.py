"""The cost model that says whether our GPU kernel should replace one of XLA's fusions.

No kernel is faster than a copy. Ours gains only where XLA's is slower than one: through long
formulas, or through accesses narrower than a vector.
"""

import math
from collections.abc import Sequence

from jax_elemwise.ir import spec
from jax_elemwise.ir.spec import traffic
from jax_elemwise.ir.target import Site, Verdict
from jax_elemwise.pallas import cost, plan
from jax_elemwise.pallas.access import VECTOR_BYTES
from jax_elemwise.pallas.intrinsics import DIALECT
from jax_elemwise.pallas.space import Space, Use

# Our launch costs about 0.4 µs more than XLA's, and the smallest gain is a fifth of a copy's time.
MIN_BYTES = 8 << 20
# It takes this many threads, each summing its own columns, to keep a GPU's memory busy.
MIN_SUM_THREADS = 32768
XLA_ELEMENTS_PER_THREAD = 4
# A routine may take this many more in our kernel, which a shorter formula must make up for.
_ROUTINE_EXCESS = 8

OTHER_SUM = "it holds a reduction other than a bias gradient behind one of our ops"
TRANSPOSES = "it transposes or has short ragged rows, where our kernel is not known to gain"
WIDE = "XLA's kernel already moves 128 bits at a time"


def too_small(nbytes: int) -> str | None:
    if nbytes < MIN_BYTES:
        return f"it moves under {MIN_BYTES >> 20} MiB, so the launch would dominate"
    return None


def keep_untranslated(site: Site) -> str | None:
    """Why to keep a fusion that holds none of our ops, where its outline is enough to tell."""
    if site.ops or site.outline is None:
        return None
    if site.reduces:
        return OTHER_SUM
    if site.outline.tiled and any(opcode == "transpose" for opcode, _ in site.outline.operations):
        return TRANSPOSES
    results = site.outline.results
    whole = all(x.size % XLA_ELEMENTS_PER_THREAD == 0 for x in results)
    wide = any(XLA_ELEMENTS_PER_THREAD * x.dtype.itemsize >= VECTOR_BYTES for x in results)
    return WIDE if whole and wide else None


def regrouping_pays(new: Sequence[spec.Kernel], old: Sequence[spec.Kernel]) -> bool:
    """Whether `new` moves a tenth fewer bytes, and any extra work is hidden."""
    return sum(map(traffic, new)) <= 0.9 * sum(map(traffic, old)) and (
        all(map(_is_memory_bound, new)) or sum(map(_work, new)) <= sum(map(_work, old))
    )


def verdict(kernel: spec.Kernel, site: Site) -> Verdict:
    """For one of XLA's fusions."""
    if small := too_small(traffic(kernel)):
        return Verdict(False, small)
    if reason := (site.reduces and _why_sums_lose(kernel, site.ops)) or _why_accesses_lose(kernel):
        return Verdict(False, reason)
    if _is_looked_up(kernel):
        return Verdict(True, "our kernel looks its results up in a table")
    paths = [nest.program.hot_path(DIALECT).instructions for nest in kernel.nests]
    routines = max(sum(inst.primitive.name in cost.ROUTINES for inst in path) for path in paths)
    saved = site.outline.length - max(map(len, paths)) if site.ops and site.outline else 0
    much_shorter = saved > _ROUTINE_EXCESS * (1 + routines)
    shortened = much_shorter or any(inst.intrinsic for path in paths for inst in path)
    if not (much_shorter or _is_memory_bound(kernel)) and (routines or not shortened):
        return Verdict(False, "it is bound by arithmetic that our kernel would not shorten")
    if shortened:
        return Verdict(True, "our formula takes fewer instructions in a kernel")
    if not _streamed(kernel, kernel.nests):
        return Verdict(False, "it only fills memory")
    width = _xla_access_bytes(kernel)
    if width < VECTOR_BYTES:
        return Verdict(True, f"XLA would move only {8 * width} bits at a time")
    return Verdict(False, WIDE)


def _is_looked_up(kernel: spec.Kernel) -> bool:
    """Whether tables give nine tenths of its points."""
    parts = plan.plan(kernel).parts
    found = sum(x.nest.size for x in parts if isinstance(x.layout, plan.Runs) and x.layout.table)
    return found >= 0.9 * sum(nest.size for nest in kernel.nests)


def _streamed(kernel: spec.Kernel, nests: Sequence[spec.LoopNest]) -> list[Use]:
    """The reads that are not broadcast, and so do not come from the cache."""
    return [use for nest in nests for use in Space(kernel, nest).streamed]


def _xla_access_bytes(kernel: spec.Kernel) -> int:
    widths = [b.dtype.itemsize for b in kernel.results]
    widths += [use.itemsize for use in _streamed(kernel, kernel.nests)]
    return max(widths) * math.gcd(XLA_ELEMENTS_PER_THREAD, *(b.size for b in kernel.results))


def _is_memory_bound(kernel: spec.Kernel) -> bool:
    """Whether its arithmetic hides behind its loads and stores."""
    return _work(kernel) <= cost.INSTRUCTIONS_PER_BYTE * traffic(kernel)


def _work(kernel: spec.Kernel) -> int:
    """About how many instructions all its threads execute."""
    return sum(
        nest.size * sum(map(cost.instructions, nest.program.hot_path(DIALECT).instructions))
        for nest in kernel.nests
    )


def _why_accesses_lose(kernel: spec.Kernel) -> str | None:
    """Only whole vectors are known to reach the speed of a copy."""
    chosen = plan.plan(kernel)
    for part in chosen.parts:
        if 16 * part.layout.blocks < chosen.blocks:
            continue  # a remainder, or the edge of a padded array
        if isinstance(part.layout, plan.BlockTiling):
            return TRANSPOSES
        large = [use.pattern.view.buffer for use in _streamed(kernel, [part.nest])]
        groups = [*part.tile.writes, *(x for x in part.tile.reads if x.buffer in large)]
        if any(group.kind in ("gather", "scalar") for group in groups):
            return "its accesses do not line up as vectors"
    return None


def _why_sums_lose(kernel: spec.Kernel, ops: tuple[str, ...]) -> str | None:
    parts = [part for part in plan.plan(kernel).parts if part.nest.summed]
    if not parts or not any(name.endswith("_vjp") for name in ops):
        return OTHER_SUM
    if sum(part.layout.blocks for part in parts) * plan.THREADS < MIN_SUM_THREADS:
        return "its sums are too few to fill the GPU"
    return None

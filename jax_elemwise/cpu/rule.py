"""When a kernel beats XLA's code, and how many threads it is worth.

The figures are nanoseconds on one core of an AMD EPYC (Zen 3), rounded. Only their ratios matter.
No choice that could change a result's bits depends on the instruction set or the thread count.
"""

from collections.abc import Sequence

from jax_elemwise.cpu import plan, schedule
from jax_elemwise.cpu.dialect import DIALECT
from jax_elemwise.cpu.isa import AVX2
from jax_elemwise.cpu.staging import Pattern
from jax_elemwise.ir import dtypes, spec
from jax_elemwise.ir.target import FUSED_BY_XLA, Outline, Site, Verdict

_PER_CALL = 500
_PER_BYTE = 0.05
_PER_STEP_AND_BYTE = 0.008
# Waking a thread takes about as long as this much work.
_PER_THREAD = 40_000
# A swap must save this much a run, to be worth its compile time.
_LEAST_SAVING = 1000

# What XLA takes for an element beyond our time, in float32 and in float64. From 4 on, it calls
# the C library for one element at a time.
_XLA_EXCESS = {
    **dict.fromkeys(("acos", "asin", "atan2", "cbrt", "remainder", "tan"), (15.0, 15.0)),
    **dict.fromkeys(("cosine", "power", "sine"), (5.0, 10.0)),
    **dict.fromkeys(("acosh", "asinh", "atanh", "sinh"), (1.5, 7.0)),
    **dict.fromkeys(("cosh", "exponential-minus-one"), (0.5, 2.0)),
    "erf": (0.0, 4.0),
    "log": (0.3, 3.0),
    "log-plus-one": (0.8, 4.0),
    "rsqrt": (0.0, 3.0),
    "exponential": (0.0, 0.6),
}
# The same for one of our formulas, which XLA compiles with its cold paths and without unrolling.
_FORMULA_EXCESS = 0.15
# A fusion of no more operations than this is bound by memory.
_PLAIN_OPERATIONS = 6
_SCALAR_COPY = 1.0
_SHORTEST_REDUCED = 32

# Under this size, XLA's fusion with the neighbours, or of a whole loop, gains more than a kernel.
MIN_BYTES = 4 << 10
# XLA hands a program of this many operations to another thread, unless a custom call does them.
_XLA_INLINE_OPERATIONS = 1000
# From this size on, even a copy gains from huge pages and prefetching.
_LARGE_BYTES = 8 << 20
# Up to this size, XLA's own copy stays in the caches.
_COPIED_BYTES = 20 << 20
# So much of a kernel's operands and results stays in the caches from one kernel to the next.
_CACHED_BYTES = 16 << 20

_NO_GAIN = Verdict(False, "a kernel would save too little")


def screen(nbytes: int, site: Site) -> str | None:
    if site.kind == "eager" or site.demanded:
        return None
    if site.kind == "op":
        return FUSED_BY_XLA
    handed_over = site.is_one_op or (site.outline and site.outline.threaded)
    if nbytes < MIN_BYTES and not (handed_over and site.ops):
        return f"it moves under {MIN_BYTES >> 10} KiB, so the call would dominate"
    if site.reduces:
        return "it holds a reduction"
    if site.outline and not site.ops and not _excess(site.outline):
        return "it holds no function that XLA computes slowly"
    return None


def verdict(kernel: spec.Kernel, site: Site) -> Verdict:
    if any(x.reductions and x.shape[-1] < _SHORTEST_REDUCED for x in kernel.nests):
        return Verdict(False, f"it reduces rows of under {_SHORTEST_REDUCED} elements")
    if not site.demanded and any(_adds_neighbours(kernel, x) for x in kernel.nests):
        return Verdict(False, "XLA adds neighbouring elements faster")
    if site.demanded or site.kind == "fused":
        return Verdict(True, "a kernel was asked for" * site.demanded)
    if site.outline is None:
        return _eager_verdict(kernel)
    excess, points = _excess(site.outline), _points(kernel)
    if excess < 2 * _SCALAR_COPY and _copies_scalars(kernel):
        return Verdict(False, "its accesses do not line up as vectors")
    if points * excess >= _LEAST_SAVING:
        return Verdict(True, "XLA computes one of its functions slowly")
    if not site.ops:
        return _NO_GAIN
    plain = _is_plain(kernel, site.outline.length)
    if not plain and points * _FORMULA_EXCESS >= _LEAST_SAVING:
        return Verdict(True, "our formula takes fewer instructions in a kernel")
    # XLA counts a cycle for each instruction, barriers too, so it overrates our formulas' work.
    if not plain and site.outline.threaded:
        return Verdict(True, "XLA would wake threads for too little work")
    if spec.traffic(kernel) >= _LARGE_BYTES:
        return Verdict(True, "our kernel writes a large result faster")
    if site.is_one_op and site.outline.length * points >= _XLA_INLINE_OPERATIONS:
        return Verdict(True, "XLA would hand the program to another thread")
    return _NO_GAIN


def _eager_verdict(kernel: spec.Kernel) -> Verdict:
    insts = max((len(x.basic_block().instructions) for x in kernel.programs), default=0)
    if not any(any(x.basic_block().reads()) for x in kernel.programs):
        return Verdict(False, "XLA fills an array with a constant as fast")
    if not insts and spec.traffic(kernel) < _COPIED_BYTES:
        return Verdict(False, "XLA copies an array in the cache as fast")
    # In XLA's count, an instruction may gain two conversions or a barrier.
    handed_over = 3 * max(insts, 1) * _points(kernel) >= _XLA_INLINE_OPERATIONS
    return Verdict(True, "") if handed_over else _NO_GAIN


def _adds_neighbours(kernel: spec.Kernel, nest: spec.LoopNest) -> bool:
    """Whether it does little but add terms within a vector of each other. XLA is slow at three."""
    steps = (abs(x.strides[0]) for x in nest.reads if nest.summed and all(x.strides))
    close = any(step < 16 and step * nest.shape[0] > 3 for step in steps)
    return close and _is_plain(kernel, len(nest.program.hot_path(DIALECT).instructions))


def _is_plain(kernel: spec.Kernel, operations: int) -> bool:
    """Whether XLA's code for it is as good as ours, in the cache."""
    narrow = any(x.itemsize < 4 for x in kernel.dtypes & dtypes.FLOATS)
    return operations <= _PLAIN_OPERATIONS and not narrow


def _points(kernel: spec.Kernel) -> int:
    return sum(nest.size for nest in kernel.nests)


def regrouping_pays(new: Sequence[spec.Kernel], old: Sequence[spec.Kernel]) -> bool:
    """Whether kernels take a twentieth less time than others."""
    return sum(map(_nanoseconds, new)) <= 0.95 * sum(map(_nanoseconds, old))


def threads(kernel: spec.Kernel) -> int:
    """The most that gain. A call takes no more than XLA's pool has."""
    return max(1, int(_nanoseconds(kernel) / _PER_THREAD))


def streams(kernel: spec.Kernel) -> float:
    """The share of the results to store past the caches, which cannot keep it for its reader."""
    if schedule.is_cache_bound(kernel):
        return 0
    traffic = max(spec.traffic(kernel), _CACHED_BYTES)
    # Streaming is slow, so it starts sooner if there is much more to read meanwhile.
    hidden = sum(x.nbytes for x in kernel.results) <= 0.4 * traffic
    return min((1 - _CACHED_BYTES / traffic) * (1.5 if hidden else 1), 1)


def _nanoseconds(kernel: spec.Kernel) -> float:
    work = sum(
        nest.size * inst.operands[-1].dtype.itemsize
        for nest in kernel.nests
        for inst in nest.program.hot_path(DIALECT).instructions
    )
    return _PER_CALL + spec.traffic(kernel) * _PER_BYTE + work * _PER_STEP_AND_BYTE


def _excess(outline: Outline) -> float:
    return sum(
        _XLA_EXCESS[opcode][dtype.itemsize == 8]
        for opcode, dtype in outline.operations
        if opcode in _XLA_EXCESS and dtype in dtypes.FLOATS
    )


def _copies_scalars(kernel: spec.Kernel) -> bool:
    """Whether a large operand or result is staged one element at a time."""
    nests = schedule.nests(kernel, AVX2)
    return any(
        x.staged
        and not x.per_row
        and all(x.strides[: nest.width + 1])
        and plan.pattern_of(nest, x) is Pattern.STRIDED
        for nest in nests
        if 16 * nest.size >= max(x.size for x in nests)
        for x in nest.accesses
    )

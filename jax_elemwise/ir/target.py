"""What a kind of device must offer, so that nothing above the targets names a platform."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from jax import Array

from jax_elemwise.ir import dtypes, spec
from jax_elemwise.ir.basic_block import Dialect, Instruction

FUSED_BY_XLA = "inside jit, XLA fuses it with its neighbours"


@dataclasses.dataclass(frozen=True)
class Outline:
    """One of XLA's fusions, as seen without translating it.

    `operations` pairs each HLO opcode in it with its result's dtype, and `length` counts the
    instructions that compute. `tiled` says that XLA computes it tile by tile, and `threaded` that
    it shares it among a CPU's threads.
    """

    operations: frozenset[tuple[str, np.dtype]]
    length: int
    results: tuple[spec.Buffer, ...]
    tiled: bool
    threaded: bool


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a kernel would run.

    An "eager" one is a program of its own. Inside `jit`, a "fused" one is a function that the user
    fused, and an "op" is one that XLA could fuse with its neighbours. `has_neighbour` says that it
    could fuse that function with some too. An `obstacle` is why no kernel can be there.

    A "fusion" is one that XLA has finished. `ops` names the ops of ours that it holds, `reduces`
    says if it holds a reduction, `is_one_op` if the whole program is a single op, and `demanded`
    if a recording asks for a kernel there.
    """

    kind: Literal["eager", "fused", "op", "fusion"]
    ops: tuple[str, ...] = ()
    reduces: bool = False
    is_one_op: bool = False
    demanded: bool = False
    outline: Outline | None = None
    has_neighbour: bool = False
    obstacle: str = ""


class Verdict(NamedTuple):
    pays: bool
    reason: str


class Target(Protocol):
    """A kind of device, with its schedule and code generator. Targets are hashable values."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str:
        """The backend that demands its kernels."""

    @property
    def version(self) -> str:
        """The generation or instruction set, in one word."""

    @property
    def dialect(self) -> Dialect:
        """Its features, and the formulas that stand in for operations that it lacks."""

    @property
    def exportable(self) -> bool:
        """Whether an exported program may hold its kernels."""

    @property
    def chains_fusions(self) -> bool:
        """Whether the pass joins whole runs of fusions, which XLA leaves apart on this device."""

    @property
    def spare_bytes(self) -> int:
        """By how much one edit of the pass may raise a program's peak memory."""

    def unsupported_reason(self, kernel: spec.Kernel) -> str | None:
        """Why it cannot take the kernel, if it cannot."""

    def screen(self, nbytes: int, site: Site) -> str | None:
        """Why no kernel on buffers of this size would pay. It saves building a description."""

    def verdict(self, kernel: spec.Kernel, site: Site) -> Verdict:
        """Whether the kernel beats XLA's code."""

    def regrouping_pays(self, new: Sequence[spec.Kernel], old: Sequence[spec.Kernel]) -> bool:
        """Whether the kernels of regrouped fusions beat those of the fusions that they replace."""

    def build(self, kernel: spec.Kernel) -> Callable[[Sequence[Array]], list[Array]]:
        """What maps the kernel's flat operands to its flat results, in a traced function."""

    def describe(self, kernel: spec.Kernel) -> tuple[str, ...]:
        """The kernel's schedule, as lines for `explain`."""


def uncovered_reason(
    kernel: spec.Kernel, dialect: Dialect, covers: Callable[[Instruction], bool]
) -> str | None:
    """The first dtype or operation of the kernel that a code generator lacks."""
    if (count := len(kernel.operands) + len(kernel.results)) > spec.MAX_BUFFERS:
        return (
            f"a kernel takes at most {spec.MAX_BUFFERS} operands and results, and this has {count}"
        )
    if reason := dtypes.unsupported_reason(kernel.dtypes):
        return reason
    for program in kernel.programs:
        for inst in program.basic_block(dialect).instructions:
            if not covers(inst):
                return f"kernels do not cover {inst.name!r} on {inst.operands[0].dtype}"
    return None


def access_line(
    kernel: spec.Kernel, buffer: int | None, how: str, *, written: bool, dynamic: bool
) -> str:
    """A read or a write in the words of `explain`. The target says `how` it moves the elements."""
    if buffer is None:
        return "  iota: computed from the index"
    role, buffers = ("result", kernel.results) if written else ("operand", kernel.operands)
    where = ", at a run-time offset" if dynamic else ""
    return f"  {role} {buffer}, {buffers[buffer].dtype}[{buffers[buffer].size}]: {how}{where}"

"""A CPU as a target. LLVM is loaded when the first kernel is built."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jax import Array

from jax_elemwise.cpu import description, instructions, launch, plan, rule
from jax_elemwise.cpu.dialect import DIALECT
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import spec
from jax_elemwise.ir.basic_block import Dialect
from jax_elemwise.ir.target import Site, Verdict, uncovered_reason

# Scratch memory is on the stack of one of XLA's threads, which has 512 KiB on macOS.
_MOST_SCRATCH_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True)
class Cpu:
    isa: InstructionSet
    name: str = "cpu"
    dialect: Dialect = DIALECT
    exportable: bool = False
    chains_fusions: bool = True
    spare_bytes: int = rule.MIN_BYTES // 8

    @property
    def version(self) -> str:
        return self.isa.name

    def unsupported_reason(self, kernel: spec.Kernel) -> str | None:
        if reason := uncovered_reason(kernel, DIALECT, instructions.covers):
            return reason
        if self._plan(kernel).scratch_bytes > _MOST_SCRATCH_BYTES:
            return f"a tile of it needs over {_MOST_SCRATCH_BYTES >> 10} KiB of scratch memory"
        return None

    def screen(self, nbytes: int, site: Site) -> str | None:
        return rule.screen(nbytes, site)

    def verdict(self, kernel: spec.Kernel, site: Site) -> Verdict:
        return rule.verdict(kernel, site)

    def regrouping_pays(self, new: Sequence[spec.Kernel], old: Sequence[spec.Kernel]) -> bool:
        return rule.regrouping_pays(new, old)

    def attributes(self, kernel: spec.Kernel) -> dict[str, bytes]:
        """Those of the kernel's custom call, which hold its machine code."""
        return launch.attributes(self._plan(kernel), self.isa)

    def build(self, kernel: spec.Kernel) -> Callable[[Sequence[Array]], list[Array]]:
        return functools.partial(launch.call, kernel, self.attributes(kernel))

    def describe(self, kernel: spec.Kernel) -> tuple[str, ...]:
        return description.lines(kernel, self.isa)

    def _plan(self, kernel: spec.Kernel) -> plan.Plan:
        threads, streams = rule.threads(kernel), rule.streams(kernel)
        return plan.make(kernel, self.isa, threads=threads, streams=streams)

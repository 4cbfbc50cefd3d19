"""A CPU as a target. LLVM is loaded when the first kernel is built."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jax import Array

from jax_elemwise.cpu import instructions, launch, plan
from jax_elemwise.cpu.dialect import DIALECT
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import spec
from jax_elemwise.ir.listing import Dialect
from jax_elemwise.ir.target import Site, Verdict, uncovered_reason


@dataclasses.dataclass(frozen=True)
class Cpu:
    isa: InstructionSet
    name: str = "cpu"
    dialect: Dialect = DIALECT

    @property
    def version(self) -> str:
        return self.isa.name

    def unsupported_reason(self, kernel: spec.Kernel) -> str | None:
        return uncovered_reason(kernel, DIALECT, instructions.covers)

    def screen(self, nbytes: int, site: Site) -> str | None:
        return "no"

    def verdict(self, kernel: spec.Kernel, site: Site) -> Verdict:
        return Verdict(True, "")

    def attributes(self, kernel: spec.Kernel) -> dict[str, bytes]:
        chosen = plan.make(kernel, self.isa, threads=64, streams=False)
        return launch.attributes(chosen, self.isa)

    def build(self, kernel: spec.Kernel) -> Callable[[Sequence[Array]], list[Array]]:
        return functools.partial(launch.call, kernel, self.attributes(kernel))

    def describe(self, kernel: spec.Kernel) -> tuple[str, ...]:
        return ()

"""An NVIDIA GPU as a target. Its code generator loads Mosaic, and so is imported on first use."""

import dataclasses
from collections.abc import Callable, Sequence

from jax import Array

from jax_elemwise._jax import compat
from jax_elemwise.ir import dtypes, spec
from jax_elemwise.ir.basic_block import Dialect
from jax_elemwise.ir.target import FUSED_BY_XLA, Site, Verdict, uncovered_reason
from jax_elemwise.pallas import description, rule
from jax_elemwise.pallas.intrinsics import DIALECT

Capability = tuple[int, int]

# The custom call that runs a kernel. An offline build renames it, and keeps the prefix.
CALL_PREFIX = "mosaic_gpu"
CALL_TARGET = f"{CALL_PREFIX}_v2"
FLOAT8_CAPABILITY = (8, 9)


@dataclasses.dataclass(frozen=True)
class Gpu:
    capability: Capability
    name: str = "pallas"
    dialect: Dialect = DIALECT
    exportable: bool = True
    chains_fusions: bool = False
    spare_bytes: int = rule.MIN_BYTES // 8

    @property
    def version(self) -> str:
        return _dotted(self.capability)

    def unsupported_reason(self, kernel: spec.Kernel) -> str | None:
        from jax_elemwise.pallas import scalar

        if any(nest.reductions for nest in kernel.nests):
            return "a GPU kernel holds no reduction whose result is used again"
        if self.capability < compat.OLDEST_CAPABILITY:
            return self._too_old("kernels", compat.OLDEST_CAPABILITY)
        if kernel.dtypes & dtypes.FLOAT8 and self.capability < FLOAT8_CAPABILITY:
            return self._too_old("float8 kernels", FLOAT8_CAPABILITY)
        return uncovered_reason(kernel, DIALECT, scalar.covers)

    def _too_old(self, what: str, needed: Capability) -> str:
        return f"{what} need compute capability {_dotted(needed)}, not {self.version}"

    def screen(self, nbytes: int, site: Site) -> str | None:
        if site.kind == "op":
            return FUSED_BY_XLA
        return (
            (rule.too_small(nbytes) or rule.keep_untranslated(site))
            if site.kind == "fusion"
            else None
        )

    def verdict(self, kernel: spec.Kernel, site: Site) -> Verdict:
        if site.kind == "fusion":
            return rule.verdict(kernel, site)
        if site.has_neighbour:
            return Verdict(False, FUSED_BY_XLA)
        return Verdict(True, "")

    def regrouping_pays(self, new: Sequence[spec.Kernel], old: Sequence[spec.Kernel]) -> bool:
        return rule.regrouping_pays(new, old)

    def build(self, kernel: spec.Kernel) -> Callable[[Sequence[Array]], list[Array]]:
        from jax_elemwise.pallas import launch

        return lambda operands: launch.call(kernel, operands)

    def describe(self, kernel: spec.Kernel) -> tuple[str, ...]:
        return description.lines(kernel)


def _dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"

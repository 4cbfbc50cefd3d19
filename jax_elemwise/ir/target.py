"""What a kind of device must offer, so that nothing above the targets names a platform."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from jax import Array

from jax_elemwise.ir import dtypes, spec
from jax_elemwise.ir.listing import Dialect, Step


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a kernel would run.

    An "eager" one is a program of its own, or a function that the user fused. An "op" is inside
    `jit`, where XLA could fuse it with its neighbours. A "fusion" is one that XLA has finished:
    `ops` names the ops of ours that it holds, and `reduces` says if it holds a reduction.
    """

    kind: Literal["eager", "op", "fusion"]
    ops: tuple[str, ...] = ()
    reduces: bool = False


class Verdict(NamedTuple):
    pays: bool
    reason: str


class Target(Protocol):
    """A kind of device, with its schedule and code generator. Targets are hashable values."""

    @property
    def name(self) -> str:
        """The backend that demands its kernels."""

    @property
    def version(self) -> str:
        """The generation or instruction set, in one word."""

    @property
    def dialect(self) -> Dialect:
        """Its features, and the formulas that stand in for operations that it lacks."""

    def unsupported_reason(self, kernel: spec.Kernel) -> str | None:
        """Why it cannot take the kernel, if it cannot."""

    def screen(self, nbytes: int, site: Site) -> str | None:
        """Why no kernel on buffers of this size would pay, which spares describing one."""

    def verdict(self, kernel: spec.Kernel, site: Site) -> Verdict:
        """Whether the kernel beats XLA's code."""

    def build(self, kernel: spec.Kernel) -> Callable[[Sequence[Array]], list[Array]]:
        """What maps the kernel's flat operands to its flat results, in a traced function."""

    def describe(self, kernel: spec.Kernel) -> tuple[str, ...]:
        """The kernel's schedule, as lines for `explain`."""


def uncovered_reason(
    kernel: spec.Kernel, dialect: Dialect, covers: Callable[[Step], bool]
) -> str | None:
    """The first dtype or operation of the kernel that a code generator lacks."""
    if (count := len(kernel.operands) + len(kernel.results)) > spec.MAX_BUFFERS:
        return (
            f"a kernel takes at most {spec.MAX_BUFFERS} operands and results, and this has {count}"
        )
    if reason := dtypes.unsupported_reason(kernel.dtypes):
        return reason
    for step in (step for program in kernel.programs for step in program.listing(dialect).steps):
        if not covers(step):
            return f"kernels do not cover {step.name!r} on {step.operands[0].dtype}"
    return None

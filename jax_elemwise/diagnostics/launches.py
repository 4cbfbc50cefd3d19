"""Lists what a compiled program launches, beside the choices that led to each."""

import collections
from collections.abc import Iterator, Sequence

import jax

from jax_elemwise.core.lowering import Route
from jax_elemwise.core.targets import is_kernel_call
from jax_elemwise.cpu import launch
from jax_elemwise.diagnostics.report import Entry
from jax_elemwise.ir import spec
from jax_elemwise.ir.target import Target
from jax_elemwise.pallas.target import CALL_PREFIX
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo.proto import Message
from jax_elemwise.plugin.passes.swap import Decision

# These move no array's bytes. Nor does the end of an asynchronous operation, whose start counts.
_FREE = (
    *hlo.VIEWS,
    *("parameter", "constant", "tuple", "opt-barrier", "after-all", "add-dependency"),
    *("partition-id", "replica-id", "async-update"),
)
_LIBRARY_CALLS = ("custom-call", "dot", "convolution", "fft")


class Launches:
    """Whatever moves bytes in a program, in its loops and branches too."""

    def __init__(self, compiled: jax.stages.Compiled) -> None:
        graph = hlo.Graph.of(compiled)
        self._all = [
            (x, _bytes_moved(x, operands))
            for x, operands, _ in graph.executed(graph.entry)
            if x.opcode not in _FREE and not x.opcode.endswith("-done")
        ]

    def count(self, target_prefix: str) -> int:
        return sum(x.custom_call_target.startswith(target_prefix) for x, _ in self._all)

    @property
    def pallas_kernels(self) -> int:
        return self.count(CALL_PREFIX)

    @property
    def cpu_kernels(self) -> int:
        return self.count(launch.TARGET)

    @property
    def xla_kernels(self) -> int:
        """Library calls, such as cuBLAS's, are not counted."""
        return sum(x.opcode not in _LIBRARY_CALLS for x, _ in self._all)

    def entries(self, routes: Sequence[Route], decisions: Sequence[Decision]) -> Iterator[Entry]:
        decided = {x.name: x for x in decisions}
        # JAX lowers equal calls once, so they are counted here, by the sizes of their buffers.
        calls = collections.Counter(
            sizes
            for x, sizes in self._all
            if x.name not in decided and is_kernel_call(x.custom_call_target)
        )
        distinct = list(dict.fromkeys(routes))
        alike = collections.Counter(_sizes(x.kernel) for x in distinct if x.kernel)
        for route in distinct:
            if route.kernel is None:
                continue
            sizes = _sizes(route.kernel)
            count = max(1, calls[sizes] // alike[sizes])
            calls[sizes] -= count
            alike[sizes] -= 1
            if route.kernel.nests:
                yield _kernel_entry(route.name, "kernel", "", route.kernel, route.target, count)
        left = dict.fromkeys((x.name, x.reason) for x in routes if x.kernel is None)
        yield from (Entry(name, "xla", reason) for name, reason in left)
        for instruction, sizes in self._all:
            if decision := decided.get(instruction.name):
                yield _fusion_entry(decision)
            elif not is_kernel_call(instruction.custom_call_target):
                status = {"fusion": "kept", "copy": "copy"}.get(instruction.opcode, "other")
                yield Entry(
                    instruction.custom_call_target or instruction.name, status, "", sum(sizes)
                )


def _bytes_moved(instruction: Message, operands: Sequence[Message]) -> tuple[int, ...]:
    """Those of each operand and result, sorted."""
    read = (shape for x in operands for _, shape in hlo.leaves(x.shape))
    return tuple(sorted(map(hlo.nbytes, (*read, *_results(instruction)))))


def _results(instruction: Message) -> list[Message]:
    """Their shapes, without the workspace that a CUDA library's call has as its last result."""
    shapes = [shape for _, shape in hlo.leaves(instruction.shape)]
    is_cuda = instruction.custom_call_target.startswith(("__cu", "xla.gpu.ext.cub"))
    return shapes[:-1] if is_cuda and len(shapes) > 1 else shapes


def _sizes(kernel: spec.Kernel) -> tuple[int, ...]:
    return tuple(sorted(x.nbytes for x in (*kernel.operands, *kernel.results)))


def _fusion_entry(decision: Decision) -> Entry:
    name = decision.name + (f" [{', '.join(decision.ops)}]" if decision.ops else "")
    if decision.swapped and decision.kernel:
        return _kernel_entry(name, "swapped", decision.reason, decision.kernel, decision.target)
    return Entry(name, "kept", decision.reason, decision.nbytes)


def _kernel_entry(
    name: str, status: str, reason: str, kernel: spec.Kernel, target: Target | None, count: int = 1
) -> Entry:
    assert target is not None
    aliases = (f"result {j} overwrites operand {i}" for i, j in kernel.aliases)
    family = "CPU" if target.name == "cpu" else "Pallas"
    plan = (*aliases, *target.describe(kernel))
    return Entry(name, status, reason, spec.traffic(kernel), plan, count, family)

"""A GPU kernel's schedule in words, for `explain`."""

from collections.abc import Sequence

from jax_elemwise.ir import spec
from jax_elemwise.pallas import access, plan


def lines(kernel: spec.Kernel) -> tuple[str, ...]:
    found = []
    for part in plan.plan(kernel).parts:
        layout, each = part.layout, f"{part.tile.points} points"
        if isinstance(layout, plan.BlockTiling):
            each = f"a transposed tile of {each}"
        elif isinstance(layout, plan.Runs) and layout.unroll > 1:
            each = f"{layout.unroll} x {each}"
        if isinstance(layout, plan.Columns):
            each += f" on each of {-(-part.nest.shape[0] // layout.teams)} rows that it sums"
        found.append(f"{layout.blocks} blocks of {plan.THREADS} threads, each with {each}")
        found += [f"  {_accesses('operand', x, kernel.operands)}" for x in part.tile.reads]
        found += [f"  {_accesses('result', x, kernel.results)}" for x in part.tile.writes]
    return tuple(found)


def _accesses(role: str, group: access.AccessGroup, buffers: Sequence[spec.Buffer]) -> str:
    if group.buffer is None:
        return "iota: computed from the index"
    buffer = buffers[group.buffer]
    bits = 8 * group.width * buffer.dtype.itemsize
    verb = "load" if role == "operand" else "store"
    how = f"{group.segments * len(group.chunks)} x {bits}-bit {verb} ({group.kind})"
    moving = ", at a run-time offset" if group.dynamic_offsets else ""
    return f"{role} {group.buffer}, {buffer.dtype}[{buffer.size}]: {how}{moving}"

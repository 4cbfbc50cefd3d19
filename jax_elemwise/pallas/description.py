"""A GPU kernel's schedule in words, for `explain`."""

from jax_elemwise.ir import spec
from jax_elemwise.ir.target import access_line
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
        found += [_access(kernel, x, written=False) for x in part.tile.reads]
        found += [_access(kernel, x, written=True) for x in part.tile.writes]
    return tuple(found)


def _access(kernel: spec.Kernel, group: access.AccessGroup, *, written: bool) -> str:
    buffers, verb = (kernel.results, "store") if written else (kernel.operands, "load")
    bits = 0 if group.buffer is None else 8 * group.width * buffers[group.buffer].dtype.itemsize
    how = f"{group.segments * len(group.chunks)} x {bits}-bit {verb} ({group.kind})"
    dynamic = bool(group.dynamic_offsets)
    return access_line(kernel, group.buffer, how, written=written, dynamic=dynamic)

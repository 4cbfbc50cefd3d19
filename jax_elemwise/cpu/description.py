"""A CPU kernel's schedule in words, for `explain`."""

import math

from jax_elemwise.cpu import plan, rule, schedule
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.ir import spec
from jax_elemwise.ir.target import access_line


def lines(kernel: spec.Kernel, isa: InstructionSet) -> tuple[str, ...]:
    nests, found = schedule.nests(kernel, isa), []
    streams, threads = rule.streams(kernel), rule.threads(kernel)
    shares = [plan.streamed_share(kernel, nest, streams, threads) for nest in nests]
    threads = min(threads, sum(map(plan.task_count, nests, shares)))
    found.append(
        f"{isa.name}, " + (f"on up to {threads} of XLA's threads" if threads > 1 else "one thread")
    )
    for nest, share in zip(nests, shares, strict=True):
        loop, rows = nest.loop, nest.tile[nest.width]
        how = (
            "through a table of"
            if nest.looks_up
            else f"{loop.unroll} vectors of {loop.lanes} through"
        )
        tiling = (
            f"{math.prod(nest.tile_counts)} tiles of {rows} x {math.prod(nest.tile[: nest.width])}"
        )
        found.append(f"{tiling}, {how} {len(loop.hot.instructions)} operations")
        if nest.reducing:
            found.append(f"  each row is reduced in the cache: {', '.join(nest.reducing.kinds)}")
        found += [_access(kernel, nest, x, share) for x in nest.accesses]
    return tuple(found)


def _access(kernel: spec.Kernel, nest: schedule.TiledNest, x: schedule.Access, share: float) -> str:
    how = "one value a row" if x.per_row else "whole vectors"
    if x.staged:
        how = f"staged {plan.pattern_of(nest, x).value}"
    elif share and x in nest.streamable:
        how += f", {share:.0%} of them stored past the caches"
    dynamic = bool(x.view.dynamic_offsets)
    return access_line(kernel, x.view.buffer, how, written=x.written, dynamic=dynamic)

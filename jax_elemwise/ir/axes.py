"""Merges the axes of a loop nest, so that a schedule sees as few and as long ones as it can."""

from jax_elemwise.ir.spec import LoopNest


def merged(nest: LoopNest) -> list[tuple[int, int]]:
    """The axes in the memory order of the first write, outermost first, without a summed one.

    Each is its extent, and the loop nest's axis that gives it its strides. Two axes merge where one
    continues the other in every view: `[4, 8]` with strides `(8, 1)` is `[32]` with stride 1.
    """
    views = (*nest.writes, *nest.reads)
    kept = [i for i, n in enumerate(nest.shape) if n > 1 and (i or not nest.summed)]
    kept.sort(key=lambda i: -abs(views[0].strides[i]))
    axes: list[tuple[int, int]] = []
    for i in kept:
        n = nest.shape[i]
        if axes and all(v.strides[axes[-1][1]] == v.strides[i] * n for v in views):
            axes[-1] = (axes[-1][0] * n, i)
        else:
            axes.append((n, i))
    return axes

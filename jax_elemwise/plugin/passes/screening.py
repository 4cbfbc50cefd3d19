"""The reasons to keep one of XLA's GPU fusions that take no translation to see."""

import math

from jax_elemwise.pallas.access import VECTOR_BYTES
from jax_elemwise.pallas.rule import OTHER_SUM, TRANSPOSES, WIDE, XLA_ELEMENTS_PER_THREAD
from jax_elemwise.plugin import hlo


def special(fusion: hlo.Fusion) -> str | None:
    """Why the fusion is no ordinary kernel, if it is not."""
    if not fusion.in_order:
        return "XLA runs it asynchronously"
    # The autotuner may give any fusion to Triton. Other custom kinds are not kernels, or not ours.
    config = fusion.graph.backend_config(fusion.instruction)
    if fusion.instruction.fusion_kind == "kCustom" and b'"__triton"' not in config:
        return "XLA has a special emitter for it"
    if b"dynamic_memcpy" in config:
        return "XLA runs it as a memory copy"
    return None


def evident(fusion: hlo.Fusion) -> str | None:
    """Why to keep a fusion without our ops, if that takes no translation to see."""
    if fusion.tags:
        return None
    steps = {x.opcode for x in fusion.body.instructions}
    if "reduce" in steps:
        return OTHER_SUM
    if "transpose" in steps and fusion.instruction.fusion_kind == "kInput":
        return TRANSPOSES
    sizes = [(math.prod(x.dimensions), hlo.nbytes(x)) for _, x in fusion.results]
    whole = all(count % XLA_ELEMENTS_PER_THREAD == 0 for count, _ in sizes)
    wide = any(XLA_ELEMENTS_PER_THREAD * nbytes >= VECTOR_BYTES * count for count, nbytes in sizes)
    return WIDE if whole and wide else None

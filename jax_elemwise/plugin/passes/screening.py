"""What can be said of one of XLA's fusions without translating it."""

import math
import re

from jax_elemwise.ir import spec, tags
from jax_elemwise.ir.target import Outline, Site, Target
from jax_elemwise.plugin import hlo

# A custom call makes XLA launch a loop's fusions one by one. Each costs about this much traffic.
_BYTES_A_LAUNCH = 2 << 10
IDLE = ("bitcast", "broadcast", "constant", "parameter", "tuple")
_PARTITIONED = re.compile(rb'"outer_dimension_partitions":\[[^\]]')


def special_reason(fusion: hlo.Fusion) -> str | None:
    """Why the fusion is no ordinary kernel, if it is not."""
    if not fusion.in_order:
        return "XLA runs it asynchronously"
    around = fusion.graph.outlined.get(fusion.computation.id, ())
    if any(fusion.nbytes < count * _BYTES_A_LAUNCH for _, count in around):
        return "XLA compiles the small loop around it as one kernel"
    # The autotuner may give any fusion to Triton. Other custom kinds are not kernels, or not ours.
    config = fusion.graph.backend_config(fusion.instruction)
    if fusion.instruction.fusion_kind == "kCustom" and b'"__triton"' not in config:
        return "XLA has a special emitter for it"
    if b"dynamic_memcpy" in config:
        return "XLA runs it as a memory copy"
    return None


def screen_reason(fusion: hlo.Fusion, target: Target) -> str | None:
    """Why the target would not gain on the fusion, if that takes no translation to see."""
    return target.screen(fusion.nbytes, site(fusion))


def length(fusion: hlo.Fusion) -> int:
    """How many of its instructions compute."""
    return sum(x.opcode not in IDLE for x in fusion.body.instructions)


def site(fusion: hlo.Fusion) -> Site:
    body = fusion.body.instructions
    outline = Outline(
        frozenset((x.opcode, hlo.element_dtype(x.shape)) for x in body),
        length=length(fusion),
        results=tuple(
            spec.Buffer(math.prod(x.dimensions), hlo.element_dtype(x)) for _, x in fusion.results
        ),
        tiled=fusion.instruction.fusion_kind == "kInput",
        threaded=bool(_PARTITIONED.search(fusion.graph.backend_config(fusion.instruction))),
    )
    return Site(
        "fusion",
        fusion.ops,
        reduces=any(x.opcode in ("reduce", "reduce-window") for x in body),
        is_one_op=fusion.graph.is_one_op,
        demanded=any(tag.target == tags.RECORDED for tag in fusion.tags),
        outline=outline,
    )

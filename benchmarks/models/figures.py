"""What can be read from a compiled program without running it."""

import re
from collections.abc import Sequence

import jax

from jax_elemwise.core import targets
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo.proto import Message
from jax_elemwise.plugin.passes.swap import Decision

_COLLECTIVE = re.compile(r"(all-(gather|reduce|to-all)|reduce-scatter|collective-\w+)(-start)?")


def of(compiled: jax.stages.Compiled, decisions: Sequence[Decision] = ()) -> dict[str, float]:
    """`kernels` and `collectives` count the program's text; bytes count each pass of a loop.

    `share` is the part of the bytes outside matrix products and convolutions that our kernels move.
    `translatable` is the part of the loop fusions' bytes for which the pass has a kernel.
    """
    graph, memory = hlo.Graph.of(compiled), compiled.memory_analysis()
    assert memory is not None
    decided = {decision.name: decision for decision in decisions}
    kernels = collectives = ours = outside_products = translated = in_loop_fusions = 0
    for instruction, operands, runs in graph.executed(graph.entry):
        collectives += bool(_COLLECTIVE.fullmatch(instruction.opcode))
        if instruction.opcode not in ("fusion", "custom-call", "copy"):
            continue
        kernels += 1
        decision = decided.get(instruction.name)
        whole = sum(hlo.nbytes(x.shape) for x in (instruction, *operands))
        nbytes = runs * (decision.nbytes if decision else whole)
        is_ours = targets.is_kernel_call(instruction.custom_call_target)
        ours += nbytes * is_ours
        outside_products += nbytes * (is_ours or not _is_product(graph, instruction))
        if decision and decision.kind == "kLoop":
            in_loop_fusions += nbytes
            translated += nbytes * (decision.kernel is not None)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "kernels": kernels,
        "collectives": collectives,
        "temporary_bytes": memory.temp_size_in_bytes,
        "peak_bytes": held + memory.temp_size_in_bytes,
        "share": ours / outside_products if outside_products else 0.0,
        "translatable": translated / in_loop_fusions if in_loop_fusions else 1.0,
    }


def _is_product(graph: hlo.Graph, instruction: Message) -> bool:
    inside = (x.opcode for body in graph.called(instruction) for x in body.instructions)
    return not {"custom-call", "dot", "convolution"}.isdisjoint((instruction.opcode, *inside))

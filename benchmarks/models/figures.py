"""What can be read from a compiled program without running it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo.proto import Message
from jax_elemwise.plugin.passes.swap import Decision

_COLLECTIVE = re.compile(r"(all-(gather|reduce|to-all)|reduce-scatter|collective-\w+)(-start)?")


def graph_of(compiled: jax.stages.Compiled) -> hlo.Graph:
    executable: Any = compiled.runtime_executable()
    return hlo.Graph(executable.hlo_modules()[0].as_serialized_hlo_module_proto())


def of(compiled: jax.stages.Compiled, decisions: Sequence[Decision] = ()) -> dict[str, float]:
    """`kernels` and `collectives` count the program's text; bytes count each pass of a loop.

    `share` is the part of the bytes outside matrix products and convolutions that our kernels move.
    `translatable` is the part of the loop fusions' bytes for which the pass has a kernel.
    """
    graph, memory = graph_of(compiled), compiled.memory_analysis()
    assert memory is not None
    decided = {decision.name: decision for decision in decisions}
    kernels = collectives = ours = outside_products = translated = in_loop_fusions = 0
    for instruction, operands, runs in _executed(graph, graph.entry, 1):
        collectives += bool(_COLLECTIVE.fullmatch(instruction.opcode))
        if instruction.opcode not in ("fusion", "custom-call", "copy"):
            continue
        kernels += 1
        decision = decided.get(instruction.name)
        whole = sum(hlo.nbytes(x.shape) for x in (instruction, *operands))
        nbytes = runs * (decision.nbytes if decision else whole)
        is_ours = instruction.custom_call_target.startswith(("mosaic_gpu", "jax_elemwise"))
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


def _executed(
    graph: hlo.Graph, computation: Message, runs: int
) -> Iterator[tuple[Message, list[Message], int]]:
    """Each instruction with its operands, and how often it runs where XLA knows that."""
    inside = graph.instructions(computation)
    for instruction in inside.values():
        yield instruction, [inside[i] for i in instruction.operand_ids], runs
        if instruction.opcode in (*hlo.CONTROL_FLOW, "async-start"):
            trips = re.search(
                rb'"known_trip_count":\{"n":"(\d+)"', graph.backend_config(instruction)
            )
            for inner in graph.called(instruction):
                yield from _executed(graph, inner, runs * (int(trips[1]) if trips else 1))


def _is_product(graph: hlo.Graph, instruction: Message) -> bool:
    inside = (x.opcode for body in graph.called(instruction) for x in body.instructions)
    return not {"custom-call", "dot", "convolution"}.isdisjoint((instruction.opcode, *inside))

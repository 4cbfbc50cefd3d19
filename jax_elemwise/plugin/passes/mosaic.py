"""Lowers a GPU kernel to the custom call that Mosaic runs."""

from typing import Any

from jax_elemwise.ir import spec
from jax_elemwise.offline import compiler, toolchain
from jax_elemwise.pallas import launch
from jax_elemwise.pallas.target import CALL_PREFIX, Gpu
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo.editing import Call
from jax_elemwise.plugin.hlo.proto import Message


def build(kernel: spec.Kernel, target: Gpu, device: Any) -> Call:
    """Also compiles the kernel alone, so that a failure is ours to catch and not the user's.

    Mosaic keeps what it compiles, so the program's own compile does not repeat the work. There is
    no `device` in an offline build.
    """
    lowered = launch.lower_standalone(target.build(kernel), kernel, target.capability, device)
    computation: Any = lowered.compiler_ir("hlo")
    call = _find_call(hlo.Graph(computation.as_serialized_hlo_module_proto()), kernel)
    if device:
        lowered.compile()
    else:
        compiler.mosaic_ptx(call.config.decode(), toolchain.target_with(target.capability))
    return call


def _find_call(graph: hlo.Graph, kernel: spec.Kernel) -> Call:
    inside = graph.instructions(graph.entry)
    (call,) = (x for x in inside.values() if x.custom_call_target.startswith(CALL_PREFIX))

    def origin(instruction: Message, index: hlo.Index = ()) -> tuple[Message, hlo.Index]:
        """Looks through tuples, and the marks that JAX puts on placed arrays."""
        operands = [inside[i] for i in instruction.operand_ids]
        if instruction.opcode == "tuple":
            return origin(operands[index[0]], index[1:])
        if instruction.opcode == "get-tuple-element":
            return origin(operands[0], (instruction.tuple_index, *index))
        if instruction is call or instruction.opcode == "parameter":
            return instruction, index
        if instruction.opcode == "reshape" or "sharding" in instruction.custom_call_target.lower():
            return origin(operands[0], index)
        raise RuntimeError(f"Pallas put a {instruction.opcode} around the kernel")

    root = inside[graph.entry.root_id]
    made = [origin(root, index) for index, _ in hlo.leaves(root.shape)]
    given = [origin(inside[i])[0] for i in call.operand_ids]
    paths = [index for index, _ in hlo.leaves(call.shape)]
    operands = tuple(x.parameter_number for x in given if x.opcode == "parameter")
    results = tuple([index for x, index in made if x is call].index(path) for path in paths)
    aliases = {
        (operands[x.operand_index], results[paths.index(tuple(x.output_shape_index))])
        for x in call.output_operand_aliasing
    }
    expected = list(range(len(kernel.operands))), len(kernel.results), set(kernel.aliases)
    if (sorted(operands), len(results), aliases) != expected or len(given) != len(operands):
        raise RuntimeError("Pallas gave the kernel other buffers than it asked for")
    target, version = call.custom_call_target, call.custom_call_api_version
    return Call(target, version, graph.backend_config(call), operands, results, kernel.aliases)

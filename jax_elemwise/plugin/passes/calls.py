"""Lowers a kernel to an HLO custom call, and puts that in the place of a fusion."""

import dataclasses
import functools
from typing import Any

import jax

from jax_elemwise._jax import compat
from jax_elemwise.cpu import launch as cpu_launch
from jax_elemwise.cpu.target import Cpu
from jax_elemwise.ir import spec
from jax_elemwise.ir.target import Target
from jax_elemwise.offline import compiler, toolchain
from jax_elemwise.pallas import launch
from jax_elemwise.pallas.target import Capability, Gpu
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo import proto
from jax_elemwise.plugin.hlo.proto import Message

_TYPED_FFI = 4


@dataclasses.dataclass(frozen=True)
class Call:
    """Pallas passes overwritten buffers last, so the call's order is not the kernel's.

    `operands` and `results` give, for each position in the call, the position in the kernel.
    """

    target: str
    api_version: int
    config: bytes
    operands: tuple[int, ...]
    results: tuple[int, ...]
    aliases: tuple[tuple[int, int], ...]


def build(kernel: spec.Kernel, target: Target, device: Any) -> Call:
    if isinstance(target, Gpu):
        return _mosaic_call(kernel, target.capability, device)
    assert isinstance(target, Cpu)
    config = cpu_launch.backend_config(target.attributes(kernel))
    operands, results = (tuple(range(len(x))) for x in (kernel.operands, kernel.results))
    return Call(cpu_launch.TARGET, _TYPED_FFI, config, operands, results, kernel.aliases)


def _mosaic_call(kernel: spec.Kernel, capability: Capability, device: Any) -> Call:
    """Also compiles the kernel alone, so that a failure is ours to catch and not the user's.

    Mosaic keeps what it compiles, so the program's own compile does not repeat the work. There is
    no `device` in an offline build.
    """

    def elemwise_trial(*arrays: jax.Array) -> list[jax.Array]:
        return launch.call(kernel, arrays)

    place: Any = device and jax.sharding.make_single_device_sharding(device)
    buffers = [jax.ShapeDtypeStruct((b.size,), b.dtype, sharding=place) for b in kernel.operands]
    donated = [operand for operand, _ in kernel.aliases]
    jitted = jax.jit(elemwise_trial, out_shardings=place, keep_unused=True, donate_argnums=donated)
    with compat.mosaic_architecture(capability), jax.enable_x64(True):
        lowered = jitted.trace(*buffers).lower(lowering_platforms=("cuda",))
        computation: Any = lowered.compiler_ir("hlo")
        call = _find_call(hlo.Graph(computation.as_serialized_hlo_module_proto()), kernel)
        if device:
            lowered.compile()
        else:
            compiler.mosaic_ptx(call.config.decode(), toolchain.target_with(capability))
    return call


def _find_call(graph: hlo.Graph, kernel: spec.Kernel) -> Call:
    inside = graph.instructions(graph.entry)
    (call,) = (x for x in inside.values() if x.custom_call_target.startswith("mosaic_gpu"))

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


def replace(fusion: hlo.Fusion, call: Call) -> None:
    """Edits the module. The instruction keeps its id, name, metadata and control dependencies."""
    instruction, results = fusion.instruction, [shape for _, shape in fusion.results]
    editor = _Editor(fusion)
    sources = fusion.operands
    for i, j in call.aliases:
        # A fusion may overwrite an operand of another shape, but a custom call may not.
        if sources[i].shape != results[j]:
            sources[i] = editor.add("bitcast", results[j], [sources[i]], after=False)
    instruction.operand_ids[:] = [sources[i].id for i in call.operands]

    del instruction.output_operand_aliasing[:]
    for i, j in call.aliases:
        path = [call.results.index(j)] if instruction.shape.tuple_shapes else []
        instruction.output_operand_aliasing.add(
            output_shape_index=path, operand_index=call.operands.index(i)
        )
    if call.results != tuple(range(len(results))):
        parts = [editor.add("get-tuple-element", shape, [instruction]) for shape in results]
        for j, part in enumerate(parts):
            part.tuple_index = call.results.index(j)
        editor.redirect_users(editor.add("tuple", instruction.shape, parts))
        for shape, j in zip(instruction.shape.tuple_shapes, call.results, strict=True):
            shape.CopyFrom(parts[j].shape)

    fusion.graph.module.computations.remove(fusion.body)
    for field in ("fusion_kind", "called_computation_ids", "backend_config_payload"):
        instruction.ClearField(field)
    instruction.opcode, instruction.backend_config = "custom-call", call.config
    instruction.custom_call_target = call.target
    instruction.custom_call_api_version = call.api_version
    editor.commit()


class _Editor:
    """Adds instructions next to a fusion, in its computation and in the schedule."""

    def __init__(self, fusion: hlo.Fusion) -> None:
        self._graph, self._computation = fusion.graph, fusion.computation
        self._fusion = fusion.instruction
        self._before: list[Message] = []
        self._after: list[Message] = []

    @functools.cached_property
    def _ids(self) -> list[int]:
        return [x.id for x in self._computation.instructions]

    def add(
        self, opcode: str, shape: Message, operands: list[Message], after: bool = True
    ) -> Message:
        count = len(self._before) + len(self._after)
        added = proto.Instruction(
            name=f"{self._fusion.name}.elemwise.{count}",
            opcode=opcode,
            shape=shape,
            id=max(self._ids) + 1 + count,
            operand_ids=[x.id for x in operands],
        )
        (self._after if after else self._before).append(added)
        return added

    def redirect_users(self, substitute: Message) -> None:
        old = self._fusion.id
        for user in self._computation.instructions:
            if old in user.operand_ids:
                user.operand_ids[:] = [substitute.id if i == old else i for i in user.operand_ids]
        if self._computation.root_id == old:
            self._computation.root_id = substitute.id

    def commit(self) -> None:
        schedule = self._graph.schedules[self._computation.id]
        for offset, group in ((1, self._after), (0, self._before)):
            for added in reversed(group):
                place = self._ids.index(self._fusion.id) + offset
                self._computation.instructions.insert(place, added)
                self._graph.instructions(self._computation)[added.id] = (
                    self._computation.instructions[place]
                )
            place = list(schedule).index(self._fusion.id) + offset
            schedule[place:place] = [added.id for added in group]

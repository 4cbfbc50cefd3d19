"""Puts a custom call in the place of a fusion."""

import dataclasses
import functools

from jax_elemwise.plugin.hlo import graph as hlo
from jax_elemwise.plugin.hlo import proto
from jax_elemwise.plugin.hlo.proto import Message


@dataclasses.dataclass(frozen=True)
class Call:
    """A custom call that runs a kernel.

    Pallas passes overwritten buffers last, so the call's order is not the kernel's. `operands` and
    `results` give, for each position in the call, the position in the kernel.
    """

    target: str
    api_version: int
    config: bytes
    operands: tuple[int, ...]
    results: tuple[int, ...]
    aliases: tuple[tuple[int, int], ...]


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
    fusion.graph.launch_separately(fusion.computation)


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

"""Gives a tanh gelu our formula where XLA has not folded it into a matrix product.

`core/products.py` lowers a gelu behind a product as JAX writes it, the only form that XLA folds. A
marker would break that form, so here it is recognised by its tag and by pattern matching. The
result is a fusion like any other of ours.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_elemwise.core import backends, targets
from jax_elemwise.formulas import gelu
from jax_elemwise.ir import markers, tags
from jax_elemwise.ir.features import Feature, if_feature
from jax_elemwise.ops import define
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo import proto
from jax_elemwise.plugin.hlo.proto import Message
from jax_elemwise.plugin.passes import memo

_SCALE, _CUBE_FACTOR = math.sqrt(2 / math.pi), 0.044715
# A form is the operand, a constant, or an opcode with the forms of its operands in either order.
_X = "x"
_CUBIC = ("add", _X, ("multiply", ("multiply", ("multiply", _X, _X), _X), _CUBE_FACTOR))
_TANH = ("tanh", ("multiply", _CUBIC, _SCALE))
_CDF = ("multiply", ("add", _TANH, 1.0), 0.5)


def run(serialized: bytes) -> bytes | None:
    """The edited module, or `None` if every such gelu was folded."""
    if tags.FOLDABLE.encode() not in serialized:
        return None
    graph = hlo.Graph(serialized)
    edits = [_restore(fusion) for fusion in graph.fusions() if fusion.tags]
    if not any(edits):
        return None
    if not graph.module.stack_frame_index:
        # The autotuner's excerpts cite frames that they lack, and XLA warns of each as it parses.
        for computation in graph.module.computations:
            for instruction in computation.instructions:
                instruction.metadata.ClearField("stack_frame_id")
    return graph.verified()


def _restore(fusion: hlo.Fusion) -> bool:
    body, inside = fusion.body, fusion.graph.instructions(fusion.body)
    in_triton = fusion.instruction.fusion_kind == "kCustom"
    insts: list[Message] = []
    for instruction in inside.values():
        if found := _Matcher(inside).gelu(instruction):
            x, tag = found
            first_id = max(other.id for other in (*insts, *inside.values())) + 1
            insts += _in_place_of(instruction, x, _formula(tag, in_triton), first_id)
        else:
            insts.append(instruction)
    if len(insts) == len(inside):
        return False
    live = hlo.live_ids(insts, [body.root_id, *(x.id for x in insts if x.opcode == "parameter")])
    kept = proto.Computation(instructions=[x for x in insts if x.id in live])
    del body.instructions[:]
    body.instructions.extend(kept.instructions)
    if body.id in fusion.graph.schedules:
        fusion.graph.schedules[body.id][:] = [x.id for x in body.instructions]
    return True


class _Matcher:
    """Matches JAX's gelu, looking through the casts and bitcasts that XLA has added."""

    def __init__(self, inside: dict[int, Message]) -> None:
        self._inside = inside
        self._tag: tags.Tag | None = None

    def gelu(self, product: Message) -> tuple[Message, tags.Tag] | None:
        """The operand and the tag of the gelu of ours that ends in `product`, if one does."""
        if product.opcode == "multiply":
            for x, cdf in self._orders(product):
                if self._matches(cdf, _CDF, self._origin(x)) and self._tag:
                    return (x, self._tag) if self._tag.name.startswith(tags.FOLDABLE) else None
        return None

    def _matches(self, instruction: Message, form: Any, x: Message) -> bool:
        instruction = self._origin(instruction)
        if form == _X:
            return bool(instruction.id == x.id)
        if isinstance(form, float):
            if instruction.opcode == "broadcast":
                instruction = self._origin(self._inside[instruction.operand_ids[0]])
            is_scalar = instruction.opcode == "constant" and not instruction.shape.dimensions
            return is_scalar and math.isclose(hlo.literal(instruction), form, rel_tol=2**-8)
        if instruction.opcode != form[0]:
            return False
        if form is _TANH:
            self._tag = tags.parse(hlo.tag(instruction, tags.OP))
        return any(
            all(self._matches(a, b, x) for a, b in zip(operands, form[1:], strict=True))
            for operands in self._orders(instruction)
        )

    def _orders(self, instruction: Message) -> tuple[list[Message], list[Message]]:
        operands = hlo.operands(self._inside, instruction)
        return operands, operands[::-1]

    def _origin(self, instruction: Message) -> Message:
        return hlo.behind(self._inside, instruction, "convert", "bitcast")


def triton_form(x: Array, dtype: np.dtype) -> Array:
    """XLA's Triton emitter has no bit operations. In twice the precision, none is needed."""
    wide = jnp.maximum(x if dtype.itemsize == 2 else x.astype(np.float64), -30)
    exponent = wide * (wide * wide * (-2 * _SCALE * _CUBE_FACTOR) - 2 * _SCALE)
    plain = (wide / (1 + jnp.exp(exponent))).astype(x.dtype)
    return if_feature(Feature.STRICT, then=gelu.tanh_form(x, dtype=dtype), otherwise=plain)


def _formula(tag: tags.Tag, in_triton: bool) -> hlo.Graph:
    """Our gelu of a vector, as it is lowered where no product feeds it."""

    def op(x: Array) -> Array:
        with tags.op("gelu_tanh", tag.target):
            form = triton_form if in_triton else gelu.tanh_form
            return define.floating("gelu_tanh", form, x, like=jnp.tanh)

    def lower() -> hlo.Graph:
        target = targets.named(tag.target)
        assert target is not None
        x = jax.ShapeDtypeStruct((2,), jnp.dtype(tag.name.removeprefix(tags.FOLDABLE)))
        with backends.backend("xla"), markers.enabled(target.dialect), jax.enable_x64(True):
            traced = jax.jit(op).trace(x)
            module: Any = traced.lower(lowering_platforms=("cuda",)).compiler_ir("hlo")
        return hlo.Graph(module.as_serialized_hlo_module_proto())

    return memo.start((tag, in_triton), lower)()


def _in_place_of(product: Message, x: Message, formula: hlo.Graph, first_id: int) -> list[Message]:
    """The formula's instructions on `x`, in the shape of `product`. The last takes its id."""
    insts: list[Message] = []
    copies: dict[int, int] = {}
    result = formula.instructions(formula.entry)[formula.entry.root_id]

    def add(inst: Message, operand_ids: list[int]) -> int:
        copy = proto.Instruction()
        copy.CopyFrom(inst)
        copy.id, copy.name = first_id + len(insts), f"{product.name}.gelu.{len(insts)}"
        copy.operand_ids[:] = operand_ids
        copy.metadata.CopyFrom(product.metadata)
        copy.frontend_attributes.CopyFrom(result.frontend_attributes)
        if inst.shape.dimensions:
            copy.shape.CopyFrom(product.shape)
            copy.shape.element_type = inst.shape.element_type
        insts.append(copy)
        return int(copy.id)

    # XLA may be holding the operand and the result in a wider float.
    for inst in formula.entry.instructions:
        if inst.opcode == "parameter":
            copies[inst.id] = add(proto.Instruction(opcode="convert", shape=inst.shape), [x.id])
        else:
            copies[inst.id] = add(inst, [copies[i] for i in inst.operand_ids])
    add(proto.Instruction(opcode="convert", shape=product.shape), [copies[result.id]])
    insts[-1].id = product.id
    return insts

"""Recognises in a fusion what portable code holds only for XLA's sake: barriers and markers.

See `ir/barriers.py` and `ir/markers.py` for the patterns. Where XLA has changed one, it is not
matched, and its instructions are translated one by one to the same effect.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_elemwise.ir import barriers, markers
from jax_elemwise.ir.program import Program
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo.proto import Message

_BITCASTS = ("bitcast", "bitcast-convert")


class Match(NamedTuple):
    """An instruction's value is `program` of the `sources`, or without one, its only source."""

    program: Program | None
    sources: list[Message]


def needed(inside: dict[int, Message], root_id: int) -> list[tuple[Message, Match | None]]:
    """The instructions behind a root, in order, without the portable formulas of marked ops."""
    matcher, live, found = Matcher(inside), {root_id}, []
    for instruction in reversed(inside.values()):
        if instruction.id in live:
            match = matcher(instruction)
            live.update((x.id for x in match.sources) if match else instruction.operand_ids)
            found.append((instruction, match))
    return found[::-1]


class Matcher:
    """`inside` holds the instructions of a fusion's body by id."""

    def __init__(self, inside: dict[int, Message]) -> None:
        self._operands = functools.partial(hlo.operands, inside)
        self._behind = functools.partial(hlo.behind, inside)

    def __call__(self, instruction: Message) -> Match | None:
        if marked := self._marked(instruction):
            return marked
        source = self._unchanged(instruction)
        return None if source is None else Match(None, [source])

    def _unchanged(self, instruction: Message) -> Message | None:
        """An earlier instruction with the same value, perhaps in a narrower dtype."""
        opcode, operands = instruction.opcode, self._operands(instruction)
        if opcode == "reduce-precision" and _is_barrier(instruction):
            return operands[0]
        if opcode == "select" and self._is_never(operands[0]):
            return operands[2]
        if opcode == "convert" and _widens(_dtype(operands[0]), _dtype(instruction)):
            return operands[0]
        if opcode in _BITCASTS:
            bits = operands[0]
            if bits.opcode == "select" and self._is_never(self._operands(bits)[0]):
                bits = self._operands(bits)[2]
            if bits.opcode in _BITCASTS and self._operands(bits)[0].shape == instruction.shape:
                layouts = (hlo.array_type(x.shape).order for x in (operands[0], bits, instruction))
                return self._operands(bits)[0] if len(set(layouts)) == 1 else None
        return None

    def _marked(self, select: Message) -> Match | None:
        """Matches a marker: `select(probe < -inf & probe != operand & ..., 0, result)`."""
        if select.opcode != "select":
            return None
        condition, _, result = self._operands(select)
        links: list[Message] = []
        while condition.opcode == "and":
            condition, link = self._operands(condition)
            links.insert(0, link)
        if not self._is_never(condition):
            return None
        probe = self._operands(condition)[0]
        program = markers.lookup((probe.exponent_bits, probe.mantissa_bits))
        if program is None or len(links) != len(program.inputs):
            return None
        if (
            self._behind(self._operands(probe)[0], "convert").id
            != self._behind(result, "convert").id
        ):
            return None
        sources = [self._linked(link, probe) for link in links]
        pairs = zip(sources, program.inputs, strict=True)
        if all(x is not None and _holds(_dtype(x), aval.dtype) for x, aval in pairs):
            return Match(program, sources)
        return None

    def _linked(self, link: Message, probe: Message) -> Message | None:
        """The operand in one `probe != operand` of a marker."""
        if link.opcode != "compare" or link.comparison_direction != "NE":
            return None
        own, operand = self._operands(link)
        own = self._behind(own, "convert", "compare")  # JAX casts to bool by comparing with zero
        return operand if own.id == probe.id else None

    def _is_never(self, condition: Message) -> bool:
        if condition.opcode != "compare" or condition.comparison_direction != "LT":
            return False
        bound = self._behind(self._operands(condition)[1], "broadcast")
        partial = not hlo.compares_totally(condition)
        return partial and bound.opcode == "constant" and bool(hlo.literal(bound) == -np.inf)


def _is_barrier(rounding: Message) -> bool:
    return bool(
        rounding.exponent_bits >= barriers.EXPONENT_BITS
        and rounding.mantissa_bits >= barriers.MANTISSA_BITS
    )


def _dtype(instruction: Message) -> np.dtype:
    return hlo.array_type(instruction.shape).dtype


def _widens(source: np.dtype, target: np.dtype) -> bool:
    floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (source, target))
    return floats and source.itemsize < target.itemsize


def _holds(found: np.dtype, wanted: np.dtype) -> bool:
    """Whether `found` is the wanted dtype, or the wider float in which XLA computes that."""
    return found == wanted or _widens(wanted, found)

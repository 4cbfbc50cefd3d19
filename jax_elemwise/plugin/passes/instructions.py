"""Recovers the intrinsics that our formulas had before they were written as HLO.

HLO has no fused multiply-add, no approximate instructions and no cold paths. A pattern is taken
only where both its tag and its shape are found, so the user's own arithmetic keeps every rounding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_elemwise.core import primitive
from jax_elemwise.ir import intrinsics, program, tags
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo.proto import Message

_LN2 = math.log(2)
_F32 = np.dtype(np.float32)
# The intrinsics whose portable form is each opcode.
_APPROXIMATED = {
    "exponential": ("approx_exp2", "full_range_exp2"),
    "log": ("approx_log2", "full_range_log2"),
    "divide": ("approx_reciprocal",),
    "sqrt": ("approx_sqrt", "full_range_sqrt", "flushing_sqrt"),
    "rsqrt": ("approx_rsqrt", "full_range_rsqrt", "flushing_rsqrt"),
    "tanh": ("approx_tanh",),
}


class Recovery:
    """`value` gives the translation of an instruction among `inside`, a fusion's body."""

    def __init__(self, inside: dict[int, Message], value: Callable[[Message], Array]) -> None:
        self._inside, self._value = inside, value

    def __call__(self, instruction: Message) -> Array | None:
        """The instruction's value by a shorter route, if there is one."""
        role, opcode = _role(instruction), instruction.opcode
        operands, value = self._operands(instruction), self._value
        dtype = hlo.array_type(instruction.shape).dtype
        if role == tags.RARE and opcode == "select":
            return _mapped(_rare, *map(value, operands))
        if role == intrinsics.mad.name and opcode == "add" and dtype in (_F32, np.float64):
            for product, addend in (operands, operands[::-1]):
                if product.opcode == "multiply" and _role(product) == role:
                    return _mapped(intrinsics.mad, *map(value, (*self._operands(product), addend)))
        if dtype != _F32:
            return None
        logarithm, factor = self._scaled(instruction)
        if logarithm.opcode == "log" and (found := self._approximation(logarithm)):
            intrinsic, operand = found
            return _times(_mapped(intrinsic, value(operand)), factor * _LN2)
        if not (found := self._approximation(instruction)):
            return None
        intrinsic, operand = found
        if opcode == "exponential":
            exponent, factor = self._scaled(operand)
            return _mapped(intrinsic, _times(value(exponent), factor / _LN2))
        if opcode == "divide" and self._constant(operands[0]) != 1:
            return None
        return _mapped(intrinsic, value(operand))

    def _approximation(self, instruction: Message) -> tuple[intrinsics.Intrinsic, Message] | None:
        """The instruction that the tag names and its operand, if only our op needs the result."""
        if (role := _role(instruction)) not in _APPROXIMATED.get(instruction.opcode, ()):
            return None
        operand = self._operands(instruction)[-1]
        if (operand.exponent_bits, operand.mantissa_bits) != tags.APART:
            return None
        return intrinsics.ALL[role], self._operands(operand)[0]

    def _operands(self, instruction: Message) -> list[Message]:
        return [self._inside[i] for i in instruction.operand_ids]

    def _constant(self, instruction: Message) -> float | None:
        while instruction.opcode == "broadcast":
            (instruction,) = self._operands(instruction)
        return float(hlo.literal(instruction)) if instruction.opcode == "constant" else None

    def _scaled(self, instruction: Message) -> tuple[Message, float]:
        """Splits off a constant factor. XLA folds ln 2 into any other that stands next to it."""
        if instruction.opcode == "multiply":
            x, y = self._operands(instruction)
            if (factor := self._constant(y)) is not None and 2.0**-100 < abs(factor) < 2.0**100:
                return x, factor
        return instruction, 1.0


def _role(instruction: Message) -> str:
    return hlo.tag(instruction, tags.STEP)


def _times(x: Array, factor: float) -> Array:
    """A factor that is 1 but for the rounding of ln 2 was not in the formula."""
    return x if abs(factor - 1) < 2.0**-24 else lax.mul(x, np.float32(factor))


def _rare(condition: Array, cold: Array, hot: Array) -> Array:
    return intrinsics.rare(condition, cold=cold, hot=hot)


def _mapped(function: Callable[..., Array], *arrays: Array) -> Array:
    code = _traced(function, *(x.dtype for x in arrays))
    return primitive.bind(code, *arrays, backend="xla")[0]


@functools.cache
def _traced(function: Callable[..., Array], *dtypes: Any) -> program.Program:
    return program.trace("recovered", function, [jax.ShapeDtypeStruct((), d) for d in dtypes])

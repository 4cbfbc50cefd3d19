"""Recovers the GPU instructions that our formulas had before they were written as HLO.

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
from jax_elemwise.ir import hardware, program, tags
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.hlo.proto import Message

_LN2 = math.log(2)
_F32 = np.dtype(np.float32)
_APPROXIMATED = {
    "exponential": hardware.approx_exp2,
    "log": hardware.approx_log2,
    "divide": hardware.approx_reciprocal,
    "sqrt": hardware.approx_sqrt,
    "rsqrt": hardware.approx_rsqrt,
    "tanh": hardware.approx_tanh,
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
        if role.startswith("fma.rn") and opcode == "add" and dtype in (_F32, np.float64):
            for product, addend in (operands, operands[::-1]):
                if product.opcode == "multiply" and _role(product) == role:
                    return _mapped(hardware.mad, *map(value, (*self._operands(product), addend)))
        if dtype != _F32:
            return None
        logarithm, factor = self._scaled(instruction)
        if logarithm.opcode == "log" and (found := self._approximation(logarithm)):
            native, operand = found
            return _times(_mapped(native, value(operand)), factor * _LN2)
        if not (found := self._approximation(instruction)):
            return None
        native, operand = found
        if opcode == "exponential":
            exponent, factor = self._scaled(operand)
            return _mapped(native, _times(value(exponent), factor / _LN2))
        if opcode == "divide" and self._constant(operands[0]) != 1:
            return None
        return _mapped(native, value(operand))

    def _approximation(self, instruction: Message) -> tuple[hardware.Native, Message] | None:
        """The instruction that the tag names and its operand, if only our op needs the result."""
        if not (native := _APPROXIMATED.get(instruction.opcode)):
            return None
        role, mnemonic = _role(instruction), native.name.partition(".")[0]
        if role not in (f"{mnemonic}.approx.f32", f"{mnemonic}.approx.ftz.f32"):
            return None
        operand = self._operands(instruction)[-1]
        if (operand.exponent_bits, operand.mantissa_bits) != tags.APART:
            return None
        return hardware.Native(role, native.portable), self._operands(operand)[0]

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
    return hardware.rare(condition, cold=cold, hot=hot)


def _mapped(function: Callable[..., Array], *arrays: Array) -> Array:
    code = _traced(function, *(x.dtype for x in arrays))
    return primitive.bind(code, *arrays, backend="xla")[0]


@functools.cache
def _traced(function: Callable[..., Array], *dtypes: Any) -> program.Program:
    return program.trace("recovered", function, [jax.ShapeDtypeStruct((), d) for d in dtypes])

"""About how many of a GPU's instructions a step of a scalar program becomes."""

from jax_elemwise.ir.basic_block import Instruction

# What an H200 can execute while it moves one byte, and move during one approximate instruction.
INSTRUCTIONS_PER_BYTE = 7
BYTES_PER_APPROXIMATION = 2

# These become a routine of about so many instructions, and XLA's own is as short or shorter.
_LONG = (
    "acos acosh asin asinh atan2 atanh cbrt cos cosh erf expm1 log log1p logistic pow rem sin sinh"
)
ROUTINES = dict.fromkeys(("div", "exp", "rsqrt", "sqrt"), 12) | dict.fromkeys(
    (*_LONG.split(), "tan", "tanh"), 30
)


def instructions(inst: Instruction) -> int:
    return ROUTINES.get(inst.primitive.name, 1) * (2 if inst.result.dtype.itemsize == 8 else 1)

"""Orders a loop's instructions so that other work fills the waits of its longest chain."""

import itertools
from collections.abc import Sequence

from jax_elemwise.ir.basic_block import Constant, Instruction, Operand

# Rough cycles, where they are not 2.
_LATENCIES = {"bitcast_convert_type": 0, "neg": 0, "mul": 3, "mad": 4, "div": 11, "sqrt": 15}


def ordered(insts: Sequence[Instruction], limit: int) -> Sequence[Instruction]:
    """Sorts them by the latency that follows each, unless that holds over `limit` values."""
    after = _latencies_after(insts)
    # No instruction has less after it than its users, and a tie keeps the given order.
    longest_first = sorted(insts, key=lambda inst: -after[inst.result])
    return longest_first if most_live(longest_first) <= limit else insts


def cycles_an_instruction(insts: Sequence[Instruction]) -> float:
    """The longest chain's latency over their count. It is low where many can run side by side."""
    count = sum(_LATENCIES.get(inst.name) != 0 for inst in insts)
    return max(_latencies_after(insts).values(), default=0) / max(count, 1)


def _latencies_after(insts: Sequence[Instruction]) -> dict[Operand, int]:
    after: dict[Operand, int] = {}
    for inst in reversed(insts):
        after[inst.result] = after.get(inst.result, 0) + _LATENCIES.get(inst.name, 2)
        for x in inst.operands:
            after[x] = max(after.get(x, 0), after[inst.result])
    return after


def most_live(insts: Sequence[Instruction]) -> int:
    """How many values they hold at once. Constants can be read from memory."""
    born: dict[Operand, int] = {inst.result: i + 1 for i, inst in enumerate(insts)}
    last_use: dict[Operand, int] = dict.fromkeys(born, len(insts))
    last_use |= {x: i for i, inst in enumerate(insts) for x in inst.operands}
    changes = [0] * (len(insts) + 2)
    for x, end in last_use.items():
        if not isinstance(x, Constant):
            changes[born.get(x, 0)] += 1
            changes[end + 1] -= 1
    return max(itertools.accumulate(changes))

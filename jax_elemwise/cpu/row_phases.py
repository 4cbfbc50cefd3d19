"""Divides a program that reduces its rows into loops, each of which needs only earlier totals.

For a softmax:

1. A loop finds the maximum of `x`.
2. A loop adds up `exp(x - maximum)`, and keeps those exponentials.
3. A loop divides them by the sum, and writes the result.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from jax_elemwise.ir import basic_block
from jax_elemwise.ir.basic_block import BasicBlock, Instruction, Operand, Var
from jax_elemwise.ir.dtypes import F32, F64

# A value that took more instructions is kept for later loops.
_RECOMPUTED = 3


@dataclasses.dataclass(frozen=True)
class Phase:
    """`code` maps the program's variables `inputs` to its outputs at the positions `outputs`, and
    then to the variables `kept`. `hot` is `code` without its cold paths."""

    code: BasicBlock
    hot: BasicBlock
    inputs: tuple[Var, ...]
    outputs: tuple[int, ...]
    kept: tuple[Var, ...]


def divide(
    code: BasicBlock,
    per_row: Mapping[Var, bool],
    totals: Sequence[Var],
    row_results: Collection[int],
) -> list[Phase]:
    """`per_row` says of each operand whether it is one value a row. The terms of `totals` are the
    last outputs. The `row_results` come last, in a phase of their own."""
    first_terms = len(code.outputs) - len(totals)
    known, awaited = [*per_row, *totals], dict(enumerate(totals, first_terms))
    varying = code.downstream(x for x, fixed in per_row.items() if not fixed)
    pending = [j for j in range(len(code.outputs)) if j not in row_results]

    def work(outputs: Iterable[Operand], have: Collection[Operand]) -> list[Instruction]:
        found = basic_block.needed(code.instructions, outputs, have, hot=True)
        return [x for x in found if x.result in varying]

    def phase(outputs: Sequence[int], given: Sequence[Var], kept: Sequence[Var]) -> Phase:
        part, inputs = basic_block.part(code, given, [*(code.outputs[j] for j in outputs), *kept])
        return Phase(part, basic_block.hot_path(part), inputs, tuple(outputs), tuple(kept))

    phases = []
    while pending:
        blocked = code.downstream(awaited[j] for j in pending if j in awaited)
        ready = [j for j in pending if code.outputs[j] not in blocked]
        pending = [j for j in pending if j not in ready]
        given, later = tuple(known), [code.outputs[j] for j in pending]
        made = [inst.result for inst in work((code.outputs[j] for j in ready), known)]
        reused = {*later, *(x for inst in work(later, {*known, *made}) for x in inst.operands)}
        for x in (x for x in made if x in reused and x.dtype in (F32, F64)):
            if sum(inst.name != "convert_element_type" for inst in work([x], known)) > _RECOMPUTED:
                known.append(x)
        phases.append(phase(ready, given, known[len(given) :]))
    return phases + [phase(sorted(row_results), known, ())] * bool(row_results)

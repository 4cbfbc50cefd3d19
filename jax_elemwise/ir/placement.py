"""Decides where a formula needs barriers against XLA's algebraic simplifier.

The simplifier treats floats as real numbers, and sees no boundary between a formula and the code
around it. Its rewrites are of two kinds:

- Most match an operation and its operand: `(y * 2^80) * 2^80` becomes `y * inf`. So every operand
  and every rounded result gets a barrier, except between the products and sums of a polynomial.
- The others match a constant or broadcast operand: `x + 0` becomes `x`, and `x / c` becomes
  `x * (1 / c)`. A barrier on a constant is folded away. So such operands are *tied*: each is made
  to depend on the other, and is then constant only if the whole operation can be folded.

Those barriers are gone when LLVM contracts products with sums. It would give the `1 + y` of a
formula the caller's unrounded `a * b`, so an operand that reaches a sum is rounded by force.
"""

import collections
import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jax_elemwise.ir.basic_block import BasicBlock, Constant, Instruction, Operand
from jax_elemwise.ir.dtypes import has_exact_reciprocal

_SUMS = {"add", "add_any", "sub"}
_CASTS = {"convert_element_type", "recast"}
_SELECTIONS = {"select_n", "rare"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}
_STEPS = {"floor", "ceil", "round"}
# No rewrite of these changes a value.
_EXACT = {
    *_SELECTIONS,
    *_STEPS,
    *("abs", "neg", "sign", "max", "min", "clamp"),
    *("bitcast_convert_type", "reduce_precision"),
}
_PLAIN = {*_SUMS, "mul", "div", "sqrt", "square"}


@dataclasses.dataclass(frozen=True)
class Placement:
    """The values that pass through a barrier, and those whose operands are tied.

    One of `intermediates` does so before it is read, and one of `outputs` as it leaves.
    `terms` has each sum, with an operand that could be the caller's product.
    """

    inputs: frozenset[Operand] = frozenset()
    intermediates: frozenset[Operand] = frozenset()
    outputs: frozenset[Operand] = frozenset()
    tied: frozenset[Operand] = frozenset()
    terms: frozenset[tuple[Operand, Operand]] = frozenset()


def is_plain(code: BasicBlock) -> bool:
    """Whether it is only arithmetic that `jnp` would write the same way, and no formula."""
    return all(map(_Graph(code).is_plain, _rounding_instructions(code)))


def place(code: BasicBlock) -> Placement:
    """For a block without intrinsics. Plain arithmetic gets none, and stays as `jnp` has it."""
    if is_plain(code):
        return Placement()
    graph, rounding = _Graph(code), _rounding_instructions(code)
    return Placement(
        inputs=frozenset(filter(_is_float, code.inputs)),
        intermediates=frozenset(inst.result for inst in rounding if graph.needs_barrier(inst)),
        outputs=frozenset(inst.result for inst in rounding) & frozenset(code.outputs),
        tied=frozenset(inst.result for inst in rounding if graph.needs_tie(inst)),
        terms=frozenset((inst.result, x) for inst in rounding for x in graph.exposed_terms(inst)),
    )


def _rounding_instructions(code: BasicBlock) -> list[Instruction]:
    return [x for x in code.instructions if _is_float(x.result) and x.name not in _EXACT]


def _is_float(x: Operand) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


class _Graph:
    """The def-use graph of a block, and which inputs each value depends on."""

    def __init__(self, code: BasicBlock) -> None:
        self._definitions: dict[Operand, Instruction] = {
            inst.result: inst for inst in code.instructions
        }
        self._users: dict[Operand, list[Instruction]] = collections.defaultdict(list)
        # `_reads` has every input that a value depends on. `_needs` has those that it still depends
        # on whatever constants the other inputs are: `select(p, x, y)` needs only p.
        self._reads: dict[Operand, frozenset[Operand]] = {x: frozenset({x}) for x in code.inputs}
        self._needs = dict(self._reads)
        for inst in code.instructions:
            for x in inst.operands:
                self._users[x].append(inst)
                if isinstance(x, Constant):
                    self._reads[x] = self._needs[x] = frozenset()
            self._reads[inst.result] = frozenset().union(
                *map(self._reads.__getitem__, inst.operands)
            )
            self._needs[inst.result] = self._needed_by(inst)

    def _needed_by(self, inst: Instruction) -> frozenset[Operand]:
        needs = [self._needs[x] for x in inst.operands]
        if inst.name in _SELECTIONS:
            return needs[0] | frozenset.intersection(*needs[1:])
        if inst.name in ("and", "or", "mul") and not _is_float(inst.result) and all(needs):
            return needs[0] & needs[1]  # either may decide the result alone
        return frozenset().union(*needs)

    def _varies_with(self, x: Operand, other: Operand) -> bool:
        """Whether `x` can be a constant or a broadcast only if `other` is one too."""
        return self._reads[other] <= self._needs[x]

    def _defining_op(self, x: Operand) -> str | None:
        return self._definitions[x].name if x in self._definitions else None

    def is_plain(self, inst: Instruction) -> bool:
        """Whether it is a cast, or one basic operation from operands to a result."""

        def is_operand(x: Operand) -> bool:
            if self._defining_op(x) in _CASTS:
                return is_operand(self._definitions[x].operands[0])
            return x.value == 1 if isinstance(x, Constant) else x not in self._definitions

        def is_result(x: Operand) -> bool:
            return all(user.name in _CASTS and is_result(user.result) for user in self._users[x])

        if inst.name in _CASTS:
            # XLA may skip the rounding before a widening, which moves a step function a whole step.
            steps = any(user.name in _STEPS for user in self._users[inst.result])
            return not steps and (is_operand(inst.result) or is_result(inst.result))
        return (
            inst.name in _PLAIN and all(map(is_operand, inst.operands)) and is_result(inst.result)
        )

    def needs_barrier(self, inst: Instruction) -> bool:
        return not all(self._has_no_rewrite(inst, user) for user in self._users[inst.result])

    def _has_no_rewrite(self, inst: Instruction, user: Instruction) -> bool:
        """Whether XLA cannot rewrite this pair. Leaving its barrier out saves compile time."""
        # `integer_pow` is products by then, and XLA moves no cast into a product.
        if user.name in _COMPARISONS or (user.name in _CASTS and inst.name == "integer_pow"):
            return inst.name not in _CASTS
        other = user.operands[-1] if user.operands[0] == inst.result else user.operands[0]
        if inst.name == "mul" and user.name in _SUMS:
            return self._defining_op(other) != "mul"  # a common factor would be taken out
        if inst.name in _SUMS and user.name == "mul":  # a factor of 1 would join two sums
            if isinstance(other, Constant):
                return bool(other.value != 1)
            return self._varies_with(other, inst.result)
        if inst.name == user.name == "mul":
            return _changes_base(inst.operands[1], other)
        return False

    def exposed_terms(self, inst: Instruction) -> list[Operand]:
        """The terms of a sum that are an input, which LLVM sees through a negation or a select.

        Beside a product of the formula's own, LLVM contracts that one, as it has fewer users.
        """

        def is_input(x: Operand) -> bool:
            if self._defining_op(x) in ("neg", *_SELECTIONS):
                return any(map(is_input, filter(_is_float, self._definitions[x].operands)))
            return not (isinstance(x, Constant) or x in self._definitions)

        if inst.name not in _SUMS or "mul" in map(self._defining_op, inst.operands):
            return []
        return [x for x in inst.operands if x.dtype.itemsize >= 4 and is_input(x)]

    def needs_tie(self, inst: Instruction) -> bool:
        """Whether XLA could see a constant or broadcast divisor, or a term that is zero."""
        if inst.name == "div":
            x, y = inst.operands
            exact = isinstance(y, Constant) and has_exact_reciprocal(float(y.value), y.dtype)
            return not (exact or self._varies_with(y, x))
        if inst.name in _SUMS:
            return any(
                not (x.value != 0 if isinstance(x, Constant) else self._varies_with(x, other))
                for x, other in (inst.operands, inst.operands[::-1])
            )
        return False


def _changes_base(*factors: Operand) -> bool:
    """Whether two factors are ln 2 and about its reciprocal, which XLA may safely cancel.

    HLO has only natural exponentials and logarithms, and low-precision formulas use base 2.
    """
    sizes = [
        abs(float(x.value)) for x in factors if isinstance(x, Constant) and x.dtype == np.float32
    ]
    bases = [float(np.float32(x)) for x in (math.log(2), 1 / math.log(2))]
    return len(sizes) == 2 and any(x in bases for x in sizes) and 0.25 < math.prod(sizes) < 4

"""Decides where a formula needs barriers against XLA's algebraic simplifier.

The simplifier treats floats as real numbers, and sees no boundary between a formula and the code
around it. Its rewrites are of two kinds:

- Most match an operation and its operand: `(y * 2^80) * 2^80` becomes `y * inf`. So every operand
  and every rounded result gets a barrier, except between the products and sums of a polynomial.
- The others match a constant or broadcast operand: `x + 0` becomes `x`, and `x / c` becomes
  `x * (1 / c)`. A barrier on a constant is folded away. So such operands are *tied*: each is made
  to depend on the other, and is then constant only if the whole operation can be folded.
"""

import collections
import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jax_elemwise.ir.listing import Constant, Listing, Operand, Step

_SUMS = {"add", "add_any", "sub"}
_CASTS = {"convert_element_type", "recast"}
_SELECTIONS = {"select_n", "rare"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}
# No rewrite of these changes a value.
_EXACT = {
    *_SELECTIONS,
    *("abs", "neg", "sign", "max", "min", "clamp", "floor", "ceil", "round"),
    *("bitcast_convert_type", "reduce_precision"),
}
_PLAIN = {*_SUMS, "mul", "div", "sqrt", "square"}


@dataclasses.dataclass(frozen=True)
class Placement:
    """The values that pass through a barrier, and the results of steps whose operands are tied.

    One among `steps` does so before other steps read it, and one among `outputs` as it leaves.
    """

    inputs: frozenset[Operand] = frozenset()
    steps: frozenset[Operand] = frozenset()
    outputs: frozenset[Operand] = frozenset()
    tied: frozenset[Operand] = frozenset()


def is_plain(code: Listing) -> bool:
    """Whether it is only arithmetic that `jnp` would write the same way, and no formula."""
    return all(map(_Graph(code).is_plain, _rounding_steps(code)))


def place(code: Listing) -> Placement:
    """For a listing without intrinsics. Plain arithmetic gets none, and stays as `jnp` has it."""
    if is_plain(code):
        return Placement()
    graph, rounding = _Graph(code), _rounding_steps(code)
    return Placement(
        inputs=frozenset(filter(_is_float, code.inputs)),
        steps=frozenset(step.result for step in rounding if graph.needs_barrier(step)),
        outputs=frozenset(step.result for step in rounding) & frozenset(code.outputs),
        tied=frozenset(step.result for step in rounding if graph.needs_tie(step)),
    )


def _rounding_steps(code: Listing) -> list[Step]:
    return [x for x in code.steps if _is_float(x.result) and x.name not in _EXACT]


def _is_float(x: Operand) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


class _Graph:
    def __init__(self, code: Listing) -> None:
        self._makers: dict[Operand, Step] = {step.result: step for step in code.steps}
        self._users: dict[Operand, list[Step]] = collections.defaultdict(list)
        # The inputs that a value reads, and those that it still reads if the others are constants.
        self._reads: dict[Operand, frozenset[Operand]] = {x: frozenset({x}) for x in code.inputs}
        self._needs = dict(self._reads)
        for step in code.steps:
            for x in step.operands:
                self._users[x].append(step)
                if isinstance(x, Constant):
                    self._reads[x] = self._needs[x] = frozenset()
            self._reads[step.result] = frozenset().union(
                *map(self._reads.__getitem__, step.operands)
            )
            self._needs[step.result] = self._needed_by(step)

    def _needed_by(self, step: Step) -> frozenset[Operand]:
        needs = [self._needs[x] for x in step.operands]
        if step.name in _SELECTIONS:
            return needs[0] | frozenset.intersection(*needs[1:])
        if step.name in ("and", "or", "mul") and not _is_float(step.result) and all(needs):
            return needs[0] & needs[1]  # either may decide the result alone
        return frozenset().union(*needs)

    def _varies_with(self, x: Operand, other: Operand) -> bool:
        """Whether `x` can be a constant or a broadcast only if `other` is one too."""
        return self._reads[other] <= self._needs[x]

    def _maker(self, x: Operand) -> str | None:
        return self._makers[x].name if x in self._makers else None

    def is_plain(self, step: Step) -> bool:
        """Whether it is a cast, or one basic operation from operands to a result."""

        def is_operand(x: Operand) -> bool:
            if self._maker(x) in _CASTS:
                return is_operand(self._makers[x].operands[0])
            return x.value == 1 if isinstance(x, Constant) else x not in self._makers

        def is_result(x: Operand) -> bool:
            return all(user.name in _CASTS and is_result(user.result) for user in self._users[x])

        if step.name in _CASTS:
            return is_operand(step.result) or is_result(step.result)
        return (
            step.name in _PLAIN and all(map(is_operand, step.operands)) and is_result(step.result)
        )

    def needs_barrier(self, step: Step) -> bool:
        return not all(self._has_no_rewrite(step, user) for user in self._users[step.result])

    def _has_no_rewrite(self, step: Step, user: Step) -> bool:
        """The few pairs that are left open. Barriers cost no instructions, but compile time."""
        if user.name in _COMPARISONS:
            return step.name not in _CASTS
        other = user.operands[-1] if user.operands[0] == step.result else user.operands[0]
        if step.name == "mul" and user.name in _SUMS:
            return self._maker(other) != "mul"  # a common factor would be taken out
        if step.name in _SUMS and user.name == "mul":  # a factor of 1 would join two sums
            if isinstance(other, Constant):
                return bool(other.value != 1)
            return self._varies_with(other, step.result)
        if step.name == user.name == "mul":
            return _changes_base(step.operands[1], other)
        return False

    def needs_tie(self, step: Step) -> bool:
        if step.name == "div":
            x, y = step.operands
            return not (self._varies_with(y, x) or _has_exact_reciprocal(y))
        if step.name in _SUMS:
            return any(
                not (x.value != 0 if isinstance(x, Constant) else self._varies_with(x, other))
                for x, other in (step.operands, step.operands[::-1])
            )
        return False


def _has_exact_reciprocal(x: Operand) -> bool:
    if not isinstance(x, Constant):
        return False
    fraction, exponent = math.frexp(float(x.value))
    return abs(fraction) == 0.5 and abs(exponent) < -jnp.finfo(x.dtype).minexp


def _changes_base(*factors: Operand) -> bool:
    """Whether two factors are ln 2 and about its reciprocal, which XLA is welcome to cancel.

    HLO has only natural exponentials and logarithms, and short formulas are written in base 2.
    """
    sizes = [abs(x.value) for x in factors if isinstance(x, Constant) and x.dtype == np.float32]
    bases = np.float32([math.log(2), 1 / math.log(2)])
    return len(sizes) == 2 and any(x in bases for x in sizes) and 0.25 < math.prod(sizes) < 4

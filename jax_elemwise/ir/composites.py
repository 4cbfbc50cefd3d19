"""The operations that every code generator makes of its simpler ones, with XLA's meaning.

A generator passes in how it emits its own instructions on one dtype, and gets these rules back.
They are built at emission, unlike a dialect's formulas, so each still counts as one instruction.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Rule = Callable[..., Any]

# Their result is an operand, so rounding leaves it as it is.
SELECTING = ("max", "min", "clamp")


class Basics(NamedTuple):
    """A generator's rules by name, with `constant(beside, number)` and `select(if, then, else)`.

    `known(x)` is the value of a constant, for a generator that uses it.
    """

    rules: Mapping[str, Rule]
    constant: Rule
    select: Rule
    known: Rule = lambda x: None

    def against(self, name: str, x: Any, number: float) -> Any:
        """Applies a rule to x and a constant."""
        return self.rules[name](x, self.constant(x, number))


class Unchecked(NamedTuple):
    """Integer instructions that LLVM leaves undefined for some operands, and two to guard them.

    Each shift takes its count as unsigned, as `unsigned_less` and `unsigned_min` take their first.
    """

    div: Rule
    rem: Rule
    shift_left: Rule
    shift_right_logical: Rule
    shift_right_arithmetic: Rule
    unsigned_less: Callable[[Any, int], Any]
    unsigned_min: Callable[[Any, int], Any]


def float_rules(own: Basics, copysign: Rule) -> dict[str, Rule]:
    """All of a generator's rules for floats.

    It may apply them to a narrower float in float32, which has over twice the digits. So rounding
    a sum or a product a second time gives the correctly rounded result.
    """
    rules = own.rules

    def sign(x: Any) -> Any:
        nonzero = own.against("gt", rules["abs"](x), 0.0)
        return own.select(nonzero, copysign(own.constant(x, 1.0), x), x)

    def one_minus_square(x: Any) -> Any:
        return rules["mul"](own.against("add", x, 1.0), rules["sub"](own.constant(x, 1.0), x))

    return {
        **_common_rules(own),
        "sign": sign,
        "one_minus_square": one_minus_square,
        "is_finite": lambda x: own.against("lt", rules["abs"](x), np.inf),
        **rules,
    }


def integer_rules(own: Basics, unchecked: Unchecked, dtype: np.dtype) -> dict[str, Rule]:
    """All of a generator's rules for an integer dtype or for booleans."""
    rules, width, is_signed = own.rules, 8 * dtype.itemsize, dtype.kind == "i"

    def divide(remainder: bool, x: Any, y: Any) -> Any:
        """`x / 0` is all ones and `x % 0` is `x`; the most negative number over -1 wraps."""
        operation = unchecked.rem if remainder else unchecked.div
        if (own.known(y) or 0) > 0:
            return operation(x, y)
        undefined = by_zero = own.against("eq", y, 0)
        if is_signed:
            most_negative = own.against("eq", x, 1 << (width - 1))
            undefined = rules["or"](by_zero, rules["and"](most_negative, own.against("eq", y, -1)))
        result = operation(x, own.select(undefined, own.constant(y, 1), y))
        return own.select(by_zero, x if remainder else own.constant(x, -1), result)

    def shift_in_zeros(shift: Rule, x: Any, count: Any) -> Any:
        return own.select(
            unchecked.unsigned_less(count, width), shift(x, count), own.constant(x, 0)
        )

    def shift_in_signs(x: Any, count: Any) -> Any:
        return unchecked.shift_right_arithmetic(x, unchecked.unsigned_min(count, width - 1))

    if dtype.kind == "b":
        logic = {"add": rules["or"], "max": rules["or"], "min": rules["and"]}
        own = own._replace(rules={**rules, **logic})
    return {
        **_common_rules(own),
        "div": functools.partial(divide, False),
        "rem": functools.partial(divide, True),
        "sign": lambda x: own.against("min", own.against("max", x, -1) if is_signed else x, 1),
        "shift_left": functools.partial(shift_in_zeros, unchecked.shift_left),
        "shift_right_logical": functools.partial(shift_in_zeros, unchecked.shift_right_logical),
        "shift_right_arithmetic": shift_in_signs,
        **own.rules,
    }


def select_by_index(own: Basics, index: Any, cases: Sequence[Any]) -> Any:
    """`select_n`, where `own` has the rules for the index. That is clamped to the cases."""
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = own.select(own.against("ge", index, i), case, result)
    return result


def _common_rules(own: Basics) -> dict[str, Rule]:
    rules = own.rules
    return {
        "add_any": rules["add"],
        "square": lambda x: rules["mul"](x, x),
        "clamp": lambda low, x, high: rules["min"](rules["max"](x, low), high),
        "integer_pow": functools.partial(_by_squaring, own),
    }


def _by_squaring(own: Basics, exponent: int, x: Any) -> Any:
    """A power by the same operations as `lax.integer_pow`."""
    if exponent < 0:
        return own.rules["div"](own.constant(x, 1), _by_squaring(own, -exponent, x))
    result = None
    while exponent:
        if exponent & 1:
            result = x if result is None else own.rules["mul"](result, x)
        exponent >>= 1
        x = own.rules["mul"](x, x)
    return own.constant(x, 1) if result is None else result

"""The ops that can be given by name."""

from collections.abc import Callable
from typing import Any

from jax_elemwise.ops import arithmetic, comparison, division, selection

Operator = Callable[..., Any]

NAMED: dict[str, Operator] = {
    "add": arithmetic.add,
    "subtract": arithmetic.subtract,
    "multiply": arithmetic.multiply,
    "divide": division.divide,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
    "equal": comparison.equal,
    "not_equal": comparison.not_equal,
    "less": comparison.less,
    "less_equal": comparison.less_equal,
    "greater": comparison.greater,
    "greater_equal": comparison.greater_equal,
    "select": selection.where,
}


def resolve(name: str, op: Operator | str) -> Operator:
    if isinstance(op, str):
        if op not in NAMED:
            raise ValueError(
                f"{name}: unknown op {op!r}. Pass a function, such as jax_elemwise.relu, or one of"
                f" the names {', '.join(NAMED)}"
            )
        return NAMED[op]
    if not callable(op):
        raise TypeError(f"{name}: an op is a function or its name, not {type(op).__name__}")
    return op

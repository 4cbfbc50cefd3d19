"""The ops that `binary` and `quantized` are given."""

import sys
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


def is_fixed(op: Operator) -> bool:
    """Whether it is a public function of JAX or of this package, which captures nothing.

    Only such a function may be a cache key. A user's must be traced again, and be free to die.
    """
    module = getattr(op, "__module__", None) or ""
    found = getattr(sys.modules.get(module), getattr(op, "__name__", ""), None)
    return found is op and module.partition(".")[0] in ("jax", "jax_elemwise")

"""Comparisons and selections."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jax_elemwise.simulator import rounding
from jax_elemwise.simulator.floats import FLOATS
from jax_elemwise.simulator.semantics import TYPES, Lanes, Opcode, Semantics, bits

_TESTS: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINE = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def semantics(op: Opcode, results: int) -> Semantics | None:
    def read(x: Lanes) -> Lanes:
        return rounding.flush(x) if "ftz" in op.flags else x

    if op.name == "selp" and not op.flags:
        return Semantics(lambda a, b, p: _select(p, a, b), [*op.types * 2, "pred"])
    if op.name == "slct" and op.allows("ftz"):
        return Semantics(lambda a, b, c: _select(read(c) >= 0, a, b), [op.types[0], *op.types])
    if op.name not in ("setp", "set") or not op.allows(" ".join((*_TESTS, *_COMBINE, "ftz"))):
        return None
    test, combine = _TESTS[op.flag(list(_TESTS))], op.flag(list(_COMBINE))

    def compare(a: Lanes, b: Lanes, *other: Lanes) -> Any:
        holds = test(read(a), read(b))
        outcomes = [holds, ~holds] if results == 2 else [holds]
        if combine:
            outcomes = [_COMBINE[combine](outcome, *other) for outcome in outcomes]
        if op.name == "setp":
            return tuple(outcomes) if results == 2 else outcomes[0]
        value = outcomes[0].astype(TYPES[op.types[0]])
        return value if op.types[0] in FLOATS else -value

    return Semantics(compare, [op.types[-1]] * 2 + ["pred"] * bool(combine))


def _select(condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    # Masking is several times faster than `np.where` when the condition is unpredictable.
    a, b = bits(a), bits(b)
    return b ^ (a ^ b) * condition

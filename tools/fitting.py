"""Near-minimax polynomials and ratios with rounded coefficients, and their text as a module.

The arithmetic is decimal and not the machine's, so every machine gets the same digits.
"""

import dataclasses
import decimal
import math
import textwrap
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import mpmath as mp
import numpy as np

Function = Callable[[Any], Any]
Coefficients = tuple[float, ...]
_DIGITS = 90
_ROUNDS = 12
_NUDGE = Decimal("1e-40")


@dataclasses.dataclass(frozen=True)
class Problem:
    """Approximate `function` on [low, high], so that the error times `weight` is least.

    `terms` counts the coefficients of a polynomial, or of a numerator and a denominator. The
    default weight gives the relative error. The coefficients are float64 if `size`, the key of
    the fit in its table, is 8, and otherwise float32. With a `pole`, the samples are
    spread in 1 / (x - pole), so `high` may be infinite. With a `form`, the approximation is
    `form(x, *parameters)`, and `guess` has rough values of its `terms` parameters.
    """

    function: Function
    low: float
    high: float
    terms: int | tuple[int, int]
    size: int
    weight: Function | None = None
    pole: float | None = None
    form: Callable[..., np.ndarray] | None = None
    guess: Coefficients = ()


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    meaning: str
    problems: tuple[Problem, ...]


def table(
    name: str,
    meaning: str,
    function: Function,
    interval: tuple[float, float],
    terms: dict[int, Any],
    weight: Function | None = None,
    pole: float | None = None,
) -> Table:
    """One function on one interval, with `terms` for each item size."""
    problems = (Problem(function, *interval, n, size, weight, pole) for size, n in terms.items())
    return Table(name, meaning, tuple(problems))


def odd(f: Function) -> Function:
    """`f(x) / x` as a function of `x * x`."""
    return lambda z: f(mp.sqrt(z)) / mp.sqrt(z)


def cubic_tail(f: Function) -> Function:
    """`(f(x) - x) / x³` as a function of `x * x`."""
    return lambda z: (odd(f)(z) - 1) / z


def exp_tail(r: mp.mpf) -> mp.mpf:
    return (mp.expm1(r) - r) / r**2


def solve(problem: Problem) -> tuple[Coefficients, Coefficients, float]:
    """The numerator, the denominator and the worst weighted error.

    Lawson's iteration: least squares on `P - f Q`, reweighted by each round's errors.
    """
    if problem.form:
        return _solve_form(problem, problem.form)
    above, below = problem.terms if isinstance(problem.terms, tuple) else (problem.terms, 1)
    with decimal.localcontext(prec=_DIGITS):
        x, y, weight = _samples(problem, 4 * (above + below) + 8)
        powers = np.stack([x**k for k in range(max(above, below))], axis=1)
        design = np.hstack([powers[:, :above], -y[:, None] * powers[:, 1:below]])
        emphasis = denominator = powers[:, 0]
        if problem.pole is not None:
            denominator = (x - Decimal(problem.pole)) ** (below - 1)
        for step in range(_ROUNDS + 1):
            weighted = design.T * (emphasis * (weight / denominator) ** 2)
            size = problem.size if step == _ROUNDS else None
            solution = _solved(weighted @ design, weighted @ y, size)
            p, q = solution[:above], np.append(Decimal(1), solution[above:])
            denominator = powers[:, :below] @ q
            error = abs(powers[:, :above] @ p / denominator - y) * weight
            if step >= 2:
                emphasis = emphasis * (error / error.max() + Decimal("0.01"))
    return _printed(p, problem.size), _printed(q, problem.size), float(error.max())


def _solve_form(
    problem: Problem, form: Callable[..., np.ndarray]
) -> tuple[Coefficients, Coefficients, float]:
    """Least squares by Gauss-Newton steps. After each rounding, the rest are refitted."""
    with decimal.localcontext(prec=_DIGITS):
        x, y, weight = _samples(problem, 8 * len(problem.guess))
        found = np.array([Decimal(str(c)) for c in problem.guess])
        nudges = np.identity(len(found), int) * _NUDGE
        for k in range(len(found)):
            for _ in range(4):
                value = form(x, *found)
                design = np.stack([(form(x, *(found + d)) - value) / _NUDGE for d in nudges[k:]], 1)
                weighted = design.T * weight**2
                found[k:] += _solved(weighted @ design, weighted @ (y - value), None)
            found[k] = Decimal(float(_rounded(found[k], problem.size)))
        error = abs(form(x, *found) - y) * weight
    return _printed(found, problem.size), (1.0,), float(error.max())


def _samples(problem: Problem, count: int) -> list[np.ndarray]:
    """Chebyshev's nodes, and the function and the weight there."""
    with mp.workdps(50):
        low, high = mp.mpf(problem.low), mp.mpf(problem.high)
        if problem.pole is not None:
            low, high = 1 / (low - problem.pole), 1 / (high - problem.pole)
        angles = (mp.mpf(2 * i + 1) / (2 * count) for i in range(count))
        x = [(low + high + (high - low) * mp.cospi(angle)) / 2 for angle in angles]
        if problem.pole is not None:
            x = [1 / t + problem.pole for t in x]
        y = [problem.function(v) for v in x]
        weight = [abs(w) for w in map(problem.weight, x)] if problem.weight else [1 / v for v in y]
        return [np.array([Decimal(str(v)) for v in c]) for c in (x, y, map(abs, weight))]


def _solved(matrix: np.ndarray, right: np.ndarray, size: int | None) -> np.ndarray:
    """Gaussian elimination from the last unknown up.

    Each unknown is rounded as it is found, so the later ones make up for that.
    """
    rows = np.column_stack([right, matrix])
    for k in range(len(rows) - 1, 0, -1):
        rows[:k] -= np.outer(rows[:k, k + 1] / rows[k, k + 1], rows[k])
    solution = np.zeros(len(rows), object)
    for k, row in enumerate(rows):
        value = (row[0] - row[1:] @ solution) / row[k + 1]
        solution[k] = Decimal(float(_rounded(value, size))) if size else value
    return solution


def _rounded(value: Decimal, size: int) -> np.floating:
    return (np.float64 if size == 8 else np.float32)(value)


def _printed(coefficients: np.ndarray, size: int) -> Coefficients:
    return tuple(float(str(_rounded(c, size))) for c in coefficients)


def _tuple_text(values: Coefficients, indent: int, key: str = "") -> str:
    outer, inner = " " * indent, " " * (indent + 4)
    numbers = ", ".join(map(repr, values)) + ","
    body = textwrap.fill(numbers, 100, initial_indent=inner, subsequent_indent=inner)
    return f"{outer}{key}(\n{body}\n{outer}),"


def table_text(fitted: Table) -> str:
    entries, kind = [], "Polynomial"
    for problem in fitted.problems:
        p, q, error = solve(problem)
        entries.append(f"    # Within 2^{math.log2(error):.1f}.")
        if len(q) == 1:
            entries.append(_tuple_text(p, 4, f"{problem.size}: "))
        else:
            kind = "tuple[Polynomial, Polynomial]"
            entries += [f"    {problem.size}: (", _tuple_text(p, 8), _tuple_text(q, 8), "    ),"]
    comment = textwrap.fill(f"{fitted.meaning}.", 100, initial_indent="# ", subsequent_indent="# ")
    return "\n".join([comment, f"{fitted.name}: dict[int, {kind}] = {{", *entries, "}\n"])


def module_text(script: str, tables: Iterable[Table]) -> str:
    header = (
        f'"""Coefficients from tools/{script}, constant first, keyed by result size.\n\n'
        "A pair is a numerator and a denominator. An error is that of the result they serve.\n"
        '"""\n\nPolynomial = tuple[float, ...]\n\n# fmt: off\n'
    )
    return "\n".join([header, *map(table_text, tables)])

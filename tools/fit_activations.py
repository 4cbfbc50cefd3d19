"""Fits the polynomials of the activations.

`python tools/fit_activations.py` rewrites jax_elemwise/formulas/activation_fits.py.
"""

import dataclasses
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import mpmath as mp
import numpy as np
from numpy.polynomial import polynomial

TARGET = pathlib.Path(__file__).parents[1] / "jax_elemwise/formulas/activation_fits.py"
_POINTS = 240
# The fits of the normal distribution's tail are in v = a / (a + _KNEE), which maps it to [0, 1).
_KNEE = 4


@dataclasses.dataclass(frozen=True)
class Fit:
    """Minimises the largest `weight * (polynomial - function)` over `interval`."""

    function: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    interval: tuple[float, float]
    degree: int


def minimax(fit: Fit) -> tuple[list[float], float]:
    """The coefficients, constant first, and their error, by Remez's exchange on a fixed grid."""
    low, high = fit.interval
    grid = [
        low + (high - low) * mp.sinpi((i + 0.5) / mp.mpf(2 * _POINTS)) ** 2 for i in range(_POINTS)
    ]
    values, weights = [fit.function(x) for x in grid], [fit.weight(x) for x in grid]
    size = fit.degree + 2
    reference = [round((i + 0.5) * _POINTS / size) for i in range(size)]
    while True:
        rows = [
            [*(grid[i] ** k for k in range(size - 1)), (-1) ** j / weights[i]]
            for j, i in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in reference])
        errors = [
            float(w * (polynomial.polyval(x, coefficients) - y))
            for x, y, w in zip(grid, values, weights, strict=True)
        ]
        if (worst := max(map(abs, errors))) < 1.1 * abs(level):
            return [float(c) for c in coefficients], worst
        reference = _alternating_peaks(np.array(errors), size)


def _alternating_peaks(errors: np.ndarray, count: int) -> list[int]:
    runs = np.split(np.arange(errors.size), np.flatnonzero(np.diff(errors > 0)) + 1)
    peaks = [int(run[np.argmax(abs(errors[run]))]) for run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def _gelu_slope(a: Any) -> Any:
    """At -a."""
    return mp.ncdf(-a) - a * mp.npdf(a)


def _in_v(function: Callable[[Any], Any], top: float, degree: int) -> Fit:
    """Fits P to `function(a) = function(0) + v P(v - 1/2)`."""

    def reduced(t: Any) -> Any:
        v = t + 0.5
        return (function(_KNEE * v / (1 - v)) - function(mp.mpf(0))) / v

    return Fit(reduced, lambda t: t + 0.5, (-0.5, top / (top + _KNEE) - 0.5), degree)


def _fits(zero: Any) -> Iterator[tuple[str, str, dict[int, Fit]]]:
    """Each table's name, its meaning, and its fit for results of 16, 32 or 64 bits."""

    def expm1(r: Any) -> Any:
        return (mp.expm1(r) - r) / r**2

    def exp2m1(r: Any) -> Any:
        return mp.powm1(2, r) / r

    def log1p(e: Any) -> Any:
        return (mp.log1p(e) - e) / e**2

    def tail(a: Any) -> Any:
        return 2 * (1 + a) * mp.ncdf(-a) * mp.exp(a * a / 2)

    def slope(a: Any) -> Any:
        return 2 * _gelu_slope(a) * mp.exp(a * a / 2) / (zero - a)

    def log_tail(a: Any) -> Any:
        return mp.log(2 * mp.ncdf(-a), 2) / a

    def log_slope(a: Any) -> Any:
        return mp.log(_gelu_slope(a) / (zero - a), 2)

    def reach(a: Any) -> Any:
        """Only bfloat16, with 8 times the slack of float16, has results far in the tail."""
        return 1 / (1 + (a / 9.5) ** 6)

    yield (
        "EXPM1",
        "expm1(r) = r + r^2 P(r) for |r| <= ln(2) / 2.",
        {bits: Fit(expm1, abs, (-0.347, 0.347), n) for bits, n in ((32, 4), (64, 10))},
    )
    yield (
        "EXP2M1",
        "2^r - 1 = r P(r) for |r| <= 1 / 2.",
        {bits: Fit(exp2m1, abs, (-0.501, 0.501), n) for bits, n in ((32, 5), (64, 11))},
    )
    yield (
        "LOG1P",
        "log1p(e) = e + e^2 P(e) on [0, 1].",
        {bits: Fit(log1p, abs, (0, 1), n) for bits, n in ((16, 4), (32, 8), (64, 20))},
    )
    yield (
        "LOG2_NORMAL_TAIL",
        "log2(Phi(-a)) = -1 + a P(a) until a Phi(-a) falls below 2^-120.",
        {16: Fit(log_tail, lambda a: a * reach(a), (0, 13), 7)},
    )
    yield (
        "LOG2_GELU_SLOPE",
        "gelu'(-a) = (GELU_MINIMUM - a) 2^P(a), likewise.",
        {16: Fit(log_slope, reach, (0, 13.1), 9)},
    )
    yield (
        "NORMAL_TAIL",
        f"2 (1 + a) Phi(-a) exp(a^2 / 2) = 1 + v P(v - 1/2), with v = a / (a + {_KNEE}).",
        {32: _in_v(tail, 14.5, 9), 64: _in_v(tail, 38.7, 22)},
    )
    yield (
        "GELU_SLOPE",
        "2 gelu'(-a) exp(a^2 / 2) / (GELU_MINIMUM - a) = 1 / GELU_MINIMUM + v P(v - 1/2).",
        {32: _in_v(slope, 14.7, 7), 64: _in_v(slope, 38.7, 20)},
    )


def source() -> str:
    """The text of the generated module."""
    with mp.workdps(50):
        zero = mp.findroot(_gelu_slope, 0.75)
        lines = [
            '"""Polynomials of the activations, written by tools/fit_activations.py.',
            "",
            "Each table maps the bits of the result to coefficients, the constant first.",
            '"""',
            "",
            "# gelu is least at minus this.",
            f'GELU_MINIMUM = "{mp.nstr(zero, 36)}"',
            f"KNEE = {_KNEE}",
        ]
        for name, meaning, fits in _fits(zero):
            lines += ["", f"# {meaning}", f"{name} = {{"]
            for bits, fit in fits.items():
                coefficients, error = minimax(fit)
                shown = coefficients if bits == 64 else map(np.float32, coefficients)
                lines.append(f"    {bits}: (  # error {error:.1e}")
                lines += [*(f"        {c!s},".replace("e+", "e") for c in shown), "    ),"]
            lines.append("}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TARGET.write_text(source())

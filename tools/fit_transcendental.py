"""Fits the coefficients in jax_elemwise/formulas/transcendental_fits.py, and rewrites that file.

Run it as `python tools/fit_transcendental.py`. Coefficients are listed from the constant term up.
"""

import dataclasses
import pathlib
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import mpmath as mp
import numpy as np
from scipy import special

TARGET = pathlib.Path(__file__).parents[1] / "jax_elemwise/formulas/transcendental_fits.py"
Function = Callable[[Any], Any]
Coefficients = tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Fit:
    """`value` is a polynomial, a numerator and denominator, or a polynomial for each item size."""

    name: str
    meaning: str
    value: Coefficients | tuple[Coefficients, Coefficients] | dict[int, Coefficients]


def minimax(
    f: Function, low: float, high: float, degrees: tuple[int, int], weight: Function | None = None
) -> tuple[Coefficients, Coefficients, float]:
    """The ratio of polynomials with the least worst weighted error, by default the relative one.

    Lawson's iteration: least squares on `P - f Q`, reweighted by each round's errors.
    """
    x = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(500) + 0.5) / 500)
    y = f(x)
    importance = weight(x) if weight else 1 / np.abs(y)
    above, below = (np.vander(x, n + 1, increasing=True) for n in degrees)
    design = np.hstack([above, -y[:, None] * below[:, 1:]])
    lengths = np.linalg.norm(design, axis=0)
    emphasis, denominator = np.ones_like(x), np.ones_like(x)
    for step in range(200):
        rows = np.sqrt(emphasis) * importance / np.abs(denominator)
        solution = np.linalg.lstsq(design / lengths * rows[:, None], y * rows)[0] / lengths
        p, q = solution[: degrees[0] + 1], np.append(1, solution[degrees[0] + 1 :])
        denominator = below @ q
        error = np.abs(above @ p / denominator - y) * importance
        if step > 10:
            emphasis *= np.sqrt(error / error.max())
            emphasis /= emphasis.max()
    return _single(p), _single(q), float(error.max())


def chebyshev(f: Function, low: float, high: float, tolerance: float) -> Coefficients:
    """The shortest Chebyshev series within the absolute `tolerance`, as powers of its variable."""
    count = 48 if tolerance < 2**-40 else 20
    with mp.workdps(50):
        middle, radius = (mp.mpf(low) + high) / 2, (mp.mpf(high) - low) / 2
        nodes = np.array([mp.cospi(mp.mpf(2 * i + 1) / (2 * count)) for i in range(count)])
        values = np.array([f(middle + radius * t) for t in nodes])
        series = 2 * values @ np.polynomial.chebyshev.chebvander(nodes, count - 1) / count
        series[0] /= 2
        length = next(n for n in range(count) if sum(abs(series[n:])) < tolerance)
        powers = np.polynomial.Polynomial(np.polynomial.chebyshev.cheb2poly(series[:length]))
        shifted = powers(np.polynomial.Polynomial([-middle / radius, 1 / radius]))
        return tuple(map(float, shifted.coef))


def _single(coefficients: Any) -> Coefficients:
    return tuple(float(str(np.float32(c))) for c in coefficients)


def _low_precision(name: str, meaning: str, *problem: Any) -> Fit:
    p, q, error = minimax(*problem)
    return Fit(name, f"{meaning}, within {error:.0e}.", (p, q) if len(q) > 1 else p)


def _wide(name: str, meaning: str, f: Function, *ranges: tuple[float, float], slack: float) -> Fit:
    """A polynomial for float32 and one for float64, each within `slack` unit roundoffs."""
    single = _single(chebyshev(f, *ranges[0], slack * 2**-24))
    return Fit(name, f"{meaning}.", {4: single, 8: chebyshev(f, *ranges[-1], slack * 2**-53)})


def _odd(f: Function) -> Function:
    """`f(x) / x` as a function of `x * x`."""
    return lambda s: f(s**0.5) / s**0.5


def _erfinv_ratio(w: Any) -> Any:
    """`erfinv(x) / x` where `w = -log(1 - x * x)`, for float64 arrays."""
    x = np.sqrt(-np.expm1(-w))
    return np.where(x < 0.5, special.erfinv(x), special.erfcinv(np.exp(-w) / (1 + x))) / x


def _precise_erfinv_ratio(w: Any) -> Any:
    x = mp.sqrt(-mp.expm1(-w))
    y = min(mp.sqrt(w), 27) * 0.9
    for _ in range(8):  # Newton's method on the logarithm of erfc, which is nearly a parabola
        tail = mp.erfc(y)
        y += (mp.log(tail * (1 + x)) + w) * tail * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
    return y / x


def _erfcx_correction(q: Any) -> Any:
    t = (q + 1) / 2
    a = 3 * t / (1 - t)
    return ((1 + 2 * a) * mp.erfc(a) * mp.exp(a * a) - 1) / t


def low_precision_fits() -> Iterator[Fit]:
    """Float32 coefficients for results of 16 bits or fewer."""
    log2 = lambda d: np.log1p(d) / np.log(2) / d
    yield _low_precision("LOG2", "log2(1 + d) / d for |d| < 1/16", log2, -1 / 16, 1 / 16, (3, 0))
    yield _low_precision("LOG2_CLOSE", "The same for |d| < 1/32", log2, -1 / 32, 1 / 32, (2, 0))
    yield _low_precision("SIN", "sin(x) / x in x² for |x| < 1.6", _odd(np.sin), 0, 1.6**2, (3, 0))
    yield _low_precision("TAN", "tan(x) / x in x² for |x| < 0.81", _odd(np.tan), 0, 0.81**2, (4, 0))
    arccos = lambda x: np.arccos(x) / np.sqrt(1 - x)
    yield _low_precision("ARCCOS", "arccos(x) / sqrt(1 - x) on [0, 1]", arccos, 0, 1, (5, 0))
    yield _low_precision("ARCTAN", "arctan(x) / x in x² for |x| < 1", _odd(np.arctan), 0, 1, (5, 0))
    yield _low_precision("TANH", "tanh(x) / x in x² for |x| < 5", _odd(np.tanh), 0, 25, (2, 2))
    yield _low_precision(
        "ERF", "erf(x) / x in x² for |x| < 2.8", _odd(special.erf), 0, 2.8**2, (2, 3)
    )
    yield _low_precision("ERFCX", "erfc(x) exp(x²) on [0, 9.4]", special.erfcx, 0, 9.4, (3, 3))
    meaning = "erfinv(x) / x in sqrt(8 - log2(1 - x²)), down to the smallest float32"
    inverse = lambda s: _erfinv_ratio((s * s - 8) * np.log(2))
    yield _low_precision("ERFINV", meaning, inverse, 8**0.5, 157**0.5, (4, 3))


def wide_fits() -> Iterator[Fit]:
    """Coefficients for float32 and float64 results."""
    tail = lambda r: (mp.expm1(r) - r) / r**2
    meaning = "(exp(r) - 1 - r) / r² for |r| < 0.35, to more than float32's precision."
    yield Fit("EXP_TAIL", meaning, _single(chebyshev(tail, -0.35, 0.35, 2**-26)))
    for name, f, end, slack in (
        ("sinh", mp.sinh, 1, 0.25),
        ("tanh", mp.tanh, 0.625, 1),
        ("arctan", mp.atan, 1, 0.5),
        ("arctanh", mp.atanh, 0.5, 2),
    ):
        meaning = f"({name}(x) - x) / x³ in x² for |x| < {end}"
        cubic = lambda s, f=f: (_odd(f)(s) - 1) / s
        yield _wide(f"{name.upper()}_TAIL", meaning, cubic, (0, end**2), slack=slack)

    arccosh = lambda d: (mp.acosh(1 + d) / mp.sqrt(2 * d) - 1) / d
    meaning = "(arccosh(1 + d) / sqrt(2d) - 1) / d for d < 1"
    yield _wide("ARCCOSH_TAIL", meaning, arccosh, (0, 1), slack=0.5)

    erf = lambda s: _odd(mp.erf)(s) - 1
    meaning = "erf(x) / x - 1 in x² for |x| < 1, in float32."
    yield Fit("ERF_NEAR", meaning, _single(chebyshev(erf, 0, 1, 2**-26)))
    root = lambda d: special.erfc(d + 1) ** 0.25
    meaning = "The fourth root of erfc(x) in x - 1 on [1, 4], in float32, which gives erfc(x)"
    yield _low_precision("ERF_FAR", meaning, root, 0, 3, (7, 0), lambda d: 4 * root(d) ** 3)
    meaning = "((1 + 2x) erfc(x) exp(x²) - 1) / t in 2t - 1, where t = x / (x + 3)"
    yield _wide("ERFCX_CORRECTION", meaning, _erfcx_correction, (-1, 0.55), (-1, 0.81), slack=0.5)

    meaning = "erfinv(x) / x - w / 4 in w - 2 for w < 4, where w = -log(1 - x²)"
    near = lambda d: _precise_erfinv_ratio(d + 2) - (d + 2) / 4
    yield _wide("ERFINV_NEAR", meaning, near, (-2, 2), slack=0.25)
    far = lambda s: _precise_erfinv_ratio(s * s) - s
    for name, (centre, radius), (long_centre, long_radius) in (
        ("ERFINV_FAR", (3, 1), (4, 2.1)),
        ("ERFINV_TAIL", (7, 3.2), (17, 10.9)),
    ):
        meaning = (
            f"erfinv(x) / x - s around s = sqrt(w) = {centre} ± {radius} in float32,"
            f" and {long_centre} ± {long_radius} in float64."
        )
        single = chebyshev(lambda d, c=centre: far(d + c), -radius, radius, 2**-24)
        double = chebyshev(lambda d, c=long_centre: far(d + c), -long_radius, long_radius, 2**-53)
        yield Fit(name, meaning, {4: _single(single), 8: double})


def render(fits: list[Fit]) -> str:
    def numbers(values: Coefficients, indent: str) -> str:
        text = ", ".join(map(repr, values)) + ","
        return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent)

    lines = [
        '"""Coefficients from tools/fit_transcendental.py, from the constant term up.',
        "",
        "A pair is a numerator and a denominator. A dictionary is keyed by item size.",
        '"""',
        "",
        "# fmt: off",
    ]
    for fit in fits:
        lines += ["", f"# {fit.meaning}"]
        if isinstance(fit.value, dict):
            parts = [f"    {n}: (\n{numbers(c, ' ' * 8)}\n    )," for n, c in fit.value.items()]
            lines += [f"{fit.name}: dict[int, tuple[float, ...]] = {{", *parts, "}"]
        elif isinstance(fit.value[0], tuple):
            lines += [f"{fit.name} = (", *(f"    {part}," for part in fit.value), ")"]
        else:
            lines += [f"{fit.name} = (", numbers(fit.value, " " * 4), ")"]  # type: ignore[arg-type]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TARGET.write_text(render([*low_precision_fits(), *wide_fits()]))

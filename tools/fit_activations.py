"""Fits the coefficients in jax_elemwise/formulas/activation_fits.py, and rewrites that file.

Run it as `python tools/fit_activations.py`.
"""

import functools
import pathlib

import mpmath as mp
from fitting import Function, Problem, Table, exp_tail, module_text, table

TARGET = pathlib.Path(__file__).parents[1] / "jax_elemwise/formulas/activation_fits.py"
# The fits of the normal distribution's tail are in v = a / (a + KNEE), which maps it to [0, 1).
KNEE = 4


def gelu_slope(a: mp.mpf) -> mp.mpf:
    """At -a."""
    return mp.ncdf(-a) - a * mp.npdf(a)


@functools.cache
def gelu_minimum() -> mp.mpf:
    with mp.workdps(50):
        return mp.findroot(gelu_slope, 0.75)


def reach(a: mp.mpf) -> mp.mpf:
    """Only bfloat16, with 8 times the slack of float16, has results far in the tail."""
    return 1 / (1 + (a / 9.5) ** 6)


def in_v(name: str, meaning: str, f: Function, ranges: dict[int, tuple[float, int]]) -> Table:
    """Fits P to `f(a) = f(0) + v P(v - 1/2)`. `ranges` holds the greatest a and the terms."""

    def reduced(t: mp.mpf) -> mp.mpf:
        v = t + 0.5
        return (f(KNEE * v / (1 - v)) - f(mp.mpf(0))) / v

    problems = (
        Problem(reduced, -0.5, top / (top + KNEE) - 0.5, terms, size, lambda t: t + 0.5)
        for size, (top, terms) in ranges.items()
    )
    return Table(name, meaning, tuple(problems))


TABLES = [
    table(
        "EXPM1",
        "expm1(r) = r + r^2 P(r) for |r| <= ln(2) / 2",
        exp_tail,
        (-0.347, 0.347),
        {4: 5, 8: 11},
        abs,
    ),
    table(
        "EXP2M1",
        "2^r - 1 = r P(r) for |r| <= 1 / 2",
        lambda r: mp.powm1(2, r) / r,
        (-0.501, 0.501),
        {4: 6, 8: 12},
        abs,
    ),
    table(
        "LOG1P",
        "log1p(e) = e + e^2 P(e) on [0, 1]",
        lambda e: (mp.log1p(e) - e) / e**2,
        (0, 1),
        {2: 5, 4: 9, 8: 21},
        abs,
    ),
    table(
        "LOG2_NORMAL_TAIL",
        "log2(Phi(-a)) = -1 + a P(a) until a Phi(-a) falls below 2^-120",
        lambda a: mp.log(2 * mp.ncdf(-a), 2) / a,
        (0, 13),
        {2: 8},
        lambda a: a * reach(a),
    ),
    table(
        "LOG2_GELU_SLOPE",
        "gelu'(-a) = (GELU_MINIMUM - a) 2^P(a), likewise",
        lambda a: mp.log(gelu_slope(a) / (gelu_minimum() - a), 2),
        (0, 13.1),
        {2: 10},
        reach,
    ),
    in_v(
        "NORMAL_TAIL",
        f"2 (1 + a) Phi(-a) exp(a^2 / 2) = 1 + v P(v - 1/2), with v = a / (a + {KNEE})",
        lambda a: 2 * (1 + a) * mp.ncdf(-a) * mp.exp(a * a / 2),
        {4: (14.5, 10), 8: (38.7, 23)},
    ),
    in_v(
        "GELU_SLOPE",
        "2 gelu'(-a) exp(a^2 / 2) / (GELU_MINIMUM - a) = 1 / GELU_MINIMUM + v P(v - 1/2)",
        lambda a: 2 * gelu_slope(a) * mp.exp(a * a / 2) / (gelu_minimum() - a),
        {4: (14.7, 8), 8: (38.7, 21)},
    ),
]


def constants_text() -> str:
    minimum = mp.nstr(gelu_minimum(), 36)
    return f'# gelu is least at minus this.\nGELU_MINIMUM = "{minimum}"\nKNEE = {KNEE}\n'


if __name__ == "__main__":
    TARGET.write_text(module_text("fit_activations.py", TABLES) + "\n" + constants_text())

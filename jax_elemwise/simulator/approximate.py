"""Approximate instructions, at the nearest value or at either end of their documented error.

The bounds are those of the PTX ISA. With the sign +1 a result is *pushed* up, to the largest float
that the bound allows, and with -1 down. So `rcp.approx(3)`, good to 1 ULP, gives the float just
above or just below 1/3.
"""

import functools
from collections.abc import Callable

import numpy as np

from jax_elemwise.simulator import floats, rounding
from jax_elemwise.simulator.semantics import TYPES, Lanes, Opcode, Semantics, bits

_EXACT: dict[str, Callable[..., Lanes]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "div": np.divide,
}
KINDS = tuple(_EXACT)


def _ulp(y: Lanes) -> Lanes:
    return np.ldexp(1.0, np.maximum(np.frexp(y)[1] - 24, -149))


def _sine_error(x: Lanes, y: Lanes) -> Lanes:
    # Nothing is promised beyond 100 pi.
    size = np.abs(x)
    return np.select([size <= 2 * np.pi, size <= 100 * np.pi], [2**-20.5, 2**-14.7], 1.0)


# The largest absolute error, given the first operand and the true result.
_BOUNDS: dict[tuple[str, str], Callable[[Lanes, Lanes], Lanes | float]] = {
    ("ex2", "f16"): lambda x, y: y * 2**-9.9,
    ("ex2", "bf16"): lambda x, y: y * 2**-7,
    ("lg2", "f32"): lambda x, y: np.maximum(np.abs(y), 1) * 2**-22,
    ("rcp", "f32"): lambda x, y: _ulp(y),
    ("rsqrt", "f32"): lambda x, y: y * 2**-22.9,
    ("sqrt", "f32"): lambda x, y: y * 2**-23,
    ("sin", "f32"): _sine_error,
    ("cos", "f32"): _sine_error,
    ("tanh", "f32"): lambda x, y: np.where(np.abs(x) < 2**-126, 0, np.abs(y) * 2**-11),
    ("tanh", "f16"): lambda x, y: 2**-10.987,
    ("tanh", "bf16"): lambda x, y: 2**-8,
    ("div", "f32"): lambda x, y: 2 * _ulp(y),
    # The ISA gives no figure for this one, so it is never pushed.
    ("rsqrt", "f64"): lambda x, y: 0.0,
}


def semantics(op: Opcode) -> Semantics | None:
    if op.name not in _EXACT or not op.flag(("approx", "full")) or not op.allows("approx full ftz"):
        return None
    (name,) = op.types
    if name == "f64" and "ftz" in op.flags:
        function = functools.partial(_upper_word, op)
    elif (op.name, name) in _BOUNDS or (op.name, name) == ("ex2", "f32"):
        function = functools.partial(_approximate, op)
    else:
        return None

    def modified(sign: int, *operands: Lanes) -> Lanes:
        return floats.with_modifiers(functools.partial(function, sign), op)(*operands)

    return Semantics(modified, op.types * op.arity, approximation=op.name)


def _approximate(op: Opcode, sign: int, *operands: Lanes) -> Lanes:
    dtype = TYPES[op.types[0]]
    xs = [rounding.widen(x) for x in operands]
    if op.name == "div" and "approx" in op.flags:
        # It multiplies by a reciprocal, which is flushed to zero for such a divisor.
        xs[1] = np.where(np.abs(xs[1]) > 2.0**126, xs[1] * np.inf, xs[1])
    exact = _EXACT[op.name](*xs)
    nearest = rounding.narrow(exact, dtype)
    if not sign:
        return nearest
    if (op.name, op.types[0]) == ("ex2", "f32"):  # Two steps from the correctly rounded result.
        pushed = np.clip(nearest.view(np.int32) + 2 * sign, 0, 0x7F7FFFFF).view(dtype)
    else:
        end = exact + sign * _BOUNDS[op.name, op.types[0]](xs[0], exact)
        pushed = rounding.narrow(end, dtype, "rm" if sign > 0 else "rp")
    # The tables of special cases fix the result for zeros, infinities and NaN.
    free = np.isfinite(xs[0]) & (xs[0] != 0) & np.isfinite(nearest)
    free = free & ((nearest != 0) | (op.name == "lg2"))
    outward = pushed > nearest if sign > 0 else pushed < nearest
    return np.where(free & outward, pushed, nearest)


def _upper_word(op: Opcode, sign: int, x: Lanes) -> Lanes:
    """The float64 seeds read and write only the upper 32 bits. Their error is one unit of those."""
    upper = np.uint64(0xFFFFFFFF00000000)
    exact = _EXACT[op.name]((bits(x) & upper).view(np.float64))
    units = np.abs(exact) / np.spacing(np.abs(exact)) * 2.0**-32
    moved = {0: np.rint(units), 1: np.floor(units + 1), -1: np.ceil(units - 1)}[sign]
    result = np.copysign(moved * 2.0**32 * np.spacing(np.abs(exact)), exact)
    result = np.where(np.isfinite(exact) & (exact != 0), result, exact)
    nan = np.array([0x7FFFFFFF00000000], np.uint64).view(np.float64)
    return np.where(np.isnan(result) | np.isnan(x), nan, result)

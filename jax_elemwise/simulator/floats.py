"""Floating-point instructions whose results are fully specified."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from jax_elemwise.simulator import rounding
from jax_elemwise.simulator.semantics import TYPES, Lanes, Opcode, Semantics, bits

FLOATS = ("f16", "bf16", "f32", "f64")

_ROUNDED: dict[str, Callable[..., Lanes]] = {
    "add": rounding.add,
    "sub": lambda a, b, mode: rounding.add(a, -b, mode),
    "mul": rounding.multiply,
    "fma": rounding.fma,
    "mad": rounding.fma,
    "div": rounding.divide,
    "rcp": lambda a, mode: rounding.divide(np.ones(1, a.dtype), a, mode),
    "sqrt": rounding.sqrt,
}
_CLASSES: dict[str, Callable[[Lanes], Lanes]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    # PTX counts both zeros as normal numbers.
    "normal": lambda a: np.isfinite(a) & (rounding.flush(a) == a),
    "subnormal": lambda a: bits(rounding.flush(a)) != bits(a),
}


def semantics(op: Opcode) -> Semantics | None:
    if op.name in ("add", "sub", "fma") and op.types in (("f32", "f16"), ("f32", "bf16")):
        return _mixed_precision(op)
    if len(op.types) != 1 or op.types[0] not in FLOATS:
        return None
    sources = op.types * op.arity
    if op.name in _ROUNDED and op.allows("rn rz rm rp ftz sat relu"):
        function = functools.partial(_ROUNDED[op.name], mode=op.flag(rounding.MODES, "rn"))
        return Semantics(with_modifiers(function, op), sources)
    if op.name in ("neg", "abs") and op.allows("ftz"):
        return Semantics(with_modifiers(np.negative if op.name == "neg" else np.abs, op), sources)
    if op.name in ("min", "max") and op.allows("ftz NaN xorsign abs"):
        return Semantics(with_modifiers(functools.partial(_extremum, op), op), sources)
    if op.name == "copysign" and not op.flags:
        return Semantics(_copysign, sources)
    if op.name == "testp" and (kind := op.flag(list(_CLASSES))):
        return Semantics(_CLASSES[kind], sources)
    return None


def _mixed_precision(op: Opcode) -> Semantics | None:
    """From Blackwell on, every operand of a float32 sum but the last may have 16 bits."""
    single = semantics(dataclasses.replace(op, types=("f32",)))
    return single and Semantics(
        lambda *xs: single.function(*(x.astype(np.float32) for x in xs)),
        [op.types[1]] * (op.arity - 1) + ["f32"],
    )


def with_modifiers(function: Callable[..., Lanes], op: Opcode) -> Callable[..., Lanes]:
    """Adds `.ftz` on the way in, and `finish` on the way out."""
    if "ftz" in op.flags:
        return lambda *xs: finish(rounding.flush(function(*map(rounding.flush, xs))), op)
    return lambda *xs: finish(function(*xs), op)


def finish(x: Lanes, op: Opcode) -> Lanes:
    """Applies `.sat` and `.relu`, and gives a NaN the GPU's bits."""
    if "sat" in op.flags:
        x = np.where(x > 0, np.minimum(x, np.ones(1, x.dtype)), np.zeros(1, x.dtype))
    if "relu" in op.flags:
        x = np.where(x <= 0, np.zeros(1, x.dtype), x)
    return rounding.canonical(x)


def _copysign(sign: Lanes, magnitude: Lanes) -> Lanes:
    mask = 1 << 8 * sign.itemsize - 1
    return (bits(sign) & mask) | (bits(magnitude) & mask - 1)


def _extremum(op: Opcode, *operands: Lanes) -> Lanes:
    dtype = TYPES[op.types[0]]
    choose = np.minimum if op.name == "min" else np.maximum

    def pair(a: Lanes, b: Lanes) -> Lanes:
        result = choose(a, b)
        if "NaN" not in op.flags and np.isnan(result).any():
            result = np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))
        if (tied := a == b).any():  # -0 is less than +0.
            zero = bits(a) | bits(b) if op.name == "min" else bits(a) & bits(b)
            result = np.where(tied, zero.view(dtype), result)
        return result

    result = functools.reduce(pair, map(np.abs, operands) if "abs" in op.flags else operands)
    if "xorsign" in op.flags:
        return _copysign(bits(operands[0]) ^ bits(operands[1]), result).view(dtype)
    return result

"""The `cvt` instruction."""

import functools

import numpy as np

from jax_elemwise.simulator import floats, rounding
from jax_elemwise.simulator.semantics import TYPES, Lanes, Opcode, Semantics, join, split

_INTEGRAL = ("rni", "rzi", "rmi", "rpi")


def semantics(op: Opcode) -> Semantics | None:
    if op.name != "cvt" or len(op.types) < 2:
        return None
    to, source = op.types[:2]
    if op.flags == {"pack", "sat"}:
        return Semantics(functools.partial(_pack, to), [source, source, "b32"][: op.arity])
    if len(op.types) > 2 or not op.allows("rn rz rm rp rni rzi rmi rpi ftz sat satfinite relu"):
        return None
    convert = functools.partial(_convert, op, to.removesuffix("x2"))
    if source.endswith("x2"):
        half = TYPES[source.removesuffix("x2")]
        return Semantics(lambda x: join([convert(h.view(half)) for h in split(x, 2)]), [source])
    if to.endswith("x2"):
        return Semantics(lambda high, low: join([convert(low), convert(high)]), [source] * 2)
    return Semantics(convert, [source])


def _clamp(x: Lanes, to: str) -> Lanes:
    own, other = np.iinfo(x.dtype), np.iinfo(TYPES[to])
    return np.clip(x, max(own.min, other.min), min(own.max, other.max)).astype(TYPES[to])


def _pack(to: str, high: Lanes, low: Lanes, *rest: Lanes) -> Lanes:
    pair = join([_clamp(low, to), _clamp(high, to)])
    return join([pair, rest[0].astype(np.uint16)]) if rest else pair


def _convert(op: Opcode, to: str, x: Lanes) -> Lanes:
    dtype, mode = TYPES[to], op.flag(rounding.MODES, "rn")
    if x.dtype.kind in "iu":
        if dtype.kind in "iu":
            return _clamp(x, to) if "sat" in op.flags else x.astype(dtype)
        return floats.finish(rounding.from_integer(x, dtype, mode), op)
    if (op.types[1], to) == ("bf16", "f32") and not op.flags:
        return x.astype(dtype)  # A shift, which keeps the bits of a NaN.
    if "ftz" in op.flags and x.dtype == np.float32:
        x = rounding.flush(x)
    if integral := op.flag(_INTEGRAL):
        whole = rounding.TO_INTEGER[integral[:2]](rounding.widen(x))
        if dtype.kind in "iu":
            return _to_integer(whole, to, wide=8 in (x.itemsize, dtype.itemsize))
        x = whole
    if "satfinite" in op.flags:
        largest = float(rounding.limits(dtype).max)
        x = np.clip(x.astype(np.float32), -largest, largest)
    result = x.astype(dtype) if dtype.itemsize > x.itemsize else rounding.narrow(x, dtype, mode)
    if "ftz" in op.flags and dtype == np.float32:
        result = rounding.flush(result)
    return floats.finish(result, op)


def _to_integer(whole: Lanes, to: str, wide: bool) -> Lanes:
    """Saturates. NaN gives zero, or only the top bit if either type has 64 bits."""
    dtype, info = TYPES[to], np.iinfo(TYPES[to])
    result = np.maximum(whole, info.min).astype(dtype)
    result[whole >= float(info.max)] = info.max
    result[np.isnan(whole)] = (info.min or 1 << info.bits - 1) if wide else 0
    return result

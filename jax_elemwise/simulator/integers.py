"""Integer, logic and bit-field instructions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_elemwise.simulator.semantics import TYPES, Lanes, Opcode, Semantics, bits, join, split


def semantics(op: Opcode) -> Semantics | None:
    if not op.types or any(TYPES[name].kind not in "iub" for name in op.types):
        return None
    name, wide = op.types[0], f"{op.types[0][0]}{16 * TYPES[op.types[0]].itemsize}"
    if op.name in _PLAIN and not op.flags:
        function, signature = _PLAIN[op.name]
        return Semantics(function, signature.replace("T", name).split())
    same = [name] * op.arity
    match op.name:
        case "add" | "sub" if op.flags == {"sat"}:
            return Semantics(lambda a, b: _saturated(_PLAIN[op.name][0](_long(a), b)), same)
        case "add" | "sub" | "addc" | "subc" if op.allows("cc"):
            return _carrying(op, lambda a, b: (a, b))
        case "min" | "max" if op.flags == {"relu"}:
            return Semantics(lambda a, b: np.maximum(_PLAIN[op.name][0](a, b), 0), same)
        case "mul" | "mul24" if op.allows("lo hi wide"):
            return Semantics(_product(op), same)
        case "mad" | "madc" if (op.name == "madc" or "cc" in op.flags) and op.allows("lo hi cc"):
            return _carrying(op, lambda a, b, c: (_product(op)(a, b), c))
        case "mad" | "mad24" if op.flags == {"hi", "sat"}:
            return Semantics(lambda a, b, c: _saturated(_long(_product(op)(a, b)) + c), same)
        case "mad" | "mad24" if op.allows("lo hi wide"):
            product, addend = _product(op), wide if "wide" in op.flags else name
            return Semantics(lambda a, b, c: product(a, b) + c, [name, name, addend])
        case "shf" if op.allows("l r wrap clamp"):
            return Semantics(functools.partial(_funnel_shift, op), same)
        case "bfind" if op.allows("shiftamt"):
            return Semantics(functools.partial(_find_bit, op), same)
        case "prmt" if mode := op.flag(list(_PERMUTATIONS)):
            selectors = np.array(_PERMUTATIONS[mode], np.uint32)
            return Semantics(lambda a, b, c: _permute(a, b, selectors[c & 3]), same)
        case "bmsk" if op.allows("clamp wrap"):
            return Semantics(lambda a, b: _ones(_count(op, b)) << _count(op, a), same)
        case "szext" if op.allows("clamp wrap"):
            return Semantics(lambda a, n: _extract(a, n & 0, _count(op, n)), [name, "u32"])
        case "dp4a" | "dp2a" if op.allows("lo hi"):
            return Semantics(functools.partial(_dot, op), ["u32"] * 3)
    return None


def _width(x: Lanes) -> int:
    return 8 * x.itemsize


def _long(x: Lanes) -> Lanes:
    return x.astype(np.int64)


def _saturated(x: Lanes) -> Lanes:
    return np.clip(x, -(2**31), 2**31 - 1).astype(np.int32)


def _ones(count: Lanes) -> Lanes:
    """NumPy shifts by the width or more give zero, as PTX's do."""
    return (np.ones(1, count.dtype) << count) - 1


def _count(op: Opcode, n: Lanes) -> Lanes:
    return np.minimum(n, 32) if "clamp" in op.flags else n & 31


def _amount(a: Lanes, n: Lanes) -> Lanes:
    return np.minimum(n, _width(a)).astype(a.dtype)


def _wide_product(a: Lanes, b: Lanes) -> Lanes:
    return np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")


def _high_product(a: Lanes, b: Lanes) -> Lanes:
    if a.itemsize < 8:
        return (_wide_product(a, b) >> _width(a)).astype(a.dtype)
    (a0, a1), (b0, b1) = split(a, 2), split(b, 2)
    inner = _wide_product(a1, b0) + (_wide_product(a0, b0) >> 32)
    outer = _wide_product(a0, b1) + (inner & 0xFFFFFFFF)
    high = (_wide_product(a1, b1) + (inner >> 32) + (outer >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


def _product(op: Opcode) -> Callable[[Lanes, Lanes], Lanes]:
    if op.name.endswith("24"):
        shift = 16 * ("hi" in op.flags)
        return lambda a, b: (_wide_product(a << 8 >> 8, b << 8 >> 8) >> shift).astype(a.dtype)
    return (
        _high_product if "hi" in op.flags else _wide_product if "wide" in op.flags else np.multiply
    )


def _carrying(op: Opcode, terms: Callable[..., tuple[Lanes, Lanes]]) -> Semantics:
    reads, writes = op.name.endswith("c"), "cc" in op.flags

    def function(*operands: Lanes) -> Any:
        a, b = map(bits, terms(*operands[: op.arity]))
        carry = operands[-1] if reads else np.zeros(1, bool)
        if op.name.startswith("sub"):
            result, out = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            result = a + b + carry
            out = (result < a) | ((result == a) & carry)
        return (result, out) if writes else result

    return Semantics(function, op.types * op.arity, reads_carry=reads, writes_carry=writes)


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    return np.where(b == 0, ~np.zeros(1, a.dtype), np.fmod(a, b))


def _quotient(a: Lanes, b: Lanes) -> Lanes:
    """PTX leaves division by zero unspecified. All ones is a value that nobody would rely on."""
    return np.where(b == 0, ~np.zeros(1, a.dtype), (a - np.fmod(a, b)) // b)


def _population(a: Lanes) -> Lanes:
    return np.bitwise_count(bits(a)).astype(np.uint32)


def _bit_length(a: Lanes) -> Lanes:
    for shift in (1, 2, 4, 8, 16, 32):
        a = bits(a) | bits(a) >> shift
    return _population(a)


def _find_bit(op: Opcode, a: Lanes) -> Lanes:
    length = _bit_length(np.where(a < 0, ~a, a))
    if "shiftamt" in op.flags:
        return np.where(length == 0, length - 1, _width(a) - length)
    return length - 1


def _reverse(a: Lanes) -> Lanes:
    mirrored = np.unpackbits(a.byteswap().view(np.uint8), bitorder="little")
    return np.packbits(mirrored).view(a.dtype)


def _extract(a: Lanes, start: Lanes, length: Lanes) -> Lanes:
    spare = _width(a) - _amount(a, length & 255)
    field = a >> _amount(a, start & 255) << spare >> spare
    return field * (spare < _width(a))


def _insert(field: Lanes, base: Lanes, start: Lanes, length: Lanes) -> Lanes:
    start = _amount(base, start & 255)
    mask = _ones(_amount(base, length & 255)) << start
    return (base & ~mask) | (field << start & mask)


def _funnel_shift(op: Opcode, low: Lanes, high: Lanes, n: Lanes) -> Lanes:
    n = _count(op, n)
    return high << n | low >> 32 - n if "l" in op.flags else low >> n | high << 32 - n


def _permute(a: Lanes, b: Lanes, selectors: Lanes) -> Lanes:
    source, chosen = join([a, b]), []
    for k in range(4):
        selector = selectors >> 4 * k
        byte = (source >> (selector & 7) * 8).astype(np.int8)
        chosen.append(byte >> ((selector >> 3 & 1) * 7).astype(np.int8))
    return join(chosen)


def _lookup(a: Lanes, b: Lanes, c: Lanes, table: Lanes) -> Lanes:
    result = np.zeros(1, np.uint32)
    for row in range(8):
        if table[0] >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (
                c if row & 1 else ~c
            )
    return result


def _dot(op: Opcode, a: Lanes, b: Lanes, total: Lanes) -> Lanes:
    def fields(x: Lanes, name: str, parts: int) -> list[Lanes]:
        kind = TYPES[name].kind
        return [part.view(f"{kind}{4 // parts}").astype(np.uint32) for part in split(x, parts)]

    xs = fields(a, op.types[0], 4 if op.name == "dp4a" else 2)
    ys = fields(b, op.types[1], 4)[2 * ("hi" in op.flags) :]
    return sum((x * y for x, y in zip(xs, ys, strict=False)), total)


# Each named mode of `prmt`, as the general selectors for the four values of its control.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}

# Instructions without flags, and their operands. T is the instruction's own type.
_PLAIN: dict[str, tuple[Callable[..., Lanes], str]] = {
    "add": (np.add, "T T"),
    "sub": (np.subtract, "T T"),
    "div": (_quotient, "T T"),
    "rem": (_remainder, "T T"),
    "min": (np.minimum, "T T"),
    "max": (np.maximum, "T T"),
    "abs": (np.abs, "T"),
    "neg": (np.negative, "T"),
    "sad": (lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, "T T T"),
    "and": (np.bitwise_and, "T T"),
    "or": (np.bitwise_or, "T T"),
    "xor": (np.bitwise_xor, "T T"),
    "not": (np.invert, "T"),
    "cnot": (lambda a: (a == 0).astype(a.dtype), "T"),
    "lop3": (_lookup, "T T T T"),
    "shl": (lambda a, n: a << _amount(a, n), "T u32"),
    "shr": (lambda a, n: a >> _amount(a, n), "T u32"),
    "popc": (_population, "T"),
    "clz": (lambda a: _width(a) - _bit_length(a), "T"),
    "brev": (_reverse, "T"),
    "bfe": (_extract, "T u32 u32"),
    "bfi": (_insert, "T T u32 u32"),
    "prmt": (_permute, "T T T"),
}

"""Computes the narrow lanes of a store a whole 32-bit word at a time.

A program is emitted one lane after another. This module looks at how a store's lanes were made, and
where all were made alike it emits a packed equivalent. The compiler drops the unused originals.
Eight `truncf` from float32 to bfloat16, for example, become four `cvt.rn.bf16x2.f32`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf, vector

from jax_elemwise.ir.dtypes import F32
from jax_elemwise.pallas import builder as b
from jax_elemwise.pallas import convert
from jax_elemwise.pallas.builder import Value
from jax_elemwise.pallas.convert import operand_of

_EACH_BYTE = 0x01010101
_DEEPEST = 64  # nested logical operations, so that the search stays within Python's stack
_LOGIC = {f"arith.{name}": getattr(arith, name) for name in ("andi", "ori", "xori")}


def words(lanes: Sequence[Value]) -> list[Value] | None:
    """The lanes' bits as words, if there is a shorter way to them than packing the lanes."""
    if lanes[0].type.width == 16:
        return _rounded_halves(lanes)
    if lanes[0].type.width == 8 and len(lanes) % 4 == 0:
        return _rounded_float8(lanes) or _saturated_bytes(lanes) or _booleans(lanes)
    return None


def _word(n: int) -> Value:
    return b.integer(b.integer_type(32), n)


def _groups(items: Sequence[Any], size: int) -> list[tuple[Any, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]


def _rounded_halves(lanes: Sequence[Value]) -> list[Value] | None:
    """16-bit floats that were all just rounded from float32.

    Left to itself, LLVM moves a rounding into the arms of a select, where it cannot be paired and
    runs on the special-function unit.
    """
    sources = [operand_of(x, "arith.truncf") for x in lanes]
    if not all(x is not None and x.type == b.register_type(F32) for x in sources):
        return None
    mnemonic = f"cvt.rn.{lanes[0].type}x2.f32"
    return [b.ptx(mnemonic, b.integer_type(32), high, low) for low, high in _groups(sources, 2)]


def _rounded_float8(lanes: Sequence[Value]) -> list[Value] | None:
    """Float8 values that were all just rounded from float32, which saturates two at a time."""
    found = [x for x in map(convert.float8_rounding, lanes) if x is not None]
    if len(found) < len(lanes) or len({(x.format, x.saturates) for x in found}) > 1:
        return None
    format_, sources = found[0].format, [x.source for x in found]
    pairs = [format_.saturated(high, low) for low, high in _groups(sources, 2)]
    two_pairs = ir.VectorType.get([2], b.integer_type(16))
    saturated = [
        b.bitcast(b.integer_type(32), vector.from_elements(two_pairs, list(both)))
        for both in _groups(pairs, 2)
    ]
    if found[0].saturates:
        return saturated

    def with_overflow(word: Value, four: Sequence[Value]) -> Value:
        for k, x in enumerate(four):
            word = arith.addi(word, arith.select(format_.overflows(x), _word(1 << 8 * k), _word(0)))
        return word

    # Only a byte with the largest code can have overflowed. The sum carries into its top bit.
    sizes = (arith.andi(word, _word(0x7F * _EACH_BYTE)) for word in saturated)
    sums = (arith.addi(size, _word((0x80 - format_.largest) * _EACH_BYTE)) for size in sizes)
    carries = arith.andi(functools.reduce(arith.ori, sums), _word(0x80 * _EACH_BYTE))
    return _replaced_if(
        b.compare("ne", carries, 0),
        saturated,
        lambda: list(map(with_overflow, saturated, _groups(sources, 4))),
    )


def _replaced_if(
    condition: Value, values: list[Value], replace: Callable[[], list[Value]]
) -> list[Value]:
    branch = cast(Any, scf.IfOp)(condition, [x.type for x in values], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.yield_(replace())
    with ir.InsertionPoint(branch.else_block):
        scf.yield_(values)
    return list(branch.results)


def _saturated_bytes(lanes: Sequence[Value]) -> list[Value] | None:
    """Integers that were all just converted from float32. Each step shifts two into a word."""
    found = [convert.instruction_of(operand_of(x, "arith.trunci")) for x in lanes]
    mnemonic = found[0][0]
    if not mnemonic.startswith("cvt.pack.sat") or any(name != mnemonic for name, _ in found):
        return None
    pack = functools.partial(b.ptx, mnemonic, b.integer_type(32))
    wholes = _groups([operands[1] for _, operands in found], 4)
    return [pack(x1, x0, pack(x3, x2, _word(0))) for x0, x1, x2, x3 in wholes]


def _booleans(lanes: Sequence[Value]) -> list[Value] | None:
    """Booleans that come from loaded bytes by logic alone."""
    conditions = [operand_of(x, "arith.extui") for x in lanes]
    if any(x is None for x in conditions):
        return None
    known: dict[tuple[Value, ...], Value | None] = {}
    flags = [_flags(four, known, depth=0) for four in _groups(conditions, 4)]
    if any(x is None for x in flags):
        return None
    return [arith.andi(arith.shrui(x, _word(7)), _word(_EACH_BYTE)) for x in flags]


def _flags(four: tuple[Value, ...], known: dict[Any, Value | None], depth: int) -> Value | None:
    """A word with each of four conditions in the top bit of a byte, and noise in the others."""
    if len({x if (n := convert.number_in(x)) is None else n for x in four}) == 1:
        return arith.select(four[0], _word(-1), _word(0))
    if four not in known:
        known[four] = _loaded_flags(four)
        for name, logic in _LOGIC.items():
            makers = [b.maker_of(x, name) for x in four]
            if depth < _DEEPEST and all(maker is not None for maker in makers):
                sides = zip(*(maker.operands for maker in makers), strict=True)
                x, y = (_flags(side, known, depth + 1) for side in sides)
                known[four] = None if x is None or y is None else logic(x, y)
    return known[four]


def _loaded_flags(four: tuple[Value, ...]) -> Value | None:
    """As `_flags`, if the conditions say that the bytes of one loaded word are not zero."""
    places = [convert.place_of(x) if x is not None else None for x in map(_tested_byte, four)]
    first = places[0]
    if first is None or places != [first._replace(lane=k) for k in range(4)]:
        return None
    word, low = first.word(), _word(0x7F * _EACH_BYTE)
    return arith.ori(arith.addi(arith.andi(word, low), low), word)


def _tested_byte(condition: Value) -> Value | None:
    """x, if the condition is `x != 0` for an 8-bit x."""
    test = b.maker_of(condition, "arith.cmpi")
    if test is None or test.attributes["predicate"].value != arith.CmpIPredicate.ne:
        return None
    x, other = test.operands
    return x if x.type.width == 8 and convert.number_in(other) == 0 else None

"""Decodes one PTX statement into an instruction that acts on a group of threads."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_elemwise.simulator import (
    approximate,
    comparisons,
    conversions,
    floats,
    integers,
    parse,
    semantics,
)
from jax_elemwise.simulator.errors import SimulationError, UnsupportedInstructionError
from jax_elemwise.simulator.memory import Memory
from jax_elemwise.simulator.semantics import TYPES, UNSIGNED, Lanes, Opcode, Semantics

# Besides PTX's registers, a group holds each thread's position in the chunk and in the grid.
LANE, THREAD, _CARRY = "%lane", "%thread", "%carry"
Registers = dict[str, Lanes]

# Parameters of device functions are kept in registers, as rows of bytes.
_PARAMETER_BYTES = 32
_NO_EFFECT = ("fence", "membar", "griddepcontrol", "prefetch")
_WARP_WIDE = ("elect", "shfl")


@dataclasses.dataclass
class Context:
    """What the threads of one chunk share."""

    memory: Memory
    arguments: Mapping[str, int]
    block_size: int
    grid_size: int
    signs: Mapping[str, int]
    approximations: set[str]


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`function(context, *values of reads)` gives the values of `writes`.

    An instruction that is not `modelled` is acceptable only if nothing reads what it writes.
    """

    statement: parse.Statement
    function: Callable[..., Sequence[Lanes]]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    modelled: bool = True


_SPECIAL: dict[str, Callable[[Context, Lanes], Any]] = {
    "%tid.x": lambda c, thread: thread % c.block_size,
    "%ctaid.x": lambda c, thread: thread // c.block_size,
    "%laneid": lambda c, thread: thread % 32,
    "%ntid.x": lambda c, thread: [c.block_size],
    "%nctaid.x": lambda c, thread: [c.grid_size],
    **{f"%{name}.{axis}": lambda c, thread: [0] for name in ("tid", "ctaid") for axis in "yz"},
    **{f"%{name}.{axis}": lambda c, thread: [1] for name in ("ntid", "nctaid") for axis in "yz"},
}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Decodes the statements of one function. `symbols` are the addresses of named arrays."""

    function: parse.Function
    symbols: Mapping[str, int]
    is_entry: bool

    def decode(self, statement: parse.Statement) -> Instruction:
        op = _opcode(statement.opcode, len(statement.operands) - 1)
        if op.name in _NO_EFFECT:
            return Instruction(statement, lambda context: ())
        if statement.opcode == "cp.async.wait_all":
            return Instruction(statement, _wait_for_copies, (LANE,))
        if statement.opcode == "cp.async.cg.shared.global" and statement.operands[2:] == ("16",):
            return self._copy(statement)
        if op.name in _WARP_WIDE:
            results = parse.items(statement.operands[0])
            return Instruction(statement, lambda context: (), (), tuple(results), modelled=False)
        if op.name == "trap":
            return Instruction(statement, _trap)
        if op.name in ("ld", "ldu", "st") and op.types:
            if any(flag.startswith("param") for flag in op.flags):
                return self._parameter_access(statement, op)
            return self._memory_access(statement, op)
        if op.name in ("mov", "cvta") and op.types:
            return self._move(statement, op.types[0])
        results = parse.items(statement.operands[0]) if statement.operands else []
        if meaning := _meaning(op, len(results)):
            return self._arithmetic(statement, meaning, results)
        raise UnsupportedInstructionError(f"The simulator does not model `{statement}`.")

    def _sources(
        self, operands: Sequence[str], types: Sequence[str]
    ) -> tuple[tuple[str, ...], Callable[[Sequence[Lanes]], list[Lanes]]]:
        """The registers among `operands`, and a function from their bits to all the values."""
        template: list[Any] = []
        slots: list[tuple[int, np.dtype[Any], bool]] = []
        registers = []
        for operand, name in zip(operands, types, strict=True):
            template.append(self._constant(operand, name))
            if template[-1] is None:
                slots.append((len(template) - 1, TYPES[name], operand[0] == "!"))
                registers.append(operand.lstrip("! "))

        def values(held: Sequence[Lanes]) -> list[Lanes]:
            filled = template.copy()
            for (at, dtype, negated), x in zip(slots, held, strict=False):
                if x.dtype != dtype:  # A register may be wider than the operand.
                    fits = x.itemsize == dtype.itemsize
                    x = (x if fits else x.astype(UNSIGNED[dtype.itemsize])).view(dtype)
                filled[at] = ~x if negated else x
            return filled

        return tuple(registers), values

    def _constant(self, operand: str, name: str) -> Lanes | None:
        if operand in self.symbols:
            return _literal(str(self.symbols[operand]), name)
        return _literal(operand, name) if operand[0] in "-0123456789" else None

    def _arithmetic(
        self, statement: parse.Statement, meaning: Semantics, results: Sequence[str]
    ) -> Instruction:
        reads, values = self._sources(
            [*statement.operands[1:], *[_CARRY] * meaning.reads_carry],
            [*meaning.sources, *["pred"] * meaning.reads_carry],
        )
        compute, kind = meaning.function, meaning.approximation
        width = self.function.width(results[0]) if statement.opcode.startswith("cvt") else 0

        def function(context: Context, *held: Lanes) -> Sequence[Lanes]:
            if kind:
                context.approximations.add(kind)
                return (compute(context.signs.get(kind, 0), *values(held)),)
            result = compute(*values(held))
            return result if isinstance(result, tuple) else (_extend(result, width),)

        return Instruction(statement, function, reads, (*results, *[_CARRY] * meaning.writes_carry))

    def _move(self, statement: parse.Statement, name: str) -> Instruction:
        results, sources = map(parse.items, statement.operands)
        if special := _SPECIAL.get(sources[0]):
            return Instruction(
                statement,
                lambda context, thread: [np.asarray(special(context, thread), TYPES[name])],
                (THREAD,),
                tuple(results),
            )
        if len(sources) > 1:
            part = f"b{8 * TYPES[name].itemsize // len(sources)}"
            reads, values = self._sources(sources, [part] * len(sources))
            return Instruction(
                statement, lambda _, *x: [semantics.join(values(x))], reads, tuple(results)
            )
        reads, values = self._sources(sources, [name])
        if len(results) > 1:
            parts = len(results)
            return Instruction(
                statement, lambda _, *x: semantics.split(values(x)[0], parts), reads, tuple(results)
            )
        return Instruction(statement, lambda _, *x: values(x), reads, tuple(results))

    def _transfer(self, statement: parse.Statement, op: Opcode) -> tuple[str, int, list[str]]:
        """The base and the offset of a load's or store's address, and the values it moves."""
        address, moved = statement.operands[:2] if op.name == "st" else statement.operands[1::-1]
        return *_address(address), parse.items(moved)

    def _columns(self, rows: Lanes, name: str, results: Sequence[str]) -> list[Lanes]:
        table = rows.view(TYPES[name]).reshape(-1, len(results))
        return [
            _extend(table[:, k].copy(), 0 if result == "_" else self.function.width(result))
            for k, result in enumerate(results)
        ]

    def _memory_access(self, statement: parse.Statement, op: Opcode) -> Instruction:
        base, offset, moved = self._transfer(statement, op)
        name, text, stored = op.types[0], str(statement), moved if op.name == "st" else []
        size = TYPES[name].itemsize * len(moved)
        reads, values = self._sources([base, *stored], ["s64", *[name] * len(stored)])
        is_shared = any(flag.startswith("shared") for flag in op.flags)

        def function(context: Context, lanes: Lanes, threads: Lanes, *held: Lanes) -> list[Lanes]:
            address, *columns = values(held)
            address, memory = address + offset, context.memory
            if not columns and is_shared:
                return self._columns(memory.shared.read(address, size, lanes), name, moved)
            if not columns:
                return self._columns(
                    memory.access(text, address, size, lanes, threads), name, moved
                )
            data = _rows(columns, len(lanes)).view(UNSIGNED.get(size, f"V{size}")).ravel()
            if is_shared:
                memory.shared.write(address, data, lanes)
            else:
                memory.access(text, address, size, lanes, threads, data)
            return []

        return Instruction(
            statement, function, (LANE, THREAD, *reads), () if stored else tuple(moved)
        )

    def _copy(self, statement: parse.Statement) -> Instruction:
        """An asynchronous copy of 16 bytes from global to shared memory."""
        (target, ahead), (source, behind) = map(_address, statement.operands[:2])
        reads, values = self._sources([target, source], ["s64", "s64"])

        def function(context: Context, lanes: Lanes, threads: Lanes, *held: Lanes) -> list[Lanes]:
            near, far = values(held)
            data = context.memory.access(str(statement), far + behind, 16, lanes, threads)
            context.memory.shared.write(near + ahead, data, lanes, asynchronous=True)
            return []

        return Instruction(statement, function, (LANE, THREAD, *reads))

    def _parameter_access(self, statement: parse.Statement, op: Opcode) -> Instruction:
        base, offset, moved = self._transfer(statement, op)
        name = op.types[0]
        span = slice(offset, offset + TYPES[name].itemsize * len(moved))
        if span.stop > _PARAMETER_BYTES:
            raise UnsupportedInstructionError(f"The parameter of `{statement}` is too large.")
        if self.is_entry and base in self.function.parameters:
            return Instruction(
                statement, lambda c: [np.array([c.arguments[base]], np.uint64)], (), tuple(moved)
            )

        def load(context: Context, parameter: Lanes) -> list[Lanes]:
            rows = parameter.view(np.uint8).reshape(-1, _PARAMETER_BYTES)
            return self._columns(rows[:, span].copy(), name, moved)

        if op.name != "st":
            return Instruction(statement, load, (base,), tuple(moved))
        reads, values = self._sources(moved, [name] * len(moved))

        def store(context: Context, lanes: Lanes, old: Lanes, *held: Lanes) -> list[Lanes]:
            parameter = np.zeros(len(lanes), f"V{_PARAMETER_BYTES}")
            if old.dtype == parameter.dtype:
                parameter[:] = old
            rows = parameter.view(np.uint8).reshape(-1, _PARAMETER_BYTES)
            rows[:, span] = _rows(values(held), len(lanes)).view(np.uint8)
            return [parameter]

        return Instruction(statement, store, (LANE, base, *reads), (base,))


_opcode = functools.cache(Opcode.parse)


@functools.cache
def _meaning(op: Opcode, results: int) -> Semantics | None:
    if op.name != "cvt" and op.types and op.types[-1].endswith("x2"):
        element = op.types[-1].removesuffix("x2")
        # A packed `set` fills each half of its result, whatever the result's type is called.
        halves = {"u32": "u16", "s32": "s16"}
        types = tuple(halves.get(name, name.removesuffix("x2")) for name in op.types)
        single = _meaning(dataclasses.replace(op, types=types), 1)
        return single and semantics.packed(single, element)
    meaning = (
        conversions.semantics(op)
        or comparisons.semantics(op, results)
        or approximate.semantics(op)
        or floats.semantics(op)
        or integers.semantics(op)
    )
    return meaning if meaning and len(meaning.sources) == op.arity else None


@functools.lru_cache(maxsize=4096)
def _literal(text: str, name: str) -> Lanes:
    dtype = TYPES[name]
    word = parse.literal_bits(text, dtype.itemsize, name in ("f16", "f32", "f64"))
    value = np.array([word], UNSIGNED[dtype.itemsize])
    return value != 0 if name == "pred" else value.view(dtype)


def _extend(x: Lanes, width: int) -> Lanes:
    """Fills a wider register, with the sign for a signed integer and with zeros otherwise."""
    if width <= x.itemsize:
        return x
    return (x if x.dtype.kind == "i" else semantics.bits(x)).astype(UNSIGNED[width])


def _rows(columns: Sequence[Lanes], count: int) -> Lanes:
    rows = np.empty((count, len(columns)), columns[0].dtype)
    for k, column in enumerate(columns):
        rows[:, k] = column
    return rows


def _address(operand: str) -> tuple[str, int]:
    base, *offset = re.findall(r"-?[%\w$]+", operand)
    return base, int(offset[0], 0) if offset else 0


def _wait_for_copies(context: Context, lanes: Lanes) -> Sequence[Lanes]:
    context.memory.shared.wait(lanes)
    return ()


def _trap(context: Context) -> Sequence[Lanes]:
    raise SimulationError("the kernel trapped")

"""Executes PTX with threads as the lanes of NumPy arrays.

Threads that take the same branches form a group. A branch splits a group, and groups that reach
the same basic block merge again, so no instruction is ever computed for a thread that skips it.
A group that reaches a barrier waits there until no other can run.

For `if (tid < 100) store(...)` in a block of 128, the comparison runs on arrays of 128 lanes, the
store on arrays of 100, and what follows on 128 again.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jax_elemwise.simulator import decode, memory, parse, shared
from jax_elemwise.simulator.decode import LANE, THREAD, Context, Instruction, Registers
from jax_elemwise.simulator.errors import SimulationError, UnsupportedInstructionError
from jax_elemwise.simulator.semantics import UNSIGNED, Lanes, bits

# Enough threads to amortise Python's overhead, and few enough for registers to stay in cache.
_CHUNK = 16384
_BRANCHES = ("bra", "brx", "ret", "exit")
_BARRIERS = ("bar.sync", "barrier.sync", "barrier.sync.aligned", "barrier.cta.sync.aligned")
_RETURN = -1
# LLVM reads a register that it never set where any value will do. This one is easy to notice.
_UNDEFINED = 0x7FF5A5A57FA57FA5
_MAX_BLOCK_VISITS = 2_000_000


@dataclasses.dataclass
class _Block:
    """Straight-line instructions. `targets[k]` follows for the threads whose `selector` is k."""

    instructions: list[Instruction]
    selector: str | None
    targets: list[int]
    ends_in_barrier: bool = False
    live: frozenset[str] = frozenset()
    # For each instruction, the registers that nothing reads afterwards.
    dead: list[tuple[str, ...]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Routine:
    source: parse.Function
    blocks: dict[int, _Block]
    # Each block comes after those that lead to it, unless they do so by closing a loop.
    ranks: dict[int, int]


@dataclasses.dataclass(frozen=True)
class Executable:
    """A decoded PTX module. Its tables take the first memory regions, and arguments the rest."""

    entry: _Routine
    tables: Mapping[str, bytes]
    local_bytes: int


@functools.lru_cache(maxsize=64)
def load(ptx: str) -> Executable:
    module = parse.parse(ptx)
    symbols = {name: memory.base_address(k) for k, name in enumerate(module.tables)}
    symbols |= dict.fromkeys(module.shared, shared.BASE)
    local_bytes = 0
    for function in module.functions.values():
        for name, size in function.local_arrays.items():
            symbols[name] = memory.LOCAL_BASE + local_bytes
            local_bytes += -(-size // 32) * 32

    @functools.cache
    def routine(name: str) -> _Routine:
        if name not in module.functions:
            raise UnsupportedInstructionError(f"The PTX calls {name}, and does not define it.")
        function = module.functions[name]
        decoder = decode.Decoder(function, symbols, name == module.entry)

        def decoded(statement: parse.Statement) -> Instruction:
            if not statement.opcode.startswith("call"):
                return decoder.decode(statement)
            (callee,) = (x for x in statement.operands if x[0] != "(")
            return _call(statement, callee, routine(callee))

        blocks = {}
        for start, statements, selector, targets in _basic_blocks(function):
            waits = name == module.entry and any(map(_is_barrier, statements))
            instructions = [
                _guarded(decoded(x), function) for x in statements[: len(statements) - waits]
            ]
            blocks[start] = _Block(instructions, selector, targets, waits)
        _find_lifetimes(blocks, function)
        return _Routine(function, blocks, _ranks(blocks))

    return Executable(routine(module.entry), module.tables, local_bytes)


def execute(
    executable: Executable,
    buffers: Sequence[memory.Region],
    blocks: Lanes,
    *,
    grid_size: int,
    block_size: int,
    shared_bytes: int,
    signs: Mapping[str, int],
    traffic: list[memory.Traffic] | None = None,
) -> frozenset[str]:
    """Runs `blocks` of the grid, and returns the kinds of approximate instruction executed."""
    parameters = executable.entry.source.parameters
    if len(parameters) != len(buffers):
        raise SimulationError(f"{len(parameters)} parameters for {len(buffers)} buffers")
    tables = [
        memory.Region(f"table {name}", len(data), UNSIGNED[1], np.frombuffer(data, np.uint8))
        for name, data in executable.tables.items()
    ]
    arguments = {name: memory.base_address(k) for k, name in enumerate(parameters, len(tables))}
    approximations: set[str] = set()
    per_chunk = _CHUNK // block_size
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), per_chunk):
            first_threads = blocks[start : start + per_chunk, None].astype(np.int64) * block_size
            threads = (first_threads + np.arange(block_size)).ravel()
            space = memory.Memory(
                [*tables, *buffers],
                np.full((len(threads), executable.local_bytes), 0xCD, np.uint8),
                shared.SharedMemory(shared_bytes, len(first_threads), block_size),
                traffic,
            )
            context = Context(space, arguments, block_size, grid_size, signs, approximations)
            _run(executable.entry, context, {LANE: np.arange(len(threads)), THREAD: threads})
    return frozenset(approximations)


def _is_barrier(statement: parse.Statement) -> bool:
    """Whether all of a block's threads wait here. No other kind of barrier is modelled."""
    return statement.opcode in _BARRIERS and len(statement.operands) == 1 and not statement.guard


def _basic_blocks(
    function: parse.Function,
) -> Iterable[tuple[int, list[parse.Statement], str | None, list[int]]]:
    """Yields each block's position, its statements, and the selector and targets at its end."""
    statements = function.statements
    branches = {k for k, s in enumerate(statements) if s.opcode.split(".")[0] in _BRANCHES}
    targeted = {label for k in branches for label in statements[k].operands}
    targeted.update(*function.jump_tables.values())
    starts = {0, *(k + 1 for k in branches), len(statements)}
    starts.update(k + 1 for k, statement in enumerate(statements) if _is_barrier(statement))
    starts.update(at for label, at in function.labels.items() if label in targeted)
    for start, end in itertools.pairwise(sorted(starts)):
        last = statements[end - 1]
        if end - 1 not in branches:
            yield start, statements[start:end], None, [end]
        elif last.opcode.startswith("brx"):
            targets = [function.labels[label] for label in function.jump_tables[last.operands[1]]]
            yield start, statements[start : end - 1], last.operands[0], targets
        else:
            targets = [function.labels[last.operands[0]] if last.operands else _RETURN]
            if last.guard:
                targets = [*targets, end] if last.guard[0] == "!" else [end, *targets]
            yield (
                start,
                statements[start : end - 1],
                last.guard and last.guard.lstrip("! "),
                targets,
            )
    yield len(statements), [], None, [_RETURN]


def _ranks(blocks: dict[int, _Block]) -> dict[int, int]:
    """Reverse postorder. LLVM's own order may put the end of a loop's body before its start."""
    ranks: dict[int, int] = {}
    seen, stack = {0}, [0]
    while stack:
        if unseen := set(blocks[stack[-1]].targets) - seen:
            stack.append(max(unseen))
            seen.add(stack[-1])
        else:
            ranks[stack.pop()] = -len(ranks)
    return ranks


def _find_lifetimes(blocks: dict[int, _Block], function: parse.Function) -> None:
    """Only live registers are carried through branches, and others are freed at once."""
    kept = frozenset((LANE, THREAD))
    blocks[_RETURN] = _Block([], None, [], live=kept | set(function.returns))
    stale = set(blocks) - {_RETURN}
    while stale:
        stale.remove(start := max(stale))
        block = blocks[start]
        live = set(kept).union(*(blocks[target].live for target in block.targets))
        live.update([block.selector] if block.selector else [])
        block.dead = []
        for inst in reversed(block.instructions):
            if not inst.modelled and live.intersection(inst.writes):
                raise UnsupportedInstructionError(
                    f"The simulator does not model the result of `{inst.statement}`."
                )
            block.dead.append(tuple({*inst.reads, *inst.writes} - live))
            live.difference_update(inst.writes)
            live.update(inst.reads)
        block.dead.reverse()
        if live != block.live:
            block.live = frozenset(live)
            stale.update(at for at, other in blocks.items() if start in other.targets)


def _call(statement: parse.Statement, name: str, callee: _Routine) -> Instruction:
    at = statement.operands.index(name)
    results = parse.items(" ".join(statement.operands[:at]))
    arguments = parse.items(" ".join(statement.operands[at + 1 :]))

    def function(context: Context, lanes: Lanes, threads: Lanes, *values: Lanes) -> list[Lanes]:
        registers = dict(zip(callee.source.parameters, values, strict=True))
        returned = _run(callee, context, {LANE: lanes, THREAD: threads, **registers})
        # Branches reorder a group. Put each thread's results back in the caller's order.
        position = np.empty(lanes.max() + 1, np.intp)
        position[returned[LANE]] = np.arange(len(lanes))
        return [_take(returned[name], position[lanes]) for name in callee.source.returns]

    return Instruction(statement, function, (LANE, THREAD, *arguments), tuple(results))


def _guarded(inst: Instruction, function: parse.Function) -> Instruction:
    """Makes `@p instruction` act on the threads where `p` holds, and keep old values elsewhere."""
    if not (guard := inst.statement.guard):
        return inst

    def run(context: Context, lanes: Lanes, condition: Lanes, *values: Lanes) -> Sequence[Lanes]:
        old, operands = values[: len(inst.writes)], values[len(inst.writes) :]
        holds = ~condition if guard[0] == "!" else condition
        chosen = np.flatnonzero(np.broadcast_to(holds, lanes.shape))
        if not chosen.size:
            return old
        new = inst.function(context, *(_take(x, chosen) for x in operands))
        merged = []
        for before, after in zip(old, new, strict=False):
            merged.append(np.broadcast_to(before, lanes.shape).copy().view(after.dtype))
            merged[-1][chosen] = after
        return merged

    reads = (LANE, guard.lstrip("! "), *inst.writes, *inst.reads)
    return dataclasses.replace(inst, function=run, reads=reads)


def _undefined(name: str, function: parse.Function) -> Lanes:
    try:
        width = function.width(name)
    except KeyError:
        if name.startswith("%") and name != "%carry":
            raise UnsupportedInstructionError(f"The simulator does not model {name}.") from None
        width = 1
    return np.zeros(1, bool) if width == 1 else np.array([_UNDEFINED]).astype(UNSIGNED[width])


def _take(x: Lanes, chosen: Lanes) -> Lanes:
    return x if len(x) == 1 else x[chosen]


def _merge(groups: Sequence[Registers], live: frozenset[str]) -> Registers:
    merged = {}
    for name in live:
        values = [group.get(name) for group in groups]
        known = [x for x in values if x is not None]
        if not known:
            continue
        if len(groups) == 1 or (len(known[0]) == 1 and all(x is known[0] for x in values)):
            merged[name] = known[0]
            continue
        parts = [known[0][:1] if x is None else x.view(known[0].dtype) for x in values]
        merged[name] = np.concatenate(
            [np.broadcast_to(x, g[LANE].shape) for x, g in zip(parts, groups, strict=True)]
        )
    return merged


def _run(routine: _Routine, context: Context, registers: Registers) -> Registers:
    waiting = {0: [registers]}
    at_barriers: dict[int, list[Registers]] = {}
    returned: list[Registers] = []
    for _ in range(_MAX_BLOCK_VISITS):
        if at_barriers and not waiting:
            _pass_barriers(at_barriers.values(), context)
            waiting, at_barriers = at_barriers, {}
        if not waiting:
            return _merge(returned, routine.blocks[_RETURN].live)
        # The earliest block goes first, so that threads which are behind catch up with the others.
        block = routine.blocks[start := min(waiting, key=routine.ranks.__getitem__)]
        registers = _merge(waiting.pop(start), block.live)
        _run_block(block, routine.source, context, registers)
        for target, group in _branch(block, routine, registers):
            queue = at_barriers if block.ends_in_barrier else waiting
            (returned if target == _RETURN else queue.setdefault(target, [])).append(group)
    raise SimulationError(f"{routine.source.name} seems never to end")


def _pass_barriers(barriers: Iterable[Sequence[Registers]], context: Context) -> None:
    for groups in barriers:
        arrived = np.bincount(np.concatenate([x[LANE] for x in groups]) // context.block_size)
        if (short := arrived[arrived % context.block_size != 0]).size:
            raise SimulationError(f"only {short[0]} threads of a block reach one of its barriers")
    context.memory.barrier()


def _run_block(
    block: _Block, source: parse.Function, context: Context, registers: Registers
) -> None:
    for inst, dead in zip(block.instructions, block.dead, strict=True):
        try:
            operands = [registers[name] for name in inst.reads]
        except KeyError:
            operands = [
                registers[n] if n in registers else _undefined(n, source) for n in inst.reads
            ]
        try:
            registers.update(zip(inst.writes, inst.function(context, *operands), strict=False))
        except SimulationError as error:
            raise SimulationError(f"{error}, in `{inst.statement}`") from None
        for name in dead:
            registers.pop(name, None)


def _branch(
    block: _Block, routine: _Routine, registers: Registers
) -> Iterable[tuple[int, Registers]]:
    if block.selector is None:
        yield block.targets[0], registers
        return
    if block.selector not in registers:
        raise SimulationError(f"a branch depends on {block.selector}, which was never set")
    selector = bits(registers[block.selector])
    if selector.max() >= len(block.targets):
        raise SimulationError(f"{block.selector} is beyond the end of its jump table")
    for value, target in enumerate(block.targets):
        chosen = np.flatnonzero(selector == value)
        if len(chosen) == len(selector):
            yield target, registers
        elif len(chosen):
            live = routine.blocks[target].live
            yield target, {n: _take(x, chosen) for n, x in registers.items() if n in live}

"""Marks an op's results in HLO, so that the pass can give a fusion the op's kernel formula.

A kernel's formula may differ from the portable one in any way, so it cannot be recovered from
that. Instead each result `y` names its scalar program and its operands, in code that never runs:

    probe = reduce_precision(y, key)
    y = select(probe < -inf & probe != operand_0 & probe != operand_1, 0, y)

The key is a digest of the program, written as the bits of a rounding that changes nothing. Unlike
metadata, XLA cannot drop it or move it to another instruction. The operands reach whichever fusion
holds the marker, even if they are constants, or XLA has left part of the formula in another.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_elemwise._jax import compat
from jax_elemwise.ir import barriers
from jax_elemwise.ir.basic_block import BasicBlock, Dialect, Var
from jax_elemwise.ir.features import Feature
from jax_elemwise.ir.intrinsics import rare_p
from jax_elemwise.ir.placement import Placement
from jax_elemwise.ir.program import Program

# The exponent and mantissa bits of a marker's rounding. Each is at least `_KEY_BASE`.
Key = tuple[int, int]

_KEY_BASE = 1 << 29
_REMEMBERED = 4096

_target: contextvars.ContextVar[Dialect | None] = contextvars.ContextVar("target", default=None)
_programs: collections.OrderedDict[Key, tuple[Program, Dialect]] = collections.OrderedDict()
_lock = threading.Lock()


@contextlib.contextmanager
def enabled(dialect: Dialect) -> Iterator[None]:
    """Marks the ops that are evaluated inside, for the target with this dialect."""
    token = _target.set(dialect)
    try:
        yield
    finally:
        _target.reset(token)


def lookup(key: Key) -> Program | None:
    """The program of one result, if this process has lately lowered one with that key."""
    found = _programs.get(key)
    return None if found is None else found[0].flattened(found[1])


@dataclasses.dataclass(frozen=True)
class Plan:
    """For each result to mark, by position, its key and which of the operands it takes."""

    results: dict[int, tuple[Key, list[bool]]]

    @property
    def scope(self) -> int:
        """Keeps XLA from sharing work between two ops, which their kernels would each repeat."""
        return next((key[1] for key, _ in self.results.values()), 0)

    def apply(self, results: Sequence[Array], operands: Sequence[Array]) -> list[Array]:
        marked = list(results)
        for i, (key, used) in self.results.items():
            marked[i] = _marked(key, results[i], *itertools.compress(operands, used))
        return marked


def plan(program: Program, portable: BasicBlock, placed: Placement) -> Plan:
    """Nothing is marked if the HLO of `portable` translates to a direct kernel's instructions.

    That takes HLO without a cold path, which it cannot express, or a barrier that computes.
    """
    dialect = _target.get()
    lossy = placed.terms or any(inst.primitive is rare_p for inst in portable.instructions)
    if dialect is None or (program.basic_block(dialect) == portable and not lossy):
        return Plan({})
    results = {}
    for i, output in enumerate(portable.outputs):
        if isinstance(output, Var) and output not in portable.inputs:
            own, used = program.pruned([j == i for j in range(len(portable.outputs))])
            results[i] = register(own, dialect.features), used
    return Plan(results)


def register(program: Program, features: frozenset[Feature]) -> Key:
    """The key of a program with one result. It is the same in every process."""
    dialect = _dialect(features)
    digest = hashlib.sha256(repr(program.basic_block(dialect)).encode()).digest()
    first, second = (_KEY_BASE + int(x) % _KEY_BASE for x in np.frombuffer(digest[:8], "<u4"))
    with _lock:
        # A copy without `reference`, which would keep a user's function alive.
        _programs.setdefault((first, second), (Program(program.name, program.jaxpr), dialect))
        _programs.move_to_end((first, second))
        if len(_programs) > _REMEMBERED:
            _programs.popitem(last=False)
    return first, second


@functools.cache
def _dialect(features: frozenset[Feature]) -> Dialect:
    """The features alone. A target expands the operations that it lacks later, in any fusion."""
    return Dialect(features)


def _marked(key: Key, result: Array, *operands: Array) -> Array:
    result, *others = compat.match_varying(*jnp.broadcast_arrays(result, *operands))
    probe = lax.reduce_precision(compat.convert(result, np.float32), *key)
    links = (lax.ne(compat.convert(probe, x.dtype), x) for x in others)
    condition = functools.reduce(lax.bitwise_and, links, barriers.never(probe))
    return lax.select(condition, lax.full_like(result, 0), result)

"""Marks our ops in HLO, so that the pass can find them after fusion.

A tag is written twice. As a frontend attribute it enters the persistent cache's key, but XLA drops
it where it changes a layout. As a scope in `op_name` it survives that, but not every setting of
JAX's. XLA may also move a tag to a rewritten instruction, so one never decides what a fusion
computes.
"""

import contextlib
import functools
import hashlib
import pathlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

OP = "jax_elemwise_op"
# With a dtype after it, the name of a tanh gelu in JAX's form, which XLA may fold into a product.
FOLDABLE = "foldable_gelu_"
# In place of a target's version: a recording's op, which the pass makes a kernel of this host's.
RECORDED = "recorded"


class Tag(NamedTuple):
    name: str
    target: str  # the target's version

    @property
    def op(self) -> str:
        """The name by which users know it."""
        return "gelu_tanh" if self.name.startswith(FOLDABLE) else self.name


@functools.cache
def version() -> str:
    """A digest of the library's source, which changes whenever its kernels might."""
    digest = hashlib.sha256()
    for path in sorted(pathlib.Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


@contextlib.contextmanager
def op(name: str, target: str) -> Iterator[None]:
    """Tags what is traced inside as part of the op `name`, lowered for a target's version."""
    word = re.sub(r"\W", "_", name, flags=re.ASCII)
    text = f"{word} {target} {version()}"
    with set_xla_metadata(**{OP: text}), jax.named_scope(f"{OP}[{text}]"):
        yield


def in_scope(op_name: str, key: str) -> str:
    """The text of the innermost tag called `key`, or nothing."""
    _, found, rest = op_name.rpartition(f"{key}[")
    return rest.partition("]")[0] if found else ""


def parse(text: str) -> Tag | None:
    """`None` for a tag that another version of the library wrote, unless into a recording."""
    found = re.fullmatch(r"(\w*) (\S+) (\w+)", text)
    known = found and (found[3] == version() or found[2] == RECORDED)
    return Tag(found[1], found[2]) if found and known else None

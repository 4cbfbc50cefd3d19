"""All of `jax.numpy`, with its elementwise functions replaced by ours."""

# ruff: noqa: F403, I001

import typing as _typing

import jax.numpy as _original

# mypy keeps a name's first definition. Python and the other checkers keep its last.
from jax_elemwise.ops.exports.numpy import *
from jax.numpy import *  # type: ignore[assignment, no-redef]
from jax_elemwise.ops.exports.numpy import *

if not _typing.TYPE_CHECKING:  # where it would hide misspelt names

    def __getattr__(name: str) -> object:
        """Passes on what `import *` leaves out, such as deprecated names."""
        return getattr(_original, name)

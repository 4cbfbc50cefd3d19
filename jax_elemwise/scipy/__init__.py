"""`jax.scipy`, with our `special`."""

import typing as _typing

import jax.scipy as _original

from jax_elemwise.scipy import special as special

if not _typing.TYPE_CHECKING:  # where it would hide misspelt names

    def __getattr__(name: str) -> object:
        """Passes on the other modules, such as `stats`."""
        if name.startswith("__"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_original, name)

"""The ops that replace JAX's, by namespace. The package's top level takes them from here too.

Type checkers read `x as x` as an export, so a name needs no second mention in an `__all__`.
"""

import inspect
from collections.abc import Mapping


def names(namespace: Mapping[str, object]) -> tuple[str, ...]:
    """The public names among a module's globals, without those of other modules."""
    public = (n for n, x in namespace.items() if n[0] != "_" and not inspect.ismodule(x))
    return tuple(sorted(public))

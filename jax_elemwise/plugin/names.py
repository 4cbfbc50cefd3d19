"""Points the names of JAX's activations and special functions at our ops, and back."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jax_elemwise._jax import compat
from jax_elemwise.ops import exports
from jax_elemwise.ops.exports import nn, special

# JAX's modules, each with the list of the names that are ours and with JAX's own functions.
_MODULES: dict[str, tuple[ModuleType, Callable[[], Any]]] = {
    "jax.nn": (nn, lambda: compat.original_nn),
    "jax.scipy.special": (special, compat.original_special),
}
# Their modules copy JAX's functions when they are imported.
_LIBRARIES = ("flax", "equinox")

_redirected = False


class _Switch:
    """Ours while names are redirected and JAX's otherwise, for a model may keep a reference."""

    def __init__(self, module: str, name: str, original: Any, ours: Any) -> None:
        self.original, self._ours, self._module, self._name = original, ours, module, name
        functools.update_wrapper(self, self.original, updated=())

        def function(*args: Any, _switch: Any = self, **kwargs: Any) -> Any:
            return _switch(*args, **kwargs)

        # Serializers know only plain functions, and Qwix patches only those without a closure.
        # But a function in a class binds as a method, which `relu` and its like do not.
        functools.update_wrapper(function, original, updated=())
        self.stand_in: Any = function if hasattr(type(original), "__get__") else self

    def refresh(self) -> None:
        """Gives a plain function the name under which pickle finds it now.

        It must get no attribute such as `lower`, which `wraps` would copy onto its gradient.
        """
        if (function := self.stand_in) is not self:
            function.__module__ = self._module if _redirected else __name__
            function.__name__ = function.__qualname__ = self._name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._ours if _redirected else self.original)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        ours = _redirected and hasattr(self._ours, name)
        return getattr(self._ours if ours else self.original, name)

    def __reduce__(self) -> tuple[Callable[[str], Any], tuple[str]]:
        return pkgutil.resolve_name, (f"{self._module}:{self._name}",)

    def __repr__(self) -> str:
        return f"<{self._module}.{self._name}, by {'jax_elemwise' if _redirected else 'JAX'}>"


@functools.cache
def _switches() -> dict[int, _Switch]:
    """By the identity of JAX's function, so that `swish` stays the same object as `silu`."""
    found = {}
    for module, (ours, original) in _MODULES.items():
        for name in reversed(exports.names(vars(ours))):
            if function := getattr(original(), name, None):  # older versions lack `erfcinv`
                found[id(function)] = _Switch(module, name, function, getattr(ours, name))
    return found


def __getattr__(name: str) -> Any:
    """Finds a function that a model kept past `uninstall`. Pickles refer to this module for it."""
    for switch in () if name.startswith("_") else _switches().values():
        switch.refresh()
        if switch.stand_in.__name__ == name:
            return switch.stand_in
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def redirect(enabled: bool) -> None:
    """A library that is imported later copies the names from JAX by itself."""
    global _redirected
    if enabled == _redirected:
        return
    _redirected, changes = enabled, {}
    for switch in _switches().values():
        switch.refresh()
        if enabled:
            changes[id(switch.original)] = switch.stand_in
        else:
            changes[id(switch.stand_in)] = switch.original
    for name, module in sys.modules.copy().items():
        if name not in _MODULES and name.partition(".")[0] not in _LIBRARIES:
            continue
        for key, value in dict(getattr(module, "__dict__", {})).items():
            if id(value) in changes:
                setattr(module, key, changes[id(value)])

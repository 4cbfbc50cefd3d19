"""Points the names by which models reach activations at our ops, and back."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from jax_elemwise._jax import compat
from jax_elemwise.nn import _replaced

# Their modules copy JAX's functions when they are imported.
_LIBRARIES = ("flax", "equinox")

_redirected = False


class _Activation:
    """Ours while names are redirected and JAX's otherwise, for a model may keep a reference."""

    def __init__(self, name: str) -> None:
        self.stock, self._ours = getattr(compat.stock_nn, name), getattr(_replaced, name)
        self._name = name
        functools.update_wrapper(self, self.stock, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._ours if _redirected else self.stock)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ours if _redirected else self.stock, name)

    def __reduce__(self) -> tuple[Callable[[str], Any], tuple[str]]:
        return pkgutil.resolve_name, (f"jax.nn:{self._name}",)

    def __repr__(self) -> str:
        return f"<jax.nn.{self._name}, by {'jax_elemwise' if _redirected else 'JAX'}>"


@functools.cache
def _activations() -> dict[int, _Activation]:
    """By the identity of JAX's function, so that `swish` stays the same object as `silu`."""
    return {id(x.stock): x for x in map(_Activation, reversed(_replaced.__all__))}


def redirect(enabled: bool) -> None:
    """A library that is imported later copies the names from `jax.nn` by itself."""
    global _redirected
    _redirected = enabled
    for name, module in sys.modules.copy().items():
        if name != "jax.nn" and name.partition(".")[0] not in _LIBRARIES:
            continue
        for key, value in dict(getattr(module, "__dict__", {})).items():
            if enabled and id(value) in _activations():
                setattr(module, key, _activations()[id(value)])
            elif not enabled and type(value) is _Activation:
                setattr(module, key, value.stock)

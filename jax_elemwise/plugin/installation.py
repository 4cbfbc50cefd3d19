"""Speeds up a program that does not call our ops."""

import threading

import jax

from jax_elemwise.plugin import hook
from jax_elemwise.plugin import names as activation_names

_lock = threading.Lock()
# `None` when not installed, and otherwise whether names are redirected.
_state: bool | None = None


def install(*, names: bool = True) -> None:
    """Lets every program compiled from now on use our kernels, with no other change.

    Any of XLA's elementwise fusions is replaced where that pays, and not only those that hold one
    of our ops. Call it before building a model: it clears JAX's caches, but cannot reach a function
    that has already been copied out of `jax.nn`. It initialises no backend.

    Args:
      names: whether the activations of `jax.nn`, Flax and Equinox, whichever is imported first,
        and the functions of `jax.scipy.special` become ours too. Their formulas are where most of
        the gain is.

    Examples:
      >>> je.install()
      >>> jax.nn.silu(jnp.array([-10.0], jnp.float16))
      Array([-0.000454], dtype=float16)
      >>> je.uninstall()
    """
    if not isinstance(names, bool):
        raise TypeError(f"install: names must be True or False, got {names!r}")
    _enter(names)


def uninstall() -> None:
    """Undoes `install`, also for models built since. It does nothing if nothing is installed.

    Examples:
      >>> je.uninstall()
    """
    _enter(None)


def _enter(state: bool | None) -> None:
    global _state
    with _lock:
        if state == _state:
            return
        hook.set_installed(state is not None)
        activation_names.redirect(bool(state))
        _state = state
        jax.clear_caches()  # their keys know nothing of either change

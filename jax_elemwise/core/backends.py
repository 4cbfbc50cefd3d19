"""Which route computes the ops: the user's choice of backend."""

import contextlib
import os
from typing import Literal, get_args

import jax

Backend = Literal["auto", "cpu", "pallas", "xla", "simulate"]
NAMES: tuple[Backend, ...] = get_args(Backend)
DEMANDING_KERNELS: tuple[Backend, ...] = ("cpu", "pallas", "simulate")
ENVIRONMENT_VARIABLE = "JAX_ELEMWISE_BACKEND"

# A user context is part of every jit cache key, so a function retraces when the backend changes.
_choice = jax.make_user_context(os.environ.get(ENVIRONMENT_VARIABLE) or "auto")


def backend(name: Backend) -> contextlib.AbstractContextManager[None]:
    """Selects the backend for the ops traced in a `with` block, and for their gradients.

    Args:
      name: `"auto"` takes the fastest correct route. `"cpu"` and `"pallas"` make every op one CPU
        or GPU kernel, or raise. `"xla"` emits plain HLO. `"simulate"` runs the GPU kernel's PTX on
        the CPU. The default is `JAX_ELEMWISE_BACKEND` as set at import, or `"auto"`.

    Examples:
      >>> with je.backend("xla"):
      ...     je.relu(jnp.array([-1.0, 2.0]))
      Array([0., 2.], dtype=float32)
    """
    return _choice(_validated(name, "jax_elemwise.backend"))


def current() -> Backend:
    return _validated(_choice.value, ENVIRONMENT_VARIABLE)


def _validated(name: object, source: str) -> Backend:
    if not isinstance(name, str) or name not in NAMES:
        raise ValueError(f"{source}: unknown backend {name!r}; expected one of {', '.join(NAMES)}")
    return name

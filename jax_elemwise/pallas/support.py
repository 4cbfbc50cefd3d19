"""What kernels cover. Each check returns the reason why there can be no kernel, or `None`."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

FLOAT8 = frozenset(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
FLOATS = FLOAT8 | frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
DTYPES = FLOATS | INTEGERS | {np.dtype(bool)}


def refusal(name: str, backend: str, reason: str) -> Exception:
    """The error of a backend that promises a kernel and cannot make one."""
    return NotImplementedError(
        f"{name} cannot run on the {backend!r} backend: {reason}. The 'auto' backend uses XLA here."
    )


def dtype_obstacle(dtypes: Iterable[Any]) -> str | None:
    return next((f"kernels do not cover the dtype {d}" for d in dtypes if d not in DTYPES), None)

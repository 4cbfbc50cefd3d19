"""The dtypes that kernels cover."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

BOOL, F16, BF16, F32, F64 = map(np.dtype, (bool, np.float16, jnp.bfloat16, np.float32, np.float64))
FLOAT8 = frozenset(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
FLOATS = FLOAT8 | {F16, BF16, F32, F64}
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
ALL = FLOATS | INTEGERS | {BOOL}


def unsupported_reason(dtypes: Iterable[Any]) -> str | None:
    return next((f"kernels do not cover the dtype {d}" for d in dtypes if d not in ALL), None)

"""The dtypes that kernels cover."""

import math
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


def is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (np.bool_, np.integer, np.floating))


def signed(dtype: np.dtype) -> np.dtype:
    """The signed integer of the same width."""
    return np.dtype(f"i{dtype.itemsize}")


def unsigned(dtype: np.dtype) -> np.dtype:
    """The unsigned integer of the same width."""
    return np.dtype(f"u{dtype.itemsize}")


def has_exact_reciprocal(number: float | None, dtype: np.dtype = F32) -> bool:
    """Whether it is a power of two that is normal in `dtype`, as its reciprocal is."""
    fraction, exponent = math.frexp(number or 0.0)
    return abs(fraction) == 0.5 and abs(exponent) < -int(jnp.finfo(dtype).minexp)


def need_x64(avals: Iterable[Any]) -> bool:
    """Whether one has 64 bits, as it can without `enable_x64`. Constants would then narrow."""
    names = (getattr(getattr(x, "dtype", None), "name", "") for x in avals)
    return any(name in ("int64", "uint64", "float64", "complex128") for name in names)

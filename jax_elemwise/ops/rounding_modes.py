"""The rounding controls that some ops take, and which values each accepts."""

import enum
from collections.abc import Sequence

import numpy as np
from jax.typing import DTypeLike


class RoundingMode(enum.Enum):
    """How `sqrt` and `tanh` round. A member's lower-case name is accepted in its place.

    Examples:
      >>> je.RoundingMode("rz") is je.RoundingMode.RZ
      True
    """

    RN = "rn"
    """To the nearest value, ties to even."""
    RZ = "rz"
    """Toward zero."""
    RM = "rm"
    """Toward minus infinity."""
    RP = "rp"
    """Toward plus infinity."""
    RZI = "rzi"
    """Toward zero, to an integer."""
    APPROX = "approx"
    """The hardware's approximate instruction."""
    FULL = "full"
    """The op's full accuracy."""


def checked_mode(
    name: str, mode: RoundingMode | str, accepted: Sequence[RoundingMode], dtype: DTypeLike
) -> RoundingMode:
    """`mode` as a member, if the op `name` accepts it for a result of type `dtype`."""
    member = next((m for m in accepted if mode in (m, m.value)), None)
    if member is None:
        choices = ", ".join(repr(m.value) for m in accepted)
        given = mode.value if isinstance(mode, RoundingMode) else mode
        raise ValueError(f"{name}: rounding_mode must be one of {choices}, got {given!r}")
    if member is RoundingMode.APPROX and np.dtype(dtype) != np.float32:
        raise TypeError(f"{name}: rounding_mode 'approx' needs float32, got {np.dtype(dtype)}")
    return member


def checked_flush(name: str, flush_to_zero: bool, dtype: DTypeLike) -> bool:
    """`flush_to_zero`, if the op `name` accepts it for a result of type `dtype`."""
    if flush_to_zero not in (False, True):
        raise TypeError(f"{name}: flush_to_zero must be True or False, got {flush_to_zero!r}")
    if flush_to_zero and np.dtype(dtype) != np.float32:
        raise TypeError(f"{name}: flush_to_zero needs float32, got {np.dtype(dtype)}")
    return bool(flush_to_zero)

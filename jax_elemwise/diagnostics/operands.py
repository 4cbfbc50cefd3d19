"""The random arrays that the device check and the benchmarks run on."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

# Large operands repeat this many values. It is prime, so a wrong index still reads a wrong value.
_PERIOD = 1_000_003
_SHORT_NAMES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


@dataclasses.dataclass(frozen=True)
class Operand:
    """A random array, drawn from `choices` if there are any.

    Otherwise floats are uniform over `domain`. If `normal`, they are standard normal, or where the
    domain has a finite start, that start plus the magnitude of a standard normal.
    """

    shape: tuple[int, ...]
    dtype: str
    domain: tuple[float, float] = (-4.0, 4.0)
    choices: tuple[float, ...] = ()
    normal: bool = False

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}[{'x'.join(map(str, self.shape))}]"

    def draw(self, seed: int) -> np.ndarray:
        rng, dtype = np.random.default_rng(seed), jnp.dtype(self.dtype)
        count = min(math.prod(self.shape), _PERIOD)
        values: np.ndarray
        if dtype.kind == "b":
            values = rng.integers(2, size=count)
        elif self.choices:
            values = rng.choice(self.choices, count)
        elif dtype.kind in "iu":
            values = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
        elif self.normal:
            values = rng.standard_normal(count)
            values = abs(values) + self.domain[0] if math.isfinite(self.domain[0]) else values
        else:
            values = rng.uniform(*self.domain, count)
        return np.resize(values.astype(dtype), self.shape)


def short_name(dtype: str) -> str:
    for long, short in _SHORT_NAMES.items():
        if dtype.startswith(long):
            return short + dtype.removeprefix(long)
    return dtype

"""Measures an op's error over its whole range. The tests and the reference page share it."""

import dataclasses

import jax
import numpy as np

from jax_elemwise import simulator
from tests.support import operands, ulps

# On the XLA route these are XLA's own instructions, which a GPU approximates in float32.
PLAIN_ARITHMETIC = ("divide", "reciprocal", "sqrt")


def xlas_own_bound(dtype):
    """That of `PLAIN_ARITHMETIC`, in ULP. Narrower types are rounded from float32's result."""
    return {4: 2, 8: 0}.get(dtype.itemsize, np.nextafter(1, 0))


def samples(row, dtype, count):
    """Operands: every value for a short unary op, else special values and `count` of each kind."""
    dtypes = operands.dtypes_for(row, dtype)
    if dtypes == [dtype] and dtype.itemsize <= 2:
        return [ulps.every(dtype)]
    if dtypes == [dtype] * 2 and dtype.itemsize == 1 and count >= 4096:
        return ulps.combinations(ulps.every(dtype), 2)
    rng = np.random.default_rng(operands.seed(row))
    # Beyond two operands, tuples of special values are too many for exact arithmetic.
    chosen = rng.permutation if len(dtypes) > 2 else np.arange
    tuples = ulps.combinations(ulps.special(dtype), len(dtypes))
    kept = chosen(tuples[0].size)[: max(count, 625)]
    columns = []
    for each, special in zip(dtypes, tuples, strict=True):
        if each == dtype:
            kinds = _kinds(row, dtype, count, rng)
            # Each kind meets itself, and then the others at random.
            mixed = rng.permutation(kinds)[: kinds.size // 2 * (len(dtypes) > 1)]
            columns.append(np.concatenate([special[kept], kinds, mixed]))
        else:
            columns.append(each)
    size = next(x.size for x in columns if isinstance(x, np.ndarray))
    return [x if isinstance(x, np.ndarray) else _others(x, dtype, size, rng) for x in columns]


def _kinds(row, dtype, count, rng):
    """Ordinary values, the reach of exponentials, the sides of 0 and ±1, and every binade."""
    reaches = (30, 750) if dtype == np.float64 else (12, 105)
    small = rng.normal(size=count) * 2 ** rng.uniform(-8 * dtype.itemsize + 8, 0, count)
    values = [
        rng.uniform(*row.domain, count),
        rng.uniform(-1, 1, count),
        *(rng.uniform(-reach, reach, count) for reach in reaches),
        rng.choice([-1, 0, 1], count) + small,
    ]
    with np.errstate(over="ignore"):
        narrow = np.concatenate(values).astype(dtype)
    return np.concatenate([narrow, ulps.spread(dtype, count, rng.integers(2**32))])


def _others(own, dtype, size, rng):
    """Masks, or exponents that reach across the float's range."""
    reach = 2200 if dtype == np.float64 else 300
    return rng.random(size) < 0.5 if own.kind == "b" else rng.integers(-reach, reach, size, own)


@dataclasses.dataclass(frozen=True)
class Worst:
    error: float
    where: str


class Reference:
    """The exact values of an op on some operands, to measure results against."""

    def __init__(self, row, dtype, args):
        self.row, self.dtype, self.args = row, dtype, args
        wide = [ulps.widen(x) if x.dtype in operands.FLOATS else x for x in args]
        with np.errstate(all="ignore"):
            self.value, self.residue = np.asarray(row.value(*wide)), 0.0
            self.scale = row.scale(*wide) if row.scale and dtype.itemsize > 2 else 0.0
        if dtype == np.float64 and row.precise and not row.exact:
            self.value, self.residue = ulps.precisely(row.precise, self.value, *wide)

    def errors(self, got, *, flushing=False, xla_on_gpu=False):
        """In ULP; for an exact op, 0 or infinity. `flushing` excuses subnormals."""
        got = np.asarray(got)
        if got.dtype not in operands.FLOATS:
            error = np.where(got == self.value, 0, np.inf)
        elif xla_on_gpu and self.row.id in PLAIN_ARITHMETIC and got.dtype != np.float64:
            error = np.where(ulps.errors(got, self.value) <= xlas_own_bound(got.dtype), 0, np.inf)
        elif self.row.exact:
            error = ulps.errors(got, ulps.rounded(ulps.widen(self.value), got.dtype))
            error = np.where(error == 0, 0, np.inf)
        else:
            allowed = {"scale": self.scale, "zero_below": ulps.negligible(self.dtype)}
            error = ulps.errors(got, self.value, residue=self.residue, **allowed)
        if flushing:
            floats = [x for x in self.args if x.dtype == self.dtype]
            flushed = [ulps.subnormal(x, self.dtype) for x in floats]
            vanished = abs(ulps.widen(got)) <= ulps.smallest_kept(self.dtype)
            flushed.append(ulps.subnormal(self.value, self.dtype) & vanished)
            # The CPU flushes before it rounds up to the smallest normal number.
            at_edge = abs(ulps.widen(self.value)) == ulps.smallest_kept(self.dtype)
            flushed.append(at_edge & (got == 0))
            if got.dtype == self.dtype and not self.row.exact:  # a subnormal term of a sum
                with np.errstate(all="ignore"):
                    gap = abs(ulps.widen(got) - self.value)
                lost = (gap > 0) & (gap <= ulps.smallest_kept(self.dtype))
                flushed.append(lost & (error > self.bound) & (len(floats) > 1))
            error = np.where(np.any(flushed, axis=0), 0, error)
        return error

    def worst(self, got, **excuses):
        error = self.errors(got, **excuses)
        k = np.argmax(error)
        call = f"{self.row.id}({', '.join(repr(float(x[k])) for x in self.args)})"
        where = f"{call} in {self.dtype} is {float(np.asarray(got)[k])!r}, not {self.value[k]!r}"
        return Worst(float(error[k]), f"{where}; {np.sum(error > self.bound)} exceed the bound")

    @property
    def bound(self):
        return self.row.ulp if self.dtype.itemsize > 2 else np.nextafter(1, 0)

    def worst_on(self, backend, function=None):
        """Under `simulate`, over both ends of the error of each approximate instruction."""
        compiled = jax.jit(function or self.row.ours)
        if backend != "simulate":
            with operands.backend(backend):
                flushing = operands.flushes(backend)
                loose = backend == "xla" and not flushing
                return self.worst(compiled(*self.args), flushing=flushing, xla_on_gpu=loose)
        with operands.backend(backend):
            with simulator.recording() as launches:
                found = [self.worst(compiled(*self.args))]
            for signs in filter(None, simulator.sign_combinations(launches)):
                with simulator.approximation_errors(signs):
                    found.append(self.worst(compiled(*self.args)))
        return max(found, key=lambda worst: worst.error)


def reference(row, dtype, count):
    """On `samples`, and fewer of them where the exact values are slow to compute."""
    count //= (32 if dtype == np.float64 else 1) * (4 if len(row.operands) > 2 else 1)
    return Reference(row, dtype, samples(row, dtype, count))

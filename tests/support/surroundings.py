"""Puts an op among constants and arithmetic that XLA would merge with it, and checks its results.

The reference is the same op in a program of its own, on run-time values.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_elemwise as je
from tests.support import derivatives, operands, ulps

LENGTH, DRAWS = 32, 12
# What makes an operand from a run-time array `x` and a scalar constant `c`.
CONSTANTS = {
    "c": lambda x, c: c,
    "full(c)": lambda x, c: jnp.full_like(x, c),
    "array(c)": lambda x, c: np.full(x.shape, c),
}
COMPUTED = {
    "x": lambda x, c: x,
    "x[0]": lambda x, c: x.ravel()[0],
    "x * c": lambda x, c: x * c,
    "x / c": lambda x, c: x / c,
    "c / x": lambda x, c: c / x,
    "x + c": lambda x, c: x + c,
    "c - x": lambda x, c: c - x,
    "x * x": lambda x, c: x * x,
    "x ** x": lambda x, c: lax.pow(x, x),
    "exp(x)": lambda x, c: lax.exp(x),
    "sqrt(x)": lambda x, c: lax.sqrt(x),
    "je.rsqrt(x)": lambda x, c: je.rsqrt(x),
    "je.sigmoid(x)": lambda x, c: je.sigmoid(x),
}
# What is done with a result `y`. Each is monotonic on both sides of zero.
CONSUMERS = {
    "y": lambda y, c: y,
    "y * c": lambda y, c: y * c,
    "y / c": lambda y, c: y / c,
    "c / y": lambda y, c: c / y,
    "y + c": lambda y, c: y + c,
    "y * y": lambda y, c: y * y,
    "log(y)": lambda y, c: lax.log(y),
}


@dataclasses.dataclass(frozen=True)
class Subject:
    """`function` gives a list of results. Each is within `bound` ULP of its `sizes`, or exact."""

    function: Callable
    dtypes: list
    bound: float
    sizes: Callable
    domain: tuple
    is_exact: bool


def value_of(row, dtype):
    def sizes(*xs):
        return [row.scale(*xs) if row.scale and dtype.itemsize > 2 else 0]

    bound = 0 if row.exact else derivatives.bound(row, dtype)
    dtypes = operands.dtypes_for(row, dtype)
    return Subject(lambda *xs: [row.ours(*xs)], dtypes, bound, sizes, row.domain, row.exact)


def gradient_of(row, dtype):
    """The cotangent is the last operand."""

    def backward(*xs):
        *args, cotangent = jnp.broadcast_arrays(*xs)
        restricted, varied = derivatives.of_floats(row.ours, row, args)
        return list(jax.vjp(restricted, *varied)[1](cotangent))

    def sizes(*xs):
        around = (
            derivatives.size_around_zeros(row, i, xs[:-1]) for i in derivatives.positions(row)
        )
        return [size * xs[-1] for size in around]

    dtypes = [*operands.dtypes_for(row, dtype), dtype]
    return Subject(backward, dtypes, derivatives.bound(row, dtype), sizes, row.domain, row.exact)


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple
    producers: list  # for each operand, a name in `CONSTANTS` or `COMPUTED`, and the constant
    consumer: tuple

    def produce(self, xs):
        table = CONSTANTS | COMPUTED
        return [table[name](x, c) for (name, c), x in zip(self.producers, xs, strict=True)]

    def consume(self, y):
        name, c = self.consumer
        return CONSUMERS[name](y, c) if y.dtype == c.dtype else y


def _values(subject, dtype, shape, rng):
    """Ordinary values, round ones, and normal numbers of every size, with some special values."""
    if dtype not in operands.FLOATS:
        return np.asarray(
            rng.integers(-40, 40, shape) if dtype.kind != "b" else rng.random(shape) < 0.5, dtype
        )
    info = jnp.finfo(dtype)
    sign = rng.choice([-1, 1], shape)
    kinds = [
        rng.uniform(*subject.domain, shape),
        rng.uniform(*subject.domain, shape),
        rng.normal(0, 40, shape),
        sign * rng.choice([0, 0.5, 1, 1, 2, 3, np.inf], shape),
        sign * 2 ** rng.uniform(info.minexp, info.maxexp - 1, shape),
        sign * 2 ** rng.uniform(info.minexp / 2, info.maxexp / 2, shape),
    ]
    with np.errstate(over="ignore"):
        return np.asarray(np.choose(rng.integers(len(kinds), size=shape), kinds)).astype(dtype)


def _case(subject, dtype, rng):
    constant_share = rng.choice([0, 0.4, 0.4, 1])

    def producer(own):
        table = CONSTANTS if rng.random() < constant_share else COMPUTED if own == dtype else ["x"]
        return str(rng.choice(list(table))), _values(subject, own, (), rng)

    consumer = str(rng.choice(list(CONSUMERS))), _values(subject, dtype, (), rng)
    shape = (LENGTH,) if rng.random() < 0.6 else ()
    return Case(shape, [producer(own) for own in subject.dtypes], consumer)


def mismatches(subject, dtype, count, seed):
    """Tries `count` random surroundings, and describes the results that are not the op's own."""
    rng = np.random.default_rng(seed)
    cases = [_case(subject, dtype, rng) for _ in range(count)]

    def over_cases(function):
        return jax.jit(lambda *lists: [function(*each) for each in zip(cases, *lists, strict=True)])

    whole = over_cases(lambda case, xs: [*map(case.consume, subject.function(*case.produce(xs)))])
    produce, alone = over_cases(Case.produce), jax.jit(subject.function)
    consume = over_cases(lambda case, ys: [*map(case.consume, ys)])
    bypass = over_cases(lambda case, xs: [*map(case.consume, map(jnp.asarray, case.produce(xs)))])
    for _ in range(DRAWS):
        inputs = [[_values(subject, d, case.shape, rng) for d in subject.dtypes] for case in cases]
        given = [[np.broadcast_to(x, LENGTH) for x in xs] for xs in produce(inputs)]
        wanted = [[np.asarray(y) for y in alone(*xs)] for xs in given]
        ranges = [_ranges(subject, xs, ys) for xs, ys in zip(given, wanted, strict=True)]
        for i, (case, xs, ys, results, ends) in enumerate(
            zip(cases, given, wanted, whole(inputs), consume(ranges), strict=True)
        ):
            for y, got, allowed in zip(ys, results, ends, strict=True):
                wrong = ~_is_within(
                    np.broadcast_to(got, LENGTH), np.asarray(allowed), subject.bound
                )
                if subject.is_exact and wrong.any():
                    wrong &= ~_is_passed_on(xs, y, got, bypass(inputs)[i])
                if wrong.any():
                    wrong &= ~_is_folded_to_subnormal(subject, dtype, case, inputs[i], y)
                for k in np.flatnonzero(wrong & ~_underflows(subject, dtype, xs, y))[:1]:
                    found = np.broadcast_to(got, LENGTH)[k]
                    yield f"{case} on {[x[k] for x in xs]} gives {found}, not {allowed[0][k]}"


def _ranges(subject, xs, ys):
    """Each result, and the ends of the range in which another within the bound may lie."""
    with np.errstate(all="ignore"):
        sizes = subject.sizes(*derivatives.widened(xs))
        return [_range(y, size, subject.bound) for y, size in zip(ys, sizes, strict=True)]


def _range(y, size, bound):
    if not bound or y.dtype not in operands.FLOATS:
        return np.stack([y, y, y])
    wide = ulps.widen(y)
    units = 2 * bound if y.dtype.itemsize > 2 else 1
    error = units * ulps.spacing(np.fmax(abs(wide), abs(size)), y.dtype)
    return np.stack([wide, wide - error, wide + error]).astype(y.dtype)


def _is_within(got, allowed, bound):
    """A consumer may round differently, as XLA may fold it or contract it with a product."""
    if got.dtype not in operands.FLOATS:
        return got == allowed[0]
    wide, ends = ulps.widen(got), ulps.widen(allowed)
    with np.errstate(all="ignore"):
        slack = np.maximum(ulps.spacing(wide, got.dtype), ulps.smallest_kept(got.dtype))
        low, high = np.fmin.reduce(ends), np.fmax.reduce(ends)
        inside = (low - slack <= wide) & (wide <= high + slack)
    wrong_zero = (wide == 0) & (ends[0] == 0) & (np.signbit(wide) != np.signbit(ends[0]))
    return inside & ~(wrong_zero & (low == high)) | np.isnan(wide) & np.isnan(ends).any(0)


def _is_passed_on(xs, y, got, bypassed):
    """Where the op only selects an operand, and the surroundings give `got` without the op too."""

    def same(a, b):
        return np.isclose(ulps.widen(a), ulps.widen(b), rtol=0, atol=0, equal_nan=True)

    return np.any([same(x, y) & same(got, z) for x, z in zip(xs, bypassed, strict=True)], axis=0)


def _is_folded_to_subnormal(subject, dtype, case, inputs, y):
    """Where the op alone flushes its result to zero, and constant folding keeps it."""
    if not all(name in CONSTANTS for name, _ in case.producers):
        return np.False_
    folded = jax.jit(lambda: subject.function(*case.produce(inputs)))()
    return (y == 0) & np.any([ulps.subnormal(np.asarray(z), dtype) for z in folded], axis=0)


def _underflows(subject, dtype, xs, y):
    """Constant folding keeps subnormals, which a CPU flushes."""
    tiny = [ulps.subnormal(x, dtype) for x in (*xs, y) if x.dtype == dtype]
    return np.any(tiny, axis=0)

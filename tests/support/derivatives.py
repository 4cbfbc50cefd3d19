"""A row's partial derivatives: ours, the exact ones, and the errors between them."""

import contextlib
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np

from jax_elemwise import simulator
from tests.support import harness, operands, ulps


def positions(row):
    return [i for i, partial in enumerate(row.partials) if partial]


def of_floats(function, row, args):
    """`function` of only its differentiable operands, and those operands."""

    def restricted(*varied):
        given = dict(zip(positions(row), varied, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(args)))

    return restricted, [args[i] for i in positions(row)]


def reverse(function, row, args):
    """The partial derivatives, from one backward pass."""
    restricted, varied = of_floats(function, row, args)
    y, backward = jax.vjp(restricted, *varied)
    return backward(jnp.ones_like(y))


def widened(args):
    return [ulps.widen(x) if x.dtype in operands.FLOATS else x for x in args]


def exact_partial(row, i, args):
    with np.errstate(all="ignore"):
        return ulps.widen(np.broadcast_to(row.partials[i](*args), args[0].shape))


def moved(args, i, x):
    return [*args[:i], x, *args[i + 1 :]]


def wide_ranging(row, dtype):
    """Operands from the ordinary domain, the tails of exponentials, and every binade."""
    dtypes = operands.dtypes_for(row, dtype)
    if len(dtypes) == 1 and dtype.itemsize == 2:
        return [ulps.every(dtype)]
    count = (64 if harness.FULL else 8) * (1 if dtype == np.float64 else 512)
    rng = np.random.default_rng(operands.seed(row))
    reaches = (30, 720) if dtype == np.float64 else (14, 100)
    args = operands.ordinary(row, dtypes, [5 * count] * len(dtypes))
    for i, x in enumerate(args):
        if x.dtype == dtype:
            tails = [rng.uniform(-reach, reach, count).astype(dtype) for reach in reaches]
            x[2 * count :] = np.concatenate([*tails, ulps.spread(dtype, count, seed=i)])
    return args


def precise_partial(row, i, args, estimate):
    """A central difference of mpmath's values, with enough bits to see the slope."""
    want, residue = estimate.copy(), np.zeros_like(estimate)
    most = 2400 if len(args) < 3 else 6400  # a sum of products can span the exponent range thrice
    for k in np.flatnonzero(np.isfinite(estimate)):
        exponents = sum(abs(math.frexp(x[k])[1]) for x in (estimate, *args))
        with mpmath.workprec(min(400 + 2 * exponents, most) if estimate[k] else most):
            point = [mpmath.mpf(float(x[k])) for x in args]
            step = mpmath.mpf(min(abs(point[i]) or 1, 1)) / 2**120
            above, below = (row.precise(*moved(point, i, point[i] + h)) for h in (step, -step))
            slope = (above - below) / (2 * step)
            if abs(slope - want[k]) > 1e-3 * abs(slope):
                one_sided = (above - row.precise(*point)) / step
                if abs(one_sided - slope) > 1e-3 * abs(slope):
                    continue  # a kink, where the convention holds
            want[k] = float(slope)
            residue[k] = float(slope - want[k]) if np.isfinite(want[k]) else 0
    return want, residue


def size_around_zeros(row, i, args):
    """Within a quarter of a zero of the derivative, its size there; elsewhere 0.

    Errors are absolute near such a zero: they are counted in ULP of this size.
    """
    size, here = np.zeros(args[0].shape), np.abs(exact_partial(row, i, args))
    for j in positions(row):
        with np.errstate(all="ignore"):
            ends = [exact_partial(row, i, moved(args, j, args[j] * f)) for f in (0.75, 1.25)]
            crosses = np.sign(ends[0]) * np.sign(ends[1]) < 0
            touches = 64 * here < np.minimum(*map(np.abs, ends))
        around = np.fmax(*map(np.abs, ends))
        size = np.where((crosses | touches) & np.isfinite(around), np.fmax(size, around), size)
    return size


def expectations(row, args):
    """For each partial, what `ulps.errors` needs. It is NaN where nothing is promised."""
    dtype, wide = args[positions(row)[0]].dtype, widened(args)
    with np.errstate(all="ignore"):
        value = ulps.widen(row.value(*wide))
        defined = np.all([np.isfinite(x) for x in (*wide, ulps.rounded(value, dtype))], axis=0)
    for i in positions(row):
        want = np.where(defined, exact_partial(row, i, wide), np.nan)
        want, residue = np.where(np.isfinite(want), want, np.nan), 0.0
        if dtype == np.float64 and row.precise:
            want, residue = precise_partial(row, i, wide, want)
        with np.errstate(all="ignore"):
            terms = row.slope_scale(*wide) if row.slope_scale and dtype.itemsize > 2 else 0
        yield want, {"residue": residue, "scale": np.fmax(terms, size_around_zeros(row, i, wide))}


def bound(row, dtype):
    return 1 if dtype.itemsize < 4 else row.ulp


def at_both_ends_of_error(function, backend):
    """The results of `function`, with the approximate instructions at each end of their error."""
    watch = simulator.recording() if backend == "simulate" else contextlib.nullcontext([])
    with watch as launches, operands.backend(backend):
        yield function()
        for signs in filter(None, simulator.sign_combinations(launches)):
            with simulator.approximation_errors(signs):
                yield jax.block_until_ready(function())


def errors(row, args, gradients, expected, backend):
    dtype = args[positions(row)[0]].dtype
    flushing = operands.flushes(backend)
    flushed = [ulps.subnormal(x, dtype) for x in args if x.dtype == dtype and flushing]
    for got, (want, options) in zip(gradients, expected, strict=True):
        # The sign of a zero gradient is not promised.
        got, unsigned = np.where(got == 0, np.zeros_like(got), got), want + 0.0
        error = ulps.errors(got, unsigned, zero_below=ulps.negligible(dtype), **options)
        yield np.where(np.any([np.isnan(want), *flushed], axis=0), 0, error)

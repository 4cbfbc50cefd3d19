"""Inputs that cover a float type, and errors in units in the last place (ULP)."""

import jax.numpy as jnp
import mpmath
import numpy as np

FLOAT8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)
HALVES = (jnp.float16, jnp.bfloat16)


def widen(x):
    # The product makes signalling NaNs quiet, as NumPy's functions treat them differently.
    with np.errstate(invalid="ignore"):
        return np.asarray(np.asarray(x).astype(np.float64) * 1.0)


def every(dtype):
    """Every bit pattern of an 8-bit or 16-bit type."""
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def spread(dtype, count, seed=0):
    """Random bit patterns: as many values in each binade as in any other."""
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def special(dtype):
    """Zeros, infinities, NaN, the ends of each range, and the neighbourhood of 1, in both signs."""
    info = jnp.finfo(dtype)
    ends = map(float, (info.smallest_subnormal, info.tiny, info.max))
    near_one = (1 - float(info.epsneg), 1, 1 + float(info.eps))
    positive = np.array([0, 0.5, 1.5, 2, 3, *near_one, *ends, np.inf])
    return np.concatenate([positive, -positive, [np.nan]]).astype(dtype)


def combinations(values, count):
    """`count` arrays that together hold every tuple of `values`."""
    return [x.ravel() for x in np.meshgrid(*[values] * count, indexing="ij")]


def spacing(x, dtype):
    """One ULP of `dtype` at the float64 values `x`."""
    info = jnp.finfo(dtype)
    magnitude = np.clip(np.nan_to_num(np.abs(x)), float(info.tiny), float(info.max))
    return np.ldexp(1.0, np.frexp(magnitude)[1] - 1 - info.nmant)


def rounded(x, dtype):
    """The float64 values `x`, rounded once to `dtype`. A cast to bfloat16 would round twice."""
    with np.errstate(all="ignore"):
        unit = spacing(x, dtype)
        return (np.rint(x / unit) * unit).astype(dtype) if dtype != np.float64 else x


def subnormal(x, dtype):
    """Where `x` is one that XLA on a CPU flushes. It computes narrower types in float32."""
    magnitude = np.abs(widen(x))
    return (magnitude > 0) & (magnitude < smallest_kept(dtype))


def smallest_kept(dtype):
    return float(np.finfo(np.float64 if dtype == np.float64 else np.float32).tiny)


def negligible(dtype):
    """The size below which a transcendental result may be zero."""
    return 2.0**-1016 if dtype == np.float64 else 2.0**-120


def errors(got, want, *, residue=0.0, scale=0.0, zero_below=0.0):
    """How many ULP each of `got` is from the exact value, `want + residue` in float64.

    A wrong NaN or sign of zero is infinitely far. The ULP is taken at `scale` where that is larger
    than the exact value. A zero is right where the exact value is smaller than `zero_below`.
    """
    dtype = np.asarray(got).dtype
    got, want = np.broadcast_arrays(widen(got), widen(want))
    nearest = widen(rounded(want, dtype))
    largest = float(jnp.finfo(dtype).max)
    with np.errstate(all="ignore"):
        unit = spacing(np.fmax(np.abs(want), scale), dtype)
        # Overflow stands for the value after the largest, and in float8_e4m3fn it is a NaN.
        overflowed = np.isinf(got) | (np.isnan(got) & (dtype == jnp.float8_e4m3fn))
        steps = np.where(
            overflowed,
            np.copysign(largest / unit + 1, np.where(np.isnan(got), want, got)),
            got / unit,
        )
        error = np.abs(steps - want / unit - residue / unit)
    error = np.where(np.isnan(error), np.inf, error)
    both_nan = np.isnan(got) & np.isnan(nearest)
    error = np.where(both_nan | (np.isinf(got) & (got == nearest)), 0.0, error)
    error = np.where((got == 0) & (np.abs(want) < zero_below), 0.0, error)
    wrong_zero = (got == 0) & (want == 0) & (np.signbit(got) != np.signbit(want))
    return np.where(wrong_zero, np.inf, error)


def precisely(function, estimate, *operands):
    """`function` of mpmath numbers, as the nearest float64 values and what those leave over.

    `estimate` is the same function in float64. It stands where mpmath has no counterpart to IEEE
    754: at zeros, infinities and NaNs, among the operands or as the result.
    """
    want, residue = np.array(estimate, np.float64), np.zeros(np.shape(estimate))
    sizes = np.abs([widen(x) for x in operands])
    # An estimate of zero may have underflowed early, but not by much.
    ordinary = np.isfinite(want) & np.all((sizes > 0) & (sizes < np.where(want, np.inf, 1e3)), 0)
    # A sum of products can cancel across the whole exponent range.
    with mpmath.workprec(160 if len(operands) < 3 else 4400):
        for i in np.flatnonzero(ordinary):
            value = mpmath.mpf(function(*(mpmath.mpf(float(x[i])) for x in operands)))
            # An underflow must not pass for an exact zero, which it does not in narrower types.
            want[i] = float(value) or np.copysign(5e-324 if value else 0, want[i])
            residue[i] = float(value - want[i]) if 5e-324 < abs(want[i]) < np.inf else 0
    return want, residue

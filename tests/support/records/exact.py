"""Rows of the op table: arithmetic, rounding, comparison, logic and selection.

Integer references take operands of one dtype and wrap in it.
"""

import functools
import math
from fractions import Fraction

import jax.numpy as jnp
import mpmath
import numpy as np
from jax import lax

from tests.support.records.record import Record


def row(name, operands, *partials, value=None, jax=None, exact=True, **fields):
    """By default NumPy's function of the same name gives the value, and JAX's the conventions."""
    return Record(
        name,
        jax or getattr(jnp, name),
        value or getattr(np, name),
        operands,
        exact=exact,
        partials=partials,
        **fields,
    )


def constant(c):
    return lambda x, *_: np.full_like(x, c)


ZERO, ONE, MINUS_ONE = map(constant, (0, 1, -1))


def is_integer(x):
    return np.asarray(x).dtype.kind in "biu"


def on_integers(function, dtype=None):
    """Maps a function of Python integers, which also gets the `iinfo`, and wraps its results."""

    def value(*operands):
        operands = [x.astype(np.int32) if x.dtype == bool else x for x in operands]  # as in JAX
        info = np.iinfo(operands[0].dtype)
        apply = np.frompyfunc(lambda *xs: function(*xs, info) % 2**64, len(operands), 1)
        results = np.asarray(apply(*(np.asarray(x).astype(object) for x in operands)))
        return results.astype(np.uint64).astype(dtype or operands[0].dtype)

    return value


def to_float(exact):
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def on_fractions(function, plain=None):
    """Exact arithmetic on finite operands. IEEE arithmetic gives the rest, and a zero's sign."""

    def value(*operands):
        operands = np.broadcast_arrays(*operands)
        if all(map(is_integer, operands)):
            return function(*operands)
        result = np.array((plain or function)(*operands), np.float64)
        for i in map(tuple, np.argwhere(np.all(np.isfinite(operands), axis=0))):
            exact = function(*(Fraction(float(x[i])) for x in operands))
            if exact is not None and (exact != 0 or result[i] != 0):
                result[i] = to_float(exact)
        return result

    return value


def extreme(choose, negative_zero):
    """NumPy's maximum of two zeros depends on their order. IEEE 754 puts -0 below +0."""

    def value(x, y):
        if is_integer(x):
            return choose(x, y)
        zero = np.where(negative_zero(np.signbit(x), np.signbit(y)), -0.0, 0.0)
        return np.where((x == 0) & (y == 0), zero, choose(x, y))

    return value


maximum, minimum = extreme(np.maximum, np.logical_and), extreme(np.minimum, np.logical_or)


def share(x, y):
    """The part of the gradient of `maximum(x, y)` that goes to x."""
    return np.where(x == y, 0.5, 1.0 * (x > y))


def rounded_quotient(direction):
    def integer(x, y, info):
        if y == 0:
            return -2 if info.min and x else -1
        return direction * (direction * x // y)

    real = on_fractions(
        lambda x, y: direction * (direction * x // y) if y else None,
        lambda x, y: direction * np.floor_divide(direction * x, y),
    )
    return lambda x, y: (on_integers(integer) if is_integer(x) else real)(x, y)


floor_divide, ceil_divide = rounded_quotient(1), rounded_quotient(-1)


def decimal_round(x, decimals):
    if is_integer(x):
        return x
    return np.vectorize(lambda v: round(float(v), decimals), otypes=[np.float64])(x)


def shift_count(y, info):
    return y if 0 <= y < info.bits else info.bits


def as_signed(x, info):
    return (x + 2 ** (info.bits - 1)) % 2**info.bits - 2 ** (info.bits - 1)


def rmulh(a, b, info):
    return min(math.floor(Fraction(a * b, info.max + 1) + Fraction(1, 2)), info.max)


def shift_to_int8(x, shift, info):
    size = math.floor(Fraction(abs(x), 2**shift) + Fraction(1, 2)) if 0 <= shift < 99 else 0
    return max(-128, min(127, size if x > 0 else -size))


def lerp(start, end, weight):
    def plain(s, e, w):
        ends = np.isfinite(s) & np.isfinite(e)
        return np.where(ends, s + w * (e - s), two_products(1 - w, s, w, e))

    between = on_fractions(lambda s, e, w: s + w * (e - s), plain)(start, end, weight)
    return np.where(weight == 0, start, np.where(weight == 1, end, between))


def two_products(a, b, c, d):
    return without_overflow(lambda a, b, c, d: a * b + c * d)(a, b, c, d)


def mul_add(*operands):
    """Where both products underflow, the zero has the sign of their rounded sum."""
    value = on_fractions(lambda a, b, c, d: a * b + c * d, two_products)(*operands)
    if is_integer(value):
        return value
    plain = two_products(*operands)
    return np.where((value == 0) & (plain == 0), plain, value)


def promoting(expression):
    """The conventions of an op that JAX lacks: all operands are promoted together."""

    def function(*operands, **static):
        zero = functools.reduce(jnp.add, map(jnp.zeros_like, operands))
        return expression(*(jnp.add(x, zero) for x in operands), **static)

    return function


def integral(x, y):
    if not jnp.issubdtype(jnp.result_type(x, y), jnp.integer):
        raise TypeError("not integers")
    return jnp.add(x, y)


def jax_shift_to(x, shift, dtype):
    return jnp.add(integral(x, x).astype(dtype), integral(shift, shift).astype(dtype))


def jax_masked_fill(x, mask, value):
    if jnp.result_type(mask) != np.bool_:
        raise TypeError("not a mask")
    return jnp.where(mask, jnp.zeros_like(x, shape=jnp.shape(value)), x)


def operand(position):
    return lambda *operands: operands[position]


WHOLE = tuple(map(float, range(-4, 5)))
HALVES = tuple(n + 0.5 for n in range(-4, 4))
POSITIVE = (0.25, 4.0)

ARITHMETIC = [
    row("add", "aa", ONE, ONE),
    row("subtract", "nn", ONE, MINUS_ONE),
    row("multiply", "aa", operand(1), operand(0)),
    row("divide", "ff", lambda x, y: 1 / y, lambda x, y: -(x / y) / y),
    row("reciprocal", "f", lambda x: -(1 / x) / x, value=lambda x: 1 / x),
    row("floor_divide", "nn", ZERO, ZERO, value=floor_divide),
    row("ceil_divide", "nn", ZERO, ZERO, value=ceil_divide, jax=jnp.floor_divide),
    row("remainder", "nn", ONE, lambda x, y: -np.floor_divide(x, y)),
    row("fmod", "nn", ONE, lambda x, y: -np.sign(x) * np.sign(y) * (abs(x) // abs(y))),
    row(
        "euclidean_divide",
        "ii",
        value=on_integers(lambda x, y, _: (x - x % abs(y)) // y if y else 0),
        jax=integral,
    ),
    row(
        "euclidean_mod",
        "ii",
        value=on_integers(lambda x, y, _: x % abs(y) if y else 0),
        jax=integral,
    ),
    row("negative", "n", MINUS_ONE),
    row("positive", "a", ONE, value=np.copy),
    row("abs", "a", lambda x: np.where(x >= 0, 1.0, -1.0), kinks=(0.0,)),
    row("fabs", "f", lambda x: np.where(x >= 0, 1.0, -1.0), kinks=(0.0,)),
    row("sign", "n", ZERO, kinks=(0.0,)),
    row("copysign", "ff", lambda x, y: np.where((x >= 0) == np.signbit(y), -1.0, 1.0), ZERO),
    row("square", "n", lambda x: 2 * x),
    row("maximum", "aa", share, lambda x, y: share(y, x), value=maximum),
    row("minimum", "aa", lambda x, y: share(y, x), share, value=minimum),
    # IEEE 754 lets these return either of two zeros.
    row(
        "fmax",
        "aa",
        lambda x, y: 1.0 * (x > y),
        lambda x, y: 1.0 * (x <= y),
        value=lambda x, y: np.where(x == y, y, np.fmax(x, y)),
    ),
    row(
        "fmin",
        "aa",
        lambda x, y: 1.0 * (x < y),
        lambda x, y: 1.0 * (x >= y),
        value=lambda x, y: np.where(x == y, y, np.fmin(x, y)),
    ),
    row("heaviside", "ff", ZERO, lambda x, y: 1.0 * (x == 0), kinks=(0.0,)),
    row("sqrt", "f", lambda x: 0.5 / np.sqrt(x), domain=POSITIVE),
    row(
        "ldexp",
        "fi",
        lambda x, n: np.ldexp(1.0, n),
        None,
        value=lambda x, n: np.ldexp(x, np.clip(n.astype(np.float64), -9999, 9999).astype(int)),
    ),
    row("deg2rad", "f", constant(math.pi / 180), exact=False, precise=mpmath.radians),
    row("rad2deg", "f", constant(180 / math.pi), exact=False, precise=mpmath.degrees),
]

ROUNDING = [
    *(
        row(name, "n", ZERO, value=lambda x, f=f: x if is_integer(x) else f(x), kinks=WHOLE)
        for name, f in (("floor", np.floor), ("ceil", np.ceil), ("trunc", np.trunc))
    ),
    row("rint", "f", ZERO, kinks=HALVES),
    row("round", "n", ZERO, kinks=HALVES),
    row(
        "round",
        "n",
        ZERO,
        value=lambda x: decimal_round(x, 2),
        kwargs={"decimals": 2},
        variant="decimals",
    ),
    row("nan_to_num", "n", ONE, value=lambda x: np.nan_to_num(x, posinf=8, neginf=-8),
        kwargs={"posinf": 8, "neginf": -8}),
]  # fmt: skip

COMPARISON = [
    *(row(name, "aa") for name in ("equal", "less", "greater")),
    *(row(name, "aa") for name in ("not_equal", "less_equal", "greater_equal")),
    *(row(name, "a") for name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf")),
    row("signbit", "n"),
    # With these tolerances the bound, and a difference near it, are exact.
    row(
        "isclose",
        "aa",
        value=lambda x, y: np.isclose(x * 1.0, y * 1.0, rtol=0.25, atol=0),
        kwargs={"rtol": 0.25, "atol": 0},
    ),
]

LOGIC = [
    *(row(f"logical_{name}", "aa") for name in ("and", "or", "xor")),
    row("logical_not", "a"),
    *(row(f"bitwise_{name}", "ii") for name in ("and", "or", "xor")),
    row("bitwise_not", "i"),
    row("left_shift", "ii", value=on_integers(lambda x, y, t: x << shift_count(y, t))),
    row("right_shift", "ii", value=on_integers(lambda x, y, t: x >> shift_count(y, t))),
    row(
        "shift_right_logical",
        "ii",
        value=on_integers(lambda x, y, t: x % 2**t.bits >> shift_count(y, t)),
        jax=lax.shift_right_logical,
    ),
    row(
        "shift_right_arithmetic",
        "ii",
        value=on_integers(lambda x, y, t: as_signed(x, t) >> shift_count(y, t)),
        jax=lax.shift_right_arithmetic,
    ),
    row("clz", "i", value=on_integers(lambda x, t: t.bits - (x % 2**t.bits).bit_length()),
        jax=lax.clz),
    row("bitwise_count", "i", value=on_integers(lambda x, _: x.bit_count(), np.uint8)),
]  # fmt: skip

SELECTION = [
    row("where", "baa", None, lambda c, x, y: 1.0 * c, lambda c, x, y: 1.0 - c),
    row(
        "clip",
        "nnn",
        lambda x, low, high: share(x, low) * share(high, np.maximum(x, low)),
        lambda x, low, high: share(low, x) * share(high, np.maximum(x, low)),
        lambda x, low, high: share(np.maximum(x, low), high),
        value=lambda x, low, high: minimum(maximum(x, low), high),
    ),
    row(
        "masked_fill",
        "aba",
        lambda x, mask, value: 1.0 - mask,
        None,
        lambda x, mask, value: 1.0 * mask,
        value=lambda x, mask, value: np.where(mask, value, x),
        jax=jax_masked_fill,
    ),
    *(
        row(
            name,
            "nnn",
            ZERO,
            ZERO,
            lambda a, b, c, test=test: 1.0 * test(a, b),
            value=lambda a, b, c, test=test: np.where(test(a, b), c, np.zeros_like(c)),
            jax=lambda a, b, c, test=test: jnp.where(test(a, b), c, jnp.zeros_like(c)),
        )
        for name, test in (
            ("cond_leq_mov", lambda a, b: a <= b),
            ("cond_lt_mov", lambda a, b: a < b),
        )
    ),
]


def without_overflow(sum_of_products):
    """Beside an infinite operand, only the signs of the finite ones matter."""

    def plain(*operands):
        finite = np.all(np.isfinite(operands), axis=0)
        return sum_of_products(*(np.where(finite | np.isinf(x), x, np.sign(x)) for x in operands))

    return plain


def compound(name, expression, *partials, **fields):
    return row(
        name,
        "n" * len(partials),
        *partials,
        value=fields.pop("value", on_fractions(expression, without_overflow(expression))),
        jax=promoting(expression),
        precise=expression,
        **fields,
    )


COMPOUND = [
    compound("fma", lambda a, b, c: a * b + c, operand(1), operand(0), ONE, exact=False, ulp=1),
    compound("linear", lambda x, a, b: a * x + b, operand(1), operand(0), ONE, exact=False),
    compound(
        "mul_add",
        lambda a, b, c, d: a * b + c * d,
        *map(operand, (1, 0, 3, 2)),
        value=mul_add,
        exact=False,
    ),
    compound(
        "lerp",
        lambda s, e, w: s + w * (e - s),
        lambda s, e, w: 1 - w,
        operand(2),
        lambda s, e, w: e - s,
        value=lerp,
        exact=False,
    ),
    compound(
        "squared_difference",
        lambda a, b: jnp.square(a - b) if isinstance(a, jnp.ndarray) else (a - b) ** 2,
        lambda a, b: 2 * (a - b),
        lambda a, b: 2 * (b - a),
        value=lambda a, b: (a - b) ** 2,
        exact=False,
    ),
    row("rmulh", "ii", value=on_integers(rmulh), jax=integral),
    row(
        "round_shr_saturate",
        "ii",
        value=on_integers(shift_to_int8, np.int8),
        jax=jax_shift_to,
        kwargs={"dtype": np.int8},
    ),
]

ROWS = [*ARITHMETIC, *ROUNDING, *COMPARISON, *LOGIC, *SELECTION, *COMPOUND]

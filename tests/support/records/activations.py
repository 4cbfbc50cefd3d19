"""Rows of the op table: the activations.

The references avoid cancellation, so that float64 serves in the tails too. Parameters are numbers
that every float type holds exactly.
"""

import dataclasses

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from scipy import special

import jax_elemwise as je
from tests.support.records.record import Record

SELU_SCALE = "1.0507009873554804934193349852946"
SELU_ALPHA = "1.6732632423543772848170429916717"


def row(name, value, *partials, theirs=None, **fields):
    fields.setdefault("operands", "f" * len(partials))
    return Record(name, theirs or getattr(jax.nn, name), value, partials=partials, **fields)


def finite(x):
    """Stands in for x beside a factor that has decayed to zero, where infinity would give NaN."""
    return np.clip(x, -1e4, 1e4)


def expit(x):
    """SciPy's gives up before the result has underflowed."""
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def times(x, gate, log_gate):
    """`x * gate`, also where only the gate underflows."""
    return np.where(gate < 1e-300, -np.exp(np.log(abs(finite(x))) + log_gate), x * gate)


def mp_sigmoid(x):
    return 1 / (1 + mp.exp(-min(max(x, -5000), 5000)))


def mp_softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-min(abs(x), 5000)))


def sigmoid_slope(x):
    return expit(x) * expit(-x)


def softplus(x):
    return np.logaddexp(x, 0)


def mish_slope(x):
    return np.tanh(softplus(x)) + finite(x) * expit(x) * 4 * sigmoid_slope(2 * softplus(x))


def gelu_argument(x, cubic=0.044715):
    return np.sqrt(8 / np.pi) * (finite(x) + cubic * finite(x) ** 3)


def tanh_gelu_slope(x):
    z = gelu_argument(x)
    return expit(z) + gelu_argument(x, 3 * 0.044715) * sigmoid_slope(z)


def exponential_unit(name, outer, inner, scale="1", **fields):
    """`scale * x` above zero and `scale * outer * expm1(x / inner)` below."""
    s, a, b = map(float, (scale, outer, inner))
    return row(
        name,
        lambda x: s * np.where(x > 0, x, a * np.expm1(x / b)),
        lambda x: s * np.where(x > 0, 1, a / b * np.exp(x / b)),
        precise=lambda x: (
            mp.mpf(scale) * (x if x > 0 else mp.mpf(outer) * mp.expm1(max(x / inner, -5000)))
        ),
        kinks=(0.0,),
        **fields,
    )


def scaled_softplus(beta, threshold, variant):
    limit = np.inf if threshold is None else threshold

    def theirs(x, beta, threshold):
        y = jax.nn.softplus(beta * x) / beta
        return y if threshold is None else jnp.where(beta * x > threshold, x, y)

    def value(x):
        linear = np.where(beta * x > 0, x, -0.0)
        return np.where(beta * x > limit, x, linear + softplus(-abs(beta * x)) / beta)

    return row(
        "softplus",
        value,
        lambda x: np.where(beta * x > limit, 1, expit(beta * x)),
        theirs=theirs,
        precise=lambda x: x if beta * x > limit else mp_softplus(beta * x) / beta,
        kwargs={"beta": beta, "threshold": threshold},
        variant=variant,
        kinks=() if threshold is None else (threshold / beta,),
    )


def squareplus(b, **fields):
    def root(x):
        return np.hypot(x, np.sqrt(b))

    def value(x):
        larger = root(x) / 2 + abs(x) / 2
        return np.where(x < 0, b / 4 / larger, larger)

    def precise(x):
        larger = (mp.sqrt(x * x + b) + abs(x)) / 2
        return b / 4 / larger if x < 0 else larger

    def slope(x):
        return np.where(x == np.inf, 1, value(x) / root(x))

    return row("squareplus", value, slope, precise=precise, **fields)


def hard_sigmoid(x, low=0):
    return np.clip(x + 3 + low, 0, 6) / 6


def hard_swish(x, low=0):
    return np.maximum(x, -3) * hard_sigmoid(x, low)


def hard_swish_slope(x, low=0):
    return np.where(x - 3 + low >= 0, 1, np.where(x + 3 + low <= 0, 0, (x + 1.5 + low) / 3))


def mp_hard_swish(x):
    return x * min(max(x + 3, 0), 6) / 6


def of_exact_sum(function):
    """Passes on a + b and its rounding error."""

    def value(a, b):
        total = a + b
        from_b = total - a
        return function(total, np.nan_to_num((a - (total - from_b)) + (b - from_b)))

    return value


def relu(x):
    return np.where(x == 0, np.zeros_like(x), np.maximum(x, 0))


def of_sum(name, theirs, value, slope, precise=None, **fields):
    return row(
        name,
        value,
        slope,
        slope,
        theirs=lambda a, b: theirs(jnp.add(a, b)),
        precise=precise and (lambda a, b: precise(mp.fadd(a, b, exact=True))),
        **fields,
    )


def hard_tanh(low, high, **fields):
    return row(
        "hard_tanh",
        lambda x: np.where(x < low, low, np.where(x > high, high, x)),
        lambda x: 1.0 * ((x >= low) & (x <= high)),
        exact=True,
        kinks=(low, high),
        **fields,
    )


def jax_hard_tanh(x, min_val, max_val):
    return jnp.where(x > max_val, max_val, jnp.where(x < min_val, min_val, x))


def fast_tanh(x):
    return x * (27.0 + x * x) / (27.0 + 9.0 * x * x)


def bounded(x):
    return np.clip(x, -1e50, 1e50)


RECTIFIERS = [
    row("relu", relu, lambda x: 1.0 * (x > 0), operands="n", exact=True, kinks=(0.0,)),
    row(
        "relu6",
        lambda x: np.minimum(relu(x), 6),
        lambda x: 1.0 * ((x > 0) & (x < 6)),
        exact=True,
        domain=(-3.0, 9.0),
        kinks=(0.0, 6.0),
    ),
    row(
        "leaky_relu",
        lambda x: np.where(x >= 0, x, 0.375 * x),
        lambda x: np.where(x >= 0, 1, 0.375),
        kwargs={"negative_slope": 0.375},
        exact=True,
        kinks=(0.0,),
    ),
    row(
        "prelu",
        lambda x, w: np.where(x > 0, x, w * x),
        lambda x, w: np.where(x > 0, 1, w),
        lambda x, w: np.where(x > 0, 0, x),
        theirs=lambda x, w, axis: jnp.where(jnp.greater(x, 0), x, jnp.multiply(w, x)),
        kwargs={"axis": None},
        exact=True,
        kinks=(0.0,),
    ),
    # Wrapped, so that `value` is the reference: JAX's own is wrong for unsigned integers.
    hard_tanh(-1.0, 1.0, theirs=lambda x: jax.nn.hard_tanh(x)),
    hard_tanh(
        -0.5, 3.0, theirs=jax_hard_tanh, kwargs={"min_val": -0.5, "max_val": 3.0}, variant="bounds"
    ),
]

EXPONENTIAL_UNITS = [
    exponential_unit("elu", 1, 1),
    exponential_unit("elu", 1.75, 1, kwargs={"alpha": 1.75}, variant="alpha"),
    exponential_unit("selu", SELU_ALPHA, 1, SELU_SCALE),
    exponential_unit("celu", 1, 1),
    exponential_unit("celu", 1.75, 1.75, kwargs={"alpha": 1.75}, variant="alpha"),
    exponential_unit("celu", -0.75, -0.75, kwargs={"alpha": -0.75}, variant="negative_alpha"),
]

SMOOTH = [
    row(
        "log1mexp",
        lambda x: np.where(x < 1, np.log(-np.expm1(-x)), np.log1p(-np.exp(-x))),
        lambda x: np.exp(-x) / -np.expm1(-x),
        precise=lambda x: mp.log(-mp.expm1(-x)) if x < 1 else mp.log1p(-mp.exp(-min(x, 5000))),
        domain=(0.125, 4.0),
    ),
    row(
        "gelu",
        lambda x: times(x, special.ndtr(x), special.log_ndtr(x)),
        lambda x: special.ndtr(x) + finite(x) * np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
        precise=lambda x: x * mp.ncdf(min(max(x, -100), 100)),
        kwargs={"approximate": False},
    ),
    row(
        "gelu",
        lambda x: times(x, expit(gelu_argument(x)), gelu_argument(x)),
        tanh_gelu_slope,
        precise=lambda x: x * mp_sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
        variant="tanh",
    ),
    row("sigmoid", expit, sigmoid_slope, precise=mp_sigmoid),
    row("log_sigmoid", lambda x: -softplus(-x), lambda x: expit(-x),
        precise=lambda x: -mp_softplus(-x)),
    row(
        "silu",
        lambda x: times(x, expit(x), x),
        lambda x: expit(x) + finite(x) * sigmoid_slope(x),
        precise=lambda x: x * mp_sigmoid(x),
    ),
    row("mish", lambda x: times(x, np.tanh(softplus(x)), x), mish_slope,
        precise=lambda x: x * mp.tanh(mp_softplus(min(x, 5000)))),
    row("softplus", softplus, expit, precise=mp_softplus),
    scaled_softplus(1.75, 7.0, "threshold"),
    scaled_softplus(-0.375, None, "negative_beta"),
]  # fmt: skip

ALGEBRAIC = [
    row(
        "soft_sign",
        lambda x: bounded(x) / (1 + abs(bounded(x))),
        lambda x: (1 / (1 + abs(x))) ** 2,
        precise=lambda x: x / (1 + abs(x)),
        kinks=(0.0,),
    ),
    squareplus(4),
    squareplus(0.375, kwargs={"b": 0.375}, variant="b"),
    row(
        "hard_sigmoid",
        hard_sigmoid,
        lambda x: (abs(x) < 3) / 6,
        precise=lambda x: mp.mpf(min(max(x + 3, 0), 6)) / 6,
        kinks=(-3.0, 3.0),
    ),
    row(
        "sparse_plus",
        lambda x: np.where(x >= 1, x, (np.clip(x, -1, 1) + 1) ** 2 / 4),
        lambda x: (np.clip(x, -1, 1) + 1) / 2,
        precise=lambda x: x if x >= 1 else mp.mpf(max(x + 1, 0)) ** 2 / 4,
        kinks=(-1.0, 1.0),
    ),
    row(
        "sparse_sigmoid",
        lambda x: (np.clip(x, -1, 1) + 1) / 2,
        lambda x: (abs(x) < 1) / 2 + (abs(x) == 1) / 4,
        precise=lambda x: mp.mpf(min(max(x + 1, 0), 2)) / 2,
        kinks=(-1.0, 1.0),
    ),
    row("hard_swish", hard_swish, hard_swish_slope, precise=mp_hard_swish, kinks=(-3.0, 3.0)),
    row(
        "fast_tanh",
        lambda x: x * ((27 + bounded(x) ** 2) / (27 + 9 * bounded(x) ** 2)),
        lambda x: ((3 - bounded(x)) * (3 + bounded(x)) / (9 + 3 * bounded(x) ** 2)) ** 2,
        theirs=fast_tanh,
        precise=fast_tanh,
    ),
]

OF_SUMS = [
    of_sum("add_relu", jax.nn.relu, lambda a, b: relu(a + b), lambda a, b: 1.0 * (a + b > 0),
           operands="nn", exact=True),
    of_sum("add_sigmoid", jax.nn.sigmoid, lambda a, b: expit(a + b),
           lambda a, b: sigmoid_slope(a + b), mp_sigmoid),
    of_sum("add_tanh", jnp.tanh, lambda a, b: np.tanh(a + b),
           lambda a, b: 4 * sigmoid_slope(2 * (a + b)), lambda x: 2 * mp_sigmoid(2 * x) - 1
           if abs(x) > 1 else mp.tanh(x)),
    of_sum("add_hard_swish", jax.nn.hard_swish, of_exact_sum(hard_swish),
           of_exact_sum(hard_swish_slope), mp_hard_swish),
]  # fmt: skip

ROWS = [*RECTIFIERS, *EXPONENTIAL_UNITS, *SMOOTH, *ALGEBRAIC, *OF_SUMS]


class SoftplusOfBeta(Record):
    @property
    def ours(self):
        return lambda x, beta: je.softplus(x, beta=beta)


def celu_alpha_slope(x, alpha):
    z = np.clip(np.minimum(x, 0) / alpha, -1e4, 1e4)
    return np.where(
        abs(z) < 1e-3, -z * z * (1 / 2 + z / 3 + z * z / 8), np.expm1(z) - z * np.exp(z)
    )


def softplus_beta_slope(x, beta):
    a = abs(finite(beta * x))
    return -(a * expit(-a) + softplus(-a)) / beta / beta


def squareplus_of_b(x, b):
    larger = np.hypot(x, np.sqrt(b)) / 2 + abs(x) / 2
    return np.where(x < 0, b / 4 / larger, larger)


def mp_squareplus_of_b(x, b):
    larger = (mp.sqrt(x * x + b) + abs(x)) / 2
    return b / 4 / larger if x < 0 else larger


def in_range(record):
    """The bounds are promised for parameters of a size between 2^-16 and 2^16."""

    def value(x, parameter):
        return np.where(abs(np.log2(abs(parameter))) <= 16, record.value(x, parameter), np.nan)

    return dataclasses.replace(record, value=value)


# The parameter as a second operand. These stay out of the table, which pairs all special values.
WITH_PARAMETER = [
    row(
        "leaky_relu",
        lambda x, slope: np.where(x >= 0, x, slope * x),
        lambda x, slope: np.where(x >= 0, 1, slope),
        lambda x, slope: np.where(x >= 0, 0, x),
        variant="of_slope",
        exact=True,
        kinks=(0.0,),
    ),
    row(
        "elu",
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
        lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
        lambda x, alpha: np.where(x > 0, 0, np.expm1(x)),
        precise=lambda x, alpha: x if x > 0 else alpha * mp.expm1(max(x, -5000)),
        variant="of_alpha",
        kinks=(0.0,),
    ),
    row(
        "celu",
        lambda x, a: np.where((x > 0) | (abs(x / a) < 1e-300), x, a * np.expm1(x / a)),
        lambda x, alpha: np.where(x > 0, 1, np.exp(x / alpha)),
        celu_alpha_slope,
        precise=lambda x, a: x if x > 0 else a * mp.expm1(min(max(x / a, -5000), 5000)),
        variant="of_alpha",
    ),
    row(
        "squareplus",
        squareplus_of_b,
        lambda x, b: squareplus_of_b(x, b) / np.hypot(x, np.sqrt(b)),
        lambda x, b: 0.25 / np.hypot(x, np.sqrt(b)),
        precise=mp_squareplus_of_b,
        variant="of_b",
        domain=(-1.0, 7.0),
    ),
    SoftplusOfBeta(
        "softplus",
        lambda x, beta: jax.nn.softplus(beta * x) / beta,
        lambda x, beta: np.where(beta * x > 0, x, -0.0) + softplus(-abs(beta * x)) / beta,
        "ff",
        precise=lambda x, beta: mp_softplus(beta * x) / beta,
        partials=(lambda x, beta: expit(beta * x), softplus_beta_slope),
        variant="of_beta",
    ),
]
PARAMETRIC = [record if record.exact else in_range(record) for record in WITH_PARAMETER]

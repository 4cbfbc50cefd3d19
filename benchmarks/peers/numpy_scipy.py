"""The cases in NumPy, with SciPy's special functions. Both use one thread."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from scipy import special

from benchmarks.peers.call import Call, Ready, chained


def _silu(x: Any) -> Any:
    return x / (1 + np.exp(-x))


_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": _silu,
    "swiglu": lambda gate, value: _silu(gate) * value,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x, approximate: x * special.ndtr(x).astype(x.dtype, copy=False),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
    "erf": lambda x: special.erf(x).astype(x.dtype, copy=False),
    "gammaln": special.gammaln,
    "digamma": special.digamma,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def describe() -> str:
    return f"{np.__version__} with SciPy {scipy.__version__}"


def _function(call: Call) -> Callable[..., Any] | None:
    function = _WRITTEN_OUT.get(call.variant) or getattr(np, call.name, None)
    return function and call.bind(function)


def prepare(column: str, call: Call, arrays: list[np.ndarray]) -> Ready | None:
    functions = list(map(_function, call.stages))
    # bfloat16 is not NumPy's own type.
    foreign = any(x.dtype.name == "bfloat16" for x in arrays)
    if foreign or None in functions or call.group in ("gradient", "quantized"):
        return None
    function = chained(*functions)
    return Ready(lambda: function(*arrays), lambda: [function(*arrays)])

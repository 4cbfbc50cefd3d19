"""The cases in PyTorch, on a GPU where it has one and otherwise on the CPU."""

import dataclasses
import functools
import importlib.metadata
import itertools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.peers import call as calls
from benchmarks.peers.call import Call, Ready

_ALIASES = {
    "power": "pow",
    "equal": "eq",
    "hard_swish": "hardswish",
    "hard_sigmoid": "hardsigmoid",
    "hard_tanh": "hardtanh",
    "gammaln": "lgamma",
}
_serial_numbers = itertools.count()


def version() -> str | None:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None


def device() -> str | None:
    """The GPU, if PyTorch is installed and can use one."""
    if version() is None:
        return None
    import torch

    return "cuda" if torch.cuda.is_available() else None


def wait(results: Any) -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()


def tensor(array: np.ndarray) -> Any:
    import torch

    # PyTorch does not know NumPy's bfloat16, so values travel as integers of their size.
    bits = torch.tensor(array.view(f"i{array.itemsize}"), device=device())
    return bits.view(getattr(torch, array.dtype.name))


def arrays(results: Any) -> list[np.ndarray]:
    import torch

    def array(y: Any) -> np.ndarray:
        dtype = ml_dtypes.bfloat16 if y.dtype == torch.bfloat16 else str(y.dtype).split(".")[1]
        return y.detach().flatten().view(torch.uint8).cpu().numpy().view(dtype).reshape(y.shape)

    return list(map(array, results if isinstance(results, tuple) else [results]))


def describe() -> str:
    import torch

    return f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"


def variant(column: str, call: Call) -> Callable[..., Any] | None:
    """The case as a function of tensors: eager for the column "torch", and else compiled."""
    import torch

    if call.name.startswith("dropout_block"):  # Its random bits are not JAX's.
        return None
    if call.name.endswith(calls.BOTH_PASSES):
        name = call.name.removesuffix(calls.BOTH_PASSES)
        forward = variant(column, dataclasses.replace(call, name=name))
        return forward and _both_passes(forward)
    stages = list(map(_eager, call.stages))
    if column == "torch":
        # Eager autograd would time the forward pass too, which the other columns leave out.
        return None if call.group == "gradient" else calls.chained(*stages)
    return calls.chained(*(torch.compile(_apart(f), dynamic=False, fullgraph=True) for f in stages))


def prepare(column: str, call: Call, operands: list[np.ndarray]) -> Ready | None:
    function, tensors = variant(column, call), list(map(tensor, operands))
    return function and Ready(lambda: function(*tensors), lambda: arrays(function(*tensors)))


def _apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` behind a code object of its own.

    The compiler keeps its results by code object. Cases that shared one would each try the others'
    guards first, and after a few it would stop compiling.
    """

    def call(*tensors: Any) -> Any:
        return function(*tensors)

    call.__code__ = call.__code__.replace(co_name=f"call{next(_serial_numbers)}")
    return call


def _eager(call: Call) -> Callable[..., Any]:
    import torch

    if call.group == "quantized":
        function = _quantized()[call.name]
    else:
        written_out = _written_out().get(call.name)
        name = _ALIASES.get(call.name, call.name)
        function = written_out or getattr(torch.nn.functional, name, None) or getattr(torch, name)
    return call.bind(_backward(function) if call.group == "gradient" else function)


def _backward(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    def backward(*tensors: Any, **keywords: Any) -> Any:
        return torch.func.vjp(lambda *xs: function(*xs, **keywords), *tensors[:-1])[1](tensors[-1])

    return backward


def _both_passes(forward: Callable[..., Any]) -> Callable[..., Any]:
    """As in training. If `forward` is compiled, so is the backward pass that autograd runs."""
    import torch

    def run(*tensors: Any) -> Any:
        *operands, cotangent = tensors
        inputs = [x.requires_grad_() for x in operands if x.is_floating_point()]
        value = forward(*operands)
        return *torch.autograd.grad(value, inputs, cotangent), value

    return run


@functools.cache
def _written_out() -> dict[str, Callable[..., Any]]:
    import torch
    from torch.nn import functional

    place = device()

    def gelu(x: Any, approximate: bool = True) -> Any:
        return functional.gelu(x, approximate="tanh" if approximate else "none")

    def gated(activation: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]

    def alibi(seq_len: int, num_heads: int, dtype: str) -> Any:
        slopes = 2 ** (-8 * torch.arange(1, num_heads + 1, device=place) / num_heads)
        i = torch.arange(seq_len, device=place)
        return (-slopes[:, None, None] * (i[:, None] - i).abs()).to(getattr(torch, dtype))

    def sinusoidal(seq_len: int, d_model: int, dtype: str) -> Any:
        j = torch.arange(d_model, device=place)
        angles = torch.arange(seq_len, device=place)[:, None] / 10_000 ** (j // 2 * 2 / d_model)
        return torch.where(j % 2 == 0, angles.sin(), angles.cos()).to(getattr(torch, dtype))

    def rope(x: Any, cos: Any, sin: Any) -> Any:
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin

    def adamw(weight: Any, grad: Any, m: Any, v: Any) -> Any:
        m, v = 0.9 * m + 0.1 * grad, 0.99 * v + 0.01 * grad * grad
        return weight - 1e-3 * (m / (v.sqrt() + 1e-8) + 0.01 * weight), m, v

    def negative_binomial(log_mean: Any, size: Any, counts: Any) -> Any:
        y, log_total = counts.double(), (size + log_mean.exp()).log()
        ways = (y + size).lgamma() - size.lgamma() - (y + 1).lgamma()
        return (ways + size * (size.log() - log_total) + y * (log_mean - log_total)).sum()

    return {
        "rms_norm": lambda x, w: functional.rms_norm(x, w.shape, w, calls.NORM_EPSILON),
        "layer_norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b, calls.NORM_EPSILON),
        "softmax": lambda x: functional.softmax(x, -1),
        "negative_binomial": negative_binomial,
        "gelu": gelu,
        # PyTorch's own starts with a `memcpy`, which CUPTI's kernel records would leave out.
        "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
        "silu_and_mul": gated(functional.silu),
        "gelu_and_mul": gated(functional.gelu),
        "gelu_tanh_and_mul": gated(gelu),
        "alibi": alibi,
        "sinusoidal": sinusoidal,
        "bias_gelu_residual": lambda x, bias, residual: functional.gelu(x + bias) + residual,
        "swiglu": lambda gate, value: functional.silu(gate) * value,
        "geglu": lambda g: gelu(g[..., 0, :]) * g[..., 1, :],
        "rope": rope,
        "adamw": adamw,
    }


def _quantized() -> dict[str, Callable[..., Any]]:
    import torch

    def real(q: Any, scale: float, zero_point: int = 0) -> Any:
        return (q.float() - zero_point) * scale

    def stored(x: Any, scale: float, zero_point: int) -> Any:
        return ((x / scale).round() + zero_point).clamp(-128, 127).to(torch.int8)

    def requantized(name: str) -> Callable[..., Any]:
        op, result = getattr(torch, name), calls.QUANTIZED_RESULTS[name]
        return lambda *qs: stored(
            op(*(real(q, *source) for q, source in zip(qs, calls.QUANTIZED_OPERANDS))), *result
        )

    return {
        **{name: requantized(name) for name in calls.QUANTIZED_RESULTS},
        "quantize": lambda x: stored(x.float(), *calls.QUANTIZED_CONVERSION),
        "dequantize": lambda q: real(q, *calls.QUANTIZED_CONVERSION),
        "post_ops": lambda a, b, previous, factor: stored(
            (real(a, 0.25) + real(b, 0.5) + real(previous, 0.5)).relu() * factor, 1.0, 0
        ),
    }

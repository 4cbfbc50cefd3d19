"""Elementwise operations for JAX at the speed of a memory copy."""

# ruff: noqa: F403, I001

import importlib as _importlib
import typing as _typing

from jax_elemwise import nn as nn, numpy as numpy
from jax_elemwise._jax import imported_buffers as _imported_buffers, passes as _passes
from jax_elemwise.core.backends import backend as backend
from jax_elemwise.diagnostics.explanation import explain as explain
from jax_elemwise.fusion.api import fuse as fuse
from jax_elemwise.ops import exports as _exports
from jax_elemwise.ops.activations import (
    add_hard_swish as add_hard_swish,
    add_relu as add_relu,
    add_sigmoid as add_sigmoid,
    add_tanh as add_tanh,
    fast_tanh as fast_tanh,
    prelu as prelu,
)
from jax_elemwise.ops.compound import (
    fma as fma,
    lerp as lerp,
    linear as linear,
    mul_add as mul_add,
    rmulh as rmulh,
    round_shr_saturate as round_shr_saturate,
    squared_difference as squared_difference,
)
from jax_elemwise.ops.division import (
    ceil_divide as ceil_divide,
    euclidean_divide as euclidean_divide,
    euclidean_mod as euclidean_mod,
)
from jax_elemwise.ops.exports.nn import *
from jax_elemwise.ops.exports.numpy import *
from jax_elemwise.ops.exports.special import *
from jax_elemwise.ops.gated import (
    gelu_and_mul as gelu_and_mul,
    gelu_tanh_and_mul as gelu_tanh_and_mul,
    silu_and_mul as silu_and_mul,
)
from jax_elemwise.ops.generators import alibi as alibi, sinusoidal as sinusoidal
from jax_elemwise.ops.logic import (
    clz as clz,
    shift_right_arithmetic as shift_right_arithmetic,
    shift_right_logical as shift_right_logical,
)
from jax_elemwise.ops.powers import rsqrt as rsqrt, scaled_power as scaled_power
from jax_elemwise.ops.rounding_modes import RoundingMode as RoundingMode
from jax_elemwise.ops.selection import (
    cond_leq_mov as cond_leq_mov,
    cond_lt_mov as cond_lt_mov,
    masked_fill as masked_fill,
)
from jax_elemwise.plugin import entry as _entry
from jax_elemwise.plugin.installation import install as install, uninstall as uninstall
from jax_elemwise.prepared.operator import (
    Prepared as Prepared,
    load_recording as load_recording,
    prepare as prepare,
)
from jax_elemwise.quantization.arrays import QuantizedArray as QuantizedArray
from jax_elemwise.quantization.convert import (
    dequantize as dequantize,
    quantize as quantize,
    quantized as quantized,
)
from jax_elemwise.quantization.layouts import reorder as reorder
from jax_elemwise.quantization.mixed import Sum as Sum, binary as binary

if _typing.TYPE_CHECKING:
    from jax_elemwise import scipy as scipy
else:
    __all__ = list(_exports.names(globals()))

    def __getattr__(name: str) -> object:
        """`scipy` is imported on first use, as JAX's is slow to import."""
        if name != "scipy":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module("jax_elemwise.scipy")


# Lowering registers the pass, which lies above it.
_passes.connect(_entry.transform)
if _imported_buffers.has_cuda_plugin():
    _imported_buffers.align("gpu")

__version__ = "0.1.0"

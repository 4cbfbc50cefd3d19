"""A GPU's features, and each intrinsic as a PTX instruction or a libdevice function."""

import functools

import numpy as np

from jax_elemwise.formulas import elementary
from jax_elemwise.ir import intrinsics
from jax_elemwise.ir.basic_block import Dialect
from jax_elemwise.ir.features import Feature
from jax_elemwise.ir.intrinsics import Intrinsic

DIALECT = Dialect(
    frozenset(
        {
            Feature.STRICT,
            Feature.FMA,
            Feature.SUBNORMALS,
            Feature.DIRECTED_ROUNDING,
            Feature.SPECIAL_FUNCTION_UNIT,
            Feature.SLOW_FLOAT64,
        }
    ),
    functools.partial(elementary.formula_for, elementary.SPECIAL),
)

# `type` is the first operand's, as in "f32" or "u64". A name with `__nv_` is libdevice's.
TEMPLATES: dict[Intrinsic, str] = {
    intrinsics.approx_exp2: "ex2.approx.ftz.f32",
    intrinsics.approx_log2: "lg2.approx.ftz.f32",
    intrinsics.approx_reciprocal: "rcp.approx.ftz.{type}",
    intrinsics.approx_sqrt: "sqrt.approx.ftz.f32",
    intrinsics.approx_rsqrt: "rsqrt.approx.ftz.f32",
    intrinsics.approx_tanh: "tanh.approx.f32",
    intrinsics.approx_sin: "sin.approx.ftz.f32",
    intrinsics.approx_cos: "cos.approx.ftz.f32",
    intrinsics.full_range_exp2: "ex2.approx.f32",
    intrinsics.full_range_log2: "lg2.approx.f32",
    intrinsics.full_range_sqrt: "sqrt.approx.f32",
    intrinsics.full_range_rsqrt: "rsqrt.approx.f32",
    intrinsics.flushing_sqrt: "sqrt.approx.ftz.f32",
    intrinsics.flushing_rsqrt: "rsqrt.approx.ftz.f32",
    intrinsics.mad: "fma.rn.{type}",
    intrinsics.mad_down: "fma.rm.{type}",
    intrinsics.mad_up: "fma.rp.{type}",
    intrinsics.saturated_mad: "fma.rn.sat.f32",
    intrinsics.log2: "__nv_log2{suffix}",
    intrinsics.with_sign_of: "copysign.{type}",
    intrinsics.truncate: "cvt.rzi.{type}.{type}",
    intrinsics.truncate_to_integer: "cvt.rzi.s{bits}.{type}",
    intrinsics.barrier: "mov.{type}",  # LLVM cannot see into it, and ptxas removes it
    intrinsics.high_product: "mul.hi.{type}",
    **{
        root: f"sqrt.{mode}{'.ftz' * flush}.{{type}}"
        for (mode, flush), root in intrinsics.ROUNDED_SQRT.items()
    },
    **{
        pair: f"cvt.rn.satfinite.{dtype.name[7:11]}x2.f32"
        for dtype, pair in intrinsics.SATURATED_PAIR.items()
    },
}


def instruction(intrinsic: Intrinsic, dtype: np.dtype) -> str:
    bits, letter = 8 * dtype.itemsize, {"i": "s", "u": "u"}.get(dtype.kind, "f")
    return TEMPLATES[intrinsic].format(type=f"{letter}{bits}", bits=bits, suffix="f" * (bits == 32))

"""What a fused function may not hold, and how the user is told."""

import os
import traceback
from typing import Any

import jax
from jax.extend import core, source_info_util

from jax_elemwise.analysis import jaxprs

_JAX = os.path.dirname(jax.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DRAW = ("a random draw", "Draw outside the function and pass the array in.")
# More than the library's own frames between the user's and an operation.
_FRAMES = 32
# What each is called, and what to do about it.
_BY_NAME = {
    "custom_vjp_call": (
        "a jax.custom_vjp function",
        "Its residuals cannot be kept; give it a jax.custom_jvp, or call it outside.",
    ),
    "name": (
        "checkpoint_name",
        "An intermediate is never stored, so name an argument or a result instead.",
    ),
    "sharding_constraint": (
        "with_sharding_constraint",
        "Constrain an argument or a result instead.",
    ),
    **dict.fromkeys(("random_bits", "random_gamma", "rng_bit_generator", "rng_uniform"), _DRAW),
}
_EVERYDAY_WORDS = {
    "reduce_sum": "a sum",
    "dot_general": "a matrix product",
    "conv_general_dilated": "a convolution",
    "gather": "indexing with an array",
    "scatter": "an update with .at[]",
}


def check(name: str, closed: Any, caller: core.JaxprEqn | None = None) -> None:
    """Raises `TypeError` for the first operation that cannot be fused.

    `caller` is the user's call of the JAX function, if any, whose body this is.
    """
    for eqn in getattr(closed, "jaxpr", closed).eqns:
        kind = eqn.primitive.name
        if kind in _BY_NAME:
            what, advice = _BY_NAME[kind]
            raise TypeError(f"cannot fuse {name}: it holds {what}{_place(eqn, caller)}. {advice}")
        if kind in jaxprs.CALLS:
            body = eqn.params[jaxprs.CALLS[kind]]
            is_jax = _JAX in (getattr(body, "jaxpr", body).debug_info.func_src_info or "")
            check(name, body, caller or (eqn if is_jax else None))
        elif not _is_allowed(eqn):
            what = f"{kind} ({_EVERYDAY_WORDS[kind]})" if kind in _EVERYDAY_WORDS else kind
            raise TypeError(
                f"cannot fuse {name}: {what}{_place(eqn, caller)} is not elementwise. Compute it"
                " outside the function and pass its result in."
            )


def _is_allowed(eqn: core.JaxprEqn) -> bool:
    return (
        jaxprs.is_elementwise(eqn)
        or jaxprs.is_reshape(eqn)
        or jaxprs.handles_keys(eqn)
        or eqn.primitive.name in (*jaxprs.VIEWS, "axis_index")
    )


def _place(eqn: core.JaxprEqn, caller: core.JaxprEqn | None) -> str:
    function = caller.params.get("name") if caller else None
    inside = f" in {function}" if function not in (None, eqn.primitive.name) else ""
    traced = source_info_util.summarize((caller or eqn).source_info, num_frames=_FRAMES)
    # With no frame of the user's inside the function, as in `fuse(jax.nn.softmax)`, cite its call.
    # JAX's own record of the stack stops at the nearest `jit`.
    calling = [f"{x.filename}:{x.lineno} ({x.name})" for x in traceback.extract_stack()]
    lines = reversed([*calling, *traced.splitlines()])
    line = next((x for x in lines if not x.startswith((_JAX, _OURS))), None)
    return f"{inside} at {line}" if line else inside

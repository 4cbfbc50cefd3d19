"""What no kernel of a fused function can hold, and how the user is told."""

import contextlib
import os
import traceback
from typing import Any

import jax
from jax.extend import core, source_info_util

from jax_elemwise._jax import compat
from jax_elemwise.ir import jaxprs

_JAX = os.path.dirname(jax.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
# How many stack frames to search for the user's. Ours and JAX's take fewer.
_FRAMES = 32
_KEY_STEPS = {f"random_{step}" for step in ("seed", "wrap", "unwrap", "split", "fold_in", "clone")}
# These say how an intermediate is saved or sharded, and a kernel never stores one.
_ABOUT_STORAGE = ("name", "sharding_constraint")
_EVERYDAY_WORDS = {
    "reduce_sum": "a sum that does not close the function, or is of integers",
    "dot_general": "a matrix product",
    "conv_general_dilated": "a convolution",
    "gather": "indexing with an array",
    "scatter": (
        "an update with .at[] at other than constant integers and slices within the array, or of"
        " an array with explicit sharding"
    ),
    "name": "checkpoint_name",
    "sharding_constraint": "with_sharding_constraint",
    "random_bits": "a random draw that is not from JAX's default generator",
    "custom_jvp_call": "a jax.custom_jvp function that is not elementwise",
    "custom_vjp_call": "a jax.custom_vjp function that is not elementwise in both passes",
    "remat2": "a checkpoint of a function that is not elementwise",
    "dim_as_value": "a symbolic size",
}


class NotFusibleError(TypeError, NotImplementedError):
    """A `TypeError` in the function, and the error of a backend that demands a kernel."""


def is_allowed(eqn: core.JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name in _ABOUT_STORAGE:
        return False
    listed = name in (*jaxprs.VIEWS, *_KEY_STEPS, "axis_index")
    return listed or jaxprs.is_elementwise(eqn) or jaxprs.is_reshape(eqn)


def has_reduction_marks(eqn: core.JaxprEqn) -> bool:
    """Whether it has a reduced or unreduced array, for which only JAX's own rules hold."""
    avals = (x.aval for x in (*eqn.invars, *eqn.outvars))
    return any(isinstance(x, jax.core.ShapedArray) and compat.reduction_marks(x) for x in avals)


def calls_jax(call: core.JaxprEqn, part: str = "") -> bool:
    """Whether the called function is JAX's own, from a file whose path holds `part`."""
    body = jaxprs.body_of(call)
    source = getattr(body, "jaxpr", body).debug_info.func_src_info or ""
    return _JAX in source and part in source.partition(_JAX)[2]


def inside(function: str | None) -> contextlib.AbstractContextManager[Any]:
    """Notes on the equations traced here which function of JAX they were inlined from."""
    return source_info_util.extend_name_stack(function) if function else contextlib.nullcontext()


def operation(eqn: core.JaxprEqn) -> str:
    """The operation, and where the user's code holds it."""
    kind, function = eqn.primitive.name, str(eqn.source_info.name_stack)
    what = f"{kind} ({_EVERYDAY_WORDS[kind]})" if kind in _EVERYDAY_WORDS else kind
    if function not in ("", kind):
        what += f" in {function}"
    if has_reduction_marks(eqn):
        what += " of a reduced or unreduced array"
    traced = source_info_util.summarize(eqn.source_info, num_frames=_FRAMES)
    # With no frame of the user's inside the function, as in `fuse(jax.nn.softmax)`, cite its call.
    # JAX's own record of the stack stops at the nearest `jit`.
    line = _innermost(traced.splitlines()) or _innermost(
        [f"{x.filename}:{x.lineno} ({x.name})" for x in traceback.extract_stack()]
    )
    return f"{what} at {line}" if line else what


def _innermost(lines: list[str]) -> str | None:
    return next((x for x in reversed(lines) if not x.startswith((_JAX, _OURS))), None)


def error(name: str, eqn: core.JaxprEqn, backend: str) -> Exception:
    return NotFusibleError(
        f"cannot fuse {name}: {operation(eqn)} is not elementwise, and the {backend!r} backend"
        " demands a kernel. Compute it outside the function. The 'auto' backend uses XLA here."
    )

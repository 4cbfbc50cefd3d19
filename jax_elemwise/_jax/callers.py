"""Finds the equation that is being lowered, and the jaxpr around it.

JAX tells a lowering rule neither. They are read from the frame of its loop over the equations.
"""

import inspect

from jax.extend import core


def lowered_equation(primitive: core.Primitive) -> tuple[core.Jaxpr, core.JaxprEqn] | None:
    """For the lowering rule of `primitive` to call. `None` if this JAX keeps them elsewhere."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "jaxpr_subcomp":
        frame = frame.f_back
    jaxpr, eqn = (frame.f_locals.get(name) if frame else None for name in ("jaxpr", "eqn"))
    if isinstance(eqn, core.JaxprEqn) and eqn.primitive is primitive:
        return (jaxpr, eqn) if isinstance(jaxpr, core.Jaxpr) else None
    return None

"""Finds the equation that is being lowered, and the jaxprs around it.

JAX tells a lowering rule neither. They are read from the frames of its loop over the equations.
"""

import inspect

from jax.extend import core

Place = tuple[core.Jaxpr, core.JaxprEqn]


def lowered_equations(primitive: core.Primitive) -> list[Place]:
    """The equation whose rule is running, then the calls and loops around it, each with its jaxpr.

    For the lowering rule of `primitive` to call. It is empty if this JAX keeps them elsewhere.
    """
    frame, found = inspect.currentframe(), []
    while frame is not None:
        if frame.f_code.co_name == "jaxpr_subcomp":
            jaxpr, eqn = map(frame.f_locals.get, ("jaxpr", "eqn"))
            if not (isinstance(jaxpr, core.Jaxpr) and isinstance(eqn, core.JaxprEqn)):
                break
            found.append((jaxpr, eqn))
        frame = frame.f_back
    return found if found and found[0][1].primitive is primitive else []

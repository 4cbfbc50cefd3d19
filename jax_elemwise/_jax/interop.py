"""Registers a primitive with JAX's other interpreters: `checkify`, `jet`, `sparsify` and Pallas.

Each knows only JAX's primitives, so each is shown an equivalent written with those. Modules that
are slow to import, or that load CUDA, get their rules only once somebody else imports them.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import wrapt
from jax import Array
from jax.extend import core

from jax_elemwise._jax import compat, transforms

_log = logging.getLogger(__name__)


def register(primitive: core.Primitive, equivalent: Callable[..., Sequence[Array]]) -> None:
    """`equivalent(*operands, **params)` computes the primitive's results with JAX's primitives."""
    compat.register_checkify_rule(primitive, equivalent)
    installers = {
        **compat.PALLAS_LOWERINGS,
        "jax.experimental.jet": _add_jet_rule,
        "jax.experimental.sparse.transform": _add_sparse_rule,
    }
    for name, install in installers.items():
        wrapt.register_post_import_hook(
            functools.partial(_try, install, primitive, equivalent), name
        )


def _try(
    install: Callable[..., None], primitive: core.Primitive, equivalent: Any, module: Any
) -> None:
    # This runs inside somebody else's import, which a newer JAX's internals must not break.
    try:
        install(module, primitive, equivalent)
    except (AttributeError, TypeError):
        _log.warning("%s will not know jax_elemwise's ops", module.__name__, exc_info=True)


def _add_jet_rule(jet: Any, primitive: core.Primitive, equivalent: Callable[..., Any]) -> None:
    def rule(primals: Sequence[Array], series: Sequence[Any], **params: Any) -> Any:
        # A key or a count must stay a constant, as `jet` has no rules for random bits.
        inexact = [jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact) for x in primals]
        results = primitive.bind(*primals, **params)
        if not any(inexact):
            return results, [jet.zero_series] * len(results)
        function = transforms.restricted(functools.partial(equivalent, **params), inexact, primals)
        _, terms = jet.jet2(function, *(list(compress(x, inexact)) for x in (primals, series)))
        return results, terms

    jet.jet_rules[primitive] = rule


def _add_sparse_rule(
    sparse: Any, primitive: core.Primitive, equivalent: Callable[..., Any]
) -> None:
    def rule(environment: Any, *operands: Any, **params: Any) -> Any:
        avals = sparse.spvalues_to_avals(environment, operands)
        with jax.disable_jit():  # BCSR has no rule for a nested `jit`
            closed = jax.make_jaxpr(lambda *xs: equivalent(*xs, **params))(*avals)
        return sparse.eval_sparse(closed.jaxpr, closed.consts, operands, environment)

    sparse.sparse_rules_bcoo[primitive] = sparse.sparse_rules_bcsr[primitive] = rule

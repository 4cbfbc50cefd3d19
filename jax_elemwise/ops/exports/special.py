"""The names of `jax.scipy.special` that are ours."""

# ruff: noqa: I001

from jax_elemwise.ops.special import (
    betaln as betaln,
    digamma as digamma,
    entr as entr,
    erf as erf,
    erfc as erfc,
    erfcinv as erfcinv,
    erfcx as erfcx,
    erfinv as erfinv,
    expit as expit,
    gammaln as gammaln,
    i0e as i0e,
    i1e as i1e,
    log_ndtr as log_ndtr,
    logit as logit,
    ndtr as ndtr,
    ndtri as ndtri,
    rel_entr as rel_entr,
    xlog1py as xlog1py,
    xlogy as xlogy,
)

"""The error of many libraries' results for one case, against a reference that is computed once."""

from typing import Any

import jax
import jax.numpy as jnp
import mpmath
import numpy as np

from benchmarks import references
from benchmarks.case import Case
from benchmarks.peers.call import chained
from jax_elemwise.diagnostics import measuring

_EXACT_ELEMENTS = 2048
# XLA's float64 results are within this many ULP, so they still show a wrong element anywhere.
_GROSS_ERROR = 1024


class Reference:
    def __init__(self, case: Case, arrays: list[np.ndarray]) -> None:
        consumers = [references.function(case.consumer)] if case.consumer else []
        function = chained(case.float64_reference, *consumers)
        self._floor, self._exact = case.floor, None
        with jax.enable_x64():
            expected = jax.jit(lambda *xs: function(*measuring.widened(xs)))(*arrays)
        self._expected = jax.tree.leaves(expected)
        self._floors = [
            float(np.abs(y).max()) if case.normwise else case.floor for y in self._expected
        ]
        if case.exact:
            samples = (x.flat[:_EXACT_ELEMENTS].tolist() for x in np.broadcast_arrays(*arrays))
            with mpmath.workprec(100):
                self._exact = list(map(case.exact, *samples))

    def error(self, results: Any) -> float:
        """The largest, in ULP. For float64 it is that of a sample, unless the rest is far off."""
        with jax.enable_x64():
            results = list(map(jnp.asarray, jax.tree.leaves(results)))
        triples = zip(results, self._expected, self._floors, strict=True)
        error = max(measuring.distance(got, [want], floor=floor) for got, want, floor in triples)
        if self._exact is None or error > _GROSS_ERROR:
            return error
        pairs = zip(np.asarray(results[0]).ravel()[:_EXACT_ELEMENTS].tolist(), self._exact)
        return max(
            float(abs(got - want)) / np.spacing(max(abs(float(want)), self._floor))
            for got, want in pairs
        )

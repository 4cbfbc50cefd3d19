"""The table that drives the op tests: one record per op."""

from tests.support import harness
from tests.support.records import activations, exact, special, transcendental

EVERY_ROW = (*exact.ROWS, *transcendental.ROWS, *special.ROWS, *activations.ROWS)
# The special functions have long formulas and slow references.
TABLE = tuple(x for x in EVERY_ROW if harness.FULL or x not in special.ROWS or x.id == "gammaln")

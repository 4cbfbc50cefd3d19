"""The table that drives the op tests: one record per op."""

from tests.support import harness
from tests.support.records import activations, exact, special, transcendental

# These have long formulas and slow references.
_SPECIAL = [row for row in special.ROWS if harness.FULL or row.id == "gammaln"]
TABLE = (*exact.ROWS, *transcendental.ROWS, *_SPECIAL, *activations.ROWS)

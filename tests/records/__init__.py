"""The table that drives the op tests: one record per op."""

from records import activations, exact, special, transcendental

TABLE = (*exact.ROWS, *transcendental.ROWS, *special.ROWS, *activations.ROWS)

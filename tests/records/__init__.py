"""The table that drives the op tests: one record per op."""

from records import activations, exact, transcendental

TABLE = (*exact.ROWS, *transcendental.ROWS, *activations.ROWS)

"""Whole models, stock against drop-in against `install`. Run `python -m benchmarks.models`."""

from benchmarks.models.measurement import NAMES, measure

__all__ = ["NAMES", "measure"]

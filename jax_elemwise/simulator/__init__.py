"""Runs the PTX of a real kernel on the CPU, checking every access to memory."""

from jax_elemwise.simulator.errors import SimulationError, UnsupportedInstructionError
from jax_elemwise.simulator.launch import Written, call, run, run_blocks
from jax_elemwise.simulator.settings import (
    Launch,
    approximation_errors,
    recording,
    sign_combinations,
)

__all__ = [
    "Launch",
    "SimulationError",
    "UnsupportedInstructionError",
    "Written",
    "approximation_errors",
    "call",
    "recording",
    "run",
    "run_blocks",
    "sign_combinations",
]

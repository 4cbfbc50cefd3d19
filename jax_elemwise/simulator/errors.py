"""How a simulation fails."""


class SimulationError(RuntimeError):
    """The kernel did something that would fault, race or leave garbage on a GPU."""


class UnsupportedInstructionError(NotImplementedError):
    """The PTX holds something that the simulator does not model."""

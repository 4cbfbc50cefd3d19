"""The speed-ups that the `fused` set should reach."""

import dataclasses

from benchmarks.peers.call import BOTH_PASSES
from benchmarks.results import Row


@dataclasses.dataclass(frozen=True)
class Target:
    """A speed-up over the best of the `rivals`, in each case or as the cases' geometric mean."""

    subject: str
    functions: tuple[str, ...]
    opponent: str
    rivals: tuple[str, ...]
    least: float
    in_the_mean: bool = False

    def covers(self, row: Row) -> bool:
        return row.name.removesuffix(BOTH_PASSES) in (f"fused/{name}" for name in self.functions)


_ROWS = "RMSNorm, LayerNorm and softmax", ("rms_norm", "layer_norm", "softmax")
TARGETS = (
    Target(*_ROWS, "PyTorch's better mode", ("torch", "compile"), 1.2, in_the_mean=True),
    Target(*_ROWS, "JAX", ("xla",), 1),
    Target("Bias, gelu, dropout and residual", ("dropout_block",), "JAX", ("xla",), 2),
    Target("The likelihood and its gradient", ("negative_binomial",), "JAX", ("xla",), 3),
    Target(
        "gammaln and digamma",
        ("gammaln", "digamma"),
        "the best of JAX, PyTorch and SciPy",
        ("xla", "torch", "compile", "numpy"),
        3,
    ),
)

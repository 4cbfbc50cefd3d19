"""What the tests need to know about an op."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax_elemwise as je


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    name: str
    # The JAX function that sets the conventions, or a `jnp` expression where JAX has none.
    jax: Callable
    # The exact value from float64 or integer NumPy arrays, independent of the code under test.
    value: Callable
    # One letter per operand, for its dtypes: (f)loat, (i)nteger, (n)umber, (b)ool or (a)ny.
    operands: str = "f"
    # Static arguments, given to the op and to `jax`; `variant` tells such rows apart.
    kwargs: Mapping = dataclasses.field(default_factory=dict)
    variant: str = ""
    # Whether results are correctly rounded, and not only within the bounds below.
    exact: bool = False
    # The bound in float32 and float64. Above 4, `why` gives the reason for the reference page.
    ulp: float = 4
    why: str = ""
    # Where terms cancel, their size: the bound counts ULP of that if it exceeds the value.
    # The second is for the derivatives.
    scale: Callable | None = None
    slope_scale: Callable | None = None
    # The value from mpmath numbers, for float64. It has 160 bits, so its terms must not cancel.
    precise: Callable | None = None
    # One partial derivative per operand, on float64 arrays; `None` where there is none.
    partials: tuple[Callable | None, ...] = ()
    # Where ordinary inputs lie, and the points where the derivative jumps.
    domain: tuple[float, float] = (-4.0, 4.0)
    kinks: tuple[float, ...] = ()

    @property
    def id(self):
        return f"{self.name}_{self.variant}" if self.variant else self.name

    @property
    def ours(self):
        return functools.partial(getattr(je, self.name), **self.kwargs)

    @property
    def theirs(self):
        return functools.partial(self.jax, **self.kwargs)

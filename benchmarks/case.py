"""One benchmark case: two implementations of a function, its operands, and how it is checked."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers.call import Call
from jax_elemwise.diagnostics import measuring
from jax_elemwise.diagnostics.operands import Operand, short_name

# Without a kernel these are `jnp`'s own, for which the contract allows 2 ULP.
_LEFT_TO_XLA = ("divide", "reciprocal", "sqrt")


class WrongResult(Exception):
    """A result is outside its bound, so its speed is of no interest."""


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """`ours` and `reference` take `arguments`, which are operands and literals, and the keywords.

    `reference` is plain JAX. Compiled by XLA it is a peer, and evaluated in float64 it gives
    the right results. `sizes` are the keywords that are dimensions.
    """

    group: str
    name: str
    ours: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # Results that come from a cancellation are checked in units of the ULP at this magnitude.
    floor: float = 0.0
    # The function of mpmath's numbers, for float64 cases.
    exact: Callable[..., Any] | None = None
    # A unary op that a second call applies to the result. The counts of bytes leave it out.
    consumer: str = ""
    # Sums of many terms are checked in units of the ULP of each result's largest element.
    normwise: bool = False

    @property
    def id(self) -> str:
        named = {
            **self.sizes,
            **self.keywords,
            **({"then": self.consumer} if self.consumer else {}),
        }
        keywords = (f"{key}={short_name(str(value))}" for key, value in named.items())
        return f"{self.group}/{self.name}({','.join([*map(str, self.arguments), *keywords])})"

    @property
    def operands(self) -> list[Operand]:
        return [x for x in self.arguments if isinstance(x, Operand)]

    @property
    def abstract(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype)) for x in self.operands]

    @functools.cached_property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        with self.precision():
            return jax.tree.leaves(jax.eval_shape(self.bind(self.reference), *self.abstract))

    @property
    def bytes_written(self) -> int:
        return sum(y.size * y.dtype.itemsize for y in self.results)

    @property
    def bytes_moved(self) -> int:
        """Each operand read once, and each result written once."""
        return self.bytes_written + sum(x.size * x.dtype.itemsize for x in self.abstract)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(any(x.dtype.endswith("64") for x in self.operands))

    @property
    def call(self) -> Call:
        literals = tuple((i, x) for i, x in enumerate(self.arguments) if not isinstance(x, Operand))
        return Call(self.group, self.name, literals, {**self.sizes, **self.keywords}, self.consumer)

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as a function of the arrays alone."""
        return self.call.bind(function)

    @property
    def float64_reference(self) -> Callable[..., Any]:
        """The function that gives the right results from float64 operands."""
        return self.call.bind(
            self.reference, **{"dtype": "float64"} if "dtype" in self.keywords else {}
        )

    def draw(self) -> list[np.ndarray]:
        return [operand.draw(seed) for seed, operand in enumerate(self.operands)]

    def error(self, results: Any, arrays: list[Any]) -> float:
        return measuring.worst_error(results, self.float64_reference, *arrays, floor=self.floor)

    def check(self, results: Any, arrays: list[Any], *, on_xla: bool = False) -> float:
        """The error of our `results`. Raises `WrongResult` if it is over the contract's bound."""
        return self.accept(results, self.error(results, arrays), on_xla=on_xla)

    def accept(self, results: Any, error: float, *, on_xla: bool = False) -> float:
        """As `check`, for results whose error is known."""
        got, want = ([str(y.dtype) for y in ys] for ys in (jax.tree.leaves(results), self.results))
        if got != want:
            raise WrongResult(f"the results are {got}, and JAX's are {want}")
        bound = measuring.promised_ulp(self.results[0].dtype)
        if bound and on_xla and self.name in _LEFT_TO_XLA:
            bound = max(bound, 2)
        elif self.group == "quantized":
            bound = max(bound, 1)
        if error > bound:
            raise WrongResult(f"the error is {error:.3g} ULP, and the bound is {bound}")
        return error

    def reduced(self, limit: int) -> "Case":
        """The same broadcast and alignment on arrays of at most about `limit` elements."""
        shapes = [x.shape for x in (*self.operands, *self.results)]
        new = {n: n for shape in (*shapes, self.sizes.values()) for n in shape}
        while True:
            largest = max(shapes, key=lambda shape: math.prod(new[n] for n in shape))
            if math.prod(new[n] for n in largest) <= limit:
                break
            longest = max(largest, key=new.__getitem__)
            if new[longest] < 4:
                break
            # Halving keeps the remainder that decides whether vectors fit.
            unit = 32 if new[longest] >= 64 else 2
            new[longest] = new[longest] // (2 * unit) * unit + new[longest] % unit
        arguments = tuple(
            dataclasses.replace(x, shape=tuple(new[n] for n in x.shape))
            if isinstance(x, Operand)
            else x
            for x in self.arguments
        )
        sizes = {key: new[n] for key, n in self.sizes.items()}
        return dataclasses.replace(self, arguments=arguments, sizes=sizes)

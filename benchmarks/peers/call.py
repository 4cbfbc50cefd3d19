"""A case as the peers see it: plain data that can be sent to another process."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# The scales and zero points of the quantized cases' operands, and of each case's result.
QUANTIZED_OPERANDS = ((0.02, 3), (0.03, -5))
QUANTIZED_RESULTS = {"add": (0.04, 1), "multiply": (0.06, 1), "sigmoid": (0.008, 1)}
QUANTIZED_CONVERSION = (0.03, 1)
NORM_EPSILON = 1e-5
# Ends the name of a case whose last operand is a cotangent. It gives the gradients, then the value.
BOTH_PASSES = "_and_vjp"


@dataclasses.dataclass(frozen=True)
class Call:
    """An op, with the arguments that are not arrays: `literals` by position, and `keywords`.

    `consumer` names a unary op that a second call applies to the result.
    """

    group: str
    name: str
    literals: tuple[tuple[int, Any], ...]
    keywords: Mapping[str, Any]
    consumer: str = ""

    def bind(self, function: Callable[..., Any], **overrides: Any) -> Callable[..., Any]:
        """`function` as a function of the arrays alone."""
        keywords, literals = {**self.keywords, **overrides}, self.literals
        if not keywords and not literals:
            return function

        def bound(*arrays: Any) -> Any:
            arguments = list(arrays)
            for position, literal in literals:
                arguments.insert(position, literal)
            return function(*arguments, **keywords)

        return bound

    @property
    def stages(self) -> list["Call"]:
        """The separate calls, of which each after the first takes the previous result."""
        consumers = [Call("op", self.consumer, (), {})] if self.consumer else []
        return [dataclasses.replace(self, consumer=""), *consumers]

    @property
    def variant(self) -> str:
        """The op's name, which tells the two forms of gelu apart."""
        is_tanh = self.name == "gelu" and self.keywords.get("approximate", True)
        return "gelu_tanh" if is_tanh else self.name


@dataclasses.dataclass(frozen=True)
class Ready:
    """A case prepared in one library: `run` is timed, and `results` runs it for the check."""

    run: Callable[[], Any]
    results: Callable[[], list[np.ndarray]]


def chained(first: Callable[..., Any], *rest: Callable[..., Any]) -> Callable[..., Any]:
    """A function that passes the result of each stage to the next."""
    if not rest:
        return first
    following = chained(*rest)
    return lambda *arrays: following(first(*arrays))

"""Scalar programs: a function from N scalars to M scalars, with its derivatives."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jax_elemwise._jax import compat, transforms
from jax_elemwise.ir import dtypes
from jax_elemwise.ir.basic_block import BasicBlock, Dialect, Instruction, flatten, hot_path, replay


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr on scalars. Compared by identity: equal code may have unequal derivatives.

    `reference` is the same function as JAX itself writes it, on arrays of one shape. It stands in
    where another interpreter needs the primitives that it knows.
    """

    name: str
    jaxpr: core.ClosedJaxpr
    reference: Callable[..., Sequence[Array]] | None = None
    _derived: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name

    @property
    def inputs(self) -> list[Any]:
        return list(self.jaxpr.in_avals)

    @property
    def outputs(self) -> list[Any]:
        return list(self.jaxpr.out_avals)

    def __call__(self, *scalars: Any) -> list[Array]:
        """Inlines the program in another that is being traced."""
        return core.jaxpr_as_fun(self.jaxpr)(*scalars)

    def basic_block(self, dialect: Dialect | None = None) -> BasicBlock:
        return self._memo(dialect, lambda: flatten(self.jaxpr, dialect))

    def hot_path(self, dialect: Dialect) -> BasicBlock:
        return self._memo(("hot", dialect), lambda: hot_path(self.basic_block(dialect)))

    def flattened(self, dialect: Dialect) -> "Program":
        """Only its basic block, which is quicker to inline, without derivatives."""

        def bind(inst: Instruction, operands: Sequence[Any]) -> Any:
            return inst.primitive.bind(*operands, **dict(inst.params))

        def run(*scalars: Any) -> list[Any]:
            return replay(self.basic_block(dialect), scalars, bind, lambda x: x.value)

        def make() -> Program:
            with jax.enable_x64(True):
                return trace(self.name, run, [x.update(weak_type=False) for x in self.inputs])

        return self._memo(("flattened", dialect), make)

    def clamped(self, limit: int) -> "Program":
        """With its one integer result held between 0 and `limit`."""
        dtype = self.outputs[0].dtype
        low, high = dtype.type(0), dtype.type(min(limit, jnp.iinfo(dtype).max))

        def make() -> Program:
            with jax.enable_x64(True):
                return trace(self.name, lambda *xs: lax.clamp(low, self(*xs)[0], high), self.inputs)

        return self._memo(("clamped", limit), make)

    def _memo(self, key: Any, make: Callable[[], Any]) -> Any:
        # JAX's caches compare programs by identity, so a derived program must be made only once.
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def _derive(
        self, name: str, jaxpr: core.ClosedJaxpr, reference: Callable[..., Any]
    ) -> "Program":
        return Program(name, jaxpr, self.reference and functools.partial(reference, self.reference))

    def forwarded(self) -> list[int | None]:
        """For each output, the position of the input that it merely returns, if any."""
        code = self.basic_block()
        return [code.inputs.index(y) if y in code.inputs else None for y in code.outputs]

    def pruned(
        self, used_outputs: Sequence[bool], *, keep_inputs: bool = False
    ) -> tuple["Program", list[bool]]:
        """The program for some of the outputs, and which inputs it still takes."""

        def make() -> tuple[Program, list[bool]]:
            jaxpr, used_inputs = compat.prune_jaxpr(self.jaxpr, used_outputs, keep_inputs)
            if all(used_outputs) and all(used_inputs):
                return self, used_inputs

            def reference(whole: Callable[..., Any], *arrays: Array) -> list[Array]:
                shape = arrays[0].shape if arrays else ()
                unused = transforms.unflagged(used_inputs, self.inputs)
                fillers = (compat.convert(jnp.ones(shape), x.dtype, x.weak_type) for x in unused)
                results = whole(*transforms.interleave(used_inputs, arrays, fillers))
                return list(itertools.compress(results, used_outputs))

            return self._derive(self.name, jaxpr, reference), used_inputs

        return self._memo(("pruned", *used_outputs, keep_inputs), make)

    def tangent(self, perturbed: Sequence[bool]) -> tuple["Program", list[bool]]:
        """The map from inputs and the perturbed ones' tangents to the outputs' nonzero tangents.

        It recomputes what it needs from the inputs, so they are the only residuals.
        """

        def make() -> tuple[Program, list[bool]]:
            with _settings([*self.inputs, *self.outputs]):
                jaxpr, nonzero = transforms.tangent_jaxpr(self.jaxpr, perturbed)

            def reference(whole: Callable[..., Any], *arrays: Array) -> list[Array]:
                results = transforms.tangent_function(whole, perturbed)(*arrays)
                return list(itertools.compress(results, nonzero))

            return self._derive(transforms.tangent_name(self.name), jaxpr, reference), nonzero

        return self._memo(("tangent", *perturbed), make)

    def transposed(self, linear: Sequence[bool]) -> "Program":
        """The map from the other inputs and all cotangents to the linear inputs' cotangents."""
        varied = list(itertools.compress(self.inputs, linear))

        def reference(whole: Callable[..., Any], *arrays: Array) -> Sequence[Array]:
            full = jax.typeof(arrays[-1])
            avals = [full.update(dtype=x.dtype, weak_type=x.weak_type) for x in varied]
            return transforms.transposed_function(whole, linear, avals)(*arrays)

        def make() -> Program:
            with _settings([*self.inputs, *self.outputs]):
                jaxpr = transforms.transposed_jaxpr(self.jaxpr, linear)
            return self._derive(transforms.transposed_name(self.name), jaxpr, reference)

        return self._memo(("transposed", *linear), make)


def trace(
    name: str,
    function: Callable[..., Any],
    like: Sequence[Any],
    reference: Callable[..., Sequence[Array]] | None = None,
) -> Program:
    """Traces `function` on scalars with the dtypes and weak types of `like`."""
    with _settings(like):
        weak = (getattr(x, "weak_type", False) for x in like)
        scalars = [jax.ShapeDtypeStruct((), x.dtype, weak_type=w) for x, w in zip(like, weak)]
        return Program(name, jax.make_jaxpr(lambda *xs: function(*xs))(*scalars), reference)


@contextlib.contextmanager
def _settings(avals: Sequence[Any]) -> Iterator[None]:
    """Those under which a formula on these types is traced."""
    x64 = jax.config.jax_enable_x64 or dtypes.need_x64(avals)
    with compat.neutral_settings(), jax.enable_x64(x64):
        yield

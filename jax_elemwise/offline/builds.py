"""Compiles a whole JAX function for a named GPU."""

import dataclasses
import functools
import pathlib
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_elemwise._jax import compat
from jax_elemwise.offline import compiler, machine_code, mosaic_calls, toolchain
from jax_elemwise.pallas.target import CALL_TARGET

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) \(.*\{\n((?:.+\n)*?)\}", re.M)


@dataclasses.dataclass(frozen=True, repr=False)
class Build(machine_code.Counted):
    """A compiled function. Counts are static, over its distinct kernels, cold paths included."""

    compiled: jax.stages.Compiled
    target: str
    # The optimised, scheduled HLO.
    hlo: str
    # One module for each distinct Pallas kernel, in program order, and then XLA's modules.
    ptx: tuple[str, ...]

    @property
    def pallas_kernels(self) -> int:
        return self.hlo.count(f'custom_call_target="{CALL_TARGET}"')

    @property
    def xla_kernels(self) -> int:
        """Fusions and copies that are launched. Library calls, such as cuBLAS, are not counted."""
        fused = set(re.findall(r" fusion\(.*?calls=%?([\w.-]+)", self.hlo))
        launched = (body for name, body in _COMPUTATION.findall(self.hlo) if name not in fused)
        return sum(len(re.findall(r" (?:fusion|copy)\(", body)) for body in launched)

    @functools.cached_property
    def sass(self) -> tuple[str, ...]:
        """The machine code of each module in `ptx`."""
        return tuple(map(machine_code.assemble, self.ptx))

    @functools.cached_property
    def instructions(self) -> tuple[str, ...]:
        return tuple(
            name for listing in self.sass for name in machine_code.all_instructions(listing)
        )

    @functools.cached_property
    def hot(self) -> machine_code.Path:
        """What one thread of each kernel executes for ordinary inputs in a full block."""
        return machine_code.Path(
            tuple(name for listing in self.sass for name in machine_code.hot_path(listing))
        )

    def __repr__(self) -> str:
        return f"Build({self.target}: {self.pallas_kernels} Pallas, {self.xla_kernels} XLA kernels)"


def build(
    fn: Callable[..., Any],
    *args: Any,
    target: str = "h100",
    donate_argnums: int | Sequence[int] = (),
    compiler_options: Mapping[str, Any] | None = None,
) -> Build:
    """Compiles `jax.jit(fn)` in this process, for the GPU called `target`.

    `args` are pytrees of arrays or `jax.ShapeDtypeStruct`. A sharding over `devices(target, n)` is
    kept, and other arguments are replicated over its mesh.
    """
    capability = toolchain.capability(target)
    shardings = [_offline_sharding(leaf) for leaf in jax.tree.leaves(args)]
    meshes = [s.mesh for s in shardings if isinstance(s, jax.sharding.NamedSharding)]
    default: jax.sharding.Sharding
    if meshes:
        default = jax.sharding.NamedSharding(meshes[0], jax.sharding.PartitionSpec())
    else:
        default = jax.sharding.make_single_device_sharding(toolchain.devices(target)[0])

    def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        sharding = _offline_sharding(leaf) or default
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    # With no argument to place it, the computation would land on the default device.
    placement: dict[str, Any] = {} if shardings else {"out_shardings": default}
    jitted = jax.jit(fn, donate_argnums=donate_argnums, keep_unused=True, **placement)
    with tempfile.TemporaryDirectory() as folder, compat.mosaic_architecture(capability):
        lowered = jitted.lower(*jax.tree.map(abstract, args))
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": ".*"}
        with mosaic_calls.hidden(lowered.compiler_ir()):
            compiled = lowered.compile(
                {**dump, **mosaic_calls.COMPILER_OPTIONS, **(compiler_options or {})}
            )
        dumps = [path.read_text() for path in sorted(pathlib.Path(folder).glob("*.ptx"))]
    hlo = mosaic_calls.revealed(compiled.as_text() or "")
    ours = [compiler.mosaic_ptx(config, target) for config in mosaic_calls.configs_in_hlo(hlo)]
    ptx = dict.fromkeys(module for module in (*ours, *dumps) if ".entry" in module)
    return Build(compiled, target, hlo, tuple(ptx))


def _offline_sharding(leaf: Any) -> jax.sharding.Sharding | None:
    """An array's sharding is over devices that exist, so it says nothing about the target."""
    return leaf.sharding if isinstance(leaf, jax.ShapeDtypeStruct) else None

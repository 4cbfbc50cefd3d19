"""How a computation is spread over devices, and how a kernel then runs on each."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

Split = Literal["none", "explicit", "automatic"]


def split_of(ctx: mlir.LoweringRuleContext) -> Split:
    """How the arrays that a lowering rule sees are sharded.

    "none" is one device, or one device's share inside `shard_map`. With "explicit" the arrays'
    types give the sharding, and with "automatic" XLA chooses it later.
    """
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        axes = {name for name, size in context.mesh.shape.items() if size > 1}
        if axes <= set(context.manual_axes):
            return "none"
    elif getattr(context, "num_devices", 1) == 1:
        return "none"
    mesh = ctx.avals_out[0].sharding.mesh
    automatic = mesh.empty or any(mesh.shape[name] > 1 for name in mesh.auto_axes)
    return "automatic" if automatic else "explicit"


def without_mesh(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """The context with plain types, for operands that are already one device's own."""

    def plain(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(x.shape, x.dtype) for x in avals]

    return ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))


def broadcast_specs(operands: Sequence[Any], result: Any) -> list[PartitionSpec]:
    """Each operand is divided as the result is, except along the axes that it broadcasts over."""
    return [
        PartitionSpec(
            *(
                None if n == 1 else part
                for n, part in zip(x.shape, result.sharding.spec.partitions, strict=False)
            )
        )
        for x in operands
    ]


def shards(
    mesh: Any, avals: Sequence[Any], specs: Sequence[PartitionSpec] | None = None
) -> list[Any]:
    """The shape and dtype of one device's share of each array, by default under its own spec."""
    return [
        jax.core.ShapedArray(NamedSharding(mesh, spec).shard_shape(x.shape), x.dtype)
        for x, spec in zip(avals, specs or [x.sharding.spec for x in avals], strict=True)
    ]


def on_each_shard(
    function: Callable[..., list[Array]], specs: Sequence[PartitionSpec], results: Sequence[Any]
) -> Callable[..., list[Array]]:
    """`function` under `shard_map`. A replicated operand is sliced locally where `specs` ask."""
    mesh = results[0].sharding.mesh
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=[y.sharding.spec for y in results],
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )

    def call(*arrays: Array) -> list[Array]:
        layouts = [NamedSharding(mesh, spec) for spec in specs]
        return mapped(*map(jax.sharding.reshard, arrays, layouts))

    return call

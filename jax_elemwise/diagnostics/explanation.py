"""`explain`: compiles a function without running it, and reports what it became."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding

from jax_elemwise._jax import compat, passes
from jax_elemwise.core import backends, lowering, targets
from jax_elemwise.diagnostics import report
from jax_elemwise.ops.define import Ufunc, op

# Routes are recorded while lowering. A new value of this keeps JAX from using a cached lowering.
_attempt = jax.make_user_context(0)
_attempts = itertools.count(1)


def explain(
    function: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any
) -> report.Explanation:
    """Which kernels `function(*args, **kwargs)` compiles to, and why anything stays with XLA.

    Nothing runs and nothing is donated. An op, or a function from `fuse` or `jax.jit`, is explained
    as a direct call; any other function as under `jax.jit`.

    Args:
      function: What to explain, under the current backend.
      *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array.
      target: A GPU, which need not be present: `"A100"`, `"L4"`, `"RTX 4090"`, `"H100"`, `"H200"`
        or `"B200"`, in any letter case. By default, this machine.
      **kwargs: Its keyword arguments.

    Returns:
      A report to print, with the attributes `share`, `pallas_kernels`, `cpu_kernels`,
      `xla_kernels` and `entries`. Each entry has a `name`, `status`, `reason`, `nbytes`, `count`
      and `plan`.

    Examples:
      >>> x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
      >>> je.explain(je.fuse(lambda x: x * je.sigmoid(x)), x, target="h100").pallas_kernels
      1
    """
    # Imported late: these load protobuf and the CUDA compiler's bindings.
    from jax_elemwise.diagnostics import launches
    from jax_elemwise.offline import mosaic_calls, toolchain
    from jax_elemwise.plugin.passes import swap

    if not callable(function):
        raise TypeError(f"explain needs a function, got {type(function).__name__}")
    target = None if target is None else toolchain.canonical(target)
    on_gpu = target is not None or jax.default_backend() == "gpu"
    with contextlib.ExitStack() as stack:
        stack.enter_context(_attempt(next(_attempts)))
        if target is not None:
            stack.enter_context(compat.mosaic_architecture(toolchain.capability(target)))
            args, kwargs = stack.enter_context(_placed((args, kwargs), target))
            if backends.current() == "simulate":
                stack.enter_context(backends.backend("pallas"))
        routes = stack.enter_context(lowering.recording())
        decisions = stack.enter_context(swap.recording())
        unavailable = passes.unavailable_reason("cuda" if on_gpu else "cpu")
        if not on_gpu and isinstance(host := targets.host(), str):
            unavailable = host
        lowered = _lowered(function, args, kwargs)
        if target is not None:
            stack.enter_context(mosaic_calls.hidden(lowered.compiler_ir()))
        compiled = lowered.compile(dict(mosaic_calls.COMPILER_OPTIONS) if target else None)
    found = launches.Launches(compiled)
    notes = []
    if unavailable:
        notes.append(f"XLA's fusions are all kept, because the pass cannot run: {unavailable}.")
    if not on_gpu:
        notes.append('To see what a GPU would run, pass target="h100".')
    return report.Explanation(
        getattr(function, "__name__", type(function).__name__),
        target or jax.devices()[0].device_kind,
        found.pallas_kernels,
        found.cpu_kernels,
        found.xla_kernels,
        report.grouped(found.entries(routes, decisions)),
        tuple(notes),
    )


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _lowered(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> jax.stages.Lowered:
    if isinstance(function, Ufunc):
        function = op()(function.__wrapped__)  # type: ignore[attr-defined]
    if isinstance(function, jax.stages.Wrapped):
        return function.lower(*args, **kwargs)
    # Whatever is not an array is fixed, so that it may be a size, a flag or a name.
    leaves, structure = jax.tree.flatten((args, kwargs))

    def explained(*arrays: Any) -> Any:
        given = iter(arrays)
        mixed = [next(given) if _is_array(x) else x for x in leaves]
        args, kwargs = jax.tree.unflatten(structure, mixed)
        return function(*args, **kwargs)

    if inspect.isfunction(function) and str(function.__module__).startswith("jax_elemwise."):
        # An op that checks its arguments before it enters a `jit` of its own.
        explained = lowering.entry_point(explained)
    return jax.jit(explained).lower(*filter(_is_array, leaves))


@contextlib.contextmanager
def _placed(arguments: Any, target: str) -> Iterator[Any]:
    """The arguments' types on absent GPUs, one for each device of their mesh if they have one."""
    from jax_elemwise.offline import devices

    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(arguments))
    own = next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)
    gpus = devices(target, own.size if own else 1)
    mesh = own and Mesh(np.reshape(gpus, own.axis_sizes), own.axis_names, own.axis_types)

    def place(x: Any) -> Any:
        if not _is_array(x):
            return x
        layout = getattr(x, "sharding", None)
        parts = layout.spec if isinstance(layout, NamedSharding) else jax.P()
        sharding = NamedSharding(mesh, parts) if mesh else make_single_device_sharding(gpus[0])
        aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
        return jax.ShapeDtypeStruct(
            x.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    placed = jax.tree.map(place, arguments)
    # A function without array arguments goes to the default device.
    anywhere = not any(map(_is_array, jax.tree.leaves(placed)))
    with (
        jax.set_mesh(mesh) if mesh else contextlib.nullcontext(),
        jax.default_device(gpus[0]) if anywhere else contextlib.nullcontext(),
    ):
        yield placed

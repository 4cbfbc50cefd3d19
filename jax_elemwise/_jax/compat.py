"""The only module that knows which JAX is installed, or reaches into its private API."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config as _config
from jax._src import core as _core
from jax._src import dtypes as _dtypes
from jax._src import mesh as _mesh
from jax._src import util as _util
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import batching as _batching
from jax._src.lax import lax as _lax
from jax.extend import core
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

JAX_VERSION: tuple[int, ...] = jax.__version_info__[:3]

# Mosaic's prologue needs Hopper before JAX 0.11, and aborts the compiler on anything older.
OLDEST_CAPABILITY = (8, 0) if JAX_VERSION >= (0, 11) else (9, 0)

jvp_jaxpr = _ad.jvp_jaxpr
batch_jaxpr = _batching.batch_jaxpr2
is_eager = _core.trace_state_clean
# Caches by a function's first argument for as long as that lives, and by JAX's settings.
weak_cache: Any = _util.weakref_lru_cache

# Before JAX 0.11 the CUDA plugin accepts no HLO passes written in Python.
HAS_GPU_PASSES = JAX_VERSION >= (0, 11)

DceRule = Callable[[list[bool], core.JaxprEqn], tuple[list[bool], core.JaxprEqn | None]]


def register_dce_rule(primitive: core.Primitive, rule: DceRule) -> None:
    """JAX 0.12 passes the liveness of references between the two arguments; we take none."""
    pe.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def prune_jaxpr(
    closed: core.ClosedJaxpr, used_outputs: Sequence[bool], keep_inputs: bool = False
) -> tuple[core.ClosedJaxpr, list[bool]]:
    """Drops what the used outputs do not need, and says which inputs remain."""
    jaxpr, used_consts, used_inputs = pe.dce_jaxpr_consts(
        closed.jaxpr, list(used_outputs), instantiate=keep_inputs
    )
    consts = [c for c, used in zip(closed.consts, used_consts, strict=True) if used]
    return core.ClosedJaxpr(jaxpr, consts), list(used_inputs)


def evaluate(closed: core.ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
    """Binds each equation. `jaxpr_as_fun` would turn `debug_nans` off meanwhile."""
    return _core.eval_jaxpr(closed.jaxpr, closed.consts, *operands)


def convert(x: Any, dtype: Any, weak_type: bool = False) -> jax.Array:
    """`lax.convert_element_type` that can also yield a weakly typed result."""
    return _lax._convert_element_type(x, np.dtype(dtype), weak_type=weak_type)


def user_dtype(dtype: Any, name: str) -> np.dtype:
    """A dtype argument as `jnp` reads it, with its errors and its warning about 64-bit types."""
    return _dtypes.check_and_canonicalize_user_dtype(dtype, name)


def as_primitive(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Marks what an eager rule compiles, so that `debug_nans` reports it and looks no deeper."""
    marked: Any = function
    marked._apply_primitive, marked.__name__, marked.__qualname__ = True, name, name
    return function


def match_varying(*arrays: Any) -> Sequence[Any]:
    """Casts operands inside `shard_map` to the same varying axes, as `lax` functions do."""
    return _core.auto_insert_reshard(*arrays)


def varying_axes(aval: Any) -> frozenset[Any]:
    return aval.mat.varying


def broadcast_aval(name: str, avals: Sequence[Any]) -> Any:
    """The shape, sharding and varying axes that `lax` gives a broadcast of equal-rank operands."""
    shape = _lax.broadcasting_shape_rule(name, *avals)
    sharding = _lax.broadcasting_sharding_rule(name, *avals)
    if reduced := _lax.nary_ur_rule(name, *avals)[1]:
        sharding = sharding.update(spec=sharding.spec.update(reduced=reduced))
    _core.standard_vma_rule(name, *avals)
    widest = max(avals, key=lambda aval: aval.ndim)
    return widest.update(shape=shape, sharding=sharding)


@contextlib.contextmanager
def single_device() -> Iterator[None]:
    """Traces as if there were no mesh, so that types carry no sharding or varying axes."""
    owner: Any = _mesh if JAX_VERSION >= (0, 11) else _config
    slot = owner.abstract_mesh_context_manager
    previous = slot.swap_local(_mesh.empty_abstract_mesh)
    try:
        with _config._check_vma(False):
            yield
    finally:
        slot.set_local(previous)


@contextlib.contextmanager
def neutral_settings() -> Iterator[None]:
    """Shields formulas from settings that are meant for the user's own code."""
    with single_device(), jax.numpy_dtype_promotion("standard"), jax.disable_jit(False):
        yield


def lowering_platforms(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    return tuple(ctx.platforms or ctx.module_context.platforms)


def target_capabilities(ctx: mlir.LoweringRuleContext) -> list[tuple[int, int]]:
    """The compute capabilities of the GPUs that a program is lowered for, if they are known."""
    client = ctx.module_context.backend
    # `jax.export` names no client, and is taken to mean the GPUs of this process.
    devices = client.devices() if client else jax.devices()
    names = {getattr(device, "compute_capability", None) for device in devices}
    return [(int(major), int(minor)) for major, minor in (n.split(".") for n in names if n)]


_architecture = threading.local()
_patch_lock = threading.Lock()


def forced_architecture() -> tuple[int, int] | None:
    """The compute capability named by the enclosing `mosaic_architecture`, if any."""
    return getattr(_architecture, "capability", None)


@contextlib.contextmanager
def mosaic_architecture(capability: tuple[int, int]) -> Iterator[None]:
    """Makes this thread lower kernels for a GPU generation, whatever the default device is."""
    from jax.experimental.mosaic.gpu import core as mosaic_core
    from jax.experimental.mosaic.gpu import utils as mosaic_utils

    # Mosaic has no parameter for this: it asks the default device, and assumes Hopper without one.
    owner: Any = mosaic_utils if hasattr(mosaic_utils, "_infer_arch") else mosaic_core
    with _patch_lock:
        if not hasattr(owner._infer_arch, "follows_override"):
            ask_device = owner._infer_arch
            owner._infer_arch = lambda: forced_architecture() or ask_device()
            owner._infer_arch.follows_override = True
    previous, _architecture.capability = forced_architecture(), capability
    try:
        yield
    finally:
        _architecture.capability = previous


def reference_type(*, written: bool) -> Any:
    """The type of a buffer given to `inline_mgpu`. From JAX 0.12 it declares its writes."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    ref_type: Any = plgpu.RefType
    return ref_type(write=written) if hasattr(ref_type, "write") else ref_type()


def register_checkify_rule(primitive: core.Primitive, equivalent: Callable[..., Any]) -> None:
    """Makes `checkify` report the errors of `equivalent(*operands, **params)` for a primitive."""
    from jax._src import checkify

    def rule(*args: Any, **params: Any) -> Any:
        # From JAX 0.11 a context comes first.
        start = next(i for i, x in enumerate(args) if isinstance(x, checkify.Error))
        error, enabled, *operands = args[start:]
        closed = jax.make_jaxpr(lambda *xs: equivalent(*xs, **params))(*operands)
        check: Any = checkify.checkify_jaxpr
        error, _ = check(*args[:start], closed, enabled, error, *operands)
        return error, primitive.bind(*operands, **params)

    checkify.error_checks[primitive] = rule


def _inline_in_mosaic_gpu(module: Any, primitive: core.Primitive, function: Any) -> None:
    for rules in module.mosaic_lowering_rules.values():
        rules[primitive] = module._lower_fun(function)


def _inline_in_mosaic_tpu(module: Any, primitive: core.Primitive, function: Any) -> None:
    register = module.register_lowering_rule(primitive, kernel_types=[*module.tpu_core.CoreType])
    register(module.lower_fun(function))


def _inline_in_triton(module: Any, primitive: core.Primitive, function: Any) -> None:
    module.register_lowering(primitive)(module.lower_fun(function, multiple_results=True))


# Pallas's lowerings by module name, each with the way to make it inline a function for a primitive.
PALLAS_LOWERINGS: dict[str, Callable[[Any, core.Primitive, Any], None]] = {
    "jax._src.pallas.mosaic_gpu.lowering": _inline_in_mosaic_gpu,
    "jax._src.pallas.mosaic.lowering": _inline_in_mosaic_tpu,
    "jax._src.pallas.triton.lowering": _inline_in_triton,
}


def lowering_client(ctx: mlir.LoweringRuleContext) -> Any:
    """The client that will compile the program, or `None` if it is exported for another."""
    module = ctx.module_context
    return None if module.lowering_parameters.for_export else module.backend


def parse_hlo_module(serialized: bytes) -> Any:
    """Raises if XLA cannot rebuild the module and its schedule."""
    from jaxlib import _hlo  # type: ignore[attr-defined]

    return _hlo.HloModule.from_serialized_hlo_module_proto(serialized)


def intercept_compiles(around: Callable[[Any], Any], salt: Callable[[], str | None]) -> None:
    """Runs every compile in the context `around(client)`, and adds `salt()` to its cache key.

    With a salt of `None`, the persistent cache is neither read nor written.
    """
    from jax._src import cache_key, compiler

    compile_, earlier_salt = compiler.compile_or_get_cached, cache_key.custom_hook
    key_of = compiler._get_cache_key

    def intercepted(backend: Any, *args: Any, **kwargs: Any) -> Any:
        with around(backend):
            return compile_(backend, *args, **kwargs)

    compiler.compile_or_get_cached = intercepted
    cache_key.custom_hook = lambda: earlier_salt() + (salt() or "")
    compiler._get_cache_key = lambda *args, **kwargs: (
        None if salt() is None else key_of(*args, **kwargs)
    )


# `install` replaces the functions in `jax.nn` with ours, which are defined in terms of JAX's.
stock_nn = types.SimpleNamespace(**vars(jax.nn))

# From JAX 0.11, `inline=True` lowers a function apart from its caller and inlines it afterwards.
INLINE_WHEN_TRACED: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def mosaic_kernel(
    body: Callable[..., None], *, in_place: bool, out_type: Sequence[Any], **options: Any
) -> Any:
    """`plgpu.kernel`. On JAX 0.10 its batching wrapper rejects a body that holds references."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if JAX_VERSION >= (0, 11) or not in_place:
        return plgpu.kernel(body, out_type=out_type, **options)
    own = {name: options.pop(name) for name in ("compiler_params", "scratch_types")}
    return pl.kernel(body, out_type=tuple(out_type), mesh=plgpu.Mesh(**options), **own)


def is_later_release(version: str) -> bool:
    """Whether JAX `version` is newer than this one, whose compiler may not know its kernels."""
    numbers = version.split(".")[:3]
    return tuple(int(n) for n in numbers if n.isdigit()) > JAX_VERSION

"""The only module that knows which JAX is installed, or reaches into its private API.

Every private name is found through `_private`, and is used only where there is no public way. One
that a later JAX has dropped costs the feature that needs it, and nothing else.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import re
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

T = TypeVar("T")

JAX_VERSION: tuple[int, ...] = jax.__version_info__[:3]
NEWEST_TESTED = (0, 12)

# Mosaic's prologue needs Hopper before JAX 0.11, and aborts the compiler on anything older.
OLDEST_CAPABILITY = (8, 0) if JAX_VERSION >= (0, 11) else (9, 0)

# Before JAX 0.11 the CUDA plugin accepts no HLO passes written in Python.
HAS_GPU_PASSES = JAX_VERSION >= (0, 11)

_log = logging.getLogger(__name__)


@functools.cache
def _private(module: str, *names: str, loss: str) -> Any:
    """The module if it has all the names. Otherwise `None`, and the `loss` is logged once."""
    try:
        found = importlib.import_module(module)
        for name in names:
            getattr(found, name)
    except (ImportError, AttributeError) as error:
        _log.warning("With JAX %s, %s (%s).", jax.__version__, loss, error)
        return None
    return found


def pass_unsupported_reason(platform: str) -> str | None:
    """Why this JAX must not run the pass. It edits scheduled HLO, where errors corrupt data."""
    if JAX_VERSION[:2] > NEWEST_TESTED:
        tested, found = (".".join(map(str, v)) for v in (NEWEST_TESTED, JAX_VERSION))
        return f"it is tested up to JAX {tested}, and this is {found}"
    if platform == "cuda" and not HAS_GPU_PASSES:
        return "it needs JAX 0.11 or later"
    return None if _hlo() else "this JAX cannot check an edited module"


def _hlo() -> Any:
    return _private("jaxlib._hlo", "HloModule", loss="the pass is off")


with jax.core.eval_context():
    _EVALUATION = core.find_top_trace(())


def is_eager() -> bool:
    """Whether no transformation is under way."""
    return core.find_top_trace(()) is _EVALUATION


def weak_cache(function: Callable[..., Any]) -> Any:
    """Caches by a function's first argument for as long as that lives, and by JAX's settings."""
    util = _private("jax._src.util", "weakref_lru_cache", loss="eager calls are slower")
    return util.weakref_lru_cache(function) if util else function


# `fusion/updates.py` describes the fault.
MISCOMPILES_UPDATES = JAX_VERSION < (0, 12, 2)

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


def known_jaxpr(
    closed: core.ClosedJaxpr, unknown: Sequence[bool]
) -> tuple[core.ClosedJaxpr, list[bool]]:
    """The jaxpr from the other inputs to the outputs that need no more, and which are left out."""
    loss = "a JVP rule cannot get its value and its tangent from one fused function"
    module = _private("jax._src.interpreters.partial_eval", "partial_eval_jaxpr_nounits", loss=loss)
    if not module:
        return closed, [True] * len(closed.out_avals)
    known, _, left, residuals = module.partial_eval_jaxpr_nounits(closed, unknown, False)
    wanted = [True] * left.count(False) + [False] * len(residuals)
    return prune_jaxpr(known, wanted, keep_inputs=True)[0], list(left)


def evaluate(closed: core.ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
    """Binds each equation. `jaxpr_as_fun` would turn `debug_nans` off meanwhile."""
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *operands)


def convert(x: Any, dtype: Any, weak_type: bool = False) -> jax.Array:
    """`lax.convert_element_type` that can also yield a weakly typed result."""
    if not isinstance(x, jax.Array):
        x = lax.convert_element_type(x, np.dtype(dtype))
    if x.dtype == dtype and x.weak_type == weak_type:
        return x
    if jax.dtypes.issubdtype(x.dtype, np.complexfloating) and not weak_type:
        return lax.convert_element_type(x, np.dtype(dtype))  # which warns if it drops a part
    return primitives.convert_element_type_p.bind(
        x, new_dtype=np.dtype(dtype), weak_type=bool(weak_type), sharding=None
    )


def user_dtype(dtype: Any, name: str) -> np.dtype:
    """A dtype argument as `jnp` reads it, with its errors and its warning about 64-bit types."""
    loss = "a 64-bit dtype argument is narrowed without a warning"
    if dtypes := _private("jax._src.dtypes", "check_and_canonicalize_user_dtype", loss=loss):
        return dtypes.check_and_canonicalize_user_dtype(dtype, name)
    return jax.dtypes.canonicalize_dtype(dtype)


def as_primitive(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Marks what an eager rule compiles, so that `debug_nans` reports it and looks no deeper."""
    marked: Any = function
    marked._apply_primitive, marked.__name__, marked.__qualname__ = True, name, name
    return function


def match_varying(*arrays: Any) -> Sequence[Any]:
    """Casts operands inside `shard_map` to the same varying axes, as `lax` functions do."""
    loss = "ops do not mix reduced operands with others"
    if internals := _private("jax._src.core", "auto_insert_reshard", loss=loss):
        return internals.auto_insert_reshard(*arrays)
    own = [varying_axes(jax.typeof(x)) for x in arrays]
    missing = [tuple(frozenset().union(*own) - axes) for axes in own]
    return [lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing)]


def varying_axes(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def reduction_marks(aval: Any) -> set[str]:
    """Which of "reduced" and "unreduced" a type has, with "manual " before those of `shard_map`.

    An unreduced array is a term of a sum across devices. A reduced one has such a cotangent.
    """
    holders = {"": aval.sharding.spec, "manual ": aval.manual_axis_type}
    marks = ("reduced", "unreduced")
    return {kind + mark for kind, x in holders.items() for mark in marks if getattr(x, mark)}


def broadcast_aval(name: str, avals: Sequence[Any]) -> Any:
    """The shape, sharding and varying axes that `lax` gives a broadcast of equal-rank operands.

    They are those of `atan2`, which has no rule of its own for any of them.
    """
    floats = [aval.update(dtype=np.dtype(np.float32), weak_type=False) for aval in avals]
    try:
        return functools.reduce(
            lambda a, b: primitives.atan2_p.abstract_eval(a, b)[0], floats, floats[0]
        )
    except Exception as error:
        error.args = (str(error).replace("atan2", name),)
        raise


@contextlib.contextmanager
def single_device() -> Iterator[None]:
    """Traces as if there were no mesh, so that types carry no sharding or varying axes."""
    config = _private("jax._src.config", "_check_vma", loss="shard_map gets no GPU kernels")
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        config._check_vma(False) if config else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def neutral_settings() -> Iterator[None]:
    """Shields formulas from settings that are meant for the user's own code."""
    with (
        single_device(),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        _classic_custom_jvp(),
    ):
        yield


def _classic_custom_jvp() -> contextlib.AbstractContextManager[Any]:
    """Under `jax_custom_jvp3` a formula with a rule would be one opaque operation."""
    if not getattr(jax.config, "jax_custom_jvp3", False):
        return contextlib.nullcontext()
    config = _private("jax._src.config", "custom_jvp3", loss="jax_custom_jvp3 must be off")
    return config.custom_jvp3(False) if config else contextlib.nullcontext()


def outside_any_trace(function: Callable[[], T]) -> T:
    """`function()` on a new thread, which has none of the caller's trace, mesh or settings."""
    with futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def lowering_platforms(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    return tuple(ctx.platforms or ctx.module_context.platforms)


def parse_capability(text: str) -> tuple[int, int] | None:
    """(8, 9) for "8.9". `None` for what is no NVIDIA GPU's, such as AMD's "gfx942"."""
    found = re.fullmatch(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else None


def capability_of(device: Any) -> tuple[int, int] | None:
    return parse_capability(getattr(device, "compute_capability", ""))


def target_capabilities(ctx: mlir.LoweringRuleContext) -> list[tuple[int, int]]:
    """The compute capabilities of the GPUs that a program is lowered for, if they are known."""
    client = ctx.module_context.backend
    # `jax.export` names no client, and is taken to mean the GPUs of this process.
    devices = client.devices() if client else jax.devices()
    return list(filter(None, map(capability_of, devices)))


def cuda_plugin_version() -> int | None:
    """The major version of CUDA for which JAX's plugin is installed, if it is."""
    return next((n for n in (13, 12) if importlib.util.find_spec(f"jax_cuda{n}_plugin")), None)


_architecture = threading.local()
_patch_lock = threading.Lock()


def forced_architecture() -> tuple[int, int] | None:
    """The compute capability named by the enclosing `mosaic_architecture`, if any."""
    return getattr(_architecture, "capability", None)


@contextlib.contextmanager
def mosaic_architecture(capability: tuple[int, int]) -> Iterator[None]:
    """Makes this thread lower kernels for a GPU generation, whatever the default device is."""
    # Mosaic has no parameter for this: it asks the default device, and assumes Hopper without one.
    home = "utils" if JAX_VERSION >= (0, 11) else "core"
    loss = "GPU kernels are lowered for the default device, whatever the target"
    owner = _private(f"jax.experimental.mosaic.gpu.{home}", "_infer_arch", loss=loss)
    with _patch_lock:
        if owner and not hasattr(owner._infer_arch, "follows_override"):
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
    names = ("Error", "checkify_jaxpr", "error_checks")
    if not (checkify := _private("jax._src.checkify", *names, loss="checkify skips our ops")):
        return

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
    return _hlo().HloModule.from_serialized_hlo_module_proto(serialized)


def intercept_compiles(around: Callable[[Any], Any], salt: Callable[[], str | None]) -> None:
    """Runs every compile in the context `around(client)`, and adds `salt()` to its cache key.

    With a salt of `None`, the persistent cache is neither read nor written. JAX has no public hook
    that sees the client, or that changes the key. If it lacks either private one, neither is used:
    an edited program must never be cached under the key of a plain one.
    """
    loss = "install leaves XLA's own fusions as they are"
    compiler = _private("jax._src.compiler", "compile_or_get_cached", "_get_cache_key", loss=loss)
    if not compiler or not (cache_key := _private("jax._src.cache_key", "custom_hook", loss=loss)):
        return
    compile_, earlier_salt = compiler.compile_or_get_cached, cache_key.custom_hook
    key_of = compiler._get_cache_key

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        clients = (x for x in (*args, *kwargs.values()) if hasattr(type(x), "platform_version"))
        client = next(clients, None)
        with contextlib.nullcontext() if client is None else around(client):
            return compile_(*args, **kwargs)

    compiler.compile_or_get_cached = intercepted
    cache_key.custom_hook = lambda *args, **kwargs: earlier_salt(*args, **kwargs) + (salt() or "")
    compiler._get_cache_key = lambda *args, **kwargs: (
        None if salt() is None else key_of(*args, **kwargs)
    )


def intercept_imports(adjust: Callable[[jax.Array, bool], jax.Array]) -> contextlib.ExitStack:
    """Passes each array that JAX takes over from another library through `adjust(x, may_copy)`.

    `from_dlpack` and `asarray` have no public hook, and callers may have copied their names.
    Closing the result ends it.
    """
    undo = contextlib.ExitStack()

    def intercept(name: str) -> None:
        if jaxlib := _private("jaxlib._jax", name, loss="imported arrays are not realigned"):
            original = getattr(jaxlib, name)

            def imported(*args: Any, **kwargs: Any) -> Any:
                copy = args[3] if len(args) > 3 else kwargs.get("copy")
                return adjust(original(*args, **kwargs), copy is not False)

            setattr(jaxlib, name, imported)
            undo.callback(setattr, jaxlib, name, original)

    intercept("dlpack_managed_tensor_to_buffer")
    intercept("cuda_array_interface_to_buffer")
    return undo


# `install` replaces the functions in `jax.nn` with ours, which are defined in terms of JAX's.
original_nn = types.SimpleNamespace(**vars(jax.nn))


@functools.cache
def original_special() -> types.SimpleNamespace:
    """The same for `jax.scipy.special`, which is slow to import and so waits for the first call."""
    return types.SimpleNamespace(**vars(importlib.import_module("jax.scipy.special")))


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

"""`prepare`: make an operator once, specialise it to shapes, and run it without tracing."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
from jax import export
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh

from jax_elemwise._jax import compat, passes
from jax_elemwise.core import backends, lowering, targets
from jax_elemwise.fusion import api, fusibility
from jax_elemwise.ir import tags
from jax_elemwise.ir.errors import UnsupportedError
from jax_elemwise.pallas.target import CALL_PREFIX
from jax_elemwise.prepared import descriptions, recordings
from jax_elemwise.prepared.descriptions import Description
from jax_elemwise.prepared.recordings import Recording

# By default XLA makes a CUDA graph only of five launches or more.
GPU_OPTIONS: dict[str, Any] = {"xla_gpu_graph_min_graph_size": 1}
_RECORD_AGAIN = "A recording holds one specialization, so record another."


@dataclasses.dataclass(frozen=True)
class _Specialization:
    """`recording` is the program that `compiled` runs, or else the reason why it has none."""

    compiled: jax.stages.Compiled
    operands: tuple[Any, ...]
    results: Any
    recording: Recording | UnsupportedError
    platform: str
    simulated: bool = False


class Prepared:
    """An operator made by `prepare` or `load_recording`. Call it to run it."""

    def __init__(self, function: Callable[..., Any], donate_argnums: tuple[int, ...]) -> None:
        self.__name__ = api.name_of(function)
        self._function = function
        self._fused = api.fuse(_renewed(function))
        self._donated = donate_argnums
        self._traced: jax.stages.Traced | None = None
        self._state: _Specialization | None = None
        self._is_replay = False

    def specialize(self, *args: Any) -> Self:
        """Compiles for arguments like these, in place of any earlier ones, and returns `self`.

        `args` are pytrees of arrays or `jax.ShapeDtypeStruct`. Their placement chooses the device,
        and the backend is the current one. A failure leaves the operator as it was.
        """
        abstract = jax.tree.map(self._abstract, args)
        if self._is_replay:
            self._check(args)
            return self
        if outside := [i for i in self._donated if not -len(args) <= i < len(args)]:
            raise ValueError(
                f"{self.__name__}: donate_argnums has {outside[0]}, and there are only"
                f" {len(args)} arguments"
            )
        with jax.disable_jit(False):
            donated = tuple(int(i) % len(args) for i in self._donated)
            jitted, traced = _traced(_renewed(self._function), abstract, donated)
            self._state = _specialized(jitted, traced, abstract, donated)
        self._traced, self._fused = traced, api.fuse(_renewed(self._function))
        # JAX's traces of this object are of the old function.
        jax.jit(self).clear_cache()  # type: ignore[attr-defined]
        return self

    def __call__(self, *args: Any) -> Any:
        """Runs the compiled program. On traced arrays it becomes part of the traced function."""
        leaves = jax.tree.leaves(args)
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            if self._is_replay:
                self._check(args)
            if self._traced and _fits(self._traced, args):
                results = compat.evaluate(self._traced.jaxpr, leaves)
                return jax.tree.unflatten(jax.tree.structure(self._traced.out_info), results)
            with contextlib.suppress(fusibility.NotFusibleError):
                return self._fused(*args)
            return self._function(*args)
        compiled = self._specialization().compiled
        try:
            with jax.disable_jit(False):
                return compiled(*args)
        except (TypeError, ValueError):
            self._check(args)
            raise

    @property
    def operands(self) -> tuple[Any, ...]:
        """The arguments, with the `shape`, `dtype` and `layout` of each array in its place."""
        return self._specialization().operands

    @property
    def results(self) -> Any:
        """The results, described as the operands are. A layout of `any` has been settled."""
        return self._specialization().results

    @property
    def implementation(self) -> str:
        """What runs, and where.

        For example `pallas:cuda`, `cpu+xla:cpu` or `simulate:cpu`.
        """
        state = self._specialization()
        hlo = state.compiled.as_text() or ""
        if state.simulated and "callback" in hlo:
            return f"simulate:{state.platform}"
        called = re.findall(r'custom_call_target="([^"]*)"', hlo)
        ours = [targets.is_kernel_call(target) for target in called]
        mixed = not all(ours) or re.search(r" (fusion|copy)\(", hlo)
        kernels = ("cpu" if state.platform == "cpu" else "pallas") + "+xla" * bool(mixed)
        return f"{kernels if any(ours) else 'xla'}:{state.platform}"

    def save(self, path: recordings.Path) -> None:
        """Writes the specialised operator to a file for `load_recording`, atomically."""
        recording = self._specialization().recording
        if isinstance(recording, UnsupportedError):
            raise ValueError(f"{self.__name__} cannot be recorded: {recording}") from recording
        recordings.write(path, recording)

    def __repr__(self) -> str:
        given = _listed(self._state.operands) if self._state else "not specialized"
        return f"Prepared({self.__name__}: {given})"

    def _specialization(self) -> _Specialization:
        if self._state is None:
            raise RuntimeError(
                f"{self.__name__} is not specialized yet. Call specialize with arrays, or with"
                " their shapes and dtypes, first."
            )
        return self._state

    def _abstract(self, x: Any) -> jax.ShapeDtypeStruct:
        if isinstance(x, jax.ShapeDtypeStruct):
            if not all(isinstance(n, int) and n >= 0 for n in x.shape):
                raise ValueError(
                    f"{self.__name__}: a dimension cannot be negative or symbolic, got {x.shape}"
                )
            return x
        try:
            aval = jax.typeof(x)
        except TypeError:
            raise TypeError(
                f"{self.__name__}: an argument must be an array or a jax.ShapeDtypeStruct, not"
                f" {type(x).__name__}. Bind static arguments with functools.partial."
            ) from None
        placed = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed
        return jax.ShapeDtypeStruct(
            aval.shape,
            aval.dtype,
            weak_type=aval.weak_type,
            sharding=x.sharding if placed else None,
        )

    def _check(self, args: Sequence[Any]) -> None:
        """Raises if the arguments differ from the operands in structure, shape or dtype."""
        given = _described(jax.tree.map(self._abstract, args))
        wanted = _described(self.operands)
        if jax.tree.flatten(given) != jax.tree.flatten(wanted):
            advice = _RECORD_AGAIN if self._is_replay else "Call specialize with them first."
            raise TypeError(
                f"{self.__name__} is specialized to ({_listed(wanted)}), but got"
                f" ({_listed(given)}). {advice}"
            ) from None


def prepare(
    function: Callable[..., Any], /, *, donate_argnums: int | Sequence[int] = ()
) -> Prepared:
    """Makes an operator that is compiled by `specialize`, and then runs with no tracing.

    An elementwise function is fused into one kernel. Any other, such as a sequence of operators
    with a matrix product between them, is compiled as one program.

    Args:
      function: Takes pytrees of arrays by position, and returns a pytree of arrays.
      donate_argnums: Arguments that results may overwrite. A run deletes them.

    Examples:
      >>> add = je.prepare(je.add).specialize(jnp.zeros((2, 3)), jnp.zeros(3))
      >>> add.results.shape
      (2, 3)
      >>> add(jnp.ones((2, 3)), jnp.arange(3.0))[0]
      Array([1., 2., 3.], dtype=float32)
    """
    if not callable(function):
        raise TypeError(f"prepare needs a function, got {type(function).__name__}")
    positions = (donate_argnums,) if isinstance(donate_argnums, int) else tuple(donate_argnums)
    return Prepared(function, positions)


def load_recording(path: recordings.Path, *, device: jax.Device | None = None) -> Prepared:
    """The operator that `save` wrote, compiled for `device` or the default one.

    Nothing is unpickled, but a recording is a program: load only those that you trust.

    Raises:
      ValueError: if the file is truncated, damaged, foreign or of a newer format, or was recorded
        for another platform, or has kernels for a newer GPU or from a newer JAX.
    """
    recording = recordings.read(path)
    target = device or _default_device()
    if reason := _unreplayable_reason(recording, target):
        raise ValueError(f"{path} cannot run here: {reason}. Record it again on this machine.")
    if recording.capability is not None:
        # Importing Mosaic tells the compiler where its runtime and libdevice are.
        importlib.import_module("jax.experimental.mosaic.gpu")
    operator = Prepared(recording.exported.call, recording.donate_argnums)
    operator.__name__, operator._is_replay = recording.exported.fun_name, True
    operator._state = compat.outside_any_trace(lambda: _replayed(recording, target))
    return operator


def _renewed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of positional arguments, for which JAX has cached no trace."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__name__ = api.name_of(function)
    return call


def _traced(
    function: Callable[..., Any], args: tuple[Any, ...], donated: tuple[int, ...]
) -> tuple[Any, jax.stages.Traced]:
    """The function under `fuse`, or under `jit` if the backend refuses that, and its trace."""
    jitted: Any = api.fuse(function, donate_argnums=donated)
    with contextlib.suppress(fusibility.NotFusibleError):
        return jitted, jitted.trace(*args)
    jitted = jax.jit(function, donate_argnums=donated)
    return jitted, jitted.trace(*args)


def _fits(traced: jax.stages.Traced, args: tuple[Any, ...]) -> bool:
    leaves, structure = jax.tree.flatten((args, {}))
    return (structure, *map(jax.typeof, leaves)) == (traced.in_tree, *traced.jaxpr.in_avals)


def _specialized(
    jitted: Any, traced: jax.stages.Traced, args: tuple[Any, ...], donated: tuple[int, ...]
) -> _Specialization:
    operand_layouts, result_layouts = descriptions.layouts_in(traced.jaxpr)
    shardings = [x.sharding for x in jax.tree.leaves(args) if x.sharding]
    # `jax.eval_shape` gives shardings whose mesh has no devices.
    placed = [x for x in shardings if not isinstance(getattr(x, "mesh", None), AbstractMesh)]
    devices = {d for x in placed for d in x.device_set}
    device, *others = devices or [_default_device()]
    simulated = backends.current() == "simulate"
    if simulated:
        reason = UnsupportedError("the 'simulate' backend runs its kernels in Python")
    elif others or not jax.sharding.get_abstract_mesh().empty:
        reason = UnsupportedError("it is specialized to a mesh, and a recording is for one device")
    else:
        try:
            exported, capability = _exported(jitted, args, device)
        except UnsupportedError as error:
            reason = error
        else:
            # The operator runs its own recording, so that a replay gives the same bits.
            layouts = tuple(operand_layouts), tuple(result_layouts)
            return _replayed(Recording(exported, capability, donated, *layouts), device)
    return _Specialization(
        traced.lower().compile(_options(device)),
        _described(args, operand_layouts),
        _described(traced.out_info, result_layouts),
        reason,
        _platform(device),
        simulated,
    )


def _exported(
    jitted: Any, args: tuple[Any, ...], device: jax.Device
) -> tuple[export.Exported, tuple[int, int] | None]:
    """The exported function, and the GPU generation that its kernels need."""
    unplaced = jax.tree.map(lambda x: x.update(sharding=None), args)
    capability = compat.capability_of(device)
    with compat.mosaic_architecture(capability) if capability else lowering.for_recording():
        try:
            exported = export.export(jitted, platforms=[_platform(device)])(*unplaced)
        except (NotImplementedError, ValueError) as error:
            # JAX refuses a program with these. A fault in a rule comes again when the caller lowers
            # the function as it is, or else from `save`, as the cause.
            raise UnsupportedError(str(error)) from error
    if exported.nr_devices > 1:
        raise UnsupportedError("it runs on a mesh, and a recording is for one device")
    if f"@{CALL_PREFIX}" not in exported.mlir_module():
        return exported, None
    # Kernels are lowered for this process's own GPUs where it has some.
    return exported, min(filter(None, map(compat.capability_of, jax.devices())), default=capability)


def _replayed(recording: Recording, device: jax.Device) -> _Specialization:
    exported, here = recording.exported, jax.sharding.make_single_device_sharding(device)
    placed = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for x in exported.in_avals]
    args, _ = jax.tree.unflatten(exported.in_tree, placed)
    results = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    jitted = jax.jit(exported.call, donate_argnums=recording.donate_argnums, out_shardings=here)
    # A recording may hold 64-bit types even if x64 is off in this process.
    with jax.enable_x64(True), jax.disable_jit(False), _recorded_kernels_only(device):
        compiled = jitted.lower(*args).compile(_options(device))
    return _Specialization(
        compiled,
        _described(args, recording.operand_layouts),
        _described(results, recording.result_layouts),
        recording,
        _platform(device),
    )


@contextlib.contextmanager
def _recorded_kernels_only(device: jax.Device) -> Iterator[None]:
    """On a CPU the pass compiles what the recording tags, and no more even under `install`."""
    if device.platform != "cpu":
        yield
        return
    passes.unavailable_reason("cpu")
    target = targets.for_pass(device.client, "cpu")
    # The recording's tags may be from another version, so the persistent cache's key needs ours.
    key = f"{target and target.version} {tags.version()}"
    with backends.backend("xla"), set_xla_metadata(jax_elemwise_replay=key):
        yield


def _unreplayable_reason(recording: Recording, device: jax.Device) -> str | None:
    """Found before compiling, since Mosaic ends the process on a GPU that is too old."""
    if (platform := _platform(device)) not in recording.exported.platforms:
        return f"it is for {', '.join(recording.exported.platforms)}, and the device is {platform}"
    if recording.capability is None:
        return None
    if (found := compat.capability_of(device) or (0, 0)) < (needed := recording.capability):
        return (
            f"its kernels need compute capability {needed[0]}.{needed[1]}, and the GPU has"
            f" {found[0]}.{found[1]}"
        )
    if compat.is_later_release(made_by := recording.jax_version):
        return f"its kernels are from JAX {made_by}, and this is JAX {jax.__version__}"
    return None


def _default_device() -> jax.Device:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _platform(device: jax.Device) -> str:
    if device.platform != "gpu":
        return str(device.platform)
    return "cuda" if compat.capability_of(device) else "rocm"


def _options(device: jax.Device) -> dict[str, Any] | None:
    return GPU_OPTIONS if _platform(device) == "cuda" else None


def _described(tree: Any, layouts: Sequence[str | None] | None = None) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, layouts or [None] * len(leaves), strict=True)
    described = [Description(tuple(x.shape), x.dtype, name) for x, name in pairs]
    return jax.tree.unflatten(structure, described)


def _listed(args: Sequence[Any]) -> str:
    return ", ".join(str(jax.tree.map(str, x)).replace("'", "") for x in args)

"""The GPUs that can be named, and the CUDA programs that compile for them."""

import functools
import importlib.metadata
import importlib.resources
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess

import jax
from jax.experimental import topologies

from jax_elemwise._jax import compat

_CAPABILITIES = {
    "a100": (8, 0),
    "h100": (9, 0),
    "b200": (10, 0),
    "h200": (9, 0),
    "l4": (8, 9),
    "rtx4090": (8, 9),
}
_ADVICE = "Install the `simulate` extra: pip install '.[simulate]' in a checkout."


def canonical(target: str) -> str:
    """The name of a GPU in lower case and without spaces, as in `rtx4090`."""
    name = re.sub(r"[\s_-]", "", str(target).lower())
    if name not in _CAPABILITIES:
        raise ValueError(f"Unknown target GPU {target!r}; choose from {sorted(_CAPABILITIES)}.")
    return name


def capability(target: str) -> tuple[int, int]:
    """The compute capability of the GPU called `target`."""
    return _CAPABILITIES[canonical(target)]


def target_with(wanted: tuple[int, int]) -> str:
    """The name of a GPU that has this compute capability."""
    return next(name for name, value in _CAPABILITIES.items() if value == wanted)


def description(target: str) -> str:
    """What XLA would otherwise ask the device, as a text proto."""
    folder = importlib.resources.files(__package__) / "targets"
    return (folder / f"{canonical(target)}.txtpb").read_text()


def devices(target: str = "h100", count: int = 1) -> list[jax.Device]:
    """`count` devices that can be compiled for, but that run nothing."""
    if count < 1:
        raise ValueError(f"The number of devices must be positive, got {count}.")
    return list(_devices(canonical(target), count))


@functools.cache
def _devices(target: str, count: int) -> list[jax.Device]:
    config = description(target)
    require_compiler()
    describe = functools.partial(
        topologies.get_topology_desc, target, "cuda", target_config=config, topology=f"1x1x{count}"
    )
    jax.devices()  # Plugins are discovered along with the first backend.
    try:
        return describe().devices
    except NotImplementedError:  # how JAX says that no plugin describes this platform
        _register_plugin()
        return describe().devices


def _register_plugin() -> None:
    """Loads the CUDA plugin, skipping its check for libraries that compiling does not use."""
    switch = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
    previous, os.environ[switch] = os.environ.get(switch), "1"
    try:
        importlib.import_module(f"jax_plugins.xla_cuda{compat.cuda_plugin_version()}").initialize()
    finally:
        if previous is None:
            del os.environ[switch]
        else:
            os.environ[switch] = previous


def require_compiler() -> None:
    """Raises `ImportError` unless JAX's CUDA plugin and `ptxas` are installed."""
    if compat.cuda_plugin_version() is None:
        raise ImportError(f"Compiling for a GPU needs JAX's CUDA plugin. {_ADVICE}")
    program("ptxas")


@functools.cache
def program(name: str) -> str:
    """The path of a CUDA program, preferring NVIDIA's wheels to the system's toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        if found := sorted(pathlib.Path(root).glob(f"*/bin/{name}")):
            return str(found[0])
    if path := shutil.which(name):
        return path
    raise ImportError(f"CUDA's `{name}` was not found. {_ADVICE}")


@functools.cache
def assembler_version() -> str:
    """The release of `ptxas`, which decides the machine code that PTX becomes."""
    banner = subprocess.check_output([program("ptxas"), "--version"], text=True)
    return found[1] if (found := re.search(r"\bV(\d[\d.]*)", banner)) else "unknown"


@functools.cache
def fingerprint() -> str:
    """The versions of everything that decides which code a lowered kernel becomes."""
    versions = []
    for name in (
        *("jax", "jaxlib", "jax-cuda12-pjrt", "jax-cuda13-pjrt"),
        *("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12", "nvidia-nvvm"),
    ):
        try:
            versions.append(f"{name}=={importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return " ".join([*versions, program("ptxas")])

"""Compiles for a named NVIDIA GPU on a machine that has none, and reads the machine code."""

from jax_elemwise.offline.builds import Build, build
from jax_elemwise.offline.compiler import CompileError
from jax_elemwise.offline.kernels import kernel_ptx
from jax_elemwise.offline.toolchain import devices

__all__ = ["Build", "CompileError", "build", "devices", "kernel_ptx"]

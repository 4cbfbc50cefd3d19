"""Aligns the arrays that JAX imports from other libraries, as Mosaic GPU's runtime needs.

JAX's own buffers start at a multiple of 256 bytes. An import keeps its producer's address, so that
of PyTorch's `t[4:]` is 16 bytes further on: enough for XLA's kernels, and refused by Mosaic's. A
compiled program cannot see an address, so the import is the one place to realign an array
at no cost to the others.
"""

import contextlib
import functools
import warnings

import jax

from jax_elemwise._jax import compat

_ALIGNMENT_BYTES = 256


def has_cuda_plugin() -> bool:
    return compat.cuda_plugin_version() is not None


def align(platform: str) -> contextlib.ExitStack:
    """Aligns the imports to this platform's devices, until the result is closed."""
    return compat.intercept_imports(functools.partial(_aligned, platform))


def _aligned(platform: str, array: jax.Array, may_copy: bool) -> jax.Array:
    (device,) = array.devices()
    if device.platform != platform or not array.size:
        return array
    if not (offset := array.unsafe_buffer_pointer() % _ALIGNMENT_BYTES):
        return array
    if may_copy:
        with jax.core.eval_context():  # the import may be made inside a traced function
            return jax.device_put(array, may_alias=False)
    warnings.warn(
        f"This imported array starts {offset} bytes past a multiple of {_ALIGNMENT_BYTES}, so"
        f" jax_elemwise's GPU kernels will refuse it as not {_ALIGNMENT_BYTES}-byte aligned. Leave"
        " out copy=False to have it copied, or use it under jax_elemwise.backend('xla').",
        stacklevel=4,
    )
    return array

"""Aligns the arrays that JAX imports from other libraries, as Mosaic GPU's runtime needs.

JAX's own buffers start at a multiple of 256 bytes. An import keeps its producer's address, so that
of PyTorch's `t[4:]` is 16 bytes further on: enough for XLA's kernels, and refused by Mosaic's. A
compiled program cannot see an address, so the import is the one place to realign an array
at no cost to the others.
"""

import functools
import warnings

import jax

from jax_elemwise._jax import compat

# In bytes, by platform.
ALIGNMENT = {"gpu": 256}


def has_cuda_plugin() -> bool:
    return compat.cuda_plugin_version() is not None


@functools.cache
def align_from_now_on() -> None:
    compat.intercept_imports(_aligned)


def _aligned(array: jax.Array, may_copy: bool) -> jax.Array:
    (device,) = array.devices()
    alignment = ALIGNMENT.get(device.platform)
    if not alignment or not array.size or not (offset := array.unsafe_buffer_pointer() % alignment):
        return array
    if may_copy:
        with jax.core.eval_context():  # the import may be made inside a traced function
            return jax.device_put(array, may_alias=False)
    warnings.warn(
        f"This imported array starts {offset} bytes past a multiple of {alignment}, so"
        f" jax_elemwise's GPU kernels will refuse it as not {alignment}-byte aligned. Leave out"
        " copy=False to have it copied, or use it under jax_elemwise.backend('xla').",
        stacklevel=4,
    )
    return array

"""Settings shared by all tests. Import it before any JAX computation."""

import os

import jax

jax.config.update("jax_num_cpu_devices", 4)

ON_GPU = jax.default_backend() == "gpu"
# The backend of the tests that take one kind of kernel: by default, what runs a GPU's here.
KERNEL = os.environ.get("JAX_ELEMWISE_TEST_KERNELS") or ("pallas" if ON_GPU else "simulate")
FULL = os.environ.get("JAX_ELEMWISE_FULL_TESTS") == "1"


def explicit_mesh(*shape):
    """A mesh of CPU devices, with the axes "a" and, if there are two, "b"."""
    kinds = (jax.sharding.AxisType.Explicit,) * len(shape)
    return jax.make_mesh(shape, tuple("ab"[: len(shape)]), kinds, devices=jax.devices("cpu"))

"""Settings shared by all tests. Import it before any JAX computation."""

import os

import jax

jax.config.update("jax_num_cpu_devices", 4)

ON_GPU = jax.default_backend() == "gpu"
# The backend of the tests that take one kind of kernel: by default, what runs a GPU's here.
KERNEL = os.environ.get("JAX_ELEMWISE_TEST_KERNELS") or ("pallas" if ON_GPU else "simulate")
FULL = os.environ.get("JAX_ELEMWISE_FULL_TESTS") == "1"

"""The `cpu` mode: our kernels, JAX and other libraries, timed turn about on this processor."""

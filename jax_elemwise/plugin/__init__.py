"""The XLA pass that replaces finished elementwise fusions with our kernels."""

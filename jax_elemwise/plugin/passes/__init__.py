"""The XLA pass: translates finished fusions, and swaps kernels in for them."""

"""The GPU's kernels, in the simulator and as machine code."""

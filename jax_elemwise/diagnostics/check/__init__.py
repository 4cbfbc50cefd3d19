"""`python -m jax_elemwise check`: are the kernels right on this device, and are they faster?"""

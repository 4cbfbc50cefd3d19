"""Runs a kernel description on the GPU or in the simulator, and compiles it for a GPU."""

import jax
import numpy as np

from jax_elemwise import offline, simulator
from jax_elemwise.pallas import launch
from tests.support import harness


def run(kernel, *operands):
    flat = [x.reshape(-1) for x in operands]
    if harness.ON_GPU:
        return [np.asarray(y) for y in jax.jit(lambda *xs: launch.call(kernel, xs))(*flat)]
    return simulator.run(kernel, flat)


def build(kernel, target="h100"):
    operands = [jax.ShapeDtypeStruct((x.size,), x.dtype) for x in kernel.operands]
    donated = [operand for operand, _ in kernel.aliases]
    return offline.build(
        lambda *xs: launch.call(kernel, xs), *operands, target=target, donate_argnums=donated
    )

"""Lowers a kernel to an HLO custom call."""

from typing import Any

from jax_elemwise.cpu import launch
from jax_elemwise.cpu.target import Cpu
from jax_elemwise.ir import spec
from jax_elemwise.ir.target import Target
from jax_elemwise.pallas.target import Gpu
from jax_elemwise.plugin.hlo.editing import Call

_TYPED_FFI = 4


def build(kernel: spec.Kernel, target: Target, device: Any) -> Call:
    if isinstance(target, Gpu):
        from jax_elemwise.plugin.passes import mosaic  # loads Mosaic

        return mosaic.build(kernel, target, device)
    assert isinstance(target, Cpu)
    config = launch.backend_config(target.attributes(kernel))
    operands, results = (tuple(range(len(x))) for x in (kernel.operands, kernel.results))
    return Call(launch.TARGET, _TYPED_FFI, config, operands, results, kernel.aliases)

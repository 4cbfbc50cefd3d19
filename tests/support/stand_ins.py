"""Targets that answer as a test tells them to, and the modules that XLA shows the pass."""

import contextlib
import functools
from unittest import mock

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm

from jax_elemwise._jax import passes
from jax_elemwise.core import targets
from jax_elemwise.ir.target import Verdict
from jax_elemwise.plugin import entry


def targets_with(*, spare_bytes=None, **methods):
    """Gives every target these methods. Each takes the real target as its first argument.

    Such a target equals no other, so no kernel that was built for another is used for it. A call
    that JAX has already compiled is not compiled again: use a new function or shape.
    """

    @functools.cache
    def stand_in(real):
        bound = {name: staticmethod(functools.partial(f, real)) for name, f in methods.items()}
        fields = vars(real) | {"spare_bytes": spare_bytes or real.spare_bytes}
        return type("StandIn", (type(real),), bound)(**fields)

    return targets.substituted(stand_in)


def every_kernel_pays(**methods):
    """Ops inside `jit` still wait for the pass, as they do on the real targets."""
    return targets_with(
        screen=lambda real, nbytes, site: real.screen(nbytes, site) if site.kind == "op" else None,
        verdict=lambda *_: Verdict(True, "forced"),
        **methods,
    )


def failing(*args, **kwargs):
    raise RuntimeError("injected")


def mosaic_fails():
    """Puts an instruction that does not exist into each GPU kernel that is lowered."""

    def broken(*args, block_id=gpu.block_id, **kwargs):
        void = ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, [], "no.such.instruction;", "", has_side_effects=True)
        return block_id(*args, **kwargs)

    return mock.patch.object(gpu, "block_id", broken)


@contextlib.contextmanager
def modules_seen(transform=entry.transform):
    """Collects each module that XLA hands to the pass, with the edited one or `None`."""
    seen = []

    def watched(platform, module):
        edited = transform(platform, module)
        seen.append((module, edited))
        return edited

    passes.connect(watched)
    try:
        yield seen
    finally:
        passes.connect(entry.transform)

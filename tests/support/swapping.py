"""Compiles a function with the pass, and checks what the pass did."""

import contextlib
import dataclasses
import pathlib
import tempfile
import unittest

import jax
import jax.numpy as jnp
import numpy as np

import jax_elemwise as je
from jax_elemwise import offline, simulator
from jax_elemwise._jax import compat
from jax_elemwise.ir import markers
from jax_elemwise.plugin import entry, hook
from jax_elemwise.plugin.passes import restoring, swap
from tests.support import hlo_reference, stand_ins

needs_pass = unittest.skipUnless(compat.HAS_GPU_PASSES, "the pass needs JAX 0.11")
# The autotuner has nothing to measure without a device, and the dump of machine code is slow.
QUICK = {"xla_gpu_autotune_level": 0, "xla_dump_to": "", "xla_dump_emitter_re": ""}


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


@contextlib.contextmanager
def installed(**options):
    je.install(**options)
    try:
        yield
    finally:
        je.uninstall()


@contextlib.contextmanager
def every_swap(**methods):
    """Swaps whatever translates, in place wherever that is safe, even in a small program."""
    hook.set_installed(True)  # as `install` does, which would also clear JAX's caches
    try:
        with stand_ins.every_kernel_pays(spare_bytes=2**62, **methods):
            yield
    finally:
        hook.set_installed(False)


@dataclasses.dataclass
class Compiled:
    build: offline.Build
    decisions: list[swap.Decision]
    original: str  # the module as XLA gave it to the pass
    before: str  # the same once fusions are redrawn, and before any is swapped
    assignment: str

    @property
    def swapped(self):
        return [decision for decision in self.decisions if decision.swapped]

    @property
    def merged(self):
        return [decision for decision in self.decisions if "does the work of" in decision.reason]

    @property
    def reasons(self):
        return "\n".join(decision.reason for decision in self.decisions)

    @property
    def calls(self):
        lines = (x for c in hlo_reference.parse(self.build.hlo).values() for x in c.values())
        return {x.name: x for x in lines if "mosaic_gpu" in x["custom_call_target"]}

    def check_memory(self):
        """Raises if a live buffer is overwritten. Returns how often our kernels wrote in place."""
        memory = hlo_reference.Memory(self.build.hlo, self.assignment)
        memory.check()
        return memory.overwrites

    def check_structure(self):
        """Raises unless redrawing the fusions left what the program computes as it was."""
        assert hlo_reference.expressions(self.before) == hlo_reference.expressions(self.original)

    def check_values(self, seed=0):
        """Raises unless each swapped kernel computes what the fusion that it replaced did."""
        self.check_structure()
        computations = hlo_reference.parse(self.before)
        lines = {name: line for c in computations.values() for name, line in c.items()}
        assert set(self.calls) == {decision.name for decision in self.swapped}
        for decision in {d.kernel: d for d in self.swapped}.values():
            body = computations[lines[decision.name].called("calls")[0]]
            buffers = hlo_reference.random_buffers(body, np.random.default_rng(seed))
            expected = hlo_reference.evaluate(body, buffers)
            for got, want in zip(simulator.run(decision.kernel, buffers), expected, strict=True):
                _compare(got, want, body, decision.name)


def is_marker(line):
    if line.opcode != "reduce-precision":
        return False
    return markers.lookup((int(line["exponent_bits"]), int(line["mantissa_bits"]))) is not None


def _compare(got, want, body, name):
    """Arithmetic is exact. A short formula, a library function or a sum may round differently."""
    assert got.dtype == want.dtype
    steps = [x for x in body.values() if x.opcode != "tuple"]
    rounds = any(x.opcode in (*hlo_reference.INEXACT, "reduce") or is_marker(x) for x in steps)
    if not jnp.issubdtype(want.dtype, jnp.floating):
        np.testing.assert_array_equal(got, want, err_msg=name)
        return
    got, want = got.astype(np.float64), want.astype(np.float64)
    floats = {x.array[0] for x in steps if jnp.issubdtype(x.array[0], jnp.floating)}
    # One rounding in the narrowest type, or a few in float32, of terms of the results' usual size.
    unit = max(8 * 2.0**-23, *(float(jnp.finfo(dtype).eps) for dtype in floats)) * rounds
    usual = np.abs(want[np.isfinite(want)]).mean() if np.isfinite(want).any() else 0
    np.testing.assert_allclose(got, want, rtol=unit, atol=unit * usual, err_msg=name)


def compiled(fn, *args, triton=False, flags=(), transform=entry.transform, **options):
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            **QUICK,
            "xla_dump_to": folder,
            "xla_gpu_enable_triton_gemm": triton,
            **dict(flags),
        }
        with stand_ins.modules_seen(transform) as seen, swap.recording() as decisions:
            build = offline.build(fn, *args, compiler_options=flags, **options)
        dumps = sorted(pathlib.Path(folder).glob("*jit_*buffer-assignment*.txt"))
        assignment = "".join(path.read_text() for path in dumps)
    modules = {}
    for given, _ in seen[-1:]:
        modules["original"] = restoring.run(given) or given
        modules["before"] = decisions[-1].module if decisions else modules["original"]
    texts = {key: compat.parse_hlo_module(x).to_string() for key, x in modules.items()}
    return Compiled(
        build, decisions, texts.get("original", ""), texts.get("before", ""), assignment
    )

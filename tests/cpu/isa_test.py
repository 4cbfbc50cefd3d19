"""One generator for every instruction set: the same bits from each, and the choice among them."""

import ctypes
import functools
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise.cpu import compiler, ffi, handler, isa, schedule
from jax_elemwise.ir import intrinsics
from tests.support import cpu_kernels, descriptions, harness, operands, row_functions, ulps
from tests.support.processes import python
from tests.support.records import TABLE

# `.ci/run` installs these.
needs_qemu = unittest.skipUnless(
    shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc"),
    "needs Debian's qemu-user and gcc-aarch64-linux-gnu",
)


# Functions that the handler does not call, and that jaxlib's versions name differently.
RENAMED = ("XLA_FFI_Error_GetDetails", "XLA_FFI_InvokeContext_Get")


def data(buffer, rng):
    if buffer.dtype not in operands.FLOATS:
        return rng.integers(-100, 100, buffer.size).astype(buffer.dtype)
    values = rng.standard_normal(buffer.size) * 10.0 ** rng.choice([-2, 0, 0, 0, 1], buffer.size)
    special = np.array([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan, 1e30, 1e-37])
    rare = rng.random(buffer.size) < 0.05
    with np.errstate(over="ignore"):
        return np.where(rare, rng.choice(special, buffer.size), values).astype(buffer.dtype)


def row_kernels(row, dtype):
    args = operands.ordinary(row, operands.dtypes_for(row, dtype), [(7, 43)] * len(row.operands))
    moving = [i for i, partial in enumerate(row.partials) if partial and dtype in operands.FLOATS]

    def both(*xs):
        def moved(x):
            return row.ours(*xs[: moving[0]], x, *xs[moving[0] + 1 :])

        return jax.jvp(moved, (xs[moving[0]],), (xs[moving[0]],)) if moving else row.ours(*xs)

    return cpu_kernels.described(both, *args)


@functools.cache
def cases():
    """Kernels of ops and their derivatives, of quantized and fused functions, and of layouts."""
    kernels = []
    for i, row in enumerate(TABLE if harness.FULL else TABLE[::6]):
        natural = operands.KINDS[row.operands.lstrip("b")[0]]
        accepted = [d for d in natural if operands.accepted(row, d)]
        kernels += row_kernels(row, accepted[i % len(accepted)])

    def others(x):
        q = je.quantize(x, 0.05, 3, jnp.int8)
        joined = je.fuse(lambda a: jnp.concatenate([a.T[::-1], je.gelu(a).T]))(x)
        casts = je.fuse(lambda a: [a.astype(d) for d in operands.KERNEL_DTYPES])(x)
        biased = jax.vjp(je.fuse(lambda b: je.silu(x + b)), x[0])[1](x)
        return je.dequantize(je.quantized(je.add, 0.1, 0, jnp.uint8)(q, q)), joined, casts, biased

    kernels += cpu_kernels.described(others, np.zeros((70, 43), np.float32))
    kernels += cpu_kernels.described(je.mish, np.zeros(2**18 + 5, jnp.bfloat16))  # a table
    kernels += cpu_kernels.described(je.mish, np.zeros(5003, jnp.float8_e4m3fn))  # one of bytes
    tabulated = je.fuse(lambda a: (je.sigmoid(a), je.gelu(a), je.gelu(a, approximate=False)))
    kernels += cpu_kernels.described(tabulated, np.zeros(5003, np.float32))
    pairs = je.fuse(lambda a, b: (a * b, je.silu(a) - b, je.maximum(a, b)))
    kernels += cpu_kernels.described(pairs, *np.zeros((2, 5003), jnp.bfloat16))
    chosen = je.fuse(lambda a, b: (je.relu6(a), je.heaviside(a, b), je.isinf(b)))  # on their bits
    kernels += cpu_kernels.described(chosen, *np.zeros((2, 5003), np.float16))
    per_channel = je.QuantizedArray(np.zeros((3, 1100), np.int8), np.ones((3, 1), np.float32), 0)
    kernels += cpu_kernels.described(je.quantized(je.tanh, 0.01, 0, jnp.int8), per_channel)
    for function in (row_functions.layer_norm, row_functions.with_statistics):
        passes = row_functions.both_passes(je.fuse(lambda *xs: function(*xs)))
        kernels += cpu_kernels.described(passes, *row_functions.arguments((35, 70), "bfloat16"))
    with jax.enable_x64():
        kernels += [descriptions.random_case(i)[0] for i in range(40 if harness.FULL else 6)]
    rng = np.random.default_rng(0)
    return [(kernel, [data(x, rng) for x in kernel.operands]) for kernel in kernels]


class SameBitsTest(parameterized.TestCase):
    def assert_as_on_this_host(self, all_results):
        """A NaN's sign and payload are the processor's."""
        for (kernel, given), results in zip(cases(), all_results, strict=True):
            for got, want in zip(results, cpu_kernels.run(kernel, given), strict=True):
                if want.dtype in operands.FLOATS:
                    got, want = (np.where(x != x, np.nan, x) for x in map(ulps.widen, (got, want)))
                    np.testing.assert_array_equal(np.signbit(got), np.signbit(want), kernel.name)
                np.testing.assert_array_equal(got, want, kernel.name)

    @needs_qemu
    def test_neon(self):
        self.assert_as_on_this_host(cpu_kernels.run_on_neon(cases()))

    def test_the_hosts_other_sets_or_else_the_widest_vectors(self):
        others = [x for x in isa.available() if x != cpu_kernels.HOST] or [cpu_kernels.WIDE]
        for other in others:
            self.assert_as_on_this_host(cpu_kernels.run(*case, other) for case in cases())


class CodeTest(parameterized.TestCase):
    @parameterized.parameters(*isa.BY_NAME)
    def test_the_usual_path_calls_no_library(self, name):
        """LLVM would call the C library for an operation that the instruction set lacks."""
        library = {x.name: symbol.encode() for symbol, x in intrinsics.LIBM.items()}
        known = (
            rb"\0((?:__\w+|(?:a?(?:sin|cos|tan)h?|fm\w+|round\w*|trunc|floor|ceil|sqrt)f?))(?=\0)"
        )
        for kernel, _ in cases()[:: 1 if harness.FULL else 3]:
            for nest in schedule.nests(kernel, isa.BY_NAME[name]):
                loop = nest.loop
                self.assertNoCommonElements([x.name for x in loop.hot.instructions], library)
                cold = [library[x.name] for x in loop.code.instructions if x.name in library]
                self.assertContainsSubset(re.findall(known, compiler.compiled(nest.routine)), cold)

    @parameterized.parameters(isa.AVX2, isa.AVX512)
    def test_a_loop_that_spills_aligns_its_stack_to_a_vector(self, chosen):
        (kernel,) = cpu_kernels.described(je.power, *np.ones((2, 4096)))
        (nest,) = schedule.nests(kernel, chosen)
        aligning = bytes([0x48, 0x83, 0xE4, 256 - chosen.vector_bytes])  # and rsp, -vector_bytes
        self.assertIn(aligning, compiler.compiled(nest.routine))

    @parameterized.parameters(*isa.BY_NAME)
    def test_the_handler_compiles(self, name):
        chosen = isa.BY_NAME[name]
        self.assertIn(b"execute", compiler.object_code(handler.generate(chosen, 8, 8, 8), chosen))

    def test_the_handler_and_kernels_compile_for_apple_silicon(self):
        routines = [x.routine for k, _ in cases()[-12:] for x in schedule.nests(k, isa.NEON)]
        for module in (handler.generate(isa.NEON, 8, 8, 8), *(x.generate() for x in routines)):
            code = compiler.object_code(module, isa.NEON, "arm64-apple-darwin")
            self.assertEqual(code[:4], b"\xcf\xfa\xed\xfe")  # a 64-bit Mach-O file

    @unittest.skipUnless(shutil.which("c++"), "needs a C++ compiler")
    def test_the_structs_are_laid_out_as_in_jaxlibs_header(self):
        structs = [x for x in vars(ffi).values() if isinstance(x, type) and hasattr(x, "_fields_")]
        lines = ["#include <cstddef>", '#include "xla/ffi/api/c_api.h"']
        for struct in structs:
            for name, kind in struct._fields_:
                where, place = f"XLA_FFI_{struct.__name__}", name
                if struct is ffi.Extension:
                    where = "XLA_FFI_Metadata_Extension"
                    place = name if name == "metadata" else f"extension_base.{name}"
                if name in RENAMED:
                    continue
                offset = getattr(struct, name).offset
                lines.append(f"static_assert(offsetof({where}, {place}) == {offset});")
                lines.append(
                    f"static_assert(sizeof({where}{{}}.{place}) == {ctypes.sizeof(kind)});"
                )
        with tempfile.TemporaryDirectory() as folder:
            source = pathlib.Path(folder, "layout.cc")
            source.write_text("\n".join(lines))
            command = ["c++", "-std=c++17", "-fsyntax-only", "-I", jax.ffi.include_dir(), source]
            done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)


class ChoiceTest(parameterized.TestCase):
    SCRIPT = """
import jax, numpy as np, jax_elemwise as je
x = np.ones(5000, np.float32)
print(je.explain(je.elu, x), je.elu(x).sum(), jax.jit(lambda x: je.sigmoid(0 * x))(x).sum())
"""

    @unittest.skipUnless(isa.AVX2 in isa.available(), "needs AVX2")
    def test_the_environment_caps_the_instruction_set(self):
        done = python(self.SCRIPT, JAX_ELEMWISE_CPU=" AVX2", JAX_PLATFORMS="cpu")
        self.assertRegex(done.stdout, r"(?s)elu: CPU kernel.*avx2,.* 5000.0 2500.0")

    def test_an_unknown_instruction_set_is_named(self):
        done = python(self.SCRIPT, JAX_ELEMWISE_CPU="sse2", JAX_PLATFORMS="cpu")
        self.assertIn("JAX_ELEMWISE_CPU: unknown instruction set 'sse2'", done.stderr)

    @parameterized.parameters(
        ("import sys; sys.modules['llvmlite'] = None", "need llvmlite"),
        ("import platform; platform.machine = lambda: 's390x'", f"{sys.platform} on s390x"),
    )
    def test_without_kernels_xla_runs_and_explain_says_why(self, prelude, reason):
        done = python(prelude + self.SCRIPT, JAX_PLATFORMS="cpu")
        self.assertRegex(done.stdout, rf"(?s)elu: left to XLA \([^\n]*{reason}.* 5000.0 2500.0")


if __name__ == "__main__":
    absltest.main()

"""Checks whose full size needs a GPU. Elsewhere, or without `--full`, they run on small arrays.

BUILD.md gives the command for each, including the one that runs them under compute-sanitizer.
"""

import ctypes
import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from jax_elemwise.diagnostics import measuring
from tests.support import harness, records, ulps

AT_SCALE = harness.ON_GPU and harness.FULL


def integers(shape, dtype, seed=0):
    """Values with a prime period, so that an index which wraps at a power of two is noticed."""
    period = np.random.default_rng(seed).integers(-60, 60, min(math.prod(shape), 1_000_003))
    return np.resize(period.astype(dtype), shape)


class KernelTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(je.backend(harness.KERNEL))


class RaggedTest(KernelTest):
    SHAPES = (
        *(((n,), (n,)) for n in (1, 127, 129, 1025, 4099)),
        ((6, 333), (333,)),
        ((37, 1), (1, 41)),
        ((1001, 3), (3,)),
        ((2, 257, 5, 7), (257, 1, 1)),
        ((2, 1, 9, 1, 5, 6), (1, 3, 9, 4, 1, 6)),
    )
    DTYPES = ("int8", "bfloat16", "float32")

    @parameterized.parameters(enumerate(SHAPES))
    def test_every_element_is_right(self, index, shapes):
        for dtype in self.DTYPES if harness.FULL else [self.DTYPES[index % 3]]:
            a, b = (integers(shape, dtype, seed) for seed, shape in enumerate(shapes))
            np.testing.assert_array_equal(je.subtract(a, b), a - b, strict=True)

    @parameterized.parameters([(131, 67), (8, 1001), (257, 129)][: 3 if harness.FULL else 1])
    def test_transposes_and_joins(self, rows, columns):
        for dtype in self.DTYPES if harness.FULL else ["bfloat16"]:
            a, b = integers((rows, columns), dtype), integers((columns, rows), dtype, seed=1)
            np.testing.assert_array_equal(je.fuse(lambda a, b: a.T - b)(a, b), a.T - b, strict=True)
            stacked = je.fuse(lambda a: jnp.stack([a, a + a, a], -1))(a)
            np.testing.assert_array_equal(stacked, np.stack([a, a + a, a], -1), strict=True)


class HugeTest(KernelTest):
    def test_more_than_2_to_the_32_elements(self):
        width = 4099
        rows = (2**32 if AT_SCALE else 2**15) // width + 2
        x, row = integers((rows, width), "int8"), integers((width,), "int8", seed=1)
        on_device = jnp.asarray(x)
        for result, expected in (
            (lambda: je.negative(on_device), np.negative),
            (lambda: je.add(on_device, row), lambda part: part + row),
        ):
            got, step = np.asarray(result()), rows // 64 + 1
            for start in range(0, rows, step):
                part = slice(start, start + step)
                self.assertTrue(np.array_equal(got[part], expected(x[part])), f"rows {part}")


class Shifted:
    """Exports a vector through DLPack without its first elements, as a sliced tensor would."""

    class Tensor(ctypes.Structure):
        _fields_ = (
            ("data", ctypes.c_void_p),
            ("device_rank_and_dtype", ctypes.c_int32 * 4),
            ("shape", ctypes.POINTER(ctypes.c_int64)),
        )

    def __init__(self, vector, skipped):
        self.vector, self.skipped = vector, skipped
        self.__dlpack_device__ = vector.__dlpack_device__

    def __dlpack__(self, stream=None, **_):
        capsule = self.vector.__dlpack__(stream=stream)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        tensor = self.Tensor.from_address(address)
        tensor.data += self.skipped * self.vector.dtype.itemsize
        tensor.shape[0] -= self.skipped
        return capsule


class MisalignedTest(KernelTest):
    SIZE = 2**22 if AT_SCALE else 2**12

    @parameterized.parameters(("int8", 1), ("bfloat16", 3), ("float32", 1))
    def test_dlpack_import(self, dtype, skipped):
        x = integers((self.SIZE + skipped,), dtype)
        try:
            imported = jax.dlpack.from_dlpack(Shifted(jnp.array(x), skipped))
        except ValueError as refusal:
            self.assertIn("is not aligned to", str(refusal))
            self.skipTest("this JAX refuses a misaligned import, so no kernel can meet one")
        try:
            jnp.add(imported, imported).block_until_ready()
        except jax.errors.JaxRuntimeError:
            # On a GPU an import is not copied, and XLA refuses it before any kernel is launched.
            with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "must be a multiple of"):
                je.add(imported, imported).block_until_ready()
        else:
            got = je.add(imported, imported)
            np.testing.assert_array_equal(got, (x + x)[skipped:], strict=True)

    @parameterized.parameters(16, 32, 64, 128)
    def test_dlpack_import_that_only_xla_would_take(self, offset):
        x = integers((self.SIZE + offset // 4,), "float32")
        imported = jax.dlpack.from_dlpack(Shifted(jnp.array(x), offset // 4))
        for add in (je.add, jax.jit(je.fuse(lambda a, b: a + b))):
            np.testing.assert_array_equal(add(imported, imported), (x + x)[offset // 4 :])

    @parameterized.named_parameters(
        ("eager", lambda f: f), ("jit", jax.jit), ("fuse", lambda f: je.fuse(f))
    )
    def test_slices(self, wrap):
        x = integers((self.SIZE + 3,), "bfloat16")
        got = wrap(lambda x: je.subtract(x[3:], x[1:-2]))(jnp.array(x))
        np.testing.assert_array_equal(got, x[3:] - x[1:-2], strict=True)


# JAX's formulas for these cancel in the negative tail, even in float64.
STABLE = {
    "gelu_tanh": lambda x: x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "squareplus": lambda x: jnp.where(x < 0, 1 / jax.nn.squareplus(-x), jax.nn.squareplus(x)),
}


def activations():
    """The rows for `jax.nn`'s unary functions, which in float64 are the reference."""
    for record in records.TABLE:
        plain = len(record.operands) == 1 and set(record.kwargs) <= {"approximate"}
        chosen = harness.FULL or record.name in ("gelu", "mish")
        if plain and chosen and hasattr(jax.nn, record.name):
            yield record.id, record


class EveryFloat32Test(KernelTest):
    @parameterized.named_parameters(activations())
    def test_activation_is_within_its_bound(self, record):
        exact = STABLE.get(record.id, record.theirs)

        def reference(x):
            # A huge finite value stands in for infinity, where a formula would give inf * 0.
            return exact(jnp.clip(x, -1e100, 1e100))

        chunk, stride = (2**28, 1) if AT_SCALE else (2**14, 2**18 + 1)
        for start in range(0, 2**32, chunk * stride):
            bits = jnp.arange(chunk, dtype=jnp.uint32) * stride + np.uint32(start)
            x = lax.bitcast_convert_type(bits, jnp.float32)
            if not AT_SCALE:  # A stride misses these, and the reference must hold for them too.
                x = jnp.concatenate([x, ulps.special(np.float32)])
            if not harness.ON_GPU:  # the reference would take a subnormal for zero
                x = x[~ulps.subnormal(np.asarray(x), np.float32)]
            error = measuring.worst_error(record.ours(x), reference, x)
            self.assertLessEqual(error, record.ulp, f"bit patterns from {start:#x}")


if __name__ == "__main__":
    absltest.main()

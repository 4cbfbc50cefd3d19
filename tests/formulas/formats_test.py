"""`reduce_precision` in a kernel, against XLA's, for every narrow float."""

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from tests.support import harness, operands, ulps

FORMATS = ((4, 3), (5, 10), (5, 7), (8, 7), (8, 2))


def reduced(x):
    return [lax.reduce_precision(x, *bits) for bits in FORMATS]


class ReducePrecisionTest(parameterized.TestCase):
    @parameterized.product(dtype=("float16", "bfloat16"), backend=sorted({"cpu", harness.KERNEL}))
    def test_subnormals_too_are_reduced_as_by_xla(self, dtype, backend):
        x = ulps.every(jax.numpy.dtype(dtype))[::7]
        with operands.backend(backend):
            found = jax.device_get(je.fuse(reduced)(x))
        with jax.default_device(jax.devices("cpu")[0]):
            wanted = jax.device_get(jax.jit(reduced)(x))
        for bits, got, want in zip(FORMATS, found, wanted, strict=True):
            np.testing.assert_array_equal(got.astype("f4"), want.astype("f4"), str(bits))


if __name__ == "__main__":
    absltest.main()

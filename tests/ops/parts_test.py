"""`frexp` and `modf`, whose two results keep them out of the op table."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import harness, operands, ulps


class PartsTest(parameterized.TestCase):
    @parameterized.parameters(
        [("frexp", dtype) for dtype in operands.FLOATS[:4]] + [("modf", d) for d in operands.FLOATS]
        if harness.FULL
        else [("frexp", np.dtype(np.float32)), ("modf", np.dtype(np.float16))]
    )
    def test_the_parts_are_numpy_s(self, name, dtype):
        sampled = np.append(ulps.special(dtype), ulps.spread(dtype, 9999))
        for backend in operands.BACKENDS:
            x = ulps.every(dtype) if dtype.itemsize <= 2 else sampled
            x = x if backend in ("simulate", "pallas") else x[~ulps.subnormal(x, dtype)]
            with jax.enable_x64(dtype == np.float64), operands.backend(backend):
                results = getattr(je, name)(x)
            with np.errstate(invalid="ignore"):
                for got, want in zip(results, getattr(np, name)(ulps.widen(x)), strict=True):
                    np.testing.assert_array_equal(ulps.widen(got), want, backend)
                    zero = want == 0
                    np.testing.assert_array_equal(
                        np.signbit(ulps.widen(got)[zero]), np.signbit(want[zero])
                    )

    @parameterized.product(name=("frexp", "modf"), backend=operands.BACKENDS)
    def test_the_derivative_is_jax_s(self, name, backend):
        x = np.float32([-6.5, 0.3, 1e-30, 3e20, 0])

        def slope(function):
            return jax.grad(lambda x: sum((k * y).sum() for k, y in enumerate(function(x), 2)))(x)

        with operands.backend(backend):
            got = slope(getattr(je, name))
        np.testing.assert_allclose(got, slope(getattr(jnp, name)), 1e-5)


if __name__ == "__main__":
    absltest.main()

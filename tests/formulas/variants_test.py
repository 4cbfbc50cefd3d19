"""A formula's form for the CPU: where it is used, and that it stays out of everything else."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax.experimental import checkify

import jax_elemwise as je

# The sum needs the product's lowest bits, which plain float32 arithmetic drops.
OPERANDS = tuple(np.full(4, v, np.float32) for v in (1 + 2**-12, 1 + 2**-12, -1 - 2**-11))


class CpuFormTest(absltest.TestCase):
    def test_only_a_cpu_uses_float64(self):
        traced = jax.jit(lambda *xs: je.linear(*xs)).trace(*OPERANDS)
        for platform in ("cpu", "cuda", "tpu"):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            self.assertEqual("f64" in text, platform == "cpu", platform)

    def test_weak_operands_give_float32(self):
        with je.backend("xla"):
            got = je.linear(*(float(x[0]) for x in OPERANDS))
        self.assertEqual((got.dtype, got.item()), (np.float32, 2**-24))

    def test_lerp_keeps_the_sign_of_zero(self):
        with je.backend("xla"):
            self.assertTrue(np.signbit(je.lerp(-0.0, -0.0, -1.0)))

    def test_other_interpreters_see_through_it(self):
        fused = je.fuse(lambda x: je.silu(x.astype(np.float32)) + je.log(x))
        x = jnp.array([[0.5, 2.0]], jnp.float16)
        with je.backend("xla"):
            error, got = jax.vmap(checkify.checkify(fused, checkify.float_checks))(x)
            np.testing.assert_allclose(got, fused(x), rtol=1e-3)
        self.assertIsNone(error.get())


if __name__ == "__main__":
    absltest.main()

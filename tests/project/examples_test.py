"""The scripts in examples/ run on the real kernels and agree with their stock counterparts."""

import importlib.util
import runpy

import jax
import numpy as np
from absl.testing import absltest

import jax_elemwise as je
from jax_elemwise.core import lowering
from tests.support import harness
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


class ExamplesTest(absltest.TestCase):
    def run_example(self, name, *packages, steps):
        for package in packages:
            if not importlib.util.find_spec(package):
                self.skipTest(f"{package} is not installed")
        main = runpy.run_path(str(EXAMPLES / name))["main"]
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            stock, ours = main(steps)
        return stock, ours, [route.kernel for route in routes]

    def test_a_flax_model_follows_the_stock_loss(self):
        stock, ours, kernels = self.run_example("train_mlp.py", "flax", "optax", steps=40)
        np.testing.assert_allclose(ours, stock, rtol=1e-3)
        self.assertLess(ours[-1], ours[0] / 10)
        wanted = {"mish_vjp", "silu_and_mul_vjp", "fused_block", "fused_block_vjp"}
        self.assertContainsSubset(wanted, {kernel.name for kernel in kernels})

    def test_fused_adamw_matches_optax_in_place(self):
        stock, ours, kernels = self.run_example("adamw.py", "optax", steps=10)
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), ours, stock)
        self.assertEqual([len(kernel.aliases) for kernel in kernels], [3, 3])


if __name__ == "__main__":
    absltest.main()

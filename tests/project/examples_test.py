"""The scripts in examples/ run on the real kernels and agree with their stock counterparts."""

import contextlib
import importlib.util
import io
import runpy

import jax
import numpy as np
import pytest
from absl.testing import absltest

import jax_elemwise as je
from jax_elemwise.core import lowering
from tests.support import harness
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


def tiny_bert(width=64, inner=96, words=50, places=40):
    """Random weights for one layer, under the names that the published model has."""
    layer = "encoder.layer.0"
    shapes = {
        f"embeddings.{name}_embeddings.weight": (count, width)
        for name, count in (("word", words), ("position", places), ("token_type", 2))
    }
    modules = {
        **{f"{layer}.attention.self.{x}": (width, width) for x in ("query", "key", "value")},
        f"{layer}.attention.output.dense": (width, width),
        f"{layer}.intermediate.dense": (inner, width),
        f"{layer}.output.dense": (width, inner),
    }
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        modules[f"{name}.LayerNorm"] = (width,)
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


class ExamplesTest(absltest.TestCase):
    def run_example(self, name, *packages, steps):
        for package in packages:
            if not importlib.util.find_spec(package):
                self.skipTest(f"{package} is not installed")
        main = runpy.run_path(str(EXAMPLES / name))["main"]
        with je.backend(harness.KERNEL), lowering.recording() as routes:
            stock, ours = main(steps)
        return stock, ours, [route.kernel for route in routes]

    @pytest.mark.slow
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

    def test_minilm_matches_plain_jax_and_ignores_padding(self):
        compare = runpy.run_path(str(EXAMPLES / "minilm.py"))["compare"]
        tokens = np.random.default_rng(0).integers(50, size=(3, 40))
        tokens[1, :9] = tokens[0, :9]
        mask = np.arange(40) < np.array([[9], [9], [40]])
        config = {"num_attention_heads": 2, "num_hidden_layers": 1}
        with lowering.recording() as routes, contextlib.redirect_stdout(io.StringIO()) as printed:
            stock, ours = compare(config, tiny_bert(), tokens, mask, rounds=1)
        np.testing.assert_allclose(ours, stock, atol=1e-6)
        np.testing.assert_allclose(ours[0], ours[1], atol=1e-6)
        self.assertGreater(abs(ours[0] - ours[2]).max(), 1e-3)
        self.assertRegex(printed.getvalue(), r"plain JAX [\d.]+ ms, fused [\d.]+ ms")
        if jax.default_backend() == "cpu":
            kernels = [route.kernel for route in routes if route.kernel]
            self.assertContainsSubset(
                {"add_and_normalize": 2, "masked_softmax": 2, "biased_gelu": 0}.items(),
                {(x.name, len(x.nests[0].reductions)) for x in kernels},
            )


if __name__ == "__main__":
    absltest.main()

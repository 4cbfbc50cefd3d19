"""On a GPU, a tanh gelu after a matrix product is either folded into that, or has our formula."""

import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import offline, simulator
from jax_elemwise.ops import define
from jax_elemwise.plugin.passes import restoring
from tests.support import accuracy, harness, hlo_reference, swapping, xla_kernels
from tests.support.records import TABLE

GELU = next(row for row in TABLE if row.id == "gelu_tanh")


def _normalized(y):
    return y * jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True))


# Each takes an input, a weight and a bias.
LAYERS = {
    "bias": lambda x, w, b: je.gelu(x @ w + b),
    "scaled": lambda x, w, b: je.gelu(x @ w) * 3 * b[0],
    "batched": lambda x, w, b: je.gelu(x.reshape(4, -1, 64) @ w + b).reshape(x.shape) @ w,
    "transposed": lambda x, w, b: je.gelu(x @ w + b).T,
    "gated": lambda x, w, b: je.gelu(x @ w) * je.gelu(x @ w.T),
    "summed": lambda x, w, b: je.gelu(x @ w + b).sum(0),
    "normalized": lambda x, w, b: _normalized(je.gelu(x @ w + b)),
    "training": jax.grad(lambda x, w, b: (je.gelu(x @ w + b) @ w).astype("f4").var(), (1, 2)),
    "loop": lambda x, w, b: jax.lax.fori_loop(0, 3, lambda _, y: je.gelu(y @ w + b), x),
}


def _arguments(rows, dtype):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in ((rows, 64), (64, 64), (64,))]


def _build(layer, rows, dtype, target="h100", **flags):
    args, options = _arguments(rows, dtype), {"xla_gpu_autotune_level": 0, **flags}
    with jax.enable_x64(dtype == "float64"):
        return offline.build(lambda *xs: layer(*xs), *args, target=target, compiler_options=options)


class FoldingTest(parameterized.TestCase):
    @parameterized.product(
        name=list(LAYERS) if harness.FULL else ["scaled"],
        dtype=("bfloat16", "float16", "float32", "float64") if harness.FULL else ("bfloat16",),
        target=("h100", "a100") if harness.FULL else ("h100",),
    )
    def test_jaxs_formula_does_not_remain(self, name, dtype, target):
        self.assertNotIn(" tanh(", _build(LAYERS[name], 64, dtype, target).hlo)

    @swapping.needs_pass
    @absltest.skipUnless(harness.FULL, "Triton takes seconds to compile")
    @parameterized.parameters("bfloat16", "float16", "float32")
    def test_a_fusion_that_xla_gives_to_triton_still_compiles(self, dtype):
        built = _build(LAYERS["normalized"], 4096, dtype)
        self.assertIn('"kind":"__triton"', built.hlo)
        self.assertNotIn(" tanh(", built.hlo)

    @parameterized.parameters("bfloat16", "float16", "float32")
    def test_the_form_for_triton_is_accurate(self, dtype):
        def op(x):
            return define.floating("gelu_tanh", restoring.triton_form, x, like=jnp.tanh)

        exact = accuracy.reference(GELU, jnp.dtype(dtype), 1024)
        with jax.enable_x64():
            found = xla_kernels.at_both_ends_of_error(op, *exact.args)
        for (got,) in found:
            self.assertLessEqual(exact.worst(got).error, exact.bound, exact.worst(got).where)

    @swapping.needs_pass
    def test_it_is_folded_where_xla_can(self):
        built = _build(LAYERS["bias"], 64, "bfloat16", xla_gpu_enable_triton_gemm=False)
        self.assertIn("BIAS_GELU", built.hlo)
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (0, 0))

    @swapping.needs_pass
    def test_the_users_own_gelu_is_left_alone(self):
        built = _build(lambda x, w, b: je.gelu(x @ w) + jax.nn.gelu(x), 64, "bfloat16")
        self.assertEqual(built.hlo.count(" tanh("), 1)

    @swapping.needs_pass
    def test_the_autotuner_prints_no_warning(self):
        square = jax.ShapeDtypeStruct((2048, 2048), "float32")
        with tempfile.TemporaryFile() as log:
            saved = os.dup(2)
            try:
                os.dup2(log.fileno(), 2)
                text = str(je.explain(lambda a, b: je.gelu(a @ b), square, square, target="h100"))
            finally:
                os.dup2(saved, 2)
                os.close(saved)
            log.seek(0)
            self.assertNotIn(b"stack_frame_id", log.read())
        self.assertIn("[gelu_tanh]", text)

    def test_without_the_pass_it_has_our_formula(self):
        # Outside an offline build, the pass serves no GPU that is only described.
        place = jax.sharding.make_single_device_sharding(offline.devices("h100")[0])
        args = [x.update(sharding=place) for x in _arguments(64, "bfloat16")]
        options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
        compiled = jax.jit(lambda *xs: LAYERS["bias"](*xs)).lower(*args).compile(options)
        self.assertNotRegex(compiled.as_text(), r" tanh\(|GELU")

    @parameterized.parameters(["float32", "bfloat16"] if harness.FULL else ["float32"])
    def test_xlas_kernel_is_accurate(self, dtype):
        exact = accuracy.reference(GELU, jnp.dtype(dtype), 1024)
        x = np.resize(exact.args[0], 1024 * 64)
        built = _build(lambda x, w, b: je.gelu(x @ w), 1024, dtype)
        got = xla_kernels.launch_fusion(built, hlo_reference.parse(built.hlo)["ENTRY"]["ROOT"], [x])
        worst = exact.worst(got[: exact.value.size])
        self.assertLessEqual(worst.error, exact.bound, worst.where)

    @swapping.needs_pass
    def test_a_swapped_kernel_gives_the_bits_of_a_direct_one(self):
        with swapping.every_swap():
            result = swapping.compiled(
                lambda x, w, b: je.gelu(x @ w), *_arguments(1024, "bfloat16"), triton=True
            )
        (decision,), x = result.swapped, accuracy.samples(GELU, jnp.dtype("bfloat16"), 0)[0]
        self.assertEqual(decision.ops, ("gelu_tanh",))
        with je.backend("simulate"):
            want = np.asarray(je.gelu(x))
        np.testing.assert_array_equal(
            simulator.run(decision.kernel, [x])[0].view("u2"), want.view("u2")
        )


if __name__ == "__main__":
    absltest.main()

"""Which route each backend takes, and what it says when it cannot."""

import functools
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import topologies

import jax_elemwise as je
from jax_elemwise import offline, simulator
from jax_elemwise.core import lowering
from jax_elemwise.offline import toolchain
from tests.support import harness, stand_ins
from tests.support.processes import python


def on_gpu(shape, dtype="bfloat16", target="h100"):
    device = jax.sharding.make_single_device_sharding(offline.devices(target)[0])
    return jax.ShapeDtypeStruct(shape, dtype, sharding=device)


def has_kernel(lowered):
    return "mosaic_gpu" in lowered.as_text()


class ChoiceTest(parameterized.TestCase):
    @parameterized.parameters("cuda", "", None)
    def test_an_unknown_name_is_refused(self, name):
        with self.assertRaisesRegex(ValueError, f"unknown backend {name!r}.*auto, cpu, pallas"):
            je.backend(name)

    def test_the_environment_sets_the_default(self):
        code = (
            "import jax_elemwise as je\nwith je.backend('xla'): print(je.relu(2.0))\nje.relu(2.0)"
        )
        result = python(code, JAX_ELEMWISE_BACKEND="fast")
        self.assertEqual(result.stdout, "2.0\n")
        self.assertIn("ValueError: JAX_ELEMWISE_BACKEND: unknown backend 'fast'", result.stderr)

    def test_importing_starts_nothing(self):
        code = """
import os, sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values), dict(os.environ), set(sys.modules)
import jax_elemwise
assert (dict(jax.config.values), dict(os.environ)) == before[:2]
assert not xla_bridge.backends_are_initialized()
print([name for name in set(sys.modules) - before[2] if 'cuda' in name or 'mosaic.gpu' in name])
"""
        result = python(code)
        self.assertEqual(result.stdout, "[]\n", result.stderr)

    def test_a_jitted_function_follows_the_backend(self):
        function, x = jax.jit(lambda v: je.relu(v)), jnp.arange(13.0)
        for name, launched in (("xla", 0), ("simulate", 1), ("xla", 0), ("simulate", 1)):
            with je.backend(name), simulator.recording() as launches:
                np.testing.assert_array_equal(function(x), x)
            self.assertLen(launches, launched)

    def test_a_gradient_keeps_the_backend_it_was_traced_under(self):
        with je.backend("simulate"):
            y, backward = jax.vjp(je.relu, jnp.array([-1.0, 2.0]))
            y.block_until_ready()
        with je.backend("xla"), simulator.recording() as launches:
            np.testing.assert_array_equal(backward(jnp.ones(2))[0], [0, 1])
        self.assertLen(launches, 1)


class RouteTest(parameterized.TestCase):
    def test_auto_gives_an_eager_call_a_kernel_and_leaves_jit_to_xla(self):
        x = on_gpu((64, 64))
        self.assertTrue(has_kernel(je.silu.lower(x)))
        self.assertFalse(has_kernel(jax.jit(lambda v: je.silu(v) + 1).lower(x)))

    @parameterized.parameters("elemwise_silu", "silu", "entered")
    def test_the_name_of_a_function_does_not_choose_its_route(self, name):
        @functools.wraps(je.silu)
        def function(v):
            return je.silu(v) + je.alibi(64, 1, v.dtype)[0]

        function.__name__ = name
        self.assertFalse(has_kernel(jax.jit(function).lower(on_gpu((64, 64)))))

    def test_xla_never_makes_a_kernel(self):
        with je.backend("xla"):
            self.assertFalse(has_kernel(je.silu.lower(on_gpu((64, 64)))))

    def test_eager_transformations_count_as_eager_calls(self):
        def calls(x):
            with jax.disable_jit():
                unjitted = je.mish(x[1:])
            return jax.vmap(je.mish)(x), jax.vjp(je.mish, x)[1](x), je.alibi(17, 3), unjitted

        for function, eager in ((calls, True), (jax.jit(calls), False)):
            kinds = stand_ins.targets_with(screen=lambda real, nbytes, site: site.kind)
            with kinds, lowering.recording() as routes:
                function(jnp.arange(17.0))
            found = {(route.name, route.reason == "eager") for route in routes}
            self.assertEqual(found, {(name, eager) for name in ("mish", "mish_vjp", "alibi")})

    @unittest.skipIf(harness.ON_GPU, "needs a machine without a GPU")
    def test_without_a_gpu_auto_works_and_pallas_says_why_not(self):
        np.testing.assert_array_equal(je.relu(jnp.array([-1.0, 2.0])), [0, 2])
        with (
            je.backend("pallas"),
            self.assertRaisesRegex(NotImplementedError, "relu.*NVIDIA GPU.*compiled for cpu"),
        ):
            je.relu(jnp.array([-1.0, 2.0]))

    def assert_refused(self, x, reason):
        self.assertFalse(has_kernel(je.sign.lower(x)))
        with je.backend("pallas"), self.assertRaisesRegex(NotImplementedError, reason):
            je.sign.lower(x)

    def test_an_old_gpu_is_refused_before_anything_is_lowered(self):
        offline.devices("l4")  # loads the plugin
        config = toolchain.description("l4").replace("major: 8 minor: 9", "major: 7 minor: 5")
        t4 = topologies.get_topology_desc("t4", "cuda", target_config=config, topology="1x1x1")
        x = on_gpu((19,)).update(sharding=jax.sharding.make_single_device_sharding(t4.devices[0]))
        self.assert_refused(x, r"sign.*compute capability \d.0, not 7.5")

    def test_an_export_is_for_the_oldest_gpu_of_the_process(self):
        gpus = [mock.Mock(platform="gpu", compute_capability=name) for name in ("9.0", "7.5")]
        with (
            je.backend("pallas"),
            mock.patch.object(type(jax.devices()[0].client), "devices", lambda _: gpus),
            self.assertRaisesRegex(NotImplementedError, "not 7.5"),
        ):
            jax.export.export(je.sign, platforms=["cuda"])(jax.ShapeDtypeStruct((19,), "bfloat16"))

    def test_float8_needs_a_gpu_that_converts_it(self):
        self.assert_refused(on_gpu((19,), "float8_e4m3fn", "a100"), "not 8.0")

    @parameterized.parameters("complex64", "int4")
    def test_other_dtypes_go_to_xla(self, dtype):
        self.assert_refused(on_gpu((19,), dtype), f"do not cover the dtype {dtype}")


if __name__ == "__main__":
    absltest.main()

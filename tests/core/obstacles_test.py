"""Places that can hold no kernel: a GPU's host, and the functions of reductions and scatters."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import compute_on as placing

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise.core import obstacles
from tests.support import swapping

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
LARGE = swapping.shaped(1024, 1024, dtype="float32")

ON_SCALARS = (
    lambda f, x: lax.reduce(x, -np.inf, f, (1,)),
    lambda f, x: lax.reduce_window(x, -np.inf, f, (2, 2), (2, 2)),
    lambda f, x: x.at[np.array([7, 1, 2])].apply(lambda a: f(a, a / 2)),
)


def gated(x):
    return je.gelu(x) * x


def computed_on_host(function):
    place = getattr(placing, "compute_on2", placing.compute_on)
    return place(compute_type="device_host", out_memory_spaces=DEVICE)(lambda x: function(x))


def in_host_memory(function):
    return lambda x: jax.device_put(function(jax.device_put(x, HOST)), DEVICE)


def in_a_loop_on_host(function):
    return computed_on_host(lambda x: lax.fori_loop(0, 2, lambda _, x: function(x), x))


def here_and_on_host(function):
    shared = jax.jit(function)
    return lambda x: computed_on_host(shared)(shared(x))


class HostMemoryTest(parameterized.TestCase):
    @parameterized.product(
        function=(je.exp, je.sin, je.gelu, je.softplus, lambda x: je.power(x, x), je.fuse(gated)),
        size=(8, 4096),
    )
    def test_the_result_stays_there_and_has_the_same_values(self, function, size):
        x, jitted = np.linspace(0.1, 3, size, dtype=np.float32), jax.jit(lambda x: function(x))
        got = jitted(jax.device_put(x, HOST))
        self.assertIs(jax.typeof(got).memory_space, HOST)
        np.testing.assert_allclose(got, jitted(x), 1e-6)


class GpuOffloadingTest(parameterized.TestCase):
    @parameterized.parameters(computed_on_host, in_host_memory, in_a_loop_on_host, here_and_on_host)
    def test_a_fused_function_is_left_to_xla(self, offloaded):
        program = offloaded(je.fuse(lambda x: gated(x)))
        report = je.explain(lambda x: program(x * 2) + 1, LARGE, target="h100")
        self.assertIn(obstacles.OFFLOADED, [x.reason for x in report.entries])

    def test_a_fused_function_beside_it_keeps_its_kernel(self):
        program = lambda x: computed_on_host(je.fuse(gated))(je.fuse(lambda x: je.mish(x) + x)(x))
        self.assertIn("mosaic_gpu", offline.build(program, LARGE).hlo)

    @parameterized.parameters(je.gelu, je.fuse(gated))
    def test_a_backend_that_demands_a_kernel_says_why_there_is_none(self, function):
        with je.backend("pallas"), self.assertRaisesRegex(NotImplementedError, "offloaded"):
            offline.build(computed_on_host(function), LARGE)


class ScalarFunctionTest(parameterized.TestCase):
    @parameterized.parameters(*ON_SCALARS)
    def test_a_fused_function_is_left_to_xla_on_a_gpu(self, applied):
        program = lambda x: applied(je.fuse(lambda a, b: je.logaddexp(a, b)), x)
        self.assertNotIn("mosaic_gpu", offline.build(program, LARGE).hlo)

    @parameterized.product(applied=ON_SCALARS, wrap=(lambda f: f, je.fuse))
    def test_a_backend_that_demands_a_kernel_says_why_there_is_none(self, applied, wrap):
        x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
        program = jax.jit(lambda x: applied(wrap(lambda a, b: je.logaddexp(a, b)), x))
        with jax.default_device(jax.devices("cpu")[0]):
            want = applied(jnp.logaddexp, jnp.asarray(x))
            np.testing.assert_allclose(program(x), want, 1e-5, 1e-6)
            with je.backend("cpu"), self.assertRaisesRegex(NotImplementedError, "a reduction or"):
                program(x)


if __name__ == "__main__":
    absltest.main()

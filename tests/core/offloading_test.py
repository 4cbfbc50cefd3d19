"""Arrays in host memory, and the parts of a GPU's program that run on its host."""

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import compute_on as placing

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise.core import offloading
from tests.support import swapping

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
LARGE = swapping.shaped(1024, 1024, dtype="float32")


def gated(x):
    return je.gelu(x) * x


def computed_on_host(function):
    place = getattr(placing, "compute_on2", placing.compute_on)
    return place(compute_type="device_host", out_memory_spaces=DEVICE)(lambda x: function(x))


def in_host_memory(function):
    return lambda x: jax.device_put(function(jax.device_put(x, HOST)), DEVICE)


def in_a_loop_on_host(function):
    return computed_on_host(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: function(x), x))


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
        self.assertIn(offloading.REASON, [x.reason for x in report.entries])

    def test_a_fused_function_beside_it_keeps_its_kernel(self):
        program = lambda x: computed_on_host(je.fuse(gated))(je.fuse(lambda x: je.mish(x) + x)(x))
        self.assertIn("mosaic_gpu", offline.build(program, LARGE).hlo)

    @parameterized.parameters(je.gelu, je.fuse(gated))
    def test_a_backend_that_demands_a_kernel_says_why_there_is_none(self, function):
        with je.backend("pallas"), self.assertRaisesRegex(NotImplementedError, "offloaded"):
            offline.build(computed_on_host(function), LARGE)


if __name__ == "__main__":
    absltest.main()

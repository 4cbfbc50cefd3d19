"""For tests of CPU kernels inside XLA, which must run on the CPU of a machine with a GPU too."""

import jax
import numpy as np
from absl.testing import parameterized

from jax_elemwise.cpu import launch

X = np.random.default_rng(0).standard_normal((509, 1031)).astype(np.float32)


def has_kernel(function, *args):
    return launch.TARGET in jax.jit(function).lower(*args).compile().as_text()


class CpuTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))

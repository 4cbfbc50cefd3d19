"""Compares a fused function with `jit` of it, on XLA and in a kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_elemwise as je
from jax_elemwise.core import lowering
from tests.support import harness, ulps

BACKENDS = ("xla", harness.KERNEL)


def normal(*shape, dtype=np.float32, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


class FusedTestCase(parameterized.TestCase):
    def run_on(self, backend, function, *args, kernels=1):
        """`function(*args)` under a new `jit`, having checked how many kernels it lowers to."""
        with je.backend(backend), lowering.recording() as routes:
            results = jax.jit(lambda *xs: function(*xs))(*args)
        found = [route for route in routes if route.kernel and route.kernel.nests]
        self.assertLen(found, 0 if backend == "xla" else kernels)
        return results

    def assert_close(self, got, want, tolerance=2e-6):
        self.assertEqual(jax.tree.structure(got), jax.tree.structure(want))
        for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            self.assertEqual(jax.typeof(x), jax.typeof(y))
            np.testing.assert_allclose(ulps.widen(x), ulps.widen(y), tolerance, tolerance)

    def check(self, function, *args, kernels=1):
        want = jax.jit(function)(*args)
        for backend in BACKENDS:
            self.assert_close(self.run_on(backend, je.fuse(function), *args, kernels=kernels), want)

    def check_gradients(self, function, *args):
        def backward(f, cotangents, *args):
            return jax.vjp(f, *args)[1](cotangents)

        cotangents = jax.tree.map(
            lambda y: normal(*y.shape, seed=9), jax.eval_shape(function, *args)
        )
        want = jax.jit(functools.partial(backward, function))(cotangents, *args)
        for backend in BACKENDS:
            ours = functools.partial(backward, je.fuse(function))
            self.assert_close(self.run_on(backend, ours, cotangents, *args), want, 1e-5)

"""Sums in a CPU kernel, on terms whose rounding errors do not cancel."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import operands
from tests.support.on_cpu import CpuTest

DTYPES = ("float32", "float64")
LEVELS = np.random.default_rng(0).uniform(1, 2, (64, 1))


def in_kernel(function, *args):
    with jax.enable_x64(), operands.backend("cpu"):
        return jax.device_get(je.fuse(function)(*args))


def equal_terms(length, dtype):
    return LEVELS.astype(dtype).repeat(length, 1)


def long_tail(length, dtype):
    """Each term after the first is too small to change it."""
    x = equal_terms(length, dtype)
    x[:, 1:] *= np.finfo(dtype).eps / 4
    return x


def spread_sums(x):
    return jnp.broadcast_to(abs(x).sum(-1, keepdims=True), x.shape)


class SumsTest(CpuTest):
    def assert_are_row_sums(self, got, x):
        """With only two different terms in a row, the reference takes just two roundings."""
        want = x[:, 0] + x[:, 1].astype(np.float64) * (x.shape[1] - 1)
        np.testing.assert_allclose(got, want, 3 * np.finfo(x.dtype).eps)

    @parameterized.product(terms=(equal_terms, long_tail), length=(768, 50_257), dtype=DTYPES)
    def test_the_error_of_a_row_does_not_grow_with_it(self, terms, length, dtype):
        x = terms(length, dtype)
        self.assert_are_row_sums(in_kernel(spread_sums, x)[:, 0], x)

    @parameterized.product(terms=(equal_terms, long_tail), length=(2000, 4096), dtype=DTYPES)
    def test_a_closing_sum_along_rows(self, terms, length, dtype):
        x = terms(length, dtype)
        self.assert_are_row_sums(in_kernel(lambda x: abs(x).sum(-1), x), x)

    @parameterized.product(terms=(equal_terms, long_tail), dtype=DTYPES)
    def test_a_closing_sum_down_columns(self, terms, dtype):
        x = terms(64, dtype)
        self.assert_are_row_sums(in_kernel(lambda x: abs(x).sum(0), x.T), x)

    @parameterized.product(length=(512, 4096), dtype=DTYPES)
    def test_a_constant_row_is_its_own_mean(self, length, dtype):
        centred = in_kernel(lambda x: x - x.mean(-1, keepdims=True), equal_terms(length, dtype))
        np.testing.assert_array_equal(centred, 0)

    @parameterized.parameters(jnp.float32, jnp.bfloat16)
    def test_a_softmax_over_a_vocabulary_counts_its_tail(self, dtype):
        logits = np.full((2, 128_000), -17, dtype)
        logits[:, 0] = 0
        best = in_kernel(lambda x: jax.nn.softmax(x.astype(np.float32)), logits)[:, 0]
        np.testing.assert_allclose(best, 1 / (1 + 127_999 * np.exp(-17.0)), 4e-7)

    def test_a_bfloat16_log_probability_counts_the_tail_too(self):
        logits = np.full((2, 128_000), -17, jnp.bfloat16)
        logits[:, 0] = 0
        best = in_kernel(jax.nn.log_softmax, logits)[:, 0].astype(np.float64)
        np.testing.assert_allclose(best, -np.log1p(127_999 * np.exp(-17.0)), 2**-8)

    def test_a_sum_down_columns_of_scaled_integers(self):
        x = np.arange(1, 4097, dtype=np.int32)[None].repeat(32, 0)
        got = in_kernel(lambda x: (x.astype(np.float32) * 1.1).sum(0), x)
        np.testing.assert_allclose(got, x[0].astype(np.float32) * np.float32(1.1) * 32, 2**-23)

    @parameterized.parameters(0, 1)
    def test_infinities_and_overflow_are_as_in_a_plain_sum(self, axis):
        x = np.ones((64, 640), np.float32)
        x[:2, 3], x[2, 200], x[3] = np.inf, np.nan, 2e37
        x[1, 600] = x[4, 9] = -np.inf
        got = in_kernel(lambda x: (x * x[:1, :1]).sum(axis), x if axis else x.T)
        np.testing.assert_array_equal(got[:6], [np.inf, np.nan, np.nan, np.inf, -np.inf, 640])


if __name__ == "__main__":
    absltest.main()

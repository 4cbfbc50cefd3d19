"""What replaces an op's formula on dtypes without kernels, and in JAX's other interpreters."""

import operator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise.core import primitive
from tests.support import operands, table
from tests.support.records import EVERY_ROW

DTYPES = tuple(map(np.dtype, (np.float32, np.int32)))
RELATIONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def sample(row):
    chosen = row.id in ("ceil_divide", "rmulh") or table.one_in(row, 8, salt=11)
    return [(dtype, "auto") for dtype in DTYPES if chosen]


def every(dtype):
    info = jnp.iinfo(dtype)
    return np.arange(info.min, info.max + 1)


class FallbackTest(parameterized.TestCase):
    @table.cases(EVERY_ROW, DTYPES, sample, backends=["auto"])
    def test_the_reference_is_the_same_function(self, row, dtype, _):
        dtypes = operands.dtypes_for(row, dtype)
        given = operands.ordinary(row, dtypes, [64] * len(dtypes))
        with mock.patch.object(primitive, "bind", wraps=primitive.as_reference) as reference:
            with jax.disable_jit():
                got = row.ours(*given)
            reference.assert_called()
        for pair in zip(*map(jax.tree.leaves, (got, row.ours(*given))), strict=True):
            x, y = (np.asarray(each, float) for each in pair)
            np.testing.assert_allclose(x, y, *(1e-3, 1e-4) if pair[1].dtype.kind == "f" else (0,))

    @parameterized.parameters(jnp.int4, jnp.uint4, jnp.float8_e4m3fnuz)
    def test_ceil_divide_rounds_up(self, dtype):
        a = np.array([7, 6, 5, 0] if dtype == jnp.uint4 else [7, -7, 6, -1, 0])
        got = je.ceil_divide(jnp.asarray(a, dtype), jnp.asarray(2, dtype))
        self.assertEqual(got.dtype, dtype)
        np.testing.assert_array_equal(np.asarray(got, float), np.ceil(a / 2))

    @parameterized.product(dtype=(jnp.int4, jnp.uint4), number=(-100, -1, 3, 16, 100))
    def test_a_number_beside_4_bit_integers_does_not_wrap(self, dtype, number):
        values = every(dtype)
        x = jnp.asarray(values, dtype)
        for name, relation in RELATIONS.items():
            np.testing.assert_array_equal(getattr(je, name)(x, number), relation(values, number))
        bounded = lambda y: np.clip(y, values[0], values[-1]).tolist()
        self.assertEqual(je.maximum(x, number).tolist(), bounded(np.maximum(values, number)))
        self.assertEqual(je.clip(x, -100, number).tolist(), bounded(np.minimum(values, number)))
        self.assertEqual(je.cond_lt_mov(x, number, 1).tolist(), (values < number).tolist())
        self.assertEqual(je.hard_tanh(x).tolist(), np.clip(values, -1, 1).tolist())

    def test_a_number_beyond_a_float_without_infinities_does_not_become_nan(self):
        x = jnp.asarray([-2, 0, 240], jnp.float8_e4m3fnuz)
        self.assertEqual(je.less(x, 1000.0).tolist(), [True] * 3)
        self.assertEqual(je.minimum(x, 1000.0).tolist(), x.tolist())


if __name__ == "__main__":
    absltest.main()

"""Every op and its gradient on operands whose types hold more than a shape and a default dtype."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import operands, table
from tests.support.derivatives import reverse
from tests.support.records import EVERY_ROW

WIDE = tuple(map(np.dtype, (np.float64, np.int64)))
NARROW = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.int32)))
ALWAYS = ("divide", "remainder", "sigmoid", "squareplus")
# JAX's own functions raise for explicit 64-bit dtypes, and so ours do.
JAX_NEEDS_X64 = ("ldexp", "log10", "log_ndtr", "ndtr")


def cases(rows, dtypes, one_in):
    """By default, one row of `one_in` runs, and those in `ALWAYS`."""

    def sample(row):
        chosen = row.id in ALWAYS or table.one_in(row, one_in, salt=7)
        return [(dtype, "auto") for dtype in dtypes if chosen]

    return table.cases(rows, dtypes, sample, backends=["auto"])


def results(row, args):
    differentiable = any(row.partials) and args[0].dtype in operands.FLOATS
    both = lambda *xs: (row.ours(*xs), reverse(row.ours, row, xs) if differentiable else ())
    return jax.tree.leaves(jax.jit(both)(*args))


@contextlib.contextmanager
def explicit_x64():
    before = jax.config.jax_explicit_x64_dtypes
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    try:
        yield
    finally:
        jax.config.update("jax_explicit_x64_dtypes", before)


class OperandTypesTest(parameterized.TestCase):
    @cases([row for row in EVERY_ROW if row.id not in JAX_NEEDS_X64], WIDE, one_in=12)
    def test_explicit_64_bit_dtypes_keep_their_digits(self, row, dtype, _):
        dtypes = operands.dtypes_for(row, dtype)
        given = operands.ordinary(row, dtypes, [64] * len(dtypes))
        with explicit_x64(), self.assertNoLogs("jax_elemwise", "WARNING"):
            got = results(row, [jnp.asarray(x, x.dtype) for x in given])
        with jax.enable_x64():
            want = results(row, given)
        for x, y in zip(got, want, strict=True):
            # The results of integers are floats of the default width.
            self.assertTrue(x.dtype == y.dtype or dtype.kind == "i")
            rtol = 4 * np.finfo(x.dtype).eps if x.dtype.kind == "f" else 0
            np.testing.assert_allclose(x, np.asarray(y).astype(x.dtype), rtol)

    @parameterized.parameters(je.alibi, je.sinusoidal)
    def test_a_generator_takes_an_explicit_float64(self, generator):
        with explicit_x64():
            got = generator(5, 12, np.float64)
        with jax.enable_x64():
            np.testing.assert_array_equal(got, generator(5, 12, np.float64), strict=True)

    @cases([row for row in EVERY_ROW if len(row.operands) > 1], NARROW, one_in=12)
    def test_a_sharded_operand_meets_a_replicated_one(self, row, dtype, _):
        dtypes = operands.dtypes_for(row, dtype)
        given = operands.ordinary(row, dtypes, [(4, 8)] * len(dtypes))
        want = results(row, given)
        with jax.set_mesh(jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")[:2])):
            for sharded in (0, len(given) - 1):
                specs = [jax.P("i") if i == sharded else jax.P() for i in range(len(given))]
                got = results(row, list(map(jax.device_put, given, specs)))
                for x, y in zip(got, want, strict=True):
                    np.testing.assert_allclose(np.float64(x), np.float64(y), 1e-6)


if __name__ == "__main__":
    absltest.main()

"""Every op against JAX on ordinary inputs, under `jit` and `vmap`.

The default run gives each row one dtype. `--full` gives it every kernel dtype that JAX accepts.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import accuracy, harness, operands, table, ulps
from tests.support.records import TABLE

SHAPE = (3, 43)
IMPRECISE_IN_JAX = ("betaln",)  # even in float64, it has only six digits
# Formulas that move values up and down by large powers of two.
RESCALED = ("sigmoid", "silu", "mish", "gelu", "gelu_tanh", "softplus", "erfc", "exp", "mul_add")


def usual_dtype(row):
    return table.rotated(row, operands.KINDS[row.operands.lstrip("b")[0]])[0]


def jax_has(row):
    modules = (jnp, jax.nn, jax.lax, jax.scipy.special)
    return any(getattr(module, row.name, None) is row.jax for module in modules)


@table.shared_by_backends
def jitted(row):
    return jax.jit(row.theirs)


def reference(row, args, result_dtype):
    """An exact op's value, or else JAX's, in float64 so that its rounding errors do not count."""
    floats = jnp.issubdtype(result_dtype, jnp.floating)
    wide = [
        ulps.widen(x) if x.dtype in operands.FLOATS or (floats and letter in "fna") else x
        for x, letter in zip(args, row.operands, strict=True)
    ]
    if jax_has(row) and not row.exact and row.id not in IMPRECISE_IN_JAX:
        return np.asarray(jitted(row)(*wide))
    with np.errstate(all="ignore"):
        return np.asarray(row.value(*np.broadcast_arrays(*wide)))


class OpsTest(parameterized.TestCase):
    def assert_matches(self, row, got, args, backend=harness.KERNEL):
        expected = jax.eval_shape(row.theirs, *args)
        self.assertEqual((got.shape, got.dtype), (expected.shape, expected.dtype))
        want = reference(row, args, got.dtype)
        if got.dtype not in operands.FLOATS:
            np.testing.assert_array_equal(got, want)
            return
        if backend == "xla" and harness.ON_GPU and row.id in accuracy.PLAIN_ARITHMETIC:
            close = ulps.errors(got, want) <= accuracy.xlas_own_bound(got.dtype)
        elif row.exact:
            close = ulps.errors(got, ulps.rounded(ulps.widen(want), got.dtype)) == 0
        else:
            # JAX's float64 formulas lose digits in their tails. The accuracy tests hold the bounds.
            near = np.abs(ulps.widen(got) - want) <= 1e-12 * np.fmax(1, np.abs(want))
            wide = got.dtype.itemsize > 2
            scale = row.scale(*map(ulps.widen, args)) if row.scale and wide else 0
            close = near | (ulps.errors(got, want, scale=scale) <= (row.ulp if wide else 1))
        self.assertTrue(close.all(), f"{np.asarray(got)[~close]} for {want[~close]}")

    # The accuracy tests cover the XLA route on every run.
    @table.cases(TABLE, operands.KERNEL_DTYPES, lambda row: [(usual_dtype(row), harness.KERNEL)])
    @np.errstate(invalid="ignore", divide="ignore")
    def test_matches_jax_under_jit_and_vmap(self, row, dtype, backend):
        args = operands.ordinary(row, operands.dtypes_for(row, dtype), [SHAPE] * len(row.operands))
        with jax.enable_x64():
            with operands.backend(backend):
                results = jax.jit(lambda *xs: (row.ours(*xs), jax.vmap(row.ours)(*xs)))(*args)
            for got in results:
                self.assert_matches(row, got, args, backend)

    @parameterized.named_parameters(
        (row.id, row)
        for row in TABLE
        if len(row.operands) > 1 and (harness.FULL or operands.seed(row) % 16 == 0)
    )
    @np.errstate(invalid="ignore", divide="ignore")
    def test_maps_some_operands_and_broadcasts_the_others(self, row):
        dtypes = operands.dtypes_for(row, usual_dtype(row))
        first, *rest = operands.ordinary(
            row, dtypes, [(5, 3, 7), (1, 7), (5, 1), ()][: len(dtypes)]
        )
        with jax.enable_x64():
            with operands.backend(harness.KERNEL):
                got = jax.vmap(row.ours, (1, *[None] * len(rest)))(first, *rest)
            batch = (3, 5, 7)
            args = [np.moveaxis(first, 1, 0), *(np.broadcast_to(x, batch) for x in rest)]
            self.assert_matches(row, got, args)

    @parameterized.named_parameters(
        (row.id, row) for row in TABLE if any(row.partials) and (harness.FULL or row.id in RESCALED)
    )
    def test_a_single_element_gives_what_an_array_does_on_xla(self, row):
        # XLA merges more constants when they are not broadcast, which can overflow.
        def derivatives(*args):
            def along(function):
                position = next(i for i, partial in enumerate(row.partials) if partial)

                def slope(*args):
                    def moved(x):
                        return function(*args[:position], x, *args[position + 1 :])

                    return jax.jvp(moved, (args[position],), (jnp.ones_like(args[position]),))[1]

                return slope

            orders = [row.ours, along(row.ours), along(along(row.ours))]
            return [function(*args) for function in orders[: 3 if harness.FULL else 2]]

        accepted = (d for d in operands.FLOATS[:4] if operands.accepted(row, d))
        for dtype in accepted if harness.FULL else [np.dtype(np.float32)]:
            dtypes = operands.dtypes_for(row, dtype)
            args = operands.ordinary(row, dtypes, [(8,)] * len(dtypes))
            with self.subTest(dtype.name), jax.enable_x64(dtype == np.float64), je.backend("xla"):
                # One program holds both, so that it is compiled once.
                both = jax.jit(lambda whole, one: (derivatives(*whole), derivatives(*one)))
                for i in range(8):
                    whole, one = map(ulps.widen, jax.device_get(both(args, [x[i] for x in args])))
                    tolerance = 16 * float(jnp.finfo(dtype).eps)
                    np.testing.assert_allclose(one, whole[:, i], tolerance, tolerance)

    def test_every_public_op_has_a_row(self):
        tested = {inspect.unwrap(getattr(je, row.name)) for row in TABLE}
        # These return two arrays, depend on the dtype, or split an axis. Each has tests of its own.
        tested |= set(
            map(inspect.unwrap, (je.divmod, je.frexp, je.modf, je.astype, je.nextafter, je.glu))
        )
        ops = [name for name in je.__all__ if hasattr(jnp, name) or hasattr(jax.nn, name)]
        self.assertEmpty([name for name in ops if inspect.unwrap(getattr(je, name)) not in tested])


if __name__ == "__main__":
    absltest.main()

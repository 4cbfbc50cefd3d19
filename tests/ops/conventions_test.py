"""Every op follows JAX's conventions: result types, errors and promotion settings.

The default run samples the dtypes. `--full` tries every pair.
"""

import itertools
import random
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import harness, operands
from tests.support.records import TABLE
from tests.support.records.record import Record

ROWS = (
    *TABLE,
    Record("divmod", jnp.divmod, np.divmod, "nn"),
    Record("frexp", jnp.frexp, np.frexp),
    Record("modf", jnp.modf, np.modf),
    Record("nextafter", jnp.nextafter, np.nextafter, "ff"),
)
BINARY = [row for row in ROWS if len(row.operands) > 1 and row.name != "prelu"]
# These also take a Python integer beside any integer type, which `lax` refuses.
MORE_LENIENT = ("shift_right_logical", "shift_right_arithmetic")
TAKE_LISTS = ("ndtr", "log_ndtr")  # as JAX's do
SAMPLES = 12 if harness.FULL else 1


def strong(dtype, shape=(2,)):
    return jax.ShapeDtypeStruct(shape, dtype)


def kinds_of_operand():
    dtypes = (*operands.KERNEL_DTYPES, np.complex64, jnp.int4)
    canonical = dict.fromkeys(map(jax.dtypes.canonicalize_dtype, dtypes))
    weak = (jax.dtypes.canonicalize_dtype(t) for t in (int, float, complex))
    return [*map(strong, canonical), *(jax.ShapeDtypeStruct((), t, weak_type=True) for t in weak)]


def signatures(row, samples):
    """Each pair of operand types, or a sample of them. Masks stay boolean."""
    kinds = kinds_of_operand()
    values = len(row.operands.replace("b", ""))
    pairs = itertools.product(kinds, repeat=min(values, 2))
    patterns = [(0, 1, 1, 0), (0, 0, 1, 1)][: 2 if values > 2 else 1]
    choices = [[pair[i] for i in pattern[:values]] for pair in pairs for pattern in patterns]
    if samples is not None:
        choices = random.Random(operands.seed(row)).sample(choices, samples)
    for choice in map(iter, choices):
        yield [strong(bool) if letter == "b" else next(choice) for letter in row.operands]


def outcome(function, args):
    """The results' types, or the type of the error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
            results = jax.eval_shape(function, *args)
    except Exception as error:
        return type(error)
    return [(y.shape, y.dtype, y.weak_type) for y in jax.tree.leaves(results)]


def natural(row, shapes):
    dtype = operands.KINDS[row.operands.lstrip("b")[0]][2]
    return list(map(strong, operands.dtypes_for(row, dtype), shapes))


def python_scalars(row):
    dtypes = {"b": bool, "i": np.int32}
    return [
        jax.ShapeDtypeStruct((), dtypes.get(letter, np.float32), weak_type=letter != "b")
        for letter in row.operands
    ]


class ConventionsTest(parameterized.TestCase):
    def assert_same_outcomes(self, row, all_args):
        ours, theirs = row.ours, row.theirs
        differences = []
        for args in all_args:
            got, want = outcome(ours, args), outcome(theirs, args)
            lenient = row.name in MORE_LENIENT and any(x.weak_type for x in args)
            if got != want and not (lenient and want is TypeError):
                types = [f"{'~' * x.weak_type}{x.dtype}{list(x.shape)}" for x in args]
                differences.append(f"{types}: {got}, where JAX has {want}")
        self.assertFalse(differences[:8], f"{len(differences)} signatures differ")

    @parameterized.named_parameters((row.id, row) for row in ROWS)
    def test_result_types_and_errors_equal_jax(self, row):
        with jax.enable_x64():
            self.assert_same_outcomes(row, signatures(row, None if harness.FULL else 2))
        self.assert_same_outcomes(row, [python_scalars(row), *signatures(row, SAMPLES)])

    @parameterized.named_parameters((row.id, row) for row in (ROWS if harness.FULL else BINARY))
    def test_strict_promotion_accepts_what_jax_accepts(self, row):
        with jax.numpy_dtype_promotion("strict"):
            same = natural(row, [(2,)] * len(row.operands))
            self.assert_same_outcomes(row, [same, *signatures(row, SAMPLES)])

    @parameterized.named_parameters((row.id, row) for row in BINARY)
    def test_shapes_that_do_not_broadcast_raise_jax_error_and_name_the_op(self, row):
        for other in ((4, 3), (3,)):
            args = natural(row, [(2, 5), *[other] * (len(row.operands) - 1)])
            expected = outcome(row.theirs, args)
            if row.name in MORE_LENIENT and len(other) == 1:
                expected = outcome(jnp.right_shift, args)
            with self.assertRaisesRegex(expected, rf"{row.name}\(.*\[2, 5\].*{other[0]}.*\)"):
                jax.eval_shape(row.ours, *args)

    @parameterized.named_parameters((row.id, row) for row in BINARY)
    def test_rank_promotion_can_be_forbidden(self, row):
        args = natural(row, [(2, 3), *[(3,)] * (len(row.operands) - 1)])
        with jax.numpy_rank_promotion("raise"):
            if row.name in MORE_LENIENT:
                self.assertIs(outcome(row.ours, args), ValueError)
            else:
                self.assert_same_outcomes(row, [args])

    @parameterized.named_parameters((row.id, row) for row in ROWS if row.id not in TAKE_LISTS)
    def test_a_list_is_refused_by_name_and_position(self, row):
        args = [[1, 2], *(np.ones((), x.dtype) for x in natural(row, [()] * len(row.operands))[1:])]
        with self.assertRaisesRegex(TypeError, rf"{row.name}\w* requires .*list.* at position 0"):
            row.ours(*args)

    def test_what_kernels_do_not_cover_runs_on_jax_primitives_alone(self):
        leaking = []
        for row in ROWS:
            traced = jax.make_jaxpr(row.ours)(*natural(row, [(2,)] * len(row.operands)))
            for eqn in (eqn for eqn in traced.eqns if "program" in eqn.params):
                operands = [x.aval.update(shape=(2,)) for x in eqn.invars]
                stock = str(jax.make_jaxpr(eqn.params["program"].reference)(*operands))
                leaking += [row.id] * bool(
                    re.search(r"= (intrinsic|rare|recast|choice|variant)\b", stock)
                )
        self.assertEmpty(leaking)

    def test_euclidean_division_of_4_bit_integers(self):
        a, b = jnp.array([-7, -7, 7, 5], jnp.int4), jnp.array([2, -3, -2, 0], jnp.int4)
        self.assertEqual(je.euclidean_divide(a, b).tolist(), [-4, 3, -3, 0])
        self.assertEqual(je.euclidean_mod(a, b).tolist(), [1, 2, 1, 0])

    def test_wrong_dtypes_are_named_with_the_op(self):
        with self.assertRaisesRegex(TypeError, r"bitwise_and\(float32\[2\], int32\[\]\)"):
            je.bitwise_and(jnp.ones(2), 1)
        with self.assertRaisesRegex(TypeError, r"negative\(bool\[1\]\)"):
            je.negative(jnp.array([True]))
        with self.assertRaisesRegex(TypeError, "masked_fill.*mask must be boolean, got float32"):
            je.masked_fill(jnp.ones(2), jnp.ones(2), True)
        with self.assertRaisesRegex(TypeError, "rmulh.*must be integers, got float32"):
            je.rmulh(1.0, 2)
        with self.assertRaisesRegex(TypeError, "round_shr_saturate.*dtype is float16"):
            je.round_shr_saturate(1, 2, jnp.float16)

    def test_a_huge_python_integer_is_a_float_where_jax_takes_it(self):
        for ours, theirs in ((je.gelu, jax.nn.gelu), (je.erf, jax.scipy.special.erf)):
            got, want = ours(2**40), theirs(2**40)
            self.assertEqual((got.item(), jax.typeof(got)), (want.item(), jax.typeof(want)))

    def test_an_unknown_backend_is_named(self):
        with self.assertRaisesRegex(ValueError, "'cuda'.*auto, cpu, pallas, xla, simulate"):
            je.backend("cuda")

    def test_astype_types_equal_jax(self):
        with jax.enable_x64():
            kinds = kinds_of_operand()
            pairs = list(itertools.product(kinds, [None, float, int, *(x.dtype for x in kinds)]))
            for x, dtype in pairs if harness.FULL else random.Random(0).sample(pairs, 30):
                with self.subTest(f"{x} {dtype}"), warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)
                    got, want = (outcome(lambda x: m.astype(x, dtype), [x]) for m in (je, jnp))
                    self.assertEqual(got, want)


if __name__ == "__main__":
    absltest.main()

"""8-bit ops, and integer division by a scalar, take few enough instructions to keep up with memory.

An H100 has time for about 7 instructions per byte moved, an eighth of them on the special-function
unit. These are counts, not timings.
"""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import offline
from tests.support import harness, operands
from tests.support.records import TABLE

ROWS = {row.id: row for row in TABLE}
DIVISIONS = (
    "floor_divide",
    "remainder",
    "fmod",
    "ceil_divide",
    "euclidean_divide",
    "euclidean_mod",
)
FLOAT8_OPS = (
    "add",
    "multiply",
    "negative",
    "maximum",
    "less",
    "sqrt",
    "reciprocal",
    "sign",
    "floor",
    "sigmoid",
    "silu",
    "cosh",
)


def stays_integer(row):
    args = [np.ones(2, d) for d in operands.dtypes_for(row, np.dtype(np.int8))]
    natural = set(row.operands) <= set("inab") and row.name != "positive"
    return natural and jax.eval_shape(row.theirs, *args).dtype.kind != "f"


class NarrowBudgetsTest(parameterized.TestCase):
    def assert_keeps_up(self, row, args):
        with je.backend("pallas"), jax.enable_x64():
            built = offline.build(row.ours, *args)
            size = jax.eval_shape(row.ours, *args).dtype.itemsize
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 0))
        budget = 7 * (size + sum(x.dtype.itemsize for x in args if x.shape))
        elements = built.hot.stored_bytes / size
        self.assertLessEqual(built.hot.count() / elements, budget, built.hot.opcodes)
        self.assertLessEqual(built.hot.slow_unit / elements, budget / 8, built.hot.opcodes)

    @parameterized.named_parameters(
        (f"{name}_{dtype}", ROWS[name], jnp.dtype(dtype))
        for name, dtype in (
            [(row.id, "int8") for row in TABLE if stays_integer(row)]
            + [(name, "float8_e4m3fn") for name in FLOAT8_OPS]
            if harness.FULL
            else [("fmod", "int8"), ("power", "int8"), ("silu", "float8_e4m3fn")]
        )
    )
    def test_8_bit_op(self, row, dtype):
        dtypes = operands.dtypes_for(row, dtype)
        self.assert_keeps_up(row, [jax.ShapeDtypeStruct((1 << 22,), d) for d in dtypes])

    @parameterized.named_parameters(
        (f"{name}_{dtype}", ROWS[name], dtype)
        for name, dtype in (
            [(name, d) for name in DIVISIONS for d in ("int8", "uint8", "int16", "int32", "int64")]
            if harness.FULL
            else [("floor_divide", "int8"), ("remainder", "int32")]
        )
    )
    def test_division_by_a_scalar(self, row, dtype):
        self.assert_keeps_up(row, [jax.ShapeDtypeStruct(s, dtype) for s in ((1 << 22,), ())])


if __name__ == "__main__":
    absltest.main()

"""An op's results do not depend on what XLA's simplifier finds around it.

The default run takes a third of the inexact ops, or their gradients, through random surroundings in
one dtype each. `--full` takes every op and gradient in every float dtype.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise.ir import portable
from tests.support import harness, operands, surroundings, swapping
from tests.support.records import TABLE
from tests.support.records.activations import PARAMETRIC

SIGMOID = 1 / (1 + math.exp(-0.3))
SIGMOID_SLOPE, ERF_SLOPE = SIGMOID * (1 - SIGMOID), 2 / math.sqrt(math.pi) * math.exp(-0.09)


def _installed_sigmoid():
    with swapping.installed():
        return jax.nn.sigmoid(0.3)


# The exact result, the function and its arguments.
KNOWN = {
    "constant": (SIGMOID, lambda: je.sigmoid(0.3)),
    "constant_array": (0.5, lambda: je.sigmoid(jnp.zeros(4))),
    "constant_in_fuse": (SIGMOID, lambda t: je.fuse(lambda a: a * je.sigmoid(0.3))(t), 1.0),
    "constant_under_install": (SIGMOID, _installed_sigmoid),
    "constant_gradient": (SIGMOID, lambda t: t * jax.grad(je.softplus)(0.3), 1.0),
    "scaled_sigmoid": (1e-14 * SIGMOID_SLOPE, jax.grad(lambda x: 1e-14 * je.sigmoid(x)), 0.3),
    "scaled_erf": (1e-14 * ERF_SLOPE, jax.grad(lambda x: 1e-14 * je.erf(x)), 0.3),
    "huge_constant": (1e30, lambda: je.squareplus(np.float32(1e30))),
    "log_of_power": (np.nan, lambda x: je.log(je.power(x, x)), -1.5),
    "overflow_after_a_product": (np.inf, lambda x: jax.grad(je.exp2)(x * x), 3600.0),
    # The square is 1 - 2^-12 + 2^-26, which rounds to 1 - 2^-12.
    "rounded_product": (4096, lambda x: jax.grad(je.log1p)(-x * x), 1 - 2.0**-13),
    # The sum is 30.9375, which rounds to 31.
    "rounded_sum": (31, lambda x: je.trunc(x + 2.8125).astype("f4"), jnp.bfloat16(28.125)),
}

ROWS = [row for row in (*TABLE, *PARAMETRIC) if row.operands.lstrip("b")[0] in "fna"]
# Each is at most one operation of XLA's, which rewrites it as it does `jnp`'s.
_SUMS_AND_PRODUCTS = ("positive", "negative", "add", "subtract", "multiply")
PLAIN = {
    "value": (*_SUMS_AND_PRODUCTS, "square", "divide", "reciprocal", "sqrt"),
    "gradient": (*_SUMS_AND_PRODUCTS, "fma", "linear"),
}
KINDS = {"value": surroundings.value_of, "gradient": surroundings.gradient_of}
# float32 and float64 formulas are the longest, and scale by the largest constants.
ROTATION = (*map(np.dtype, ("f4", "f4", "f8")), *operands.FLOATS)


def _sweep():
    for row in ROWS:
        kinds = list(KINDS)[: 1 + any(row.partials)]
        if harness.FULL:
            chosen = [(kind, dtype) for kind in kinds for dtype in operands.FLOATS]
        else:
            turn, kind = divmod(operands.seed(row), len(kinds))
            skip, turn = divmod(turn, len(ROTATION))
            chosen = [] if row.exact or skip % 3 else [(kinds[kind], ROTATION[turn])]
        for kind, dtype in chosen:
            if row.id not in PLAIN[kind]:
                yield f"{row.id}_{kind}_{dtype}", row, KINDS[kind], dtype


class SimplifierTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in KNOWN.items())
    def test_a_formula_is_not_merged_with_its_surroundings(self, want, function, *args):
        np.testing.assert_allclose(jax.jit(function)(*args), want, rtol=4 * 2.0**-23)

    @parameterized.parameters("mish", "softplus")
    def test_the_gradient_of_a_chain_grows_linearly(self, name):
        def instructions(steps):
            def chain(a):
                for _ in range(steps):
                    a = getattr(je, name)(a) * 1.01 + 0.1
                return a.sum()

            with je.backend("xla"):
                return jax.jit(jax.grad(chain)).lower(jnp.ones(64)).compile().as_text().count(" = ")

        self.assertLess(instructions(12), 2.25 * instructions(6))

    @parameterized.named_parameters(_sweep())
    def test_random_surroundings(self, row, kind, dtype):
        if not operands.accepted(row, dtype):
            dtype = np.dtype(np.float32)
        with jax.enable_x64(dtype == np.float64), je.backend("xla"):
            count = 12 if harness.FULL else 3
            found = surroundings.mismatches(kind(row, dtype), dtype, count, operands.seed(row))
            self.assertEqual(list(found)[:3], [])

    def test_the_sweep_notices_a_formula_without_barriers(self):
        row, dtype = next(x for x in ROWS if x.id == "sigmoid"), np.dtype(np.float32)
        program = jax.make_jaxpr(je.sigmoid)(0.5).eqns[-1].params["program"]
        bare = dataclasses.replace(
            surroundings.value_of(row, dtype), function=lambda x: portable.interpret(program, x)
        )
        self.assertIsNotNone(next(surroundings.mismatches(bare, dtype, 12, 0), None))


if __name__ == "__main__":
    absltest.main()

"""Inputs on which other libraries have failed. Each row of the data file names the report."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import operands, ulps
from tests.support.paths import DATA

CASES = json.loads((DATA / "edge_cases.json").read_text())


def array(values, dtype):
    return np.array([float(v) if isinstance(v, str) else v for v in values]).astype(dtype)


class EdgeCasesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{case['id'].replace('-', '_')}_{backend}", case, backend)
        for case in CASES
        for backend in operands.BACKENDS
        if backend in case.get("backends", [backend])
    )
    def test_holds(self, case, backend):
        dtype = jnp.dtype(case["dtype"])
        args = [array(x, dtype) if isinstance(x, list) else x for x in case["args"]]

        def function(*args):
            return getattr(je, case["op"])(*args, **case.get("kwargs", {}))

        def gradient(x, *rest):
            return jax.vjp(lambda x: function(x, *rest), x)[1](np.ones_like(x))[0]

        with operands.backend(backend):
            got = np.asarray((gradient if case.get("grad") else function)(*args))

        want = array(case["want"], bool if isinstance(case["want"][0], bool) else dtype)
        self.assertEqual(got.dtype, want.dtype)
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            self.assertLessEqual(ulps.errors(got, want).max(), case.get("ulp", 0), (got, want))


if __name__ == "__main__":
    absltest.main()

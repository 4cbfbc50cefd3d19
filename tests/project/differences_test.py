"""Every row of the differences page is true, for this library and for JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import harness, operands
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "reference" / "differences.md"
ROWS = re.findall(r"^\|[^|]+\| `(.+)` \| `(.+)` \| `(.+)` \|$", PAGE.read_text(), re.M)
NAMES = ("full", "int8", "uint8", "int32", "uint32", "bfloat16", "float16", "float32")
SCOPE = {"grad": jax.grad, "inf": np.inf, **{name: getattr(jnp, name) for name in NAMES}}


class Jax:
    def __getattr__(self, name):
        modules = (jnp, jax.nn, jax.scipy.special, jax.lax)
        return next(getattr(module, name) for module in modules if hasattr(module, name))


def shown(call, module):
    """The result as the page writes it: enough digits for its dtype, or the error's type."""
    try:
        value = eval(call, {**SCOPE, "f": module})
    except (TypeError, NotImplementedError) as error:
        return type(error).__name__
    if value.dtype.kind in "iu" or (abs(value.item()) < 1e9 and value.item() % 1 == 0):
        return f"{value.item():.0f}"
    return f"{value.item():.{4 if value.dtype.itemsize < 4 else 5}g}"


class DifferencesTest(parameterized.TestCase):
    def test_no_row_is_missed(self):
        self.assertLen(ROWS, len(re.findall(r"^\|.*\bf\.\w", PAGE.read_text(), re.M)))

    @parameterized.parameters(ROWS)
    def test_row_is_true(self, call, ours, theirs):
        self.assertNotEqual(ours, theirs)
        for backend in operands.BACKENDS if harness.FULL else ["xla"]:
            with operands.backend(backend):
                self.assertEqual(shown(call, je), ours, backend)
        # The page gives JAX 0.11's values. Later versions have corrected some of them.
        if jax.__version_info__ < (0, 12):
            with jax.default_device(jax.devices("cpu")[0]):
                self.assertEqual(shown(call, Jax()), theirs)


if __name__ == "__main__":
    absltest.main()

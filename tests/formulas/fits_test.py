"""The stored coefficients are those that the scripts in `tools/` fit."""

import runpy
import sys
from unittest import mock

from absl.testing import absltest, parameterized

from tests.support import harness
from tests.support.paths import ROOT

TOOLS = ROOT / "tools"


class FitsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("fit_activations.py", 1, ["constants_text"]),
        ("fit_transcendental.py", 1, []),
        ("fit_special.py", 6, []),
        ("fit_vector.py", 6, ["eighths_text", "two_over_pi_text"]),
    )
    def test_the_coefficients_are_those_of_the_script(self, name, one_in, other_parts):
        with mock.patch.object(sys, "path", [str(TOOLS), *sys.path]):
            script = runpy.run_path(str(TOOLS / name))
        stored, tables = script["TARGET"].read_text(), script["TABLES"]
        fitting, parts = sys.modules["fitting"], [script[part]() for part in other_parts]
        if harness.FULL or one_in == 1:
            self.assertEqual("\n".join([fitting.module_text(name, tables), *parts]), stored)
        else:
            for text in (*map(fitting.table_text, tables[::one_in]), *parts):
                self.assertIn(text, stored)
        defined = runpy.run_path(str(script["TARGET"]))
        names = [key for key, value in defined.items() if key.isupper() and isinstance(value, dict)]
        self.assertCountEqual(names, [table.name for table in tables])


if __name__ == "__main__":
    absltest.main()

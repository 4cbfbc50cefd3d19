"""docs/reference/ops.md is current. If this fails, run `python tools/reference.py <row>`.

Measuring is slow, so the default run measures a few rows again, and `--full` measures them all.
"""

import functools
import inspect
import runpy
import types

from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import harness, operands
from tests.support.paths import ROOT
from tests.support.records import TABLE

tool = types.SimpleNamespace(**runpy.run_path(str(ROOT / "tools/reference.py")))


@functools.cache
def page():
    return tool.parse(tool.PAGE.read_text())


def rows(*default):
    chosen = (row for row in tool.ROWS if harness.FULL or row.id in default)
    return parameterized.named_parameters((row.id, row) for row in chosen)


class ReferenceTest(parameterized.TestCase):
    def test_the_page_is_what_the_tool_writes(self):
        self.assertEqual(tool.PAGE.read_text(), tool.render(page()))

    def test_it_lists_every_row_of_the_table_once(self):
        self.assertContainsSubset([row.id for row in TABLE], [row.id for row in tool.ROWS])
        self.assertCountEqual(page(), map(tool.label, tool.ROWS))

    def test_it_names_every_exported_op(self):
        text = tool.PAGE.read_text()
        for name in je.__all__:
            function = getattr(je, name)
            if ".ops." in getattr(function, "__module__", "") and not inspect.isclass(function):
                self.assertRegex(text, rf"`{name}[`(]")

    def test_its_errors_are_within_the_bounds(self):
        for row in tool.ROWS:
            _, *cells, _ = page()[tool.label(row)]
            for dtype, cell in zip(tool.MEASURED, cells, strict=True):
                self.assertEqual(cell == "exact", row.exact, row.id)
                if not row.exact and (cell != "–" or operands.accepted(row, dtype)):
                    bound = row.ulp if dtype.itemsize > 2 else 0.99
                    missed = f"{row.id} in {dtype} must be within {bound} ULP"
                    self.assertRegex(cell, r"^\d\.\d\d /", missed)
                    self.assertLessEqual(float(cell.split()[0]), bound, missed)

    def test_its_dtypes_are_current(self):
        for row in tool.ROWS:
            if harness.FULL or operands.seed(row) % 10 == 0:
                self.assertEqual(page()[tool.label(row)][0], tool.dtypes(row), row.id)

    @rows("tanh", "gelu")
    def test_its_errors_are_current(self, row):
        # Another XLA, libdevice or CPU moves the worst case a little. JAX's own may move freely.
        cells = zip(tool.MEASURED, page()[tool.label(row)][1:-1], strict=True)
        for dtype, cell in [] if row.exact else list(cells)[: 4 if harness.FULL else 2]:
            if cell == "–":
                continue
            ours, _ = tool.errors(row, dtype)
            slack = 1 if dtype.itemsize > 2 else 0.03
            self.assertAlmostEqual(float(cell.split()[0]), ours, delta=slack, msg=dtype)

    @rows("tanh", "gelu", "sin")
    def test_its_instruction_counts_are_current(self, row):
        # Another ptxas schedules a little differently.
        listed = float(page()[tool.label(row)][-1].split()[0])
        self.assertAlmostEqual(listed, tool.instructions(row)[0], delta=1 + listed / 10)


if __name__ == "__main__":
    absltest.main()

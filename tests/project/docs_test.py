"""The examples in the manual and in docstrings run, and the manual's links lead somewhere."""

import ast
import contextlib
import doctest
import io
import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import harness  # noqa: F401
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = sorted(ROOT.glob("jax_elemwise/**/*.py"))
PYTHON_BLOCK = re.compile(r"^```(?:python|pycon)\n(.*?)^```", re.M | re.S)


def named(paths, marker):
    chosen = (path for path in paths if path.exists() and marker in path.read_text())
    return [(re.sub(r"\W", "_", str(path.relative_to(ROOT))), path) for path in chosen]


def scope():
    return {"__name__": "__main__", "je": je, "jax": jax, "jnp": jnp, "np": np}


class ExamplesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        # Examples may write files, and may leave the plugin installed.
        self.enter_context(contextlib.chdir(self.enter_context(tempfile.TemporaryDirectory())))
        self.addCleanup(je.uninstall)

    def assert_session_matches(self, text, names, path, line):
        session = doctest.DocTestParser().get_doctest(text, {}, path.name, str(path), line)
        session.globs = names
        flags, complaints = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS, io.StringIO()
        runner = doctest.DocTestRunner(optionflags=flags, verbose=False)
        outcome = runner.run(session, out=complaints.write, clear_globs=False)
        self.assertGreater(outcome.attempted, 0)
        self.assertEqual(outcome.failed, 0, complaints.getvalue())

    @parameterized.named_parameters(named(PAGES, "```py"))
    def test_blocks_run_in_order(self, page):
        text, names = page.read_text(), scope()
        blocks = list(PYTHON_BLOCK.finditer(text))
        self.assertNotEmpty(blocks)
        for block in blocks:
            line = text.count("\n", 0, block.start(1))
            if block[1].startswith(">>>"):
                self.assert_session_matches(block[1], names, page, line)
            else:
                exec(compile("\n" * line + block[1], str(page), "exec"), names)

    @parameterized.named_parameters(named(MODULES, ">>> "))
    def test_docstrings_show_true_output(self, module):
        for node in ast.walk(ast.parse(module.read_text())):
            documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if documented and ">>> " in (text := ast.get_docstring(node) or ""):
                with self.subTest(getattr(node, "name", "module")):
                    self.assert_session_matches(text, scope(), module, node.body[0].lineno - 1)


class LinksTest(parameterized.TestCase):
    @parameterized.named_parameters(named(PAGES, ""))
    def test_relative_links_exist(self, page):
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
        self.assertEmpty([target for target in targets if not (page.parent / target).exists()])

    def test_readme_links_to_every_page(self):
        readme = PAGES[0].read_text()
        pages = (page.relative_to(ROOT).as_posix() for page in PAGES[1:])
        self.assertEmpty([page for page in pages if f"]({page})" not in readme])


if __name__ == "__main__":
    absltest.main()

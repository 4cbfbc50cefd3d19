"""The rules of the package's structure, checked on its source."""

import ast
import graphlib
import pathlib
import re

from absl.testing import absltest

ROOT = pathlib.Path(__file__).resolve().parent.parent
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("jax_elemwise/**/*.py")
}
# Imports inside a function that lead back: XLA calls the pass, which builds programs of its own,
# and the emitter alone knows which primitives it covers.
CALLBACKS = {
    "jax_elemwise.plugin.hook": {"jax_elemwise.plugin.passes.swap"},
    "jax_elemwise.pallas.support": {"jax_elemwise.pallas.scalar"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else node.module for name in members)


class ArchitectureTest(absltest.TestCase):
    def test_imports_point_one_way(self):
        graph = {
            name: {*imports(path)} - CALLBACKS.get(name, set()) for name, path in SOURCES.items()
        }
        order = list(graphlib.TopologicalSorter(graph).static_order())  # raises on a cycle
        self.assertLess(
            order.index("jax_elemwise.core.lowering"), order.index("jax_elemwise.core.primitive")
        )

    def test_only_one_module_uses_private_jax_or_compares_its_version(self):
        private = re.compile(r"jax\._src|jaxlib\._|__version_info__|JAX_VERSION")
        found = [name for name, path in SOURCES.items() if private.search(path.read_text())]
        self.assertEqual(found, ["jax_elemwise._jax.compat"])


if __name__ == "__main__":
    absltest.main()

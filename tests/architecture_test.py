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
# Each layer imports only from earlier ones. Folders in one layer do not import each other.
LAYERS = [
    ["_jax"],
    ["ir"],
    ["formulas", "analysis"],
    ["pallas", "cpu"],
    ["offline"],
    ["simulator"],
    ["core"],
    ["fusion"],
    ["ops"],
    ["numpy", "nn", "scipy", "quantization"],
    ["prepared", "plugin"],
    ["diagnostics"],
    ["__main__"],
]
# XLA calls the pass, which is imported only then.
CALLBACKS = {"jax_elemwise.plugin.hook": {"jax_elemwise.plugin.passes.swap"}}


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
        graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
        level = {folder: i for i, layer in enumerate(LAYERS) for folder in layer}
        folders = {name: name.split(".")[1] for name in SOURCES if "." in name}
        backward = [
            (name, other)
            for name, own in folders.items()
            for other in graph[name]
            if folders.get(other, own) != own and level[folders[other]] >= level[own]
        ]
        self.assertEqual(backward, [])

    def test_only_one_module_uses_private_jax_or_compares_its_version(self):
        private = re.compile(r"jax\._src|jaxlib\._|__version_info__|JAX_VERSION")
        found = [name for name, path in SOURCES.items() if private.search(path.read_text())]
        self.assertEqual(found, ["jax_elemwise._jax.compat"])


if __name__ == "__main__":
    absltest.main()

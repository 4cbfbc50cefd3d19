"""JAX's private API stays in one module. `lint` holds the layers of imports."""

import re

from absl.testing import absltest

from tests.support.paths import ROOT

PACKAGE = ROOT / "jax_elemwise"


class ArchitectureTest(absltest.TestCase):
    def test_only_one_module_uses_private_jax_or_compares_its_version(self):
        private = re.compile(r"jax\._src|jaxlib\._|__version_info__|JAX_VERSION")
        found = [path for path in PACKAGE.rglob("*.py") if private.search(path.read_text())]
        self.assertEqual(found, [PACKAGE / "_jax" / "compat.py"])


if __name__ == "__main__":
    absltest.main()

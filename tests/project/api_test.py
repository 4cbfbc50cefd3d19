"""Pins the public names and signatures. Run this file with `--update` after adding to them."""

import enum
import importlib
import inspect
import re
import sys

from absl.testing import absltest

import jax_elemwise as je
from tests.support import harness  # noqa: F401
from tests.support.paths import DATA, ROOT

PINNED = DATA / "public_api.txt"
MANUAL = ROOT / "docs" / "reference" / "api.md"


def signature(function):
    """Without annotations, whose text depends on the versions of Python and JAX."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    return re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(inspect.Signature(bare)))


def describe(name, value):
    if isinstance(value, enum.EnumType):
        yield f"{name}: {', '.join(value.__members__)}"
        return
    yield name + (signature(value) if callable(value) else "")
    if inspect.isclass(value):
        yield from members(name, value)


def members(name, cls):
    for attribute, member in sorted(vars(cls).items()):
        if attribute == "__call__" or not attribute.startswith(("_", "tree_")):
            yield f"{name}.{attribute}" + (signature(member) if inspect.isfunction(member) else "")


def public_api():
    for name in sorted(je.__all__):
        yield from describe(name, getattr(je, name))
    ours = {id(getattr(je, name)) for name in je.__all__}
    for namespace in ("nn", "numpy", "scipy.special"):
        module = importlib.import_module(f"jax_elemwise.{namespace}")
        yield from (f"{namespace}.{n}" for n, x in sorted(vars(module).items()) if id(x) in ours)


class ApiTest(absltest.TestCase):
    def test_names_and_signatures_are_as_pinned(self):
        self.assertMultiLineEqual("\n".join(public_api()) + "\n", PINNED.read_text())

    def test_every_name_is_in_the_manual(self):
        documented = re.findall(r"`(?:je\.)?(\w+)[`(]", MANUAL.read_text())
        self.assertEmpty(sorted(set(je.__all__) - set(documented)))

    def test_every_name_has_a_docstring(self):
        self.assertEmpty([name for name in je.__all__ if not getattr(je, name).__doc__])


if __name__ == "__main__":
    if sys.argv[1:] == ["--update"]:
        PINNED.write_text("\n".join(public_api()) + "\n")
    else:
        absltest.main()

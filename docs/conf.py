"""Sphinx's settings for `python3 dev.py docs`. The sources are the repository's own pages."""

import inspect

import jax_elemwise

project = "jax_elemwise"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "BUILD.md", "CHANGELOG.md", "docs", "docs/**"]
# With anchors for headings, a link to a missing page or heading is a warning, and so an error.
myst_heading_anchors = 4
# The docstrings are written for `help`, where backquotes mark code.
default_role = "code"
autodoc_typehints = "none"


def _append_public_names(app, page, source):
    """`automodule` would leave out the ops that are `ufunc` objects."""
    for name in jax_elemwise.__all__ if page == "docs/reference/functions" else ():
        value = getattr(jax_elemwise, name)
        if inspect.isclass(value):
            source[0] += f"\n.. autoclass:: jax_elemwise.{name}\n   :members:\n"
        elif callable(value):
            source[0] += f"\n.. autofunction:: jax_elemwise.{name}\n"


def setup(app):
    app.connect("source-read", _append_public_names)

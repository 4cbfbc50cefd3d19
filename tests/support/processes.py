"""Runs code in a new process, for what can happen only once in each."""

import os
import subprocess
import sys
import textwrap

from tests.support.paths import ROOT


def python(*parts, **environment):
    """The finished process of a script, whose parts may each be indented."""
    command = [sys.executable, "-c", "".join(map(textwrap.dedent, parts))]
    variables = os.environ | environment
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=variables)

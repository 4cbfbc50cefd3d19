"""`dev.py` and the lock files, which set up a fresh machine."""

import os
import pathlib
import re
import runpy
import sys
import tempfile
import tomllib
from unittest import mock

from absl.testing import absltest, parameterized

from tests.support import harness  # noqa: F401
from tests.support.paths import ROOT

DEV = runpy.run_path(str(ROOT / "dev.py"))


def uninstalled(*names):
    """Every other package counts as installed."""
    return mock.patch("importlib.metadata.distributions", lambda name: [name not in names])


class SetupTest(parameterized.TestCase):
    @parameterized.parameters(*DEV["OLDEST_PYTHON"])
    def test_lock_pins_every_requirement(self, version):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = project["optional-dependencies"]
        if version in DEV["CPU_ONLY"]:
            del extras["simulate"]
        groups = (project["dependencies"], *extras.values())
        names = {re.match(r"[\w-]+", line)[0] for group in groups for line in group}
        lines = (ROOT / "locks" / f"jax-{version}.txt").read_text().splitlines()
        pins = dict(re.fullmatch(r"([\w.-]+)==([\w.]+)(?: ; .*)?", line).groups() for line in lines)
        self.assertEmpty(names - set(pins) - {project["name"]}, "run: python3 dev.py lock")
        self.assertEqual(pins["jax"], version)

    def program(self, name, script):
        """A shell script that comes first on the `PATH`."""
        folder = self.enter_context(tempfile.TemporaryDirectory())
        path = pathlib.Path(folder, name)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        search = os.pathsep.join((folder, *os.get_exec_path()))
        self.enter_context(mock.patch.dict(os.environ, PATH=search))
        return name

    def test_interpreters_that_are_missing_or_too_old_are_passed_over(self):
        candidates = lambda: ["no-such-python", sys.executable]
        self.assertEqual(DEV["find_python"]((3, 11), candidates), sys.executable)
        self.assertIsNone(DEV["find_python"]((4, 0), candidates))

    def test_python_3_11_alone_gets_the_oldest_jax(self):
        as_3_11 = "import ensurepip, sys; sys.version_info = 3, 11"
        python = self.program("python3.11", f'exec "{sys.executable}" -c "{as_3_11}; $2"')
        self.assertEqual(DEV["choose_jax"](None, lambda: [python]), ("0.10.2", sys.executable))
        with self.assertRaisesRegex(SystemExit, "no Python 3.12 or later"):
            DEV["choose_jax"]("0.11.2", lambda: [python])

    @parameterized.parameters(("", None), ("570.86.15", "cuda12"), ("580.65\n580.65", "cuda13"))
    def test_extra_follows_the_driver(self, reported, extra):
        self.program("nvidia-smi", f"echo '{reported}'")
        self.assertEqual(DEV["cuda_extra"](), extra)

    def commands(self, *arguments, missing=()):
        """What `dev.py` would start."""
        with (
            uninstalled(*missing),
            mock.patch.dict(os.environ),
            mock.patch("sys.argv", ["dev.py", *arguments]),
            mock.patch("subprocess.call", return_value=0) as call,
        ):
            DEV["main"]()
        return [(x.args[0], x.kwargs["env"]) for x in call.mock_calls]

    def test_here_runs_this_interpreter_on_the_checkout_and_installs_nothing(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "new").resolve()
        ((command, variables),) = self.commands("--here", "--output", str(folder), "benchmark")
        self.assertEqual(command, [sys.executable, "-m", "benchmarks", "--output", str(folder)])
        self.assertEqual(variables["PYTHONPATH"].split(os.pathsep)[0], str(ROOT))
        self.assertTrue(folder.is_dir())

    def test_here_runs_the_tests_on_one_worker_without_xdist(self):
        for missing, workers in (((), ["-n", "2"]), (("pytest-xdist",), [])):
            ((command, _),) = self.commands("--here", "test", "-q", missing=missing)
            self.assertEqual(command[1:], ["-m", "pytest", *workers, "-q"])

    def test_missing_packages_are_found(self):
        with uninstalled("wrapt", "tqdm"):
            self.assertEqual(DEV["missing_packages"]([]), ["wrapt"])
            self.assertEqual(DEV["missing_packages"](["test"]), ["tqdm", "wrapt"])


if __name__ == "__main__":
    absltest.main()

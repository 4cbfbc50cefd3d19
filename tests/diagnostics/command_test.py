"""`python -m jax_elemwise`, and the measures that it prints."""

import contextlib
import io
import os
import pathlib
import re
import subprocess
import sys
import tempfile

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import __main__ as command
from jax_elemwise.diagnostics import measuring
from tests.support import harness
from tests.support.paths import ROOT


def python_m(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    return subprocess.run(
        [sys.executable, "-m", "jax_elemwise", *arguments],
        cwd=ROOT,
        env=inherited | variables,
        capture_output=True,
        text=True,
    )


class CommandTest(parameterized.TestCase):
    def test_demo_reports_the_device_errors_and_times(self):
        done = python_m()
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertNotIn("Traceback", done.stderr)
        self.assertIn(f"mish: {'Pallas' if harness.ON_GPU else 'CPU'} kernel", done.stdout)
        rows = re.findall(r"^(\w+) +(\w+) +([\d.]+) +[\d.]+ +\d+ +\d+ +[\d.]+$", done.stdout, re.M)
        self.assertContainsSubset(("sin", "gelu", "mish"), [name for name, *_ in rows])
        for name, dtype, error in rows:
            self.assertBetween(float(error), 0.4, 1 if dtype == "bfloat16" else 4, name)

    @absltest.skipIf(harness.ON_GPU, "needs a machine without a GPU")
    def test_demo_says_why_pallas_cannot_run(self):
        with je.backend("pallas"), self.assertRaisesRegex(SystemExit, "'pallas' backend.*cpu"):
            command.main([])

    def test_unknown_backend_is_named_without_a_traceback(self):
        done = python_m(JAX_ELEMWISE_BACKEND="triton")
        self.assertEqual(done.returncode, 2)
        self.assertIn("JAX_ELEMWISE_BACKEND: unknown backend 'triton'", done.stderr)
        self.assertNotIn("Traceback", done.stderr)

    def test_run_passes_on_the_arguments_and_the_exit_status(self):
        script = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "train.py")
        # JAX's own sigmoid underflows here.
        script.write_text(
            "import sys, jax, numpy\n"
            "print(__name__, sys.argv[1:], jax.nn.sigmoid(numpy.float16(-11.5)) > 0)\n"
            "sys.exit(3)\n"
        )
        done = python_m("run", str(script), "--help", "--", "x", JAX_PLATFORMS="cpu")
        self.assertEqual(done.stdout, "__main__ ['--help', '--', 'x'] True\n", done.stderr)
        self.assertEqual(done.returncode, 3)

    @parameterized.parameters("jax.numpy", "jax_elemwise")
    def test_run_honours_the_variables_that_the_script_sets(self, first_import):
        script = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "train.py")
        script.write_text(
            "import os\n"
            "os.environ['JAX_ENABLE_X64'] = '1'\n"
            f"import {first_import}, jax\n"
            "print(jax.numpy.ones(1).dtype, jax.nn.relu)\n"
        )
        done = python_m("run", str(script), JAX_PLATFORMS="cpu")
        self.assertEqual(done.stdout, "float64 <jax.nn.relu, by jax_elemwise>\n", done.stderr)

    @parameterized.parameters((["run"], "required: script"), (["walk"], "invalid choice: 'walk'"))
    def test_bad_arguments_are_explained(self, argv, message):
        with contextlib.redirect_stderr(io.StringIO()) as printed, self.assertRaises(SystemExit):
            command.main(argv)
        self.assertIn(message, printed.getvalue())


class ErrorMeasureTest(parameterized.TestCase):
    @parameterized.parameters(
        ("bfloat16", 1 + 3 * 2**-7, 1.0, 3),
        ("float32", 1.0, 1 - 2**-25, 0.5),
        ("float16", 0.0, 2**-23, 2),
        ("float16", np.inf, 70000.0, 0),
        ("float16", -np.inf, 70000.0, np.inf),
        ("float16", np.inf, 60000.0, np.inf),
        ("float32", np.nan, np.nan, 0),
        ("float32", np.nan, 1.0, np.inf),
        ("float32", 1.0, np.nan, np.inf),
        ("float32", 0.0, 2.0**-121, 0),
        ("float32", 0.0, 2.0**-119, 2**23),
        ("int8", -128, 127, 255),
        ("bool", True, False, 1),
    )
    def test_distance_is_in_units_of_the_last_place(self, dtype, got, want, expected):
        results = np.array([1, got]).astype(jnp.dtype(dtype))
        self.assertEqual(measuring.worst_error(results, lambda: jnp.array([1, want])), expected)

    def test_floor_makes_the_unit_absolute(self):
        error = measuring.worst_error(np.float16(0), lambda: jnp.array(2.0**-9), floor=1.0)
        self.assertEqual(error, 2)


if __name__ == "__main__":
    absltest.main()

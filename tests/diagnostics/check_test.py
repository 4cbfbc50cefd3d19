"""`python -m jax_elemwise check`: a sound device passes, and each kind of fault is caught."""

import contextlib
import io
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import __main__ as program
from jax_elemwise._jax import imported_buffers
from jax_elemwise.diagnostics.check import cases, command
from jax_elemwise.diagnostics.check.cases import Case
from jax_elemwise.diagnostics.operands import Operand
from jax_elemwise.ir import dtypes
from tests.support import harness

X = (Operand((3, 1001), "float32"),)
SOUND = Case("op/exp", je.exp, np.exp, X)


def faulty(backend):
    return [
        Case("op/wrong", lambda x: je.exp(x + 1e-5), np.exp, X),
        Case("op/nan", je.log, np.abs, X),
        Case("op/plain", jnp.exp, np.exp, X),
        Case("op/crash", lambda x: os.kill(os.getpid(), signal.SIGKILL), np.exp, X),
        Case("speed/exp", je.exp, np.exp, X, "eager", baseline=jnp.exp),
    ]


def two_sound(backend):
    return [SOUND, SOUND]


def endless(backend):
    return [Case("op/endless", lambda x: time.sleep(3600), np.exp, X), SOUND]


class CheckTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "new")

    def saved(self):
        text = (self.folder / command.FILE_NAME).read_text()
        return json.loads(text, parse_constant=self.fail)

    def check(self, catalogue, minutes=5, stream=io.StringIO, **options):
        printed = stream()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            return command.run(self.folder, minutes, catalogue, **options), printed.getvalue()

    def test_the_cases_hold_every_dtype_and_route_once(self):
        found = cases.catalogue("cpu")
        self.assertLen({case.id for case in found}, len(found))
        self.assertEqual({jnp.dtype(x.dtype) for c in found for x in c.operands}, dtypes.ALL)
        self.assertCountEqual({case.route for case in found}, cases.Route.__args__)

    def test_each_fault_is_named_and_the_cases_after_a_crash_still_run(self):
        counts, saved = set(), self.saved

        class Watched(io.StringIO):
            def write(self, text):
                counts.add(len(saved()["cases"]))
                return super().write(text)

        status, text = self.check(faulty, stream=Watched)
        self.assertEqual((status, counts), (1, set(range(6))))  # it saves after each case
        wrong, nan, plain, crash, timed = self.saved()["cases"]
        self.assertRegex(wrong["reason"], r"the error is \d+ ULP, and the bound is 4")
        self.assertRegex(nan["reason"], "the error is inf")
        self.assertEqual(plain["reason"], "none of our kernels ran")
        self.assertEqual(crash["reason"], "the process was killed by signal 9")
        self.assertEqual((timed["status"], timed["kernels"]), ("passed", 1))
        self.assertCountEqual(timed["microseconds"], ("ours", "jax", "copy"))
        self.assertRegex(text, r"\[4/5\] op/crash\S* crashed(.|\n)*op +0 of 4(.|\n)*CRASHED op/cr")

    def test_running_out_of_time_is_not_a_pass(self):
        status, text = self.check(two_sound, minutes=1e-9)
        self.assertEqual((status, self.saved()["not_run"]), (3, [SOUND.id]))
        self.assertIn("1 cases did not run", text)

    @pytest.mark.slow
    def test_a_case_that_never_ends_is_given_up(self):
        self.assertEqual(self.check(endless, patience=30)[0], 1)
        self.assertEqual([x["status"] for x in self.saved()["cases"]], ["crashed", "passed"])

    @absltest.skipIf(harness.ON_GPU, "needs a machine without a GPU")
    def test_a_device_without_kernels_says_why(self):
        with mock.patch.dict(os.environ, JAX_ELEMWISE_BACKEND="pallas"):
            status, text = self.check(two_sound)
        self.assertEqual(status, 4)
        self.assertRegex(text, "no kernels to check: .*need an NVIDIA GPU")

    @parameterized.parameters(
        (["--minutes", "0"], "must be more than 0"), (["--output", __file__], "cannot write in")
    )
    def test_bad_arguments_are_explained(self, arguments, message):
        with contextlib.redirect_stderr(io.StringIO()) as printed, self.assertRaises(SystemExit):
            program.main(["check", *arguments])
        self.assertIn(message, printed.getvalue())

    @parameterized.parameters(["auto", *["simulate"] * imported_buffers.has_cuda_plugin()])
    @absltest.skipUnless(harness.FULL, "it takes a minute")
    def test_the_whole_command_passes(self, backend):
        done = subprocess.run(
            [sys.executable, "-m", "jax_elemwise", "check", "--output", self.folder],
            env=os.environ | {"JAX_ELEMWISE_BACKEND": backend},
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        saved = self.saved()["cases"]
        self.assertGreater(sum(x["kernels"] > 0 for x in saved), 60)
        self.assertEqual(any(x["microseconds"] for x in saved), backend == "auto")


if __name__ == "__main__":
    absltest.main()

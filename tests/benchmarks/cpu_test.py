"""The CPU benchmark's logic. The clock is a stand-in, so nothing here depends on speed."""

import collections
import contextlib
import io
import os
import pathlib
import re
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from benchmarks import __main__ as command
from benchmarks import catalogue, chart, results, runner
from benchmarks.case import Case, WrongResult
from benchmarks.cpu import cases, measurement, summary, workers
from benchmarks.cpu.accuracy import Reference
from benchmarks.peers import clock
from jax_elemwise.diagnostics.operands import Operand
from tests.support import harness

PEERS = pathlib.Path(os.environ.get("JAX_ELEMWISE_PEERS", workers.ENVIRONMENT))
# The tests' own environment has NumPy and SciPy, and so can serve as that one peer's.
OWN_ENVIRONMENT = pathlib.Path(sys.prefix)


def case_of(name, pattern):
    (case,) = runner.cpu_selection([name], re.compile(pattern))
    return case


def row(key, **figures):
    return results.Row(key, 10**8, {name.replace("_", " "): x for name, x in figures.items()})


class CasesTest(absltest.TestCase):
    def test_the_core_is_fifty_cases_of_16_mb(self):
        core = {case.id: case for case in cases.sets()["core"]}.values()
        kinds = collections.Counter(case.operands[0].dtype for case in core)
        self.assertEqual(kinds, {"bfloat16": 18, "float16": 2, "float32": 18, "float64": 12})
        sizes = collections.Counter(case.bytes_written for case in core)
        self.assertEqual(sizes, {2**24: 49, 2 * 8 * 256 * 56 * 56: 1})

    def test_the_sweep_has_every_power_of_ten(self):
        sweep = runner.cpu_selection(["sweep"], re.compile("relu"))
        self.assertEqual([case.operands[0].shape for case in sweep], [(10**n,) for n in range(9)])

    def test_the_copy_moves_as_many_bytes_from_as_many_operands(self):
        for pattern in (r"/exp\(f64", r"power\(bf16"):
            case = case_of("core", pattern)
            copy = cases.copy_for(case)
            self.assertEqual(copy.bytes_moved, case.bytes_moved)
            self.assertLen(copy.operands, len(case.operands))

    def test_float64_errors_come_from_exact_values_and_a_wrong_element_shows_anywhere(self):
        case = case_of("core", r"/exp\(f64").reduced(8192)
        (x,) = arrays = case.draw()
        reference, got = Reference(case, arrays), np.exp(x)
        self.assertBetween(reference.error(got), 0.3, 1)
        self.assertBetween(reference.error(got + 8 * np.spacing(got)), 7, 9)
        got[-1, -1] *= 1.001
        self.assertGreater(reference.error(got), 1e9)

    def test_a_sum_of_many_terms_is_judged_by_the_largest_element_of_its_own_result(self):
        x = np.float32([1, 2**-20])
        both = lambda x: (x, 1024 * x)
        case = Case("fused", "pair", both, both, (Operand((2,), "float32"),), normwise=True)
        off = x + np.float32([0, 2**-22])
        self.assertEqual(Reference(case, [x]).error((off, 1024 * x)), 2)


class SessionTest(parameterized.TestCase):
    def session(self, *columns, peers=OWN_ENVIRONMENT, **options):
        session = measurement.Session(columns, peers=peers, rounds=2, **options)
        return self.enter_context(contextlib.closing(session))

    def test_a_turn_leaves_out_its_earlier_half(self):
        now, milliseconds = [0.0], iter([4] * 6 + [1] * 3 + [2] * 2)

        def run():
            now[0] += next(milliseconds) / 1000

        with mock.patch("time.perf_counter", lambda: now[0]):
            self.assertAlmostEqual(clock.turn(run, 0.03), 0.001)

    def test_columns_take_turns(self):
        seconds = iter(1e-6 * np.array([6, 9, 12, 3, 4, 6, 8, 2]))
        session = self.session(*measurement.IN_JAX, turn=lambda run: next(seconds))
        figures = session.measure(case_of("sweep", r"exp.*\[100]"))
        found = [figures[column] for column in ("eager", "ours", "xla", "xla eager")]
        np.testing.assert_allclose(found, [4, 6, 8, 2])

    @parameterized.parameters(*catalogue.SMOKE[-3:])
    def test_composite_cases_are_checked_and_timed(self, key):
        figures = self.session("ours").measure(case_of("smoke", re.escape(key)).reduced(1000))
        self.assertLessEqual(figures["error"], 1)
        self.assertGreater(figures["ours"], 0)

    @parameterized.parameters(r"rms_norm_and_vjp\(bf16", "digamma")
    def test_fused_cases_are_checked_and_timed(self, pattern):
        figures = self.session("ours").measure(case_of("fused", pattern).reduced(8192))
        self.assertBetween(figures["error"], 0.4, 4)
        self.assertGreater(figures["ours"], 0)

    @parameterized.parameters("ours", "eager")
    def test_a_wrong_result_gets_no_figure(self, column):
        wrong = Case("op", "relu", je.abs, jax.nn.relu, (Operand((256,), "bfloat16"),))
        with self.assertRaisesRegex(WrongResult, "the bound is 1"):
            self.session(column).measure(wrong)

    def test_a_peer_in_another_process_gives_its_time_error_and_cost_per_call(self):
        figures = self.session("ours", "numpy", "copy").measure(case_of("cache", r"/tanh\(f32\[4x"))
        self.assertBetween(figures["numpy error"], 0.4, 4)
        self.assertGreater(figures["numpy"], 0)
        self.assertGreater(min(figures[f"{x} call"] for x in ("numpy", "ours", "copy")), 0)

    def test_a_missing_peer_is_named(self):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        arguments = ["--set", "sweep", "--filter", r"relu.*\[1]", "--columns", "ours,onednn"]
        arguments += ["--peers", str(OWN_ENVIRONMENT), "--output", f"{folder}/results.json"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            self.assertEqual(command.main(arguments), 0)
        self.assertIn("Missing peers: onednn.", printed.getvalue())
        saved = results.load(pathlib.Path(folder, "results.json"))
        self.assertRegex(saved.environment["onednn"], "MISSING.*no libdnnl")

    @absltest.skipUnless(harness.FULL and PEERS.exists(), "needs --full and `dev.py peers`")
    def test_the_peers_compute_the_same_functions(self):
        chosen = runner.cpu_selection(["core", "pipeline", "workloads", "fused"], re.compile(""))
        kinds = {
            (case.group, case.call.variant, case.results[0].dtype.itemsize): case for case in chosen
        }
        for column in ("torch", "onednn", "xnnpack", "numpy"):
            worker = workers.Worker(workers.MODULES[column], PEERS, "default")
            self.enter_context(contextlib.closing(worker))
            for case in (case.reduced(2000) for case in kinds.values()):
                arrays = case.draw()
                with self.subTest(column=column, case=case.id), case.precision():
                    if worker.ask("prepare", "slot", column, case.call, arrays):
                        self.assert_near(worker.ask("results", "slot"), case, arrays)

    def assert_near(self, got, case, arrays):
        wanted = jax.tree.leaves(case.bind(case.reference)(*map(jax.numpy.asarray, arrays)))
        for theirs, want in zip(got, wanted, strict=True):
            self.assertEqual((theirs.dtype, theirs.shape), (want.dtype, want.shape))
            want = np.asarray(abs(want) if case.consumer else want, float)
            step = 1 if case.group == "quantized" else 0.05
            close = np.isclose(theirs.astype(float), want, rtol=0.05, atol=step)
            self.assertGreater(close.mean(), 0.98)


class SummaryTest(absltest.TestCase):
    def test_gives_speed_ups_over_jax_pytorch_and_the_best_peer_of_each_case(self):
        rows = [
            row("core/a(f32[8])", ours=1, xla=8, torch=2, compile=4, xnnpack=0.5, copy=0.5),
            row("core/b(f64[8])", ours=1, xla=2, torch=9, compile=8, copy=0.125),
        ]
        first, worst, _, shares, *_ = summary.lines(rows)
        self.assertEndsWith(
            first,
            "jit, 2 cases: 4.00 times JAX (worst 2.00), 4.00 times PyTorch's better mode"
            " (worst 2.00), 1.00 times the best peer (worst 0.50)",
        )
        self.assertEqual(worst, "   0.50  core/a(f32[8])")
        self.assertRegex(shares, r"jit 25%, xla 6%.*xnnpack 100% \(1 of 2\)")
        published = "(2) | jit | 4.00 (2.00) | 4.00 (2.00) | 1.00 (0.50) | 25% |"
        self.assertEndsWith(list(summary.markdown(rows))[3], published)

    def test_in_cache_each_sides_cost_per_call_is_taken_off(self):
        found = row(
            "cache/a(f32[8])", ours=12, ours_call=10, xla=7, xla_call=1, copy=4, copy_call=3
        )
        speedups, *_, shares = summary.lines([found])
        self.assertIn("3.00 times JAX", speedups)
        self.assertIn("jit 50%", shares)

    def test_gives_the_growth_of_time_per_byte_and_the_median_first_call(self):
        rows = [
            row(f"sweep/a(f32[{10**n}])", ours=ours, xla=xla, ours_first_s=first, xla_first_s=0.1)
            for n, ours, xla, first in ((6, 1, 1, 9), (7, 10, 10, 0.1), (8, 120, 100, 0.15))
        ]
        *_, growth, first_call = summary.lines(rows)
        self.assertEndsWith(growth, "over that at 10^7: jit 1.20, xla 1.00")
        self.assertEndsWith(first_call, "150 ms, and JAX's 100 ms: 1.50 times as long")

    def test_sets_the_fused_figures_beside_their_targets(self):
        rows = [
            row("fused/softmax(f32[8])", ours=2, xla=1, torch=2, compile=9),
            row("fused/rms_norm_and_vjp(f32[8])", ours=1, xla=8, torch=9, compile=4),
            row("fused/digamma(f64[8])", ours=1, xla=8, numpy=5),
        ]
        pytorch, plain, special = (x for x in summary.lines(rows) if "against" in x)
        self.assertEndsWith(
            pytorch, "2.00 times (worst 1.00). The target of 1.2 in the mean is met"
        )
        self.assertEndsWith(plain, "2.00 times (worst 0.50). The target of 1 in each is MISSED")
        self.assertEndsWith(special, "not judged without torch, compile")

    def test_a_fast_spell_that_one_column_meets_does_not_decide(self):
        rounds = [[2, 4], [4, 8], [1.5, 8], [4, 8], [2, 4]]
        np.testing.assert_allclose(measurement.typical_times(rounds), [2, 4])

    def test_the_chart_has_a_column_for_each_core_case(self):
        figures = dict(ours=2, xla=4, onednn=5, copy=1)
        rows = {case.id: row(case.id, **figures) for case in cases.sets()["core"]}
        points = chart.points(results.Results("cpu", {}, rows))
        self.assertLen(points, 50)
        np.testing.assert_allclose(list(points["gelu (tanh) bf16"].values()), [25, 20, 50])


if __name__ == "__main__":
    absltest.main()

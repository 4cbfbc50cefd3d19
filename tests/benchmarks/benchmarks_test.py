"""The benchmark's logic. The clock and CUPTI are stand-ins, so nothing here depends on speed."""

import collections
import contextlib
import dataclasses
import functools
import io
import json
import math
import pathlib
import re
import tempfile
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental.mosaic.gpu import profiler

import jax_elemwise as je
from benchmarks import __main__ as command
from benchmarks import catalogue, chart, modes, page, report, results, runner, timing
from benchmarks.case import Case, WrongResult
from benchmarks.peers import pytorch
from jax_elemwise.diagnostics.operands import Operand
from tests.support import harness, stand_ins
from tests.support.paths import DATA

CASES = {case.id: case for case in catalogue.cases()}
RELU = "op/relu(bf16[2048x4096])"


def fake_cupti(records):
    """Replaces the native library under JAX's profiler. It reports what `records` gains."""
    native = types.SimpleNamespace(
        _cupti_init=records.clear, _cupti_get_timings=lambda finalize: list(records)
    )
    library = types.SimpleNamespace(_mosaic_gpu_ext=native)
    return mock.patch.object(profiler, "mosaic_gpu_lib", library)


def gpu_results(**rows):
    made = (results.Row(f"op/{key}(x)", 10**8, figures) for key, figures in rows.items())
    return results.Results("gpu", {"device": "Imaginary"}, {row.id: row for row in made})


class CatalogueTest(parameterized.TestCase):
    def test_holds_every_workload_once(self):
        groups = collections.Counter(case.group for case in CASES.values())
        self.assertEqual(groups["op"], 370)
        self.assertCountEqual(groups, ("op", "gradient", "chain", "quantized", "scaling"))
        self.assertContainsSubset(catalogue.SMOKE, CASES)

    @parameterized.parameters(
        (RELU, 2 * 2 * 2048 * 4096),
        ("op/add(f32[4096x1],f32[1x4096])", 4 * (4096 * 4096 + 2 * 4096)),
        ("op/bitwise_not(i64[4096x4096])", 2 * 8 * 4096 * 4096),
        ("op/less(f16[2048x4096],f16[2048x4096])", 5 * 2048 * 4096),
        ("op/alibi(seq_len=2048,num_heads=32,dtype=f16)", 2 * 32 * 2048 * 2048),
    )
    def test_traffic_counts_each_operand_and_result_once(self, key, expected):
        self.assertEqual(CASES[key].bytes_moved, expected)

    def test_reduced_shapes_keep_the_broadcast_and_the_raggedness(self):
        small = CASES["op/multiply(bf16[64x257x35x35],bf16[257x1x1])"].reduced(20_000)
        (_, channels, height, width), other = (x.shape for x in small.operands)
        self.assertBetween(small.results[0].size, 2_500, 20_000)
        self.assertEqual(other, (channels, 1, 1))
        self.assertEqual((channels % 2, height % 2, width % 2), (1, 1, 1))

    @absltest.skipUnless(harness.FULL and pytorch.version(), "needs --full and PyTorch")
    def test_pytorch_computes_the_same_functions(self):
        for case in {(case.group, case.name): case for case in reversed(CASES.values())}.values():
            with self.subTest(case.id):
                self.assert_pytorch_agrees(case)

    def assert_pytorch_agrees(self, case):
        import torch

        small = case.reduced(2_000)
        arrays = small.draw()
        # The whole graph is still captured; only generating its code, which is slow, is left out.
        with mock.patch("torch.compile", functools.partial(torch.compile, backend="aot_eager")):
            got = pytorch.variant("compile", small.call)(*map(pytorch.tensor, arrays))
        with small.precision():
            want = jax.tree.leaves(small.bind(small.reference)(*map(jnp.asarray, arrays)))
        for theirs, ours in zip(pytorch.arrays(got), want, strict=True):
            self.assertEqual(theirs.dtype, ours.dtype)
            close = np.isclose(theirs.astype(float), np.asarray(ours, float), rtol=0.05, atol=0.05)
            self.assertGreater(close.mean(), 0.98)


class TimingTest(absltest.TestCase):
    def test_takes_the_median_of_each_calls_kernels_over_rotated_operands(self):
        records, seen = [], []

        def two_kernels(x):
            seen.append(x)
            records.extend([("first", 9.0 if len(seen) % 8 == 0 else 0.010), ("second", 0.002)])

        with fake_cupti(records):
            microseconds = timing.kernel_microseconds(two_kernels, [(0,), (1,), (2,), (3,)])
        self.assertAlmostEqual(microseconds, 12)
        self.assertEqual(seen, [0, 1, 2, 3] * 16)

    def test_missing_records_are_an_error(self):
        with fake_cupti([]), self.assertRaisesRegex(RuntimeError, "recorded 0 kernels"):
            timing.kernel_microseconds(lambda: None, [()])

    def test_rotation_overflows_the_cache(self):
        self.assertEqual([timing.rotation(n) for n in (10**4, 16 * 10**6, 10**9)], [32, 32, 1])


class ModesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("op/less(f16[2048x4096],f16[2048x4096])", 4), ("op/add(f32[4096x1],f32[1x4096])", 0)
    )
    def test_gpu_mode_takes_the_faster_copy_of_equal_traffic(self, key, streams):
        case, timed, times = CASES[key].reduced(4096), [], iter((5.0, 9.0, 4.5, 4.0))

        def stopwatch(function, sets):
            result = jax.tree.leaves(function(*sets[0]))
            timed.append((len(sets[0]), sum(x.nbytes for x in (*sets[0], *result))))
            return next(times)

        figures = modes.gpu(case, harness.KERNEL, stopwatch, with_pytorch=False)
        self.assertEqual((figures["ours"], figures["xla"]), (5, 9))
        self.assertAlmostEqual(figures["copy"], 4, delta=0.02)
        self.assertEqual(timed[2][0], streams)
        self.assertAlmostEqual(timed[2][1] / case.bytes_moved, 1, delta=0.005)

    @parameterized.named_parameters(
        ("gpu", lambda case: modes.gpu(case, harness.KERNEL)),
        ("static", modes.static),
        ("host", modes.host),
    )
    def test_wrong_result_gets_no_figure(self, measure):
        wrong = Case("op", "relu", je.abs, jax.nn.relu, (Operand((256,), "bfloat16"),))
        self.enter_context(mock.patch.object(jax, "clear_caches"))
        with self.assertRaisesRegex(WrongResult, "the bound is 1"):
            measure(wrong)

    def test_host_mode_times_operands_too_small_for_their_arithmetic_to_count(self):
        for case in CASES.values():
            if case.group == "op" and case.name in ("prelu", "silu_and_mul", "alibi", "relu"):
                self.assertBetween(case.reduced(modes.HOST_ELEMENTS).results[0].size, 1, 64)

    def test_only_xla_may_divide_by_multiplying(self):
        case = CASES["op/divide(f16[16x256x56x56],f16[256x1x1])"].reduced(20_000)
        a, b = arrays = case.draw()
        self.assertGreater(case.check(a * (1 / b), arrays, on_xla=True), 1)
        with self.assertRaisesRegex(WrongResult, "the bound is 1"):
            case.check(a * (1 / b), arrays)

    def test_wrong_dtype_is_a_wrong_result(self):
        case = CASES[RELU].reduced(256)
        arrays = case.draw()
        with self.assertRaisesRegex(WrongResult, "float32.*bfloat16"):
            case.check(np.maximum(arrays[0].astype(np.float32), 0), arrays)


class RunnerTest(absltest.TestCase):
    def test_parts_resume_and_retry_failures_last(self):
        calls, rows, saved = [], {}, []

        def job(name):
            calls.append(name)
            if calls == ["a"]:
                raise WrongResult("off by one")
            return 8, {"ours": 1.0}

        work = {name: lambda name=name: job(name) for name in "abc"}
        with contextlib.redirect_stderr(io.StringIO()):
            left = runner.run(work, rows, lambda: saved.append(len(rows)), seconds=-1)
            self.assertEqual((left, rows["a"].failure), (2, "WrongResult: off by one"))
            left = runner.run(work, rows, lambda: saved.append(len(rows)), math.inf)
        self.assertEqual((left, calls, saved), (0, ["a", "b", "c", "a"], [1, 2, 3, 3]))
        self.assertEqual(rows["a"], results.Row("a", 8, {"ours": 1.0}))

    def test_full_set_includes_the_models(self):
        work = runner.jobs("static", full=True, pattern=re.compile("^model/"), target="h100")
        self.assertGreaterEqual(len(work), 9)


class ReportTest(absltest.TestCase):
    RESULTS = gpu_results(
        fast={"ours": 25.0, "xla": 50.0, "copy": 25.0},
        slow={"ours": 100.0, "xla": 200.0, "compile": 80.0, "copy": 25.0},
    )

    def test_gives_bandwidth_and_names_the_cases_that_a_peer_wins(self):
        text = report.describe(self.RESULTS)
        self.assertRegex(text, r"op/fast\(x\) +25 +4000 +50 +2000 +- +- +25 +4000")
        self.assertIn("ours/copy: geometric mean 2.000 over 2 cases", text)
        self.assertIn("1 above 1.03\n   1.25  op/slow(x)", text)

    def test_comparison_gives_ratios_and_counts_unmatched_cases(self):
        text = report.compare(self.RESULTS, gpu_results(slow={"ours": 50.0}))
        self.assertRegex(text, r"op/slow\(x\) +100 +50 +0.50")
        self.assertIn("Cases present only before: 1", text)

    def test_chart_shows_the_share_of_copy_speed(self):
        expected = {"ours": 25, "xla": 12.5, "compile": 31.25}
        for column, share in chart.points(self.RESULTS)["slow"].items():
            self.assertAlmostEqual(share, expected.pop(column))
        self.assertEmpty(expected)

    def test_gives_the_growth_of_time_per_byte(self):
        sizes = {4 * 10**8: 90.0, 4 * 10**7: 10.0, 4 * 10**9: 1200.0}
        rows = [results.Row(f"scaling/mish({n})", n, {"ours": t}) for n, t in sizes.items()]
        self.assertIn(
            "scaling/mish, relative time per byte: 1.00 at 40 MB, 0.90 at 400 MB, 1.20 at 4000 MB",
            list(report.summary("gpu", rows)),
        )


class PageTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.docs = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        sections = (f"<!-- {mode} -->\nNot measured.\n<!-- /{mode} -->\n" for mode in results.MODES)
        (self.docs / "performance.md").write_text("".join(sections))

    def published(self, mode, full_set=(), **rows):
        page.publish(dataclasses.replace(gpu_results(**rows), mode=mode), self.docs, full_set)
        return (self.docs / "performance.md").read_text()

    def test_cpu_section_names_each_op_over_a_tenth_slower_than_a_peer(self):
        times = {"exp": 4.5, "sin": 4.3, "log": 1.0}
        text = self.published("cpu", **{op: {"ours": t, "xla": 4.0} for op, t in times.items()})
        self.assertIn("---|\n| `op/exp(x)` | 4.50 | 4.00 (xla) | 1 |\n<!-- /cpu -->", text)
        self.assertEqual(text.count("Not measured."), 3)

    def test_gpu_section_lists_each_case_behind_a_peer_or_the_copy(self):
        text = self.published(
            "gpu",
            good={"ours": 25.5, "xla": 25.0, "copy": 25.0},
            beaten={"ours": 26.0, "xla": 40.0, "compile": 25.0, "copy": 25.0},
            slow={"ours": 30.0, "xla": 40.0, "copy": 25.0},
        )
        self.assertIn(
            "---|\n| `op/beaten(x)` | 26.00 | 25.00 (compile) | 25.00 |\n"
            "| `op/slow(x)` | 30.00 | 40.00 (xla) | 25.00 |\n<!-- /gpu -->",
            text,
        )

    def test_host_section_gives_medians(self):
        rows = {
            op: {"ours": t, "xla": 4.0} for op, t in {"exp": 9.0, "sin": 3.0, "log": 1.0}.items()
        }
        self.assertIn("takes 3.0 µs, and JAX's 4.0 µs", self.published("host", **rows))

    def test_part_of_a_run_says_so(self):
        row = {"exp": {"ours": 1.0, "xla": 1.0}}
        self.assertNotIn("lacks", self.published("cpu", ["op/exp(x)"], **row))
        self.assertIn("lacks 1 of the 2", self.published("cpu", ["op/exp(x)", "op/log(x)"], **row))

    def test_counts_do_not_replace_a_chart_of_timings(self):
        titles = (("static", "not timings"), ("gpu", "copy speed"), ("static", "copy speed"))
        for mode, title in titles:
            self.published(mode, exp={"ours": 1.0, "xla": 1.0, "copy": 1.0})
            self.assertIn(title, (self.docs / "benchmark.svg").read_text())


class CommandTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.folder / "results.json"
        self.relu = ("--mode", "static", "--filter", re.escape(RELU), "--output", self.path)

    def main(self, *arguments):
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            try:
                status = command.main(list(map(str, arguments)))
            except SystemExit as stop:
                status = stop.code
        return status, printed.getvalue()

    def test_static_run_is_labelled_saved_resumed_and_drawn(self):
        status, text = self.main(*self.relu)
        self.assertEqual(status, 0, text)
        self.assertIn("NOT timings", text)
        figures = results.load(self.path).rows[RELU].figures
        # XLA moves four bfloat16 values in and out per thread, and we move two vectors of eight.
        self.assertEqual((figures["ours bytes/thread"], figures["xla bytes/thread"]), (64, 16))
        self.assertEqual((figures["ours kernels"], figures["temporary bytes"]), (1, 0))
        self.assertLess(figures["ours"], figures["xla"])

        with mock.patch.object(jax.stages.Lowered, "compile", stand_ins.failing):
            self.assertEqual(self.main(*self.relu)[0], 0)
            self.assertEqual(self.main("chart", self.path, self.folder / "chart.svg")[0], 0)
            self.assertIn("not timings", (self.folder / "chart.svg").read_text())
            status, text = self.main(*self.relu, "--restart")
        self.assertEqual(status, 1)
        self.assertIn(f"FAILED {RELU}: RuntimeError: injected", text)

    def test_a_file_that_release_0_1_0_wrote_opens(self):
        old = DATA / "version_1.json"  # Never write it again: users hold such files.
        self.assertRegex(self.main("show", old)[1], re.escape(RELU) + r" +0.39 +1 ")
        self.assertIn("1 cases: 1.000", self.main("compare", old, old)[1])
        self.assertEqual(self.main("chart", old, self.folder / "chart.svg")[0], 0)

    def test_results_from_elsewhere_are_not_continued(self):
        results.save(ReportTest.RESULTS, self.path)
        status, text = self.main(*self.relu)
        self.assertEqual(status, 2)
        self.assertIn("holds gpu results for {'device': 'Imaginary'}", text)
        self.assertEqual(results.load(self.path), ReportTest.RESULTS)

    def test_failed_write_keeps_the_old_file(self):
        results.save(ReportTest.RESULTS, self.path)
        full_disk = mock.patch("os.fsync", side_effect=OSError(28, "No space left"))
        with full_disk, self.assertRaisesRegex(results.BadFile, "No space left"):
            results.save(dataclasses.replace(ReportTest.RESULTS, rows={}), self.path)
        self.assertEqual(results.load(self.path), ReportTest.RESULTS)
        self.assertEqual(list(self.folder.iterdir()), [self.path])

    @parameterized.parameters(
        (lambda text: text[:-30], "truncated or is not JSON"),
        (lambda text: "[1, 2]", "not a benchmark result file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has format version 2"),
        (lambda text: text.replace('"gpu"', '"tpu"'), "'tpu' is not a mode"),
        (lambda text: text.replace("100.0", '"fast"'), "damaged: row 2"),
        (lambda text: json.dumps(json.loads(text) | {"rows": None}), "it has no rows"),
    )
    def test_bad_file_is_explained_and_left_alone(self, damage, message):
        results.save(ReportTest.RESULTS, self.path)
        self.path.write_text(damaged := damage(self.path.read_text()))
        for arguments in (("show", self.path), (*self.relu, "--restart")):
            status, text = self.main(*arguments)
            self.assertEqual(status, 2)
            self.assertIn(message, text)
        self.assertEqual(self.path.read_text(), damaged)

    @parameterized.parameters(
        (("--filter", "("), "not a regular expression"),
        (("--filter", "no such op"), "no case matches 'no such op'"),
        (("--minutes", "-1"), "must be 0 or more"),
        (("--rounds", "0"), "must be 1 or more"),
        (("--set", "core", "--mode", "static"), "--set core is for --mode cpu"),
        (("--columns", "ours,mkl"), "unknown column 'mkl'"),
        (("--columns", "xla"), "must include ours or eager"),
        (("compare", "absent.json", "absent.json"), "cannot read absent.json"),
    )
    def test_bad_arguments_are_explained(self, arguments, message):
        status, text = self.main(*arguments)
        self.assertEqual(status, 2)
        self.assertIn(message, text)


if __name__ == "__main__":
    absltest.main()

"""Compiling for an absent GPU, and simulating the kernels that come out."""

import concurrent.futures
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_elemwise import offline, simulator
from jax_elemwise._jax import compat
from jax_elemwise.offline import cache, compiler, machine_code, mosaic_calls, toolchain
from jax_elemwise.pallas import launch
from tests.support import harness, processes, stand_ins
from tests.support.descriptions import halve, unary


def setUpModule():
    try:
        toolchain.require_compiler()
    except ImportError as error:
        if harness.ON_GPU:
            raise absltest.SkipTest(str(error)) from error
        raise


def launching(kernel):
    return lambda x: launch.call(kernel, [x])[0]


SIZE = 4099
X = jax.ShapeDtypeStruct((SIZE,), np.float32)


class BuildTest(parameterized.TestCase):
    def test_every_build_shows_the_code(self):
        kernel = unary(halve, SIZE)
        for x in (X, np.zeros(SIZE, np.float32)):
            build = offline.build(launching(kernel), x)
            self.assertEqual((build.pallas_kernels, build.xla_kernels), (1, 0))
            self.assertEqual(build.ptx, (offline.kernel_ptx(kernel),))
            self.assertIn("FMUL", build.sass[0])

    def test_the_hot_path_leaves_out_the_tail(self):
        build = offline.build(launching(unary(halve, SIZE)), X)
        self.assertEqual(build.hot.count("FMUL"), build.hot.stored_bytes // 4)
        self.assertEqual(build.hot.count("STG"), build.hot.count(r"STG.*\.128"))
        self.assertGreater(build.count("FMUL"), build.hot.count("FMUL"))
        self.assertEqual(build.hot.slow_unit, 0)

    def test_the_hot_path_leaves_out_slow_paths(self):
        build = offline.build(launching(unary(lambda x: lax.sin(x) + lax.sqrt(x), SIZE)), X)
        self.assertGreater(build.count("CALL"), 0)
        self.assertEqual(build.hot.count("CALL|LDL|STL|DMUL"), 0)
        self.assertEqual(build.hot.count("MUFU.RSQ"), build.hot.stored_bytes // 4)

    def test_xla_kernels_are_shown_on_every_build(self):
        def fn(tree):
            return jnp.exp(tree["x"]) * tree["scale"]

        for _ in range(2):
            build = offline.build(fn, {"x": X, "scale": 2.0})
            self.assertEqual((build.pallas_kernels, build.xla_kernels), (0, 1))
            self.assertLen(build.ptx, 1)
            self.assertIn("ex2.approx", build.ptx[0])

    def test_donation_and_compiler_options_reach_the_compiler(self):
        options = {"xla_disable_hlo_passes": "priority-fusion"}
        build = offline.build(lambda x: -abs(x), X, donate_argnums=0, compiler_options=options)
        self.assertIn("input_output_alias", build.hlo)
        self.assertEqual(build.xla_kernels, 2)

    def test_shardings_are_kept(self):
        mesh = Mesh(np.array(offline.devices(count=2)), ("d",))
        x = jax.ShapeDtypeStruct((64,), np.float32, sharding=NamedSharding(mesh, P("d")))
        self.assertIn("f32[32]", offline.build(jnp.add, x, np.float32(1)).hlo)

    @parameterized.parameters(("a100", "sm_80"), ("b200", "sm_100"))
    def test_other_targets(self, target, architecture):
        if toolchain.capability(target) < compat.OLDEST_CAPABILITY:
            self.skipTest("This JAX has no Mosaic GPU for Ampere.")
        kernel = unary(halve, SIZE)
        (ptx,) = offline.build(launching(kernel), X, target=target).ptx
        self.assertIn(f".target {architecture}", ptx)
        (result,) = simulator.run(kernel, [np.full(SIZE, 3, np.float32)], target)
        np.testing.assert_array_equal(result, 1.5)
        # No generation may spoil the process for another.
        self.assertIn(".target sm_90", offline.build(launching(kernel), X).ptx[0])

    def test_an_unknown_target_is_named(self):
        for attempt in (
            lambda: offline.devices("v100"),
            lambda: offline.build(jnp.sin, X, target="v100"),
            lambda: offline.kernel_ptx(unary(halve, 1), "v100"),
        ):
            with self.assertRaisesRegex(ValueError, "'v100'.*h100"):
                attempt()

    def test_a_missing_compiler_names_the_extra(self):
        kernel = unary(halve, 1)
        with mock.patch("importlib.util.find_spec", return_value=None):
            for attempt in (
                lambda: offline.kernel_ptx(kernel),
                lambda: toolchain.program("absent"),
            ):
                with self.assertRaisesRegex(ImportError, "`simulate` extra"):
                    attempt()

    def test_compiling_needs_no_environment_variable(self):
        environment = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"}
        code = "from jax_elemwise import offline; print(offline.devices()[0].device_kind)"
        done = subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True
        )
        self.assertIn("H100", done.stdout, done.stderr)


class MachineCodeTest(absltest.TestCase):
    def test_the_route_takes_the_widest_stores_and_avoids_detours(self):
        code = """
            @P0 BRA `(.L_tail)
            @P1 EXIT
            @P2 BRA `(.L_loop)
            CALL.REL.NOINC `(slow)
            .L_loop:
            I2FP.F32.S32 R0, R0
            @P3 BRA `(.L_loop)
            F2I.NTZ R0, R0
            STG.E.128 [R2], R4
            STG.E.U16 [R2], R4
            EXIT
            .L_tail:
            STG.E [R2], R4
            EXIT"""
        lines = [line.strip() for line in code.strip().splitlines()]
        body = "\n".join(x if x.endswith(":") else f"  /*0000*/ {x} ;" for x in lines)
        path = machine_code.Path(
            tuple(machine_code.hot_path(f'.section .text.k\n.other k,@"STO_CUDA_ENTRY"\n{body}'))
        )
        self.assertEqual(
            " ".join(path.instructions),
            "BRA EXIT BRA I2FP.F32.S32 BRA F2I.NTZ STG.E.128 STG.E.U16 EXIT",
        )
        self.assertEqual((path.stored_bytes, path.slow_unit), (18, 1))


class CacheTest(absltest.TestCase):
    def setUp(self):
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "cache")
        self.enter_context(mock.patch.dict(os.environ, JAX_ELEMWISE_CACHE_DIR=str(self.folder)))

    def test_entries_depend_on_the_inputs_and_the_toolchain(self):
        self.assertEqual(cache.remembered(["a"], lambda: "first"), "first")
        self.assertEqual(cache.remembered(["a"], lambda: "second"), "first")
        self.assertEqual(cache.remembered(["b"], lambda: "third"), "third")
        self.addCleanup(toolchain.fingerprint.cache_clear)
        toolchain.fingerprint.cache_clear()
        with mock.patch("importlib.metadata.version", return_value="another"):
            self.assertEqual(cache.remembered(["a"], lambda: "fourth"), "fourth")

    def test_a_damaged_entry_is_replaced(self):
        cache.remembered(["a"], lambda: "first")
        (entry,) = self.folder.iterdir()
        for damaged in (entry.read_bytes()[:-1], b""):
            entry.write_bytes(damaged)
            self.assertEqual(cache.remembered(["a"], lambda: "second"), "second")
            self.assertEqual(cache.remembered(["a"], lambda: "third"), "second")

    def test_an_unusable_directory_is_harmless(self):
        self.folder.write_text("a file, where the directory should be")
        self.assertEqual(cache.remembered(["a"], lambda: "first"), "first")

    def test_equal_kernels_from_different_lines_compile_once(self):
        first = offline.kernel_ptx(unary(lambda x: x + 1, 8))
        second = offline.kernel_ptx(unary(lambda y: y + 1, 8))
        self.assertEqual(first, second)
        self.assertLen(list(self.folder.iterdir()), 1)

    def test_threads_each_get_their_own_kernel(self):
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            adders = [unary(lambda x: x + n, 4, np.int32) for n in (1001, 1002, 1003)]
            results = threads.map(lambda k: simulator.run(k, [np.zeros(4, np.int32)])[0][0], adders)
            self.assertEqual(list(results), [1001, 1002, 1003])

    @pytest.mark.slow
    def test_the_worker_is_replaced_after_an_abort(self):
        def config(target):
            x = np.ones(4, np.float32)
            built = offline.build(lambda x: launch.call(unary(halve, 4), [x]), x, target=target)
            (found,) = mosaic_calls.configs_in_hlo(built.hlo)
            return found

        for_hopper, for_ampere = config("h100"), config("a100")
        # An empty cache, so that the second request reaches a worker too.
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.enter_context(mock.patch.dict(os.environ, JAX_ELEMWISE_CACHE_DIR=folder))
        # Code lowered for Hopper makes LLVM abort when it is compiled for Ampere.
        with self.assertRaisesRegex(offline.CompileError, "(?s)ended with status.*LLVM ERROR"):
            compiler.mosaic_ptx(for_hopper, "a100")
        self.assertIn(".entry", compiler.mosaic_ptx(for_ampere, "a100"))

    @pytest.mark.slow
    def test_a_worker_outlives_an_error_but_not_its_parent(self):
        worker = compiler.Worker()
        self.addCleanup(worker.stop)
        request = {
            "call_target": "mosaic_gpu_v2",
            "config": {"module": "?", "use_custom_barrier": False},
            "description": toolchain.description("a100"),
        }
        with self.assertRaisesRegex(offline.CompileError, "Failed to parse"):
            worker.compile(json.dumps(request))
        self.assertTrue(worker.usable())
        worker.process.stdin.close()  # As happens when its parent dies.
        self.assertEqual(worker.process.wait(60), 0)


class SimulatedKernelTest(parameterized.TestCase):
    def test_subnormals_are_kept_when_a_jitted_call_starts_the_simulator(self):
        # The simulator's thread then inherits the mode of XLA's, which flushes them.
        done = processes.python("""
            import jax, numpy as np
            from jax_elemwise import simulator
            from tests.support.descriptions import halve, unary
            x = np.uint32([2, 4, 6, 8]).view(np.float32)
            y = jax.jit(lambda x: simulator.call(unary(halve, 4), [x])[0])(x)
            print(np.asarray(y).view(np.uint32))
        """)
        self.assertEqual(done.stdout, "[1 2 3 4]\n", done.stderr)

    def test_a_jitted_call_keeps_subnormals_and_is_recorded(self):
        kernel = unary(halve, SIZE)
        x = np.arange(0, 2 * SIZE, 2, dtype=np.uint32).view(np.float32)
        fn = jax.jit(lambda x: simulator.call(kernel, [x])[0])
        with simulator.recording(sectors=True) as launches:
            y = fn(x)
        np.testing.assert_array_equal(np.asarray(y).view(np.uint32), np.arange(SIZE))
        self.assertEqual([launch.kernel for launch in launches], [kernel])
        self.assertGreater(launches[0].sector_efficiency(), 0.99)

    def test_each_device_runs_its_own_shard(self):
        kernel, devices = unary(halve, SIZE), jax.devices("cpu")
        fn = jax.shard_map(
            lambda x: simulator.call(kernel, [x])[0],
            mesh=Mesh(np.array(devices), ("d",)),
            in_specs=P("d"),
            out_specs=P("d"),
            check_vma=False,
        )
        x = np.arange(SIZE * len(devices), dtype=np.float32)
        with simulator.recording() as launches:
            np.testing.assert_array_equal(jax.jit(fn)(x), x / 2)
        self.assertLen(launches, len(devices))

    def test_float64_libdevice_code_runs_with_a_local_x64_setting(self):
        x = np.array([0.1, -3.0, 1e22, 1e300, 5e-324])
        with jax.enable_x64(True):
            kernel = unary(lax.sin, len(x), np.float64)
            y = np.asarray(jax.jit(lambda x: simulator.call(kernel, [x])[0])(x))
        np.testing.assert_array_max_ulp(y, np.sin(x), 2)

    def test_a_compile_error_is_raised_before_anything_runs(self):
        kernel = unary(halve, 3)
        with stand_ins.mosaic_fails(), self.assertRaises(offline.CompileError):
            jax.jit(lambda x: simulator.call(kernel, [x])).lower(np.ones(3, np.float32))

    def test_an_aliased_operand_is_left_unchanged_on_the_host(self):
        x = np.arange(SIZE, dtype=np.float32)
        (y,) = simulator.run(unary(halve, SIZE, aliases=((0, 0),)), [x])
        np.testing.assert_array_equal(x, np.arange(SIZE))
        np.testing.assert_array_equal(y, x / 2)

    def test_the_last_block_of_a_huge_kernel(self):
        size = 2**32 + 4099
        kernel = unary(lax.neg, size, np.int8)
        (written,) = simulator.run_blocks(kernel, [lambda i: i % 101], [-1, -2])
        self.assertGreater(written.indices.max(), 2**32)
        self.assertLess(written.indices.max(), size)
        np.testing.assert_array_equal(written.values, -(written.indices % 101))


if __name__ == "__main__":
    absltest.main()

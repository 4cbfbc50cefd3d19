"""CPU kernels inside XLA: threads, memory, loops, devices, caches, exports and failures."""

import concurrent.futures
import ctypes
import functools
import gc
import os
import sys
import tempfile
import threading
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from jax_elemwise.cpu import launch, plan
from tests.support import harness, operands, stand_ins, ulps
from tests.support.on_cpu import CpuTest, X
from tests.support.processes import python


def in_new_process(code, **environment):
    prelude = "import jax, jax.numpy as jnp, numpy as np, jax_elemwise as je\n"
    prelude += "from jax_elemwise.cpu import compiler, launch\n"
    done = python(prelude + code, JAX_PLATFORMS="cpu", **environment)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout


class BitsTest(CpuTest):
    def test_concurrent_first_compiles_and_calls_give_the_bits_of_one_thread(self):
        def formula(x, i):
            return je.mish(x * (1.25 + i % 3)) + je.sin(x[0])

        def work(i):
            start.wait()
            with je.backend("cpu"), jax.default_device(jax.devices("cpu")[0]):
                fused = je.fuse(lambda x: formula(x, i))
                return {np.asarray(fused(X)).tobytes() for _ in range(20)}

        start = threading.Barrier(6)
        with operands.cpu_kernel_runs(), concurrent.futures.ThreadPoolExecutor(6) as pool:
            found = list(pool.map(work, range(6)))

        def on_one_thread(real, kernel):
            single = plan.make(kernel, real.isa, threads=1, streams=False)
            return functools.partial(launch.call, kernel, launch.attributes(single, real.isa))

        with stand_ins.targets_with(build=on_one_thread), operands.backend("cpu"):
            for i, results in enumerate(found):
                self.assertTrue(
                    results == {np.asarray(je.fuse(lambda x: formula(x, i))(X)).tobytes()}
                )

    def test_a_large_pool_serves_kernels_and_xla_back_to_back(self):
        """Threads that stand by after one kernel get parts of the next, which has more or fewer."""
        code = """
arrays = [jnp.arange(n) for n in (2**22 + 3, 2**18, 2**21 + 77, 2**20)]
with je.backend("cpu"):
    for i in range(60):
        x = arrays[i % 4]
        y = je.add(je.negative(je.add(x, i)), x)
        z = je.subtract(jnp.negative(y) if i % 3 else je.negative(y), i)
        assert not np.asarray(z).any(), i
print(launch.executions.value)
"""
        self.assertEqual(in_new_process(code, NPROC="8"), f"{60 * 4 + 20}\n")

    @parameterized.parameters("bfloat16", "float32", "float64")
    def test_bits_depend_on_neither_position_nor_broadcasting(self, dtype):
        with jax.enable_x64(), operands.backend("cpu"):
            x = jnp.asarray(X[:37, :67], dtype).at[5, 5].set(1e30)  # which takes a cold path
            function = je.fuse(lambda a, b: je.sin(a) * je.logaddexp(a, b))
            whole = np.asarray(function(x, jnp.broadcast_to(x[:, :1], x.shape)))
            np.testing.assert_array_equal(function(x, x[:, :1]), whole)
            np.testing.assert_array_equal(function(x.T, x[:, 0]).T, whole)
            np.testing.assert_array_equal(function(x[5, 6:9], x[5, 0]), whole[5, 6:9])

    @parameterized.parameters("bfloat16", "float32", "float64")
    def test_a_subnormal_counts_as_zero_or_as_itself(self, dtype):
        step = np.float64(jnp.finfo(dtype).smallest_subnormal)
        values = (np.array([0, 1, 2, 5, 24, -1, -2, -6]) * step).astype(jnp.dtype(dtype))
        a, b = (x.ravel() for x in np.meshgrid(values, values))
        for ours, exact in ((je.maximum, np.maximum), (je.minimum, np.minimum), (je.add, np.add)):
            with jax.enable_x64(), operands.backend("cpu"):
                got = ulps.widen(np.asarray(ours(a, b)))
            allowed = [exact(x, y) for x in (ulps.widen(a), 0) for y in (ulps.widen(b), 0)]
            self.assertTrue(np.any([got == x for x in allowed], axis=0).all(), ours)


class HeapInfo(ctypes.Structure):
    _fields_ = (
        ("others", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


class LeakTest(CpuTest):
    @unittest.skipUnless(hasattr(ctypes.CDLL(None), "mallinfo2"), "needs glibc")
    def test_calls_free_what_they_allocate(self):
        """A call allocates over 64 bytes. Two threads share these."""
        heap = ctypes.CFUNCTYPE(HeapInfo)(("mallinfo2", ctypes.CDLL(None)))
        x, used = jnp.asarray(X[:200]), []
        with operands.backend("cpu"):
            for calls in (100, 10_000):
                for _ in range(calls):
                    je.sigmoid(x).block_until_ready()
                gc.collect()
                used.append(heap().in_use)
        self.assertLess(used[1] - used[0], 10_000 * 16)

    def test_shapes_share_code_which_goes_with_their_executables(self):
        count = 1000 if harness.FULL else 40
        printed = in_new_process(f"""
import gc
for n in range({count}):
    je.mish(np.ones(3000 + 7 * n, np.float32)).block_until_ready()
print(launch.executions.value, compiler.compiled.cache_info().misses, launch.resident()[1])
jax.clear_caches(), gc.collect(), je.relu(np.ones(900_000, np.float32))
print(*launch.resident())
""")
        self.assertEqual(printed, f"{count} 1 1\n1 1\n")


class ProcessTest(CpuTest):
    def test_python_may_exit_while_kernels_run(self):
        printed = in_new_process("""
x = np.ones((400, 500), np.float32)
run = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda _, c: je.fuse(je.sin)(c), x @ x.T))
run(x, 1).block_until_ready()
print(launch.executions.value)
unfinished = run(x, 15_000)
""")
        self.assertEqual(printed, "1\n")

    def test_many_column_sums_fit_in_a_small_stack(self):
        printed = in_new_process("""
import threading
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_cpu_enable_async_dispatch", False)
sums, x = je.fuse(lambda a: [(a * i).sum(0) for i in range(2, 26)]), np.ones((2, 8192))
jax.block_until_ready(sums(x))
threading.stack_size(512 << 10)  # that of XLA's threads on macOS
threading.Thread(target=lambda: print(sums(x)[0][0], launch.executions.value)).start()
""")
        self.assertEqual(printed, "4.0 2\n")

    @unittest.skipUnless(sys.platform == "linux", "it limits glibc's memory")
    @parameterized.parameters(1, 8)
    def test_no_memory_for_the_rows_is_an_error(self, rows):
        code = f"""
import re, resource
def peak(x):
    y = jnp.sin(x)
    return (y - y.sum(-1, keepdims=True)).max(-1)
with je.backend("cpu"):
    x = jnp.zeros(({rows}, 2**18))
    run = je.fuse(peak).lower(x).compile()
run(x).block_until_ready()
limits = resource.getrlimit(resource.RLIMIT_DATA)
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 19), limits[1]))
try:
    run(x).block_until_ready()
except (jax.errors.JaxRuntimeError, ValueError) as error:
    print(error)
resource.setrlimit(resource.RLIMIT_DATA, limits)
print(run(x)[0])
"""
        printed = in_new_process(code, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")
        self.assertRegex(printed, r"^RESOURCE_EXHAUSTED.*rows of a CPU kernel.*\n0.0\n$")


class LoopTest(CpuTest):
    """XLA compiles a small loop as one kernel, which cannot hold a custom call."""

    def loops(self, step):
        def plain(x):
            return lax.fori_loop(0, 3, lambda _, c: step(c), x)

        def branching(x):
            return lax.fori_loop(0, 3, lambda i, c: lax.cond(i >= 0, step, lambda v: v, c), x)

        def nested(x):
            return lax.scan(
                lambda c, _: (lax.fori_loop(0, 1, lambda _, v: step(v), c), ()), x, length=3
            )[0]

        return plain, branching, nested

    @parameterized.product(size=(1, 8, 40, 3000), backend=("auto", "cpu"), fused=(False, True))
    def test_loops_of_any_size_compile(self, size, backend, fused):
        x = X.ravel()[:size]
        for loop in self.loops(je.fuse(je.sin) if fused else je.sin):
            with operands.backend(backend):
                np.testing.assert_allclose(jax.jit(loop)(x), np.sin(np.sin(np.sin(x))), 1e-6)


class DevicesTest(CpuTest):
    @parameterized.parameters("automatic", "explicit", "manual")
    def test_each_device_runs_a_kernel_on_its_shard(self, style):
        kind = jax.sharding.AxisType.Explicit if style == "explicit" else jax.sharding.AxisType.Auto
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "rows", axis_types=(kind,))
        x = jax.device_put(X[:508], jax.NamedSharding(mesh, jax.P("rows")))
        function = lambda x: je.sin(x) * 2
        if style == "manual":
            function = jax.shard_map(
                function, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")
            )
        for call, exact in ((jax.jit(function), 2 * np.sin(X[:508])), (je.sin, np.sin(X[:508]))):
            self.assertNotIn("all-gather", call.lower(x).compile().as_text())
            before = launch.executions.value
            y = call(x).block_until_ready()
            self.assertEqual(launch.executions.value - before, 4)
            self.assertTrue(y.sharding.is_equivalent_to(x.sharding, 2))
            np.testing.assert_allclose(y, exact, atol=1e-6)


class PortabilityTest(CpuTest):
    def test_the_persistent_cache_serves_a_new_process(self):
        code = """
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits, x = [], np.linspace(0, 9, 50_000, dtype="f4")
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
y = np.asarray(jax.jit(lambda x: je.mish(x) + 1)(x)) + np.asarray(je.erf(x))
je.install()
y = y + np.asarray(jax.jit(lambda x: jnp.sin(x))(x))
print(sum(hits), launch.executions.value, y.view("u4").sum())
"""
        with tempfile.TemporaryDirectory() as folder:
            first, second = (
                in_new_process(code, JAX_COMPILATION_CACHE_DIR=folder).split() for _ in "12"
            )
        self.assertEqual(first[:2], ["0", "3"])
        self.assertEqual(second, ["3", *first[1:]])

    def test_an_exported_program_holds_no_host_code(self):
        for function in (je.mish, je.fuse(lambda x: je.mish(x))):
            exported = jax.export.export(function, platforms=["cpu"])(X)
            self.assertNotIn("custom_call", exported.mlir_module())
            np.testing.assert_allclose(exported.call(X), function(X), 1e-6)
        with je.backend("cpu"), self.assertRaisesRegex(NotImplementedError, "other machines"):
            jax.export.export(je.mish, platforms=["cpu"])(X)

    @parameterized.parameters(
        ("auto", 50_000, "cpu:cpu"), ("cpu", 9, "cpu:cpu"), ("xla", 50_000, "xla:cpu")
    )
    def test_a_replay_gives_the_operators_bits(self, backend, size, implementation):
        x = np.linspace(-9, 9, size, dtype="f4")
        with je.backend(backend):
            operator = je.prepare(lambda x: je.mish(x) + je.sin(x)).specialize(x)
        self.assertEqual(operator.implementation, implementation)
        with tempfile.TemporaryDirectory() as folder:
            operator.save(path := os.path.join(folder, "op.recording"))
            with open(path, "rb") as file:
                self.assertNotIn(launch.TARGET.encode(), file.read())
            printed = in_new_process(f"""
je.install()
replay = je.load_recording({path!r})
print(replay.implementation, np.asarray(replay(np.linspace(-9, 9, {size}, dtype="f4"))).data.hex())
""")
        self.assertTrue(printed.split() == [implementation, np.asarray(operator(x)).data.hex()])


class FailureTest(CpuTest):
    def setUp(self):
        super().setUp()
        no_llvm = mock.Mock(side_effect=OSError("no LLVM"))
        self.enter_context(stand_ins.targets_with(build=no_llvm, attributes=no_llvm))

    @parameterized.parameters(je.fuse, jax.jit)
    def test_auto_logs_it_and_leaves_xlas_code(self, wrap):
        with self.assertLogs("jax_elemwise", "WARNING") as logs:
            got = wrap(lambda x: je.sin(x) - 77)(X[:77])
        self.assertIn("OSError: no LLVM", logs.output[0])
        np.testing.assert_allclose(got, np.sin(X[:77]) - 77, 1e-6)

    def test_the_cpu_backend_raises(self):
        with je.backend("cpu"):
            with self.assertRaisesRegex(OSError, "no LLVM"):
                je.sin(X[:78])
            with self.assertRaisesRegex(NotImplementedError, "sign.*'cpu' backend.*complex64"):
                je.sign(X * 1j)


class LateFailureTest(CpuTest):
    def assert_falls_back(self, function, reference):
        with self.assertLogs("jax_elemwise", "WARNING") as logs:
            got = function(X[:79])
        self.assertIn("RuntimeError: injected", logs.output[0])
        np.testing.assert_allclose(got, reference(np.asarray(X[:79])), 1e-6)

    @parameterized.parameters("unsupported_reason", "verdict")
    def test_in_scheduling(self, method):
        with stand_ins.targets_with(**{method: stand_ins.failing}):
            self.assert_falls_back(je.fuse(lambda x: je.sin(x) - 78), lambda x: np.sin(x) - 78)

    @parameterized.parameters((je.fuse, 79), (jax.jit, 80))
    def test_in_linking(self, wrap, offset):
        launch.register()
        with mock.patch("llvmlite.binding.JITLibraryBuilder.link", stand_ins.failing):
            function = wrap(lambda x: je.sin(x) - offset)
            self.assert_falls_back(function, lambda x: np.sin(x) - offset)

    def test_in_registering_the_handler_for_the_persistent_cache(self):
        with tempfile.TemporaryDirectory() as folder:
            printed = in_new_process(f"""
import logging, sys, llvmlite.binding
logging.basicConfig(stream=sys.stdout)
llvmlite.binding.JITLibraryBuilder.link = None
jax.config.update("jax_compilation_cache_dir", {folder!r})
x = np.linspace(-4, 4, 2**16, dtype="f4")
np.testing.assert_allclose(jax.jit(lambda x: je.sin(x) - 81)(x), np.sin(x) - 81, 1e-6)
""")
        self.assertIn("Leaving the CPU to XLA", printed)


if __name__ == "__main__":
    absltest.main()

"""Prepared operators, and their recordings."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import pickle
import re
import struct
import subprocess
import sys
import tempfile
import traceback
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import ShapeDtypeStruct
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise.prepared import recordings
from tests.support import harness
from tests.support.paths import DATA

# `version_1` saved on a CPU under JAX 0.10.2. Never write it again: users hold such files.
VERSION_1 = DATA / "version_1.recording"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def version_1(q, images):
    doubled = je.quantized(je.add, 0.5, 1, np.int8)(q, q)
    return {"doubled": doubled, "images": je.reorder(images, "nchw", "nhwc")}


@contextlib.contextmanager
def compilations():
    """The tracing, lowering and compiling that JAX does inside the block."""
    events = []
    listener = lambda event, *_, **__: events.append(event) if "/compile/" in event else None
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def on_gpu(shape, dtype=np.float32):
    """An array on a GPU that can be compiled for, which is the real one if there is one."""
    device = jax.devices()[0] if harness.ON_GPU else offline.devices("h100")[0]
    return ShapeDtypeStruct(shape, dtype, sharding=make_single_device_sharding(device))


class PrepareTest(parameterized.TestCase):
    @parameterized.parameters(harness.KERNEL, "xla")
    def test_runs_without_tracing_or_compiling_and_can_be_specialized_again(self, backend):
        op = je.prepare(lambda x, y: je.relu(x - y))
        for x, y in ((X, X[0] + 1), (X.T.astype(np.int8), np.int8(2))):
            with je.backend(backend), compilations() as events:
                self.assertIs(op.specialize(ShapeDtypeStruct(x.shape, x.dtype), y), op)
            self.assertNotEmpty(events)
            with compilations() as events:
                got = op(x, y).block_until_ready()
            self.assertEmpty(events)
            np.testing.assert_array_equal(got, np.maximum(x - y, 0), strict=True)
            self.assertStartsWith(op.implementation, f"{backend}:")

    def test_scales_and_python_numbers_are_run_time_values(self):
        op = je.prepare(lambda q, s: je.quantized(je.negative, s, 0, np.int8)(q))
        op.specialize(je.QuantizedArray(ShapeDtypeStruct((2,), np.int8), 1.0, 0), 1.0)
        q = je.QuantizedArray(np.int8([4, -2]), 0.5, 2)
        for scale in (0.25, np.float32(0.25)):
            np.testing.assert_array_equal(op(q, scale).values, [-4, 8])

    def test_answers_shapes_dtypes_and_layouts(self):
        def function(a, b, previous, bias):
            layouts = ("nChw8c", "nhwc", "any")
            steps = [je.Sum(previous), ("add", bias)]
            y = je.binary("add", a, b, post_ops=steps, dtype=np.uint8, layouts=layouts)
            return y, je.abs(je.reorder(b, "nhwc", "nchw")), bias + 1

        shapes = [(2, 1, 4, 5, 8), (2, 4, 5, 3), (2, 1, 4, 5, 8), ()]
        op = je.prepare(function).specialize(*(ShapeDtypeStruct(s, np.int8) for s in shapes))
        self.assertEqual(
            [dataclasses.astuple(x) for x in op.operands],
            list(zip(shapes, [np.int8] * 4, ["nChw8c", "nhwc", "nChw8c", None])),
        )
        self.assertEqual(
            [dataclasses.astuple(y) for y in op.results],
            [(shapes[0], np.uint8, "nChw8c"), ((2, 3, 4, 5), np.int8, "nchw"), ((), np.int8, None)],
        )

    def test_names_the_implementation_for_a_gpu(self):
        block, x = je.prepare(lambda x: je.gelu(x) * x), on_gpu((64, 64))
        self.assertEqual(block.specialize(x).implementation, "pallas:cuda")
        sequence = je.prepare(lambda x: block(x).max(axis=0)).specialize(x)
        self.assertEqual(sequence.implementation, "pallas+xla:cuda")
        with je.backend("xla"):
            self.assertEqual(block.specialize(x).implementation, "xla:cuda")

    def test_runs_while_jit_is_disabled(self):
        with jax.disable_jit():
            np.testing.assert_array_equal(je.prepare(je.negative).specialize(X)(X), -X)

    def test_can_be_transformed(self):
        op = je.prepare(je.square).specialize(X)
        np.testing.assert_array_equal(jax.grad(lambda x: op(x).sum())(X), 2 * X)

    def test_runs_on_a_mesh_but_is_not_recorded_there(self):
        if jax.device_count() < 2:
            self.skipTest("needs two devices")
        x = jax.device_put(X, NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec("x")))
        op = je.prepare(je.negative).specialize(x)
        np.testing.assert_array_equal(op(x), -X)
        with self.assertRaisesRegex(ValueError, "a recording is for one device"):
            op.save(pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "op"))

    def test_specializes_to_what_eval_shape_gives_on_a_mesh(self):
        with jax.set_mesh(harness.explicit_mesh(2)):
            x = jax.device_put(X, PartitionSpec("a"))
            op = je.prepare(je.negative).specialize(jax.eval_shape(jnp.sin, x))
            np.testing.assert_array_equal(op(x), -X)

    def test_use_before_specializing_is_an_error(self):
        op = je.prepare(je.relu)
        for use in (lambda: op(X), lambda: op.results, lambda: op.implementation):
            with self.assertRaisesRegex(RuntimeError, "relu is not specialized yet"):
                use()

    def test_other_arguments_are_an_error_and_a_failure_keeps_the_specialization(self):
        op = je.prepare(je.add).specialize(X, X)
        for args in ((X, X.T), (X, X.astype(np.int8)), (X,), (X, [X])):
            with self.assertRaisesRegex(TypeError, r"specialized to \(float32\[2, 3\], f.*but got"):
                op(*args)
        with self.assertRaisesRegex(ValueError, "dimension cannot be negative"):
            op.specialize(ShapeDtypeStruct((-1, 3), np.float32), X)
        with self.assertRaisesRegex(TypeError, "must be an array"):
            op.specialize("x", X)
        with self.assertRaisesRegex((TypeError, ValueError), "ncompatible shapes"):
            op.specialize(X, X.T)
        with self.assertRaisesRegex(ValueError, "donate_argnums has 2"):
            je.prepare(je.add, donate_argnums=2).specialize(X, X)
        with self.assertRaisesRegex(TypeError, "needs a function"):
            je.prepare("add")
        np.testing.assert_array_equal(op(X, X), 2 * X)


class RecordingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.folder / "op.recording"

    def assert_refused(self, data, message):
        self.path.write_bytes(data)
        with self.assertRaisesRegex(ValueError, message):
            je.load_recording(self.path)

    def test_a_sequence_replays_in_another_process_with_the_same_bits(self):
        first = je.prepare(lambda x: je.gelu(x) + x)
        last = je.prepare(lambda x, key: je.astype(je.mish(x), np.float16, key=key))
        sequence = je.prepare(lambda x, key: last(first(x) @ x.T, key))
        x = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
        sequence.specialize(np.zeros_like(x), jax.random.key(0)).save(self.path)
        np.save(self.folder / "x.npy", x)
        # The new process has never lowered a kernel, and must be able to compile one all the same.
        first.specialize(on_gpu(x.shape)).save(self.folder / "gpu.recording")
        gpu = "jax.devices()[0]" if harness.ON_GPU else "offline.devices('h100')[0]"
        script = (
            "from jax_elemwise import offline;"
            "import jax, numpy as np, jax_elemwise as je;"
            f"je.load_recording('gpu.recording', device={gpu});"
            "op = je.load_recording('op.recording');"
            "np.save('y.npy', op(np.load('x.npy'), jax.random.key(5)))"
        )
        clean = {k: v for k, v in os.environ.items() if not k.startswith("MOSAIC_GPU")}
        subprocess.run([sys.executable, "-c", script], cwd=self.folder, env=clean, check=True)
        want = np.asarray(sequence(x, jax.random.key(5)))
        self.assertGreater(len(np.unique(want)), 1000)
        self.assertEqual(np.load(self.folder / "y.npy").tobytes(), want.tobytes())

    def test_version_1_still_loads_and_nothing_is_unpickled(self):
        with mock.patch.multiple(pickle, load=None, loads=None, Unpickler=None):
            op = je.load_recording(VERSION_1, device=jax.devices("cpu")[0])
        images = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
        got = op(je.QuantizedArray(np.int8([3, -9, 100]), 0.5, 2), images)
        np.testing.assert_array_equal(got["doubled"].values, [3, -21, 127])
        np.testing.assert_array_equal(got["images"], images.transpose(0, 2, 3, 1))
        self.assertEqual((op.operands[1].layout, op.results["images"].layout), ("nchw", "nhwc"))

    def test_a_replay_donates_and_takes_its_own_shapes_only(self):
        add = lambda x, step: je.binary("add", x, x, post_ops=[step])
        je.prepare(add, donate_argnums=0).specialize(X, je.Sum(X)).save(self.path)
        op, x = je.load_recording(self.path), jnp.array(X)
        np.testing.assert_array_equal(op(x, je.Sum(X, 2, 1)), 4 * X - 2)
        self.assertTrue(x.is_deleted())
        for use in (op.specialize, jax.jit(op), op):
            with self.assertRaisesRegex(TypeError, "A recording holds one specialization"):
                use(X.T, je.Sum(X.T))

    def test_replays_can_be_joined_and_recorded_again(self):
        je.prepare(je.square).specialize(X).save(self.path)
        square = je.load_recording(self.path)
        je.prepare(lambda x: square(square(x))).specialize(X).save(self.path)
        np.testing.assert_array_equal(je.load_recording(self.path)(X), X**4)

    def test_a_truncated_damaged_foreign_or_newer_file_is_named(self):
        data = VERSION_1.read_bytes()
        for size in (0, 5, 23, 24, 100, len(data) - 1):
            self.assert_refused(data[:size], "is truncated")
        for at in (30, len(data) // 2, len(data) - 1):
            self.assert_refused(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "is damaged")
        self.assert_refused(data + b"\n", "is damaged")
        self.assert_refused(pickle.dumps(X), "not a jax_elemwise recording")
        self.assert_refused(data[:8] + b"\2" + data[9:], "format version 2, newer than")

    def test_a_large_file_is_refused_without_being_held_in_memory(self):
        data = VERSION_1.read_bytes()
        sizes = lambda payload: data[:12] + struct.pack("<IQ", 0, payload)
        for start, size, fault in (
            (data, 2**31, "is damaged"),
            (sizes(2**40), 2**31, "is truncated"),
            (sizes(2**25 - 56), 2**25, "checksum"),
        ):
            self.path.write_bytes(start)
            os.truncate(self.path, size)
            tracemalloc.start()
            self.addCleanup(tracemalloc.stop)
            with self.assertRaisesRegex(ValueError, fault):
                je.load_recording(self.path)
            self.assertLess(tracemalloc.get_traced_memory()[1], 2**23)

    def test_a_whole_file_with_unreadable_contents_is_named(self):
        def packed(header, payload):
            sizes = struct.pack("<IIQ", 1, len(header), len(payload))
            body = b"\x89JEREC\r\n" + sizes + header + payload
            return body + hashlib.sha256(body).digest()

        data = VERSION_1.read_bytes()
        end = 24 + struct.unpack_from("<I", data, 12)[0]
        header, payload = data[24:end], data[end:-32]
        self.assertEqual(packed(header, payload), data)
        self.assert_refused(packed(header, b"junk" * 9), "with JAX 0.10.2, and JAX .* cannot read")
        for bad in ([], {"jax_version": "1"}, {**json.loads(header), "result_layouts": []}):
            self.assert_refused(packed(json.dumps(bad).encode(), payload), "malformed header")

    @parameterized.parameters("fsync", "replace")
    def test_a_failed_save_leaves_the_old_file_and_nothing_else(self, step):
        self.path.write_bytes(b"old")
        op = je.prepare(je.abs).specialize(X)
        with (
            mock.patch.object(os, step, side_effect=OSError(28, "No space left on device")),
            self.assertRaisesRegex(OSError, "No space left.*op.recording"),
        ):
            op.save(self.path)
        self.assertEqual([p.read_bytes() for p in self.folder.iterdir()], [b"old"])

    def test_saving_follows_a_link_and_replaces_only_regular_files(self):
        op, link, pipe = (
            je.prepare(je.abs).specialize(X),
            self.folder / "link",
            self.folder / "pipe",
        )
        link.symlink_to(self.path)
        op.save(link)
        np.testing.assert_array_equal(je.load_recording(self.path)(-X), X)
        os.mkfifo(pipe)
        with self.assertRaisesRegex(FileExistsError, "not a regular file"):
            op.save(pipe)

    def test_what_cannot_be_recorded_says_why(self):
        Pair = collections.namedtuple("Pair", "x y")
        with je.backend("simulate"):
            simulated = je.prepare(je.abs).specialize(X)
        with self.assertRaisesRegex(ValueError, "cannot be recorded: the 'simulate' backend"):
            simulated.save(self.path)
        with self.assertRaisesRegex(ValueError, "register_namedtuple_serialization"):
            je.prepare(lambda p: p.x + p.y).specialize(Pair(X, X)).save(self.path)
        self.assertEmpty(list(self.folder.iterdir()))

    def test_a_fault_in_a_lowering_rule_is_not_hidden(self):
        def prepared(always):
            def faulty(ctx, x):
                if always or ctx.module_context.lowering_parameters.for_export:
                    raise NotImplementedError("a fault")
                return [x]

            identity = core.Primitive("identity")
            identity.def_abstract_eval(lambda x: x)
            mlir.register_lowering(identity, faulty)
            return je.prepare(lambda x: identity.bind(x)).specialize(X)

        with self.assertRaisesRegex(NotImplementedError, "a fault"):
            prepared(always=True)
        with self.assertRaises(ValueError) as raised:
            prepared(always=False).save(self.path)
        self.assertIn("in faulty", "".join(traceback.format_exception(raised.exception)))

    def test_a_function_that_needs_its_operands_mesh_of_one_device_runs(self):
        mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
        rows = PartitionSpec("x")
        mapped = jax.shard_map(jnp.negative, mesh=mesh, in_specs=rows, out_specs=rows)
        x = jax.device_put(X, NamedSharding(mesh, rows))
        np.testing.assert_array_equal(je.prepare(lambda x: mapped(x)).specialize(x)(x), -X)

    def test_a_recording_loads_while_a_mesh_is_set(self):
        je.prepare(je.negative).specialize(X).save(self.path)
        with jax.set_mesh(harness.explicit_mesh(2)):
            op = je.load_recording(self.path)
        np.testing.assert_array_equal(op(X), -X)

    def test_what_jax_cannot_export_still_runs(self):
        op = je.prepare(lambda x: jax.pure_callback(np.negative, x, x)).specialize(X)
        np.testing.assert_array_equal(op(X), -X)
        with self.assertRaisesRegex(ValueError, "cannot be recorded: .*callback"):
            op.save(self.path)

    def test_a_kernel_that_release_0_1_0_recorded_still_loads(self):
        """It is `silu` of a bfloat16 array, saved under JAX 0.10.2. Never write it again."""
        (gpu,) = on_gpu((64, 64)).sharding.device_set
        op = je.load_recording(DATA / "version_1_h100.recording", device=gpu)
        self.assertEqual((op.implementation, op.results.shape), ("pallas:cuda", (64, 64)))

    def test_kernels_are_refused_on_another_platform_or_an_older_gpu_or_jax(self):
        x = on_gpu((4096,))
        (gpu,) = x.sharding.device_set
        je.prepare(je.silu).specialize(x).save(self.path)
        self.assertEqual(je.load_recording(self.path, device=gpu).implementation, "pallas:cuda")
        with self.assertRaisesRegex(ValueError, "it is for cuda, and the device is cpu"):
            je.load_recording(self.path, device=jax.devices("cpu")[0])
        recording = recordings.read(self.path)
        if recording.capability > (8, 0):
            with self.assertRaisesRegex(ValueError, r"need compute capability .* GPU has 8\.0"):
                je.load_recording(self.path, device=offline.devices("a100")[0])
        recordings.write(self.path, dataclasses.replace(recording, jax_version="99.0.0"))
        with self.assertRaisesRegex(ValueError, "kernels are from JAX 99.0.0"):
            je.load_recording(self.path, device=gpu)

    @parameterized.parameters(1, 2)
    def test_a_replay_is_one_cuda_graph(self, kernels):
        x, step = on_gpu((64, 64)), je.prepare(je.silu)
        function = step if kernels == 1 else lambda x: step(step(x).max(axis=0))
        je.prepare(function).specialize(x).save(self.path)

        def dumping(lowered, options, compile_=jax.stages.Lowered.compile):
            return compile_(lowered, {**options, "xla_dump_to": str(self.folder)})

        with mock.patch.object(jax.stages.Lowered, "compile", dumping):
            je.load_recording(self.path, device=next(iter(x.sharding.device_set)))
        (dump,) = self.folder.glob("*.jit_call.thunk_sequence_after_thunk_passes.txt")
        thunks = re.findall(r"^( *)\d+: (\w+)", dump.read_text(), re.M)
        self.assertEqual([kind for indent, kind in thunks if not indent], ["kCommandBuffer"])
        self.assertEqual([kind for _, kind in thunks].count("kCustomCall"), kernels)


if __name__ == "__main__":
    absltest.main()

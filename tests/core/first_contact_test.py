"""Faults that a new GPU, another library or a later JAX could bring, each injected here."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise._jax import imported_buffers
from tests.support import harness, operands, processes

# Counts what the pass swaps into an unmodified program, which a CPU would run with libm's `sin`.
SWAPS = """
import jax, jax.numpy as jnp, numpy as np, jax_elemwise as je
def swaps(function):
    x = jnp.linspace(-4, 4, 2**20)
    compiled = jax.jit(function).lower(x).compile()
    np.testing.assert_allclose(compiled(x), 2 * np.sin(np.asarray(x)), atol=1e-6)
    return compiled.as_text().count("custom_call_target")
"""


class ProcessTest(parameterized.TestCase):
    def python(self, *parts):
        done = processes.python(*parts)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout.splitlines(), done.stderr


@absltest.skipUnless(imported_buffers.has_cuda_plugin(), "needs Mosaic's compiler")
class MosaicFailureTest(ProcessTest):
    def test_a_kernel_that_does_not_compile_falls_back_to_xla(self):
        """Mosaic really compiles here, for a described GPU that stands in for a present one."""
        printed, log = self.python("""
            import jax, jax_elemwise as je
            from jax.extend import backend
            from jax_elemwise import offline
            from tests.support import stand_ins

            (device,) = offline.devices("h100")
            backend.get_backend = lambda platform: device.client
            type(device.client).local_devices = lambda _: [device]
            place = jax.sharding.make_single_device_sharding(device)

            def kernels(function, size):
                x = jax.ShapeDtypeStruct((size,), "float32", sharding=place)
                return function.lower(x).compile().as_text().count('"mosaic_gpu_v2"')

            fused = je.fuse(lambda x: x * x + 1)
            functions = je.relu, fused, jax.jit(lambda x: fused(x).reshape(2, -1))
            print([kernels(function, 512) for function in functions])
            stand_ins.mosaic_fails().start()
            print([kernels(function, 1024) for function in functions])
            try:
                with je.backend("pallas"):
                    kernels(je.relu, 1024)
            except jax.errors.JaxRuntimeError:
                print("pallas raised")
        """)
        self.assertEqual(printed, ["[1, 1, 1]", "[0, 0, 0]", "pallas raised"])
        self.assertIn("Leaving relu to XLA", log)


class ImportedBufferTest(parameterized.TestCase):
    """The CPU stands in for a GPU: it too shares the memory of an import that it can use."""

    def setUp(self):
        super().setUp()
        self.enter_context(imported_buffers.align("cpu"))

    def vector(self, offset):
        memory = np.arange(1024, dtype=np.float32)
        return memory[(-memory.ctypes.data % 256 + offset) // 4 :][:512]

    @parameterized.parameters(0, 16, 64, 128, 256)
    def test_only_a_misaligned_import_is_copied(self, offset):
        x = self.vector(offset)
        imported = jnp.from_dlpack(x)
        self.assertEqual(imported.unsafe_buffer_pointer() == x.ctypes.data, offset % 256 == 0)
        np.testing.assert_array_equal(je.negative(imported), -x)

    @parameterized.parameters(16, 64, 128)
    def test_a_misaligned_import_reaches_a_jitted_kernel_as_a_copy(self, offset):
        x = self.vector(offset)
        imported = jnp.from_dlpack(x)
        self.assertNotEqual(imported.unsafe_buffer_pointer(), x.ctypes.data)
        with operands.backend(harness.KERNEL):
            np.testing.assert_array_equal(jax.jit(lambda y: je.negative(y))(imported), -x)

    def test_an_import_inside_a_traced_function(self):
        x = self.vector(128)
        np.testing.assert_array_equal(jax.jit(lambda y: y + jnp.from_dlpack(x))(1.0), x + 1)

    def test_when_a_copy_is_forbidden_the_cause_and_the_cure_are_named(self):
        x = self.vector(128)
        with warnings.catch_warnings(record=True, action="always") as caught:
            imported = jax.dlpack.from_dlpack(x, copy=False)
        self.assertRegex(str(caught[0].message), "128 bytes past.*Leave out copy=False")
        self.assertEqual(caught[0].filename, __file__)
        self.assertEqual(imported.unsafe_buffer_pointer(), x.ctypes.data)


class LaterJaxTest(ProcessTest):
    @parameterized.parameters(
        [("(0, 13, 0)", "[0, 0]", 1), *[("(0, 12, 99)", "[1, 1]", 0)] * harness.FULL]
    )
    def test_the_pass_is_off_on_an_untested_minor_version(self, version, swapped, notices):
        printed, log = self.python(
            f"import jax, jax.numpy; jax.__version_info__ = {version}",
            SWAPS,
            f"""
            from jax_elemwise._jax import passes
            ours = swaps(lambda x: 2 * je.sin(x))
            je.install()
            print([ours, swaps(lambda x: 2 * jnp.sin(x))])
            if {notices}:
                assert passes.unavailable_reason("cuda")
            """,
        )
        self.assertEqual(printed, [swapped])
        self.assertEqual(log.count("The pass is off"), notices)
        self.assertEqual(log.count("tested up to JAX 0.12, and this is 0.13.0"), notices)

    def test_a_jax_without_passes_for_a_gpu_says_so_once(self):
        printed, log = self.python(
            "import jax, jax.numpy; jax.__version_info__ = (0, 10, 2)",
            """
            import jax_elemwise
            from jax_elemwise._jax import passes
            print(*[passes.unavailable_reason("cuda") for _ in range(2)], sep=", ")
            """,
        )
        self.assertEqual(printed, ["it needs JAX 0.11 or later, it needs JAX 0.11 or later"])
        self.assertEqual(log.count("The pass is off"), 1)

    def test_if_xla_refuses_the_pass_ops_lower_untagged_and_it_is_logged_once(self):
        printed, log = self.python(
            SWAPS,
            """
            import jax.extend
            jax.extend.xla.register_hlo_module_transformation = None
            print([swaps(lambda x: 2 * je.sin(x)) for _ in range(2)])
            print("frontend_attributes" in jax.jit(lambda x: je.sin(x)).lower(1.0).as_text())
            """,
        )
        self.assertEqual(printed, ["[0, 0]", "False"])
        self.assertEqual(log.count("The pass is off"), 1)

    def test_without_any_private_name_only_the_features_that_need_one_are_lost(self):
        printed, log = self.python(
            """
            import importlib, types, jax
            jax.config.update("jax_num_cpu_devices", 2)
            real, private = importlib.import_module, ("jax._", "jaxlib._")
            importlib.import_module = lambda name, *rest: (
                types.ModuleType(name) if name.startswith(private) else real(name, *rest)
            )
            """,
            SWAPS,
            """
            x = jnp.array([-1.0, 2.0])
            fused = je.fuse(lambda a, b: je.relu(a) * b)
            print(je.astype(x, jnp.int8), jax.vmap(jax.grad(fused), (0, None))(x, 3.0))
            spec = jax.P("i")
            mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
            times = lambda v: je.multiply(v, jnp.full(1, 3.0))
            print(jax.jit(jax.shard_map(times, mesh=mesh, in_specs=spec, out_specs=spec))(x))
            je.install()
            print(swaps(lambda x: 2 * jnp.sin(x) + 0 * je.relu(x)))
            print(je.explain(je.relu, x).name)
            """,
        )
        self.assertEqual(printed, ["[-1  2] [0. 3.]", "[-3.  6.]", "0", "relu"])
        for loss in ("checkify skips our ops", "install leaves XLA's own fusions as they are"):
            self.assertEqual(log.count(loss), 1, log)


if __name__ == "__main__":
    absltest.main()

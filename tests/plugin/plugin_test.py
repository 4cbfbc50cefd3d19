"""What the pass takes and leaves at real sizes, and that it never breaks a compile."""

import concurrent.futures
import functools
import threading
from concurrent import futures
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.extend import backend, core
from jax.interpreters import mlir

import jax_elemwise as je
from benchmarks.models import figures
from jax_elemwise import offline
from jax_elemwise._jax import compat, passes
from jax_elemwise.core import targets
from jax_elemwise.ir import tags
from jax_elemwise.ops import exports
from jax_elemwise.pallas.intrinsics import DIALECT
from jax_elemwise.pallas.target import Gpu
from jax_elemwise.plugin import entry, hlo
from jax_elemwise.plugin.passes import memo, swap
from tests.support import harness, processes, stand_ins, swapping
from tests.support.swapping import QUICK, shaped

X, W, B = shaped(16384, 1024), shaped(1024, 1024), shaped(1024)
WIDE = shaped(16384, 1024, dtype=jnp.float32)
LOG = "jax_elemwise.plugin"


def mlp(x, w):
    return je.mish(je.mish(x @ w) @ w) @ w


def build(fn, *args, **options):
    return offline.build(fn, *args, compiler_options=QUICK, **options)


def lowered_text(fn, *args):
    sharding = jax.sharding.make_single_device_sharding(offline.devices()[0])
    placed = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in args]
    with compat.mosaic_architecture((9, 0)):
        return jax.jit(lambda *xs: fn(*xs)).lower(*placed).as_text()


def bias_gradient(activation):
    def loss(b, x, w, up):
        return jnp.sum(activation(x @ up + b) @ w, dtype=jnp.float32) ** 2

    return jax.grad(loss, (0, 3)), shaped(3072), X, shaped(3072, 1024), shaped(1024, 3072)


@swapping.needs_pass
class AutoTest(parameterized.TestCase):
    def test_our_ops_become_kernels_with_no_setup(self):
        built = build(mlp, X, W)
        self.assertEqual(built.pallas_kernels, 2)
        self.assertLen(built.ptx, 1)

    @parameterized.parameters("a100", "b200")
    def test_other_gpus(self, target):
        self.assertEqual(build(lambda x: je.silu(x), X, target=target).pallas_kernels, 1)

    def test_a_program_without_our_ops_is_not_touched(self):
        self.assertIsNone(passes.unavailable_reason("cuda"))
        with self.assertNoLogs(LOG, "DEBUG"):  # the pass logs each fusion that it looks at
            built = build(lambda x, w: jax.nn.relu(x) @ w, X, W)
        self.assertEqual(built.pallas_kernels, 0)

    def test_only_the_fusions_that_hold_our_ops_are_taken(self):
        result = swapping.compiled(lambda x, w: je.mish((x * x) @ w), X, W)
        self.assertEqual([d.ops for d in result.swapped], [("mish",)])
        self.assertIn("holds none of our ops", result.reasons)

    def test_the_xla_backend_keeps_xlas_kernels_even_when_installed(self):
        with swapping.installed(), je.backend("xla"):
            self.assertEqual(build(lambda x, w: mlp(x * x, w), X, W).pallas_kernels, 0)

    def test_xlas_autotuner_measures_its_own_kernels(self):
        with stand_ins.modules_seen() as seen:
            flags = {**QUICK, "xla_gpu_autotune_level": 4}
            offline.build(lambda x: je.mish(x), X, compiler_options=flags)
        edited = {hlo.Graph(given).module.name: result for given, result in seen}
        self.assertGreater(len(edited), 1)
        self.assertEqual([name for name, module in edited.items() if module], ["jit__lambda"])

    def test_the_target_is_read_from_the_devices_that_will_run_the_program(self):
        def target(*capabilities):
            client = mock.Mock(local_devices=lambda: devices)
            devices = [mock.Mock(compute_capability=name, client=client) for name in capabilities]
            with mock.patch.object(backend, "get_backend", lambda _: client):
                return targets.for_pass(client, "cuda"), targets.for_pass(mock.Mock(), "cuda")

        self.assertEqual(target("10.0", "10.0"), (Gpu((10, 0)), None))
        self.assertEqual(target("8.0", "9.0"), (None, None))

    def test_lowering_names_the_devices_own_client(self):
        """The pass finds a real GPU by this identity, which the default backend can show."""
        clients, probe = [], core.Primitive("probe")
        probe.def_abstract_eval(lambda x: x)
        mlir.register_lowering(
            probe,
            lambda ctx, x: clients.append(compat.lowering_client(ctx)) or [x],
            cacheable=False,
        )
        jax.jit(lambda x: probe.bind(x) + 1).lower(np.ones(4, np.float32))
        self.assertIs(clients[0], targets.clients.get_backend())

    def test_an_exported_program_carries_no_tags(self):
        with compat.mosaic_architecture((9, 0)):
            exported = jax.export.export(jax.jit(mlp), platforms=["cuda"])(X, W)
        self.assertNotIn(tags.OP, exported.mlir_module())
        self.assertIn(tags.OP, lowered_text(mlp, X, W))

    @parameterized.parameters(
        *(("gelu", {"approximate": False}), ("gelu", {}), ("mish", {}), ("silu", {})),
        *(
            (name, {})
            for name in (*exports.names(vars(exports.nn)), "fast_tanh")
            if harness.FULL and name != "glu"
        ),
    )
    def test_a_swapped_activation_meets_the_instruction_budget(self, name, options):
        built = build(lambda x: getattr(je, name)(x, **options), X)
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 0))
        elements = built.hot.stored_bytes / 2
        self.assertLessEqual(built.hot.count() / elements, 22)
        self.assertLessEqual(built.hot.slow_unit / elements, 3)

    def test_an_op_is_found_after_xla_changes_its_layout(self):
        def nchw(x, kernel):
            convolve = functools.partial(jax.lax.conv, window_strides=(1, 1), padding="SAME")
            return convolve(je.silu(convolve(x, kernel)), kernel)

        result = swapping.compiled(nchw, shaped(32, 64, 56, 56), shaped(64, 64, 3, 3))
        self.assertEqual([d.ops for d in result.swapped], [("silu",)])
        self.assertIn("ex2.approx", result.build.ptx[0])

    def test_an_op_is_found_when_jax_leaves_scopes_out_of_names(self):
        jax.config.update("jax_include_full_tracebacks_in_locations", False)
        self.addCleanup(jax.config.update, "jax_include_full_tracebacks_in_locations", True)
        self.assertIn("ex2.approx", build(lambda x: je.silu(x), X).ptx[0])

    def test_a_cold_path_stays_cold(self):
        with swapping.every_swap():
            result = swapping.compiled(lambda a, b: je.logaddexp(a, b), *[shaped(64, 64)] * 2)
        program = result.swapped[0].kernel.nests[0].program
        self.assertLess(
            len(program.hot_path(DIALECT).instructions),
            0.8 * len(program.basic_block(DIALECT).instructions),
        )
        result.check_values()

    def test_an_activations_gradient_and_its_bias_sum_are_one_kernel(self):
        result = swapping.compiled(*bias_gradient(functools.partial(je.gelu, approximate=False)))
        (summing,) = (d.kernel for d in result.swapped if d.kernel.nests[0].summed)
        self.assertLen(summing.nests, 1)
        self.assertLen(summing.aliases, 1)
        self.assertNotRegex(offline.kernel_ptx(summing), r"\b(atom|red)\.")
        result.check_memory()

    def test_a_narrow_layers_bias_sum_still_fills_the_gpu(self):
        def backward(x, b, g):
            return jax.vjp(lambda x, b: je.mish(x + b), x, b)[1](g)

        result = swapping.compiled(backward, shaped(100352, 256), shaped(256), shaped(100352, 256))
        self.assertEqual([bool(d.kernel.nests[0].summed) for d in result.swapped], [True])

    def test_the_bias_sum_is_right(self):
        def backward(x, b, g):
            return jax.vjp(lambda x, b: je.silu(x + b), x, b)[1](g)

        with swapping.every_swap():
            result = swapping.compiled(backward, shaped(16384, 32), shaped(32), shaped(16384, 32))
        self.assertTrue(any(d.ops and d.kernel.nests[0].summed for d in result.swapped))
        result.check_values()


@swapping.needs_pass
class RuleTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("short_formula", True, "fewer instructions", lambda x: je.mish(x), WIDE),
        ("narrow", True, "only 64 bits", lambda x: je.relu(x), X),
        ("odd_size", True, "only 32 bits", lambda x: je.relu(x), shaped(4099, 4097, dtype="f4")),
        ("wide", False, "already moves 128 bits", lambda x: je.relu(x), WIDE),
        ("small", False, "launch", lambda x: je.mish(x), shaped(64, 1024)),
        ("small_slice", False, "launch", lambda x: je.mish(x[:64]), X),
        ("library_math", False, "arithmetic", lambda x: je.relu(jnp.sin(x) * jnp.tanh(x)), X),
        ("table", True, "in a table", lambda x: je.sinh(x), shaped(4096, 1024, dtype="i1")),
        ("transpose", False, "transposes", lambda x: je.relu(x.T), X),
        ("strided", False, "line up", lambda x: je.relu(x[:, ::17]), shaped(65536, 1024)),
        ("other_sum", False, "other than a bias gradient", lambda x: je.relu(x).sum(0), X),
    )
    def test_decision_and_reason(self, swapped, reason, fn, x):
        decision = next(d for d in swapping.compiled(fn, x).decisions if d.ops)
        self.assertIn(reason, decision.reason)
        self.assertEqual(decision.swapped, swapped)

    def test_a_table_for_a_small_part_does_not_decide(self):
        joined = lambda codes, x: jnp.concatenate([je.sinh(codes), jnp.sin(x) * jnp.tanh(x)])
        built = swapping.compiled(
            joined, shaped(64, 1024, dtype="i1"), shaped(4096, 1024, dtype="f4")
        )
        decision = next(d for d in built.decisions if d.ops)
        self.assertNotIn("table", decision.reason)

    @parameterized.named_parameters(
        ("wide", 0, lambda x: x * x, WIDE),
        ("transpose", 0, lambda x: x.T * 3, X),
        ("sum", 0, lambda x: (x * x).sum(0), X),
        ("narrow", 1, lambda x: x * x, X),
        ("odd_size", 1, lambda x: x * x, shaped(4099, 4097, dtype="f4")),
    )
    def test_install_translates_only_what_might_gain(self, count, fn, x):
        asked = mock.Mock(side_effect=lambda real, kernel: real.unsupported_reason(kernel))
        with swapping.installed(names=False), stand_ins.targets_with(unsupported_reason=asked):
            self.assertEqual((build(fn, x).pallas_kernels, asked.call_count), (count, count))


CHAINS = {
    "multiply_add": lambda np_, nn, x, w, b: np_.add(np_.multiply(x, x), b),
    "relu": lambda np_, nn, x, w, b: nn.relu(x @ w + b),
    "gelu": lambda np_, nn, x, w, b: nn.gelu(x @ w + b, approximate=False),
    "tanh_gelu": lambda np_, nn, x, w, b: nn.gelu(x @ w + b),
    "tanh_gelu_of_einsum": lambda np_, nn, x, w, b: nn.gelu(jnp.einsum("ij,jk->ik", x, w)),
}


class NoWorseTest(parameterized.TestCase):
    def assert_no_worse(self, chain, args, triton):
        flags = {**QUICK, "xla_gpu_enable_triton_gemm": triton}
        builds = [
            offline.build(functools.partial(chain, *names), *args, compiler_options=flags)
            for names in ((jnp, jax.nn), (je.numpy, je.nn))
        ]
        stock, ours = (figures.of(built.compiled) for built in builds)
        self.assertLessEqual(ours["kernels"], stock["kernels"])
        self.assertLessEqual(ours["collectives"], stock["collectives"])
        self.assertLessEqual(ours["temporary_bytes"], 1.02 * stock["temporary_bytes"])
        return builds[1], ours

    @parameterized.product(name=list(CHAINS), triton=(False, True))
    def test_chains(self, name, triton):
        if name.startswith("tanh_gelu") and not (triton or compat.HAS_GPU_PASSES):
            self.skipTest("without the pass, it keeps our formula and is not folded")
        _, ours = self.assert_no_worse(CHAINS[name], (X, W, B), triton)
        if not triton and name != "gelu":
            self.assertEqual(ours["kernels"], 1)

    @parameterized.parameters(1, 2, 3, 4)
    def test_temporaries_still_take_turns_in_the_output(self, layers):
        def chain(np_, nn, x, w):
            for _ in range(layers):
                x = nn.mish(x @ w)
            return x

        self.assert_no_worse(chain, (X, W), triton=True)

    @swapping.needs_pass
    def test_a_partitioned_training_step(self):
        mesh = jax.sharding.Mesh(np.reshape(offline.devices("h100", 4), (2, 2)), ("data", "model"))

        def placed(x, *spec):
            sharding = jax.NamedSharding(mesh, jax.P(*spec))
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        def step(np_, nn, x, up, down):
            def loss(up, down):
                return nn.mish(nn.silu(x @ up) @ down).astype("f4").var()

            return jax.grad(loss, (0, 1))(up, down)

        args = placed(X, "data"), placed(W, None, "model"), placed(W, "model")
        built, ours = self.assert_no_worse(step, args, triton=False)
        self.assertGreater(ours["collectives"], 0)
        self.assertGreater(built.pallas_kernels, 1)


@swapping.needs_pass
class FaultTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        memo.forget()
        self.addCleanup(memo.forget)

    @parameterized.named_parameters(
        ("coverage", {"unsupported_reason": stand_ins.failing}),
        ("rule", {"verdict": stand_ins.failing}),
        ("schedule", {"build": stand_ins.failing}),
        ("generator", {"build": lambda *_: stand_ins.failing}),
    )
    def test_a_fault_is_logged_and_leaves_xlas_kernels(self, methods):
        self.assert_survives(stand_ins.targets_with(**methods), "injected")

    def test_so_is_a_module_that_cannot_be_parsed(self):
        def garbled(platform, module):
            return entry.transform(platform, module + b"\xff")

        self.assert_survives(stand_ins.modules_seen(garbled), "DecodeError")

    def test_a_malformed_module_is_not_handed_to_xla(self):
        def malformed(platform, module):
            return entry.transform(platform, module.replace(b"kCustom", b"kBroken"))

        self.assert_survives(stand_ins.modules_seen(malformed), "kBroken")

    def assert_survives(self, fault, cause):
        with fault, self.assertLogs(LOG, "WARNING") as logs:
            built = build(lambda x, w: mlp(x, w), X, W)
        self.assertEqual(built.pallas_kernels, 0)
        self.assertIn(cause, logs.output[0])

    def test_one_failing_kernel_leaves_the_others_swapped(self):
        def fail_on_mish(real, kernel):
            return stand_ins.failing if kernel.name == "mish" else real.build(kernel)

        with stand_ins.targets_with(build=fail_on_mish), self.assertLogs(LOG, "WARNING"):
            result = swapping.compiled(lambda x, w: je.silu(je.mish(x) @ w), X, W)
        self.assertEqual([d.ops for d in result.swapped], [("silu",)])

    def test_a_step_that_hangs_is_given_up_once(self):
        release = threading.Event()
        self.addCleanup(release.set)

        def two_minutes_pass(pending, timeout, wait=futures.wait):
            return wait(pending, timeout / 120 * 0.5)

        with (
            stand_ins.targets_with(build=lambda *_: release.wait()),
            mock.patch.object(futures, "wait", two_minutes_pass),
            self.assertLogs(LOG, "WARNING") as logs,
        ):
            self.assertEqual(build(lambda x, w: mlp(x, w), X, W).pallas_kernels, 0)
        self.assertLen(logs.output, 1)

    def test_equal_fusions_are_translated_and_compiled_once(self):
        def deep(x, w):
            for _ in range(24):
                x = je.mish(x @ w)
            return x @ w

        verdicts = mock.Mock(side_effect=lambda real, *args: real.verdict(*args))
        builds = mock.Mock(side_effect=lambda real, kernel: real.build(kernel))
        with stand_ins.targets_with(verdict=verdicts, build=builds):
            self.assertEqual(build(deep, X, W).pallas_kernels, 24)
        translations = {id(call.args[1]) for call in verdicts.call_args_list}
        self.assertEqual((len(translations), builds.call_count), (1, 1))

    def test_distinct_kernels_compile_side_by_side(self):
        both = threading.Barrier(2, timeout=30)

        def meet(real, kernel):
            both.wait()
            return real.build(kernel)

        with stand_ins.targets_with(build=meet):
            self.assertEqual(build(lambda x, w: je.silu(je.mish(x) @ w), X, W).pallas_kernels, 2)

    def test_concurrent_compiles(self):
        def compile_(name):
            with swap.recording() as decisions:
                built = build(lambda x, w: getattr(je, name)(x @ w) @ w, X, W)
            return built.pallas_kernels, [d.ops for d in decisions if d.swapped]

        names = ["mish", "silu"] * 3
        with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:
            self.assertEqual(list(pool.map(compile_, names)), [(1, [(name,)]) for name in names])

    @pytest.mark.slow
    def test_the_trial_compile_for_a_device(self):
        """Mosaic compiles in the process here, so this has one of its own."""
        script = """
            import jax, jax_elemwise as je
            from jax_elemwise import offline
            from jax_elemwise.core import targets
            (device,) = offline.devices("h100")
            place = jax.sharding.make_single_device_sharding(device)
            x = jax.ShapeDtypeStruct((4096, 4096), "bfloat16", sharding=place)
            step = jax.jit(lambda a, b: (je.mish(a) - b, a > b), donate_argnums=0)
            with targets.as_present(device):
                print(step.lower(x, x).compile().as_text())
        """
        done = processes.python(script)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stdout, r'"mosaic_gpu_v2", output_to_operand_aliasing=\{\{1\}')


class NoHookTest(parameterized.TestCase):
    @absltest.skipIf(compat.HAS_GPU_PASSES, "this JAX has the hook")
    def test_an_old_jax_compiles_with_xlas_kernels(self):
        self.assertNotIn(tags.OP, lowered_text(mlp, X, W))
        with swapping.installed():
            self.assertEqual(build(mlp, X, W).pallas_kernels, 0)


if __name__ == "__main__":
    absltest.main()

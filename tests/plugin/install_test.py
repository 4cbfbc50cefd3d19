"""`install`, `uninstall` and `python -m jax_elemwise run` on programs that do not know of us."""

import copy
import inspect
import os
import pathlib
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import textwrap
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax._src import compilation_cache
from jax.experimental.xla_metadata import set_xla_metadata

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise.ir import tags
from jax_elemwise.ops import exports
from jax_elemwise.plugin import script
from jax_elemwise.plugin.passes import swap
from tests.support import (
    harness,  # noqa: F401
    swapping,
)
from tests.support.swapping import QUICK, installed, shaped

X = shaped(16384, 512)


def kernels(fn, *args):
    return offline.build(fn, *args, compiler_options=QUICK).pallas_kernels


def is_ours(fn):
    return "elementwise" in str(jax.make_jaxpr(lambda x: fn(x))(jnp.ones(4)))


def linen_model():
    from flax import linen as nn

    class Model(nn.Module):
        activation: str = "silu"

        @nn.compact
        def __call__(self, x):
            x = nn.gelu(nn.Dense(512, dtype=x.dtype)(x), approximate=False)
            return getattr(nn, self.activation)(nn.Dense(512, dtype=x.dtype)(x))

    return Model().apply, jax.eval_shape(Model().init, jax.random.key(0), X)


def nnx_model():
    from flax import nnx

    def make():
        layers = [nnx.Linear(512, 512, dtype=jnp.bfloat16, rngs=nnx.Rngs(i)) for i in range(2)]
        return nnx.Sequential(layers[0], nnx.silu, layers[1], nnx.softplus)

    graph, state = nnx.split(nnx.eval_shape(make))
    return lambda state, x: nnx.merge(graph, state)(x), state


def equinox_model():
    import equinox as eqx

    model = eqx.nn.MLP(
        512, 512, 512, 1, jax.nn.mish, jax.nn.silu, dtype=jnp.bfloat16, key=jax.random.key(0)
    )
    arrays, rest = eqx.partition(model, eqx.is_array)
    return lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x), arrays


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)


class NamesTest(parameterized.TestCase):
    def test_every_activation_becomes_ours_and_comes_back(self):
        before = dict(vars(jax.nn))
        x = jnp.linspace(-3, 3, 8)
        with installed():
            for name in exports.names(vars(exports.nn)):
                with self.subTest(name):
                    self.assertTrue(is_ours(getattr(jax.nn, name)))
                    got, want = (f(x) for f in (getattr(jax.nn, name), before[name]))
                    np.testing.assert_allclose(got, want, rtol=1e-4)
        self.assertEqual(vars(jax.nn), before)

    def test_names_can_be_left_alone(self):
        stock = jax.nn.gelu
        with installed():
            je.install(names=False)
            self.assertIs(jax.nn.gelu, stock)

    def test_installing_twice_is_undone_once(self):
        stock = jax.nn.gelu
        je.install()
        with installed():
            self.assertIs(jax.nn.swish, jax.nn.silu)
        self.assertIs(jax.nn.gelu, stock)
        je.uninstall()

    def test_a_function_traced_earlier_follows(self):
        traced = jax.jit(lambda x: jax.nn.mish(x))
        self.assertFalse(is_ours(traced))
        with installed():
            self.assertTrue(is_ours(traced))
        self.assertFalse(is_ours(traced))

    def test_an_attribute_that_only_jaxs_function_has_stays(self):
        inner = jax.nn.relu.fun
        with installed():
            self.assertIs(jax.nn.relu.fun, inner)

    def test_a_saved_model_refers_to_jaxs_name(self):
        with installed():
            self.assertIs(copy.deepcopy(jax.nn.gelu), jax.nn.gelu)
            saved = pickle.dumps(jax.nn.gelu)
        self.assertNotIn(b"jax_elemwise", saved)
        self.assertIs(pickle.loads(saved), jax.nn.gelu)

    def test_a_model_kept_past_uninstall_can_be_saved(self):
        with installed():
            kept = [jax.nn.gelu, jax.nn.silu, jax.nn.relu]
        gelu, silu, relu = pickle.loads(pickle.dumps(kept))
        self.assertEqual([gelu, silu, relu], [*kept[:2], jax.nn.relu])
        self.assertFalse(is_ours(gelu))
        self.assertIs(pickle.loads(b"cjax_elemwise.plugin.names\nsilu\n."), silu)

    def test_a_function_stays_one_that_tools_can_name_and_patch(self):
        signature = inspect.signature(jax.nn.gelu)
        with installed():
            gelu = jax.nn.gelu
            self.assertIs(type(gelu), types.FunctionType)
            self.assertIsNone(gelu.__closure__)
            self.assertIs(pkgutil.resolve_name(f"{gelu.__module__}:{gelu.__qualname__}"), gelu)
            self.assertEqual(inspect.signature(gelu), signature)

    @parameterized.parameters("silu", "gelu", "relu")
    def test_a_gradient_that_is_compiled_ahead_of_time_is_the_gradient(self, name):
        x = jnp.array([-1.0, 0.5, 2.0])
        gradient = lambda: jax.jit(jax.vmap(jax.grad(getattr(jax.nn, name))))
        want = gradient()(x)
        with installed():
            np.testing.assert_allclose(gradient().lower(x).compile()(x), want, rtol=1e-5)
            self.assertEqual(jax.eval_shape(jax.jacfwd(getattr(jax.nn, name)), x).shape, (3, 3))

    def test_relu_in_a_class_does_not_become_a_method(self):
        with installed():
            config = type("Config", (), {"activation": jax.nn.relu})()
            np.testing.assert_array_equal(config.activation(jnp.array([-1.0, 2.0])), [0, 2])

    def test_a_bad_option_is_refused(self):
        with self.assertRaisesRegex(TypeError, "names must be True or False"):
            je.install(names="no")
        self.assertFalse(is_ours(jax.nn.gelu))


@swapping.needs_pass
class ProgramTest(parameterized.TestCase):
    @parameterized.parameters(
        (linen_model, "flax"), (nnx_model, "flax.nnx"), (equinox_model, "equinox")
    )
    def test_an_unmodified_model_uses_our_kernels_until_uninstall(self, make, library):
        try:
            __import__(library)
        except ImportError as error:
            self.skipTest(f"{library} does not import with this JAX: {error}")
        with installed():
            apply, weights = make()
            result = swapping.compiled(apply, weights, X)
        self.assertLen([d for d in result.swapped if d.ops], 2)
        restored = swapping.compiled(apply, weights, X)
        self.assertEqual(restored.build.pallas_kernels, 0)
        self.assertFalse(any(d.ops for d in restored.decisions))

    def test_the_pass_takes_fusions_without_our_ops(self):
        def chain(x):
            return x * x + x

        self.assertEqual(kernels(chain, X), 0)
        with installed(names=False):
            self.assertEqual(kernels(chain, X), 1)
        self.assertEqual(kernels(chain, X), 0)


@swapping.needs_pass
class PersistentCacheTest(absltest.TestCase):
    def key(self, fn):
        """The key under which JAX would look for the executable, and stores it."""
        with mock.patch.object(
            compilation_cache, "get_executable_and_time", return_value=(None, None)
        ) as lookups:
            offline.build(lambda x: fn(x), X, compiler_options=QUICK)
        keys = [call.args[0] for call in lookups.call_args_list]
        return next((key for key in keys if key.startswith("jit__lambda")), None)

    def setUp(self):
        super().setUp()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.addCleanup(compilation_cache.reset_cache)
        self.addCleanup(
            jax.config.update, "jax_compilation_cache_dir", jax.config.jax_compilation_cache_dir
        )
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()

    def test_install_has_keys_of_its_own(self):
        stock = self.key(jnp.square)
        with installed(names=False):
            with_pass = self.key(jnp.square)
            self.assertEqual(self.key(jnp.square), with_pass)
        self.assertNotEqual(with_pass, stock)
        self.assertEqual(self.key(jnp.square), stock)

    def test_the_key_of_our_ops_holds_the_pass_and_the_version(self):
        def tagged(version):
            return set_xla_metadata(**{tags.OP: f"relu 9.0 {version}"})(jnp.square)

        with je.backend("xla"):
            plain = self.key(je.relu)
        self.assertNotEqual(self.key(je.relu), plain)
        built = offline.build(lambda x: je.relu(x), X, compiler_options=QUICK)
        self.assertIn(f'{tags.OP}="relu 9.0 {tags.version()}"', built.hlo)
        self.assertNotEqual(self.key(tagged(tags.version())), self.key(tagged("another")))

    def test_a_recording_is_never_served_from_the_cache(self):
        self.assertIsNotNone(self.key(je.relu))
        with swap.recording():
            self.assertIsNone(self.key(je.relu))


class ScriptTest(absltest.TestCase):
    def test_a_script_runs_as_under_python_and_libraries_imported_later_follow(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        # A stand-in, which copies a name as the real one does.
        (folder / "flax.py").write_text("from jax.nn import gelu")
        (folder / "train.py").write_text(
            textwrap.dedent("""
                import sys
                import flax, jax
                jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
                print(__name__, sys.argv[1:], "elementwise" in str(jax.make_jaxpr(flax.gelu)(1.0)))
                sys.modules["jax_elemwise"].uninstall()
                print(flax.gelu is jax.nn.gelu, flax.gelu.__class__.__name__)
                sys.exit(7)
            """)
        )
        done = python("-m", "jax_elemwise", "run", os.fspath(folder / "train.py"), "--help", "x")
        self.assertEqual(done.stdout, "__main__ ['--help', 'x'] True\nTrue function\n", done.stderr)
        self.assertEqual(done.returncode, 7)

    def test_a_missing_script_is_named(self):
        with self.assertRaisesRegex(SystemExit, "no script 'absent.py'"):
            script.run(["absent.py"])
        self.assertFalse(is_ours(jax.nn.gelu))


if __name__ == "__main__":
    absltest.main()

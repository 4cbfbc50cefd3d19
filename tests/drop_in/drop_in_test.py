"""What a program may do with JAX's functions besides calling them on arrays."""

import copy
import dataclasses
import importlib
import inspect
import pickle
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from tests.support import harness, operands
from tests.support.records import TABLE

SHARED = sorted(name for name in je.__all__ if hasattr(jnp, name) or hasattr(jax.nn, name))
UFUNCS = [name for name in dir(jnp) if isinstance(getattr(jnp, name), jnp.ufunc)]
ALIASES = {
    "abs": ["absolute"],
    "arccos": ["acos"],
    "arccosh": ["acosh"],
    "arcsin": ["asin"],
    "arcsinh": ["asinh"],
    "arctan": ["atan"],
    "arctan2": ["atan2"],
    "arctanh": ["atanh"],
    "bitwise_not": ["bitwise_invert", "invert"],
    "deg2rad": ["radians"],
    "divide": ["true_divide"],
    "hard_swish": ["hard_silu"],
    "left_shift": ["bitwise_left_shift"],
    "power": ["pow"],
    "rad2deg": ["degrees"],
    "remainder": ["mod"],
    "right_shift": ["bitwise_right_shift"],
    "round": ["around"],
    "silu": ["swish"],
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Wrapped:
    value: jax.Array

    def __jax_array__(self):
        return self.value


class Opaque:
    """Converts to an array, but is no pytree."""

    def __jax_array__(self):
        return jnp.array([1.0, np.inf])


def theirs(name):
    return getattr(jnp, name, None) or getattr(jax.nn, name)


def parameters(function):
    function = function._func if type(function) is jnp.ufunc else function  # noqa: SLF001
    return list(inspect.signature(function).parameters.values())


def sample(rows, every):
    return [(r.id, r) for r in rows if harness.FULL or operands.seed(r) % every == 0]


def arguments(row, dtype=None):
    dtype = dtype or operands.KINDS[row.operands.lstrip("b")[0]][2]
    dtypes = operands.dtypes_for(row, np.dtype(dtype))
    return operands.ordinary(row, dtypes, [(4,)] * len(dtypes))


class NamespacesTest(parameterized.TestCase):
    @parameterized.parameters((je.numpy, jnp), (je.nn, jax.nn))
    def test_elementwise_names_are_ours_and_the_rest_are_jax(self, ours, original):
        names = [name for name in vars(original) if not name.startswith("_")]
        for name in names:
            if not inspect.ismodule(getattr(original, name)):
                source = je if name in je.__all__ else original
                self.assertIs(getattr(ours, name), getattr(source, name), name)
        self.assertCountEqual([name for name in dir(ours) if not name.startswith("_")], names)

    @parameterized.parameters("numpy.fft", "numpy.linalg", "nn.initializers")
    def test_submodules_can_be_imported(self, path):
        ours, original = (importlib.import_module(f"{p}.{path}") for p in ("jax_elemwise", "jax"))
        for name in (name for name in vars(original) if not name.startswith("_")):
            self.assertIs(getattr(ours, name), getattr(original, name))

    def test_the_array_api_attributes_pass_through(self):
        self.assertEqual(je.numpy.__array_api_version__, jnp.__array_api_version__)
        with self.assertRaisesRegex(AttributeError, "no_such_name"):
            _ = je.numpy.no_such_name

    def test_aliases_trace_to_their_function_and_are_named_as_in_jax(self):
        rows = {row.name: row for row in TABLE}
        for name, aliases in ALIASES.items():
            args = arguments(rows[name])
            for alias in aliases:
                got, want = (str(jax.make_jaxpr(getattr(je, n))(*args)) for n in (alias, name))
                self.assertEqual(got, want)
        for name in (name for name in SHARED if hasattr(jnp, name)):
            self.assertEqual(getattr(je, name).__name__, theirs(name).__name__)

    def test_signatures_equal_jax_apart_from_added_keywords(self):
        for name in SHARED:
            want = parameters(theirs(name))
            got = parameters(getattr(je, name))
            with self.subTest(name):
                for ours, original in zip(got[: len(want)], want, strict=True):
                    if original.kind is not original.POSITIONAL_ONLY:
                        self.assertEqual((ours.name, ours.kind), (original.name, original.kind))
                    self.assertEqual(ours.default, original.default)
                self.assertTrue(all(p.kind is p.KEYWORD_ONLY for p in got[len(want) :]))

    def test_ops_hash_pickle_and_copy_as_functions_do(self):
        for op in (getattr(je, name) for name in {*SHARED, *(row.name for row in TABLE)}):
            self.assertIs(pickle.loads(pickle.dumps(op)), op)
            self.assertIn(copy.deepcopy(op), {op})
            self.assertIs(getattr(je, op.__name__), op)
        apply = jax.jit(lambda f, x: f(x, x), static_argnums=0)
        self.assertEqual([apply(f, 3) for f in (je.add, je.multiply, je.divide)], [6, 9, 1])


class UfuncTest(parameterized.TestCase):
    @parameterized.parameters(UFUNCS)
    def test_attributes_equal_jax(self, name):
        ours = getattr(je, name)
        self.assertIsInstance(ours, jnp.ufunc)
        for attribute in ("nin", "nout", "nargs", "identity", "__name__"):
            self.assertEqual(getattr(ours, attribute), getattr(theirs(name), attribute))
        for keyword in ("out", "where"):
            with self.assertRaisesRegex(NotImplementedError, f"{keyword} argument.*{name}"):
                ours(*[1] * ours.nin, **{keyword: jnp.ones(())})

    @parameterized.parameters(UFUNCS if harness.FULL else ["add", "negative", "subtract"])
    def test_methods_equal_jax(self, name):
        x, at = jnp.array([[3, 0, 5], [1, 4, 2]]), jnp.array([0, 1, 1])
        x = x / 2 if name.startswith("logadd") else x
        calls = {"at": lambda f: f.at(x[0], at, *[2] * (f.nin - 1), inplace=False)}
        if theirs(name).nin == 2:
            calls |= {
                "reduce": lambda f: f.reduce(x, 1, keepdims=True, initial=x[1, 0], where=x > 0),
                "accumulate": lambda f: f.accumulate(x, axis=1),
                "reduceat": lambda f: f.reduceat(x, at[:2], axis=1),
                "outer": lambda f: f.outer(x, x[0]),
            }
        for method, call in calls.items():
            with self.subTest(method):
                got, want = call(getattr(je, name)), call(theirs(name))
                np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)

    def test_at_refuses_to_work_in_place(self):
        with self.assertRaisesRegex(NotImplementedError, "immutable"):
            je.add.at(jnp.ones(2), 0, 1)


class CallsTest(parameterized.TestCase):
    @parameterized.named_parameters(sample(TABLE, 10))
    def test_wrappers_and_disabled_jit_change_nothing(self, row):
        args = arguments(row)
        want = row.ours(*args)
        wrapped = [Wrapped(jnp.asarray(x)) for x in args]
        np.testing.assert_array_equal(row.ours(*wrapped), want, strict=True)
        with jax.disable_jit():
            np.testing.assert_array_equal(row.ours(*args), want, strict=True)
            scalars = [x[0].item() for x in args]
            np.testing.assert_allclose(row.ours(*scalars), want[0], rtol=1e-5)

    def test_every_op_takes_an_object_with_jax_array(self):
        for row in TABLE:
            args = [Wrapped(x) for x in arguments(row)]
            self.assertEqual(jax.eval_shape(row.ours, *args).shape, (4,), row.id)

    def test_a_wrapped_prelu_weight_runs_along_the_channel_axis(self):
        x, weight = -jnp.ones((1, 2, 2)), jnp.array([0.5, 0.25])
        for args in ((x, Wrapped(weight)), (Wrapped(x), weight)):
            np.testing.assert_array_equal(je.prelu(*args), [[[-0.5, -0.5], [-0.25, -0.25]]])

    def test_functions_that_jax_leaves_uncompiled_take_objects_that_are_no_pytree(self):
        x = Opaque()
        calls = {"power": (x, 2), "astype": (x, bool), "isposinf": (x,), "isneginf": (x,)}
        for name, args in calls.items():
            np.testing.assert_array_equal(getattr(je, name)(*args), theirs(name)(*args))
        for function in (je.gelu, je.erf, je.erfc, je.erfinv):
            np.testing.assert_array_equal(function(x), function(x.__jax_array__()))

    @parameterized.named_parameters(sample([r for r in TABLE if r.name in SHARED], 6))
    def test_complex_inputs_run_on_xla(self, row):
        args = [x + 0.5j * x[::-1] if x.dtype.kind == "f" else x for x in arguments(row)]
        try:
            want = row.theirs(*args)
        except (TypeError, ValueError) as error:
            self.assertRaises(type(error), row.ours, *args)
        else:
            np.testing.assert_allclose(row.ours(*args), want, rtol=1e-5, atol=1e-6)

    def test_what_kernels_lack_runs_under_auto_and_is_refused_by_name_otherwise(self):
        keys = jax.random.split(jax.random.key(0))
        self.assertEqual(je.equal(keys, keys[0]).tolist(), [True, False])
        self.assertTrue((je.where(jnp.array([True, False]), keys, keys) == keys).all())
        self.assertEqual(je.add(jnp.int4(3), jnp.int4(2)), 5)
        self.assertEqual(jax.grad(lambda x: je.abs(je.multiply(x, 3 + 4j)))(2.0), 5)
        with (
            je.backend(harness.KERNEL),
            self.assertRaisesRegex(NotImplementedError, "add.*complex"),
        ):
            je.add(1j, 1)

    @parameterized.parameters(*operands.BACKENDS)
    def test_debug_nans_and_debug_infs_raise(self, backend):
        zero = jnp.zeros(3)
        with je.backend(backend):
            with jax.debug_nans():
                np.testing.assert_array_equal(je.divide(zero, zero + 1), zero)
                for divide in (je.divide, jax.jit(lambda x, y: je.divide(x, y) + 1)):
                    with self.assertRaisesRegex(FloatingPointError, "nan"):
                        divide(zero, zero)
            with jax.debug_infs(), self.assertRaisesRegex(FloatingPointError, "inf"):
                je.divide(zero + 1, zero)

    def test_debug_nans_ignores_nans_inside_a_formula(self):
        with jax.debug_nans(), jax.disable_jit():
            self.assertEqual(je.lerp(np.inf, 1.0, 1.0), 1)
            self.assertEqual(je.floor_divide(1.0, 0.0), np.inf)

    def test_disabled_jit_still_runs_the_kernel(self):
        with jax.disable_jit(), operands.backend(harness.KERNEL):
            np.testing.assert_array_equal(je.divide(jnp.ones(3), jnp.ones(3)), [1, 1, 1])

    def test_an_op_is_one_equation_in_a_jaxpr(self):
        equations = jax.make_jaxpr(lambda x: je.remainder(je.add(x, x), x))(1.0).eqns
        self.assertEqual([eqn.primitive.name for eqn in equations], ["elementwise"] * 2)

    def test_rank_promotion_warns_once(self):
        with jax.numpy_rank_promotion("warn"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            je.add(jnp.ones((2, 7)), jnp.ones(7))
        self.assertLen([w for w in caught if "rank promotion for add" in str(w.message)], 1)

    def test_where_with_one_argument_finds_indices(self):
        mask = jnp.array([0, 3, 0, 1])
        self.assertEqual(je.where(mask)[0].tolist(), [1, 3])
        self.assertEqual(je.where(mask, size=3, fill_value=-1)[0].tolist(), [1, 3, -1])
        for args, keywords in (((1,), {}), ((1, 2), {"size": 2})):
            with self.assertRaises((TypeError, ValueError)) as expected:
                jnp.where(mask, *args, **keywords)
            self.assertRaises(type(expected.exception), je.where, mask, *args, **keywords)

    def test_keywords_and_defaults_equal_jax(self):
        x = jnp.array([-np.inf, -1.26, np.nan, 2.51, np.inf])
        calls = [
            lambda m: m.clip(x),
            lambda m: m.clip(x, max=1),
            lambda m: m.clip(x, min=jnp.arange(5), max=None),
            lambda m: m.nan_to_num(x),
            lambda m: m.nan_to_num(x, False, 7, neginf=x[1]),
            lambda m: m.nan_to_num(jnp.arange(2), nan=x),
            lambda m: m.round(a=x, decimals=np.int64(1)),
            lambda m: m.round(x, 400),
            lambda m: m.astype(x[1], None),
            lambda m: m.astype(2.5, int),
        ]
        for i, call in enumerate(calls):
            np.testing.assert_allclose(call(je), call(jnp), 2e-7, err_msg=f"{i}", strict=True)

    def test_arguments_that_jax_refuses_are_refused_alike(self):
        calls = [
            lambda m: m.clip(None, 1),
            lambda m: m.clip(1j, 0, 1),
            lambda m: m.round(1.5, out=1.0),
            lambda m: m.round(1.5, 0.5),
            lambda m: m.isposinf(1.0, out=1.0),
            lambda m: m.astype(1.0, "no_such_type"),
            lambda m: m.astype([1.0], int),
            lambda m: m.add(None, 1),
            lambda m: m.sqrt("4"),
            lambda m: m.add(1, 2**80),
            lambda m: m.multiply(np.zeros(2, jax.dtypes.float0), 2),
        ]
        for i, call in enumerate(calls):
            with self.subTest(i):
                with self.assertRaises(Exception) as expected:
                    call(jnp)
                self.assertRaises(type(expected.exception), call, je)

    def test_astype_copies_places_and_warns_as_jax_does(self):
        x, device = jnp.ones(3), jax.devices()[-1]
        address = x.unsafe_buffer_pointer()
        self.assertEqual(je.astype(x, x.dtype).unsafe_buffer_pointer(), address)
        self.assertNotEqual(je.astype(x, x.dtype, copy=True).unsafe_buffer_pointer(), address)
        self.assertEqual(je.astype(x, int, device=device).devices(), {device})
        with self.assertWarnsRegex(UserWarning, "float64.*truncated"):
            self.assertEqual(je.astype(x, jnp.float64).dtype, jnp.float32)

    def test_an_eager_call_runs_no_more_python_than_jax(self):
        x = jnp.ones(3)
        calls = {row.name: arguments(row) for _, row in sample(TABLE, 5) if row.name in SHARED}
        calls |= {"add": (x, 1), "where": (x > 0, x, 0), "astype": (x, int), "power": (x, 2)}
        for name, args in calls.items():
            args = jax.tree.map(lambda a: jnp.asarray(a) if np.ndim(a) else a, args)
            ours, original = (python_calls(f, args) for f in (getattr(je, name), theirs(name)))
            self.assertLessEqual(ours, original, name)


def python_calls(function, args):
    """How many Python functions a warm call enters."""
    events = []
    function(*args), function(*args)
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call")


if __name__ == "__main__":
    absltest.main()

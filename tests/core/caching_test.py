"""What is traced again, what is compiled again, and what is kept alive."""

import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise.core import lowering

X = np.float32([1, 2])
Q = je.QuantizedArray(np.int8([1, 2]), 1, 0)
# Each applies a function of one array to X, and a factor that is a run-time value.
CALLERS = (
    ("binary", lambda g, s=1: je.binary(lambda a, b: g(a) + b, X, 0, scales=(s, 1))),
    ("post_op", lambda g, s=1: je.binary("add", X, 0, scales=(s, 1), post_ops=[g])),
    ("quantized", lambda g, s=1: je.quantized(g, 1 / s, 0, np.int8)(Q).values),
    ("keyword", lambda g, s=1: je.quantized(apply, 1 / s, 0, np.int8)(Q, function=g).values),
)


def apply(x, function):
    return function(x)


class CachingTest(parameterized.TestCase):
    @contextlib.contextmanager
    def assert_lowers(self, count):
        with lowering.recording() as routes:
            yield
        self.assertLen(routes, count)

    @parameterized.named_parameters(*CALLERS)
    def test_a_new_call_sees_what_the_function_captures_now(self, call):
        times = lambda x: x * factor
        for factor in (2.0, 3.0, np.float32([4, 5]), np.float32([6, 7])):
            np.testing.assert_array_equal(call(times), X * factor)

    @parameterized.named_parameters(*CALLERS)
    def test_an_equal_function_or_a_new_scale_compiles_nothing(self, call):
        fresh = lambda: lambda x: jax.nn.relu(x) * 11 + je.abs(x)
        call(fresh())
        with self.assert_lowers(0):
            np.testing.assert_array_equal(call(fresh(), 2), 24 * X)

    @parameterized.named_parameters(*CALLERS, ("fuse", lambda g: je.fuse(g)(X)))
    def test_a_function_is_not_kept_alive(self, call):
        function = jax.jit(lambda x: x * 13)
        call(function)
        reference = weakref.ref(function)
        del function
        gc.collect()
        self.assertIsNone(reference())

    def test_the_derivatives_of_a_fused_function_are_dropped_with_it(self):
        def jaxprs_after(factor):
            fused = je.fuse(lambda x, y: (x * y * factor, y * y))
            total = jax.checkpoint(lambda x, y: sum(fused(x, y)))
            jax.make_jaxpr(jax.grad(total, (0, 1)))(1.0, 2.0)
            gc.collect()
            return sum(type(x) is jax.extend.core.Jaxpr for x in gc.get_objects())

        before = jaxprs_after(2.0)
        self.assertLessEqual(jaxprs_after(3.0), before)

    def test_compiled_code_is_dropped_with_its_function(self):
        executables = jax.devices()[0].client.live_executables

        def executables_after(factors):
            for factor in factors:
                je.binary(lambda a, b, c=factor + 0.25: a * c, X, X)
            gc.collect()
            return len(executables())

        before = executables_after(range(64))  # so many recent ones are kept
        self.assertLessEqual(executables_after(range(64, 67)), before)

    def test_equal_code_keeps_its_own_derivative(self):
        for slope in (2.0, 3.0):
            same = jax.custom_jvp(lambda x: x)
            same.defjvps(lambda t, *_, slope=slope: slope * t)
            got = jax.grad(lambda x, same=same: je.binary("add", x, 0, post_ops=[same]))(1.0)
            self.assertEqual(got, slope)

    def test_a_quantized_function_is_traced_once(self):
        traces = []
        double = je.quantized(lambda x: traces.append(x) or 2 * x, 1, 0, np.int8)
        self.assertEqual([double(Q).values.tolist() for _ in range(2)], [[2, 4]] * 2)
        self.assertLen(traces, 1)

    def test_keywords_that_python_calls_equal_are_told_apart(self):
        signed = je.quantized(lambda x, *, like: jnp.copysign(x, like[0]), 1, 0, np.int8)
        self.assertEqual([signed(Q, like=(z,)).values[0] for z in (0.0, -0.0)], [1, -1])

    def test_transformations_follow_the_latest_specialization(self):
        captured = {}
        operator = je.prepare(lambda x: x * captured["factor"])
        held = jax.jit(operator)
        for factor in (2.0, 3.0):
            captured["factor"] = factor
            operator.specialize(X)
            captured["factor"] = 0.0
            for function in (operator, held, jax.jit(operator), jax.jit(lambda x: operator(x))):
                np.testing.assert_array_equal(function(X), X * factor)
            np.testing.assert_array_equal(jax.vjp(operator, X)[1](X)[0], X * factor)
            captured["factor"] = factor
            np.testing.assert_array_equal(jax.jit(operator)(X[:1]), factor)


if __name__ == "__main__":
    absltest.main()

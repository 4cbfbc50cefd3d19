"""`fuse` of what people write: what joins the kernel, and what runs on XLA between kernels."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from absl.testing import absltest, parameterized
from jax import export, lax
from jax.ad_checkpoint import checkpoint_name

import jax_elemwise as je
from jax_elemwise.core import lowering
from tests.support import harness, ulps
from tests.support.fusing import FusedTestCase, normal

KERNELS = [harness.KERNEL] if harness.ON_GPU else ["cpu", harness.KERNEL]
# A GPU kernel takes far longer to build.
QUICK = KERNELS if harness.FULL else KERNELS[:1]


def with_gradient(rule):
    function = jax.custom_vjp(lambda x: jnp.round(x))
    function.defvjp(lambda x: (function(x), x), lambda x, t: (rule(x, t),))
    return function


straight_through = with_gradient(lambda x, t: jnp.select([abs(x) < 1], [t], t / 4))
normalised_gradient = with_gradient(lambda x, t: t / jnp.linalg.norm(t))


def replicated():
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())


def dropout(x, key):
    return jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x / 0.75, 0)


INSIDE = {
    "select": lambda x: jnp.select([x > 1, x > 0, x < -1], [x * x, -x, 3 * x], 0.5),
    "piecewise": lambda x: jnp.piecewise(x, [x < 0, x > 1], [jnp.square, 2.0, lambda v: 3 * v]),
    "polyval": lambda x: jnp.polyval(x[0, :4], x) + jnp.polyval(np.float32([1, 0, -2]), x),
    "scaled_by_a_column": lambda x: x * x[:, :1],
    "norms_of_a_slice": lambda x: jnp.sqrt((x[:, :4] ** 2).sum(-1)),
    "stencil": lambda x: x.at[1:-1].set(x[:-2] * x[2:]),
    "column": lambda x: (x * x).at[:, -2].add(x[:, 0]),
    "element": lambda x: (x * x).at[1, 2].set(7.0),
    "strided": lambda x: x.at[::2, 1::3].multiply(x[1::2, ::3]),
    "backward": lambda x: x.at[::-1, 4:0:-2].max(x[:, :2] ** 2),
    "listed": lambda x: (x * x).at[:, np.array([0, 2, -1, 3])].set(x[:, 1:5]),
    "listed_evenly": lambda x: (x * x).at[np.array([3, 1])].max(x[:2]),
    "listed_twice": lambda x: (x * x).at[np.array([1, 0, 1]), np.array([2, 5, 2])].add(x[0, :3]),
    "outer": lambda x: jnp.outer(x[0], x[1]) + jnp.einsum("i,j->ji", x[2], x[3]),
    "batched_outer": lambda x: jnp.einsum("bi,jb->bij", x, x[:3, :4]),
    "custom_vjp": lambda x: straight_through(x * 2) * x,
    "dropout": lambda x: dropout(x * x, jax.random.fold_in(jax.random.key(3), 1)),
    "sum": lambda x: (x * x).sum(),
    "means": lambda x: (jnp.sqrt(jnp.mean(x * x, -1)), (x**3).mean(0), 2 * x * x),
}
# Each with the operation that no kernel holds, and how many kernels surround it.
BETWEEN = [
    ("reduce_sum", 0, lambda x: x * lax.rsqrt((x * x).mean(0, keepdims=True))),
    ("reduce_prod", 1, lambda x: x / (1 + x * x / 8).prod()),
    ("reduce_max", 0, lambda x: jnp.exp(2 * x - (2 * x).max(0, keepdims=True))),
    ("dot_general", 2, lambda x: je.gelu(je.silu(x) @ x.T) * jnp.tanh(x[:, :4])),
    ("dot_general", 0, lambda x: jax.nn.relu(x @ x.T + x[0, :4])),
    ("gather", 0, lambda x: x[jnp.array([1, 0])] ** 2),
    ("gather .* in _take", 0, lambda x: jnp.take(x, jnp.array([1, 0]))),
    ("scatter", 1, lambda x: (x * x).at[jnp.array([1, 0, 1])].set(1.0)),
    ("sort", 2, lambda x: (lambda y: jax.jit(lambda z: jnp.sort(z))(y) * y.T.T)(x * x)),
    ("cond", 1, lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x) * x),
    ("scan", 1, lambda x: lax.scan(lambda c, row: (c * row, c), x[0], x)[1] ** 2),
    ("custom_vjp", 0, lambda x: normalised_gradient(x) * x),
    ("checkpoint_name", 0, lambda x: checkpoint_name(x * 2, "twice")),
    ("remat", 0, lambda x: jax.checkpoint(jnp.cumsum)(x)),
    ("random draw", 1, lambda x: x * jax.random.uniform(jax.random.key(0, impl="rbg"), x.shape)),
    ("sharding_constraint", 0, lambda x: lax.with_sharding_constraint(x, replicated())),
]


def with_cotangent(function):
    def both(*args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(jax.tree.map(lambda y: normal(*y.shape, dtype=y.dtype), results))

    return both


class InsideTest(FusedTestCase):
    @parameterized.named_parameters(INSIDE.items())
    def test_one_kernel_forward_and_one_backward(self, function):
        x = normal(4, 6)
        transforms = [(with_cotangent, x)]
        if harness.FULL:
            transforms += [(lambda f: with_cotangent(jax.vmap(f)), normal(2, 4, 6))]
            transforms += [(lambda f: jax.vmap(with_cotangent(f)), normal(2, 4, 6))]
        for transform, x in transforms:
            want = jax.jit(transform(function))(x)
            for backend in ("xla", *QUICK):
                got = self.run_on(backend, transform(je.fuse(function)), x, kernels=2)
                self.assert_close(got, want, 1e-5)

    @parameterized.parameters(*KERNELS)
    def test_draws_have_the_bits_of_jax(self, backend):
        def draws(key):
            first, second = jax.random.split(key)
            widths = [jax.random.bits(first, (3, 5), f"uint{n}") for n in (8, 16, 32, 64)]
            floats = [jax.random.uniform(second, (3, 5), d) for d in ("bfloat16", "f4", "f8")]
            return *widths, *floats, jax.random.bernoulli(key, 0.3, (3, 5))

        keys = jax.random.split(jax.random.key(5))
        with jax.enable_x64():
            got = self.run_on(backend, jax.vmap(je.fuse(draws)), keys)
            jax.tree.map(np.testing.assert_array_equal, got, jax.vmap(draws)(keys))

    @parameterized.parameters("xla", *QUICK)
    def test_bernoulli_turns_where_jax_s_does(self, backend):
        key = jax.random.key(2)
        draws = lambda ps: [jax.random.bernoulli(key, p, (64,)) for p in ps]
        edge = np.asarray(jax.random.uniform(key, (64,))).min()
        ps = [*np.float32([edge, np.nextafter(edge, np.float32(1)), 0, 1, -1, 600, np.nan])]
        both = je.fuse(lambda given: draws(given) + draws(ps))
        np.testing.assert_array_equal(self.run_on(backend, both, ps), draws(ps) * 2)

    @parameterized.product(backend=QUICK, dtype=(jnp.bfloat16, jnp.float32))
    def test_normal_draws_are_those_of_jax(self, backend, dtype):
        draw = lambda key: jax.random.normal(key, (9999,), dtype)
        key = jax.random.PRNGKey(1)
        # In the tails, XLA's own inverse error function is that far from the exact one.
        tolerance = 1e-5 if dtype == jnp.float32 else 0
        self.assert_close(self.run_on(backend, je.fuse(draw), key), draw(key), tolerance)

    @parameterized.product(backend=QUICK, dtype=(np.float16, np.float32, np.float64))
    def test_normal_draws_are_the_quantiles_of_jax_s_uniform_ones(self, backend, dtype):
        """JAX's own last digits depend on its release and on the platform."""
        draw = lambda key: jax.random.normal(key, (999,), dtype)
        key, lowest = jax.random.PRNGKey(1), np.nextafter(dtype(-1), dtype(0))
        with jax.enable_x64():
            got, theirs = self.run_on(backend, je.fuse(draw), key), draw(key)
            uniform = np.asarray(jax.random.uniform(key, (999,), dtype, lowest, 1), np.float64)
        exact = lambda u: float(dtype(np.sqrt(2))) * mpmath.erfinv(u)
        want, residue = ulps.precisely(exact, np.asarray(theirs, np.float64), uniform)
        self.assertLessEqual(ulps.errors(np.asarray(got), want, residue=residue).max(), 4)

    @parameterized.parameters(3, 7)
    def test_a_stencil_reads_the_old_values(self, end):
        def shifted(x):
            squares = x * x
            return squares.at[:, 1:end].set(1 - squares[:, : end - 1])[None]

        for backend in ("auto", *QUICK):
            with je.backend(backend):
                self.assert_close(je.fuse(shifted)(normal(4, 8)), shifted(normal(4, 8)))

    @parameterized.product(backend=QUICK, shape=[(2**18 + 77,), (2**16 + 35, 3)])
    def test_a_long_sum_takes_in_the_rows_that_are_left_over(self, backend, shape):
        def sums(x, bias):
            return (x * bias).sum(0), (x + bias).sum(), x - bias

        rng = np.random.default_rng(0)
        args = [np.float32(rng.integers(1, 4, size)) for size in (shape, shape[1:])]
        got = self.run_on(backend, je.fuse(sums), *args)
        jax.tree.map(np.testing.assert_array_equal, got, sums(*args))

    @parameterized.parameters(*KERNELS)
    def test_a_closing_sum_is_as_accurate_as_xla_s(self, backend):
        x = np.random.default_rng(0).uniform(size=(300, 999)).astype(np.float32)
        total, exact = lambda x: (2 * x).sum(0), 2 * x.sum(0, np.float64)
        results = self.run_on(backend, je.fuse(total), x), jax.jit(total)(x)
        self.assertLessEqual(*(np.abs(np.asarray(y) - exact).mean() for y in results))

    def test_a_cpu_adds_rows_whole_and_leaves_short_ones_to_xla(self):
        norms = je.fuse(lambda x: (x * x).sum(-1))
        for length, words in ((100, "reduced in"), (8, "XLA adds neighbouring elements faster")):
            x = normal(4096, length)
            self.assertIn(words, str(je.explain(norms, x)))
            self.assert_close(norms(x), (x * x).sum(-1))

    def test_a_mapped_gradient_keeps_its_updates_static(self):
        def twice(x):
            return x.at[:, 1:-1].set(x[:, 2:] * x[:, :-2]).at[:, ::3].add(x[:, :3] ** 2)

        def mapped(f):
            return jax.vmap(lambda x: jax.vjp(f, x)[1](x))

        x = normal(3, 4, 8)
        self.assert_close(self.run_on(KERNELS[0], mapped(je.fuse(twice)), x), mapped(twice)(x))

    def test_a_loop_s_state_is_overwritten_only_where_that_is_safe(self):
        def step(a, b, c, fixed):
            return a * b + fixed, b[::-1] + a, c * fixed

        def loop(step, a, fixed):
            def body(state, _):
                return step(*state, fixed), state[2]

            return lax.scan(body, (a, a + 1, a - 1), length=3)

        args = normal(40), normal(40, seed=1)
        with je.backend(KERNELS[0]), lowering.recording() as routes:
            got = jax.jit(functools.partial(loop, je.fuse(step)))(*args)
        # The second is read at other positions, and the third is also stacked.
        self.assertEqual([route.kernel.aliases for route in routes], [((0, 0),)])
        self.assert_close(got, loop(step, *args), 1e-5)

    def test_dropout_saves_its_key_and_not_its_mask(self):
        _, pullback = jax.vjp(lambda x: je.fuse(dropout)(x, jax.random.key(0)), normal(64))
        self.assertEqual([x.size for x in jax.tree.leaves(pullback)], [1])

    def test_a_step_over_many_arrays_is_a_few_kernels(self):
        def step(weights, moments, gradients, rate):
            moments = jax.tree.map(lambda m, g: 0.75 * m + g, moments, gradients)
            return jax.tree.map(lambda w, m: w - rate * m, weights, moments), moments

        args = [[np.full(3, i + k, np.float32) for i in range(60)] for k in range(3)]
        got = self.run_on(KERNELS[0], je.fuse(step, donate_argnums=0), *args, 0.5, kernels=2)
        self.assert_close(got, jax.jit(step)(*args, 0.5))

    def test_one_result_of_too_many_operands_is_left_to_xla(self):
        total, arrays = je.fuse(lambda xs: functools.reduce(lax.add, xs)), [np.float32(1)] * 300
        self.assertEqual(total(arrays), 300)
        with je.backend(KERNELS[0]), self.assertRaisesRegex(NotImplementedError, "301 .* 256"):
            total(arrays)


class BetweenTest(FusedTestCase):
    @parameterized.parameters(BETWEEN)
    def test_values_and_gradients_are_those_of_jit(self, operation, kernels, function):
        x, fused = normal(4, 6), je.fuse(function)
        self.assert_close(
            jax.jit(with_cotangent(fused))(x), jax.jit(with_cotangent(function))(x), 1e-5
        )
        calls = [eqn for eqn in fused.trace(x).jaxpr.eqns if eqn.primitive.name == "fused"]
        self.assertLen(calls, kernels)

    @parameterized.parameters(BETWEEN)
    def test_the_operation_and_its_line_are_named(self, operation, kernels, function):
        place = rf"{operation}.* at .*regions_test.py:{function.__code__.co_firstlineno}\b"
        with lowering.recording() as routes:
            je.fuse(function).trace(normal(4, 6))
        self.assertRegex(routes[0].name, place)
        with je.backend(harness.KERNEL), self.assertRaisesRegex(TypeError, f"lambda: .*{place}"):
            je.fuse(function)(normal(4, 6))

    @parameterized.parameters(jnp.max, jnp.cumsum)
    def test_a_function_of_jax_is_refused_at_the_line_that_calls_it(self, f):
        place = rf": \w+ at \S*regions_test.py:{inspect.currentframe().f_lineno + 2}\b"
        with je.backend(harness.KERNEL), self.assertRaisesRegex(TypeError, place):
            je.fuse(f)(normal(3))

    def test_explain_says_what_runs_on_xla(self):
        report = je.explain(je.fuse(lambda x: je.mish(jnp.sort(x))), normal(8))
        self.assertRegex(str(report), r"sort at .*: left to XLA \(it is not elementwise\)")

    def test_effects_happen_in_order(self):
        seen = []

        @je.fuse(donate_argnums=0)
        def noisy(x, counter):
            for _ in range(2):
                x = x * 2 + counter[...]
                counter[...] += 1
                jax.debug.callback(lambda v: seen.append(float(v)), x, ordered=True)
            return x + 1

        self.assertEqual(noisy(jnp.float32(1), jax.new_ref(jnp.float32(0))), 6)
        jax.effects_barrier()
        self.assertEqual(seen, [2, 5])

    @parameterized.parameters(
        (lambda a: a[::-1],), (lambda a: a[1:] * a.shape[0],), (lambda a: (a * a).mean(0),)
    )
    def test_exports_with_symbolic_sizes(self, function):
        symbolic = jax.ShapeDtypeStruct(export.symbolic_shape("n, m"), np.float32)
        exported = export.export(je.fuse(function))(symbolic)
        self.assert_close(exported.call(normal(3, 2)), function(normal(3, 2)))


class DebuggingTest(FusedTestCase):
    def test_disable_jit_gives_the_function_values(self):
        with jax.disable_jit():
            self.assertEqual(je.fuse(lambda x: x if float(x) > 0 else -x)(jnp.float32(-2)), 2)

    def test_a_tracer_error_cites_the_function_and_its_argument(self):
        def branching(x, limit, flag):
            return x if flag and limit > 0 else -x

        message = r"(?s)function branching at \S*regions_test.py.*argument limit"
        with self.assertRaisesRegex(jax.errors.TracerBoolConversionError, message):
            je.fuse(branching, static_argnames="flag")(1.0, 2.0, flag=True)

    @parameterized.parameters(jnp.float32, jnp.bfloat16)
    def test_a_complex_intermediate_warns_of_nothing(self, dtype):
        function = lambda x: jnp.abs(jnp.exp(1j * x) + x) + (x * (1 + 2j)).real
        with warnings.catch_warnings(action="error"):
            got = with_cotangent(je.fuse(function))(normal(4, dtype=dtype))
        self.assert_close(got, with_cotangent(function)(normal(4, dtype=dtype)), 2e-2)


if __name__ == "__main__":
    absltest.main()

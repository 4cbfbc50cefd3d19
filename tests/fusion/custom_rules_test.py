"""Users' derivative rules inside `fuse` mean what they do under `jit`, at every order."""

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from tests.support import harness
from tests.support.fusing import FusedTestCase, normal


def with_jvp(function, rule):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda primals, tangents: rule(*primals, *tangents))
    return custom


def with_vjp(function, forward, backward, **options):
    custom = jax.custom_vjp(function)
    custom.defvjp(forward, lambda saved, t: (backward(saved, t),), **options)
    return custom


def squares(function):
    return lambda x: (function(x) ** 2).sum()


# No rule calls its own function, so its value has another derivative, or even differs.
RULES = {
    "straight_through": with_jvp(lambda x: jnp.round(x), lambda x, t: (jnp.round(x), t)),
    "other_value_jvp": with_jvp(lambda x: x, lambda x, t: (3 * x, t)),
    "reversal": with_vjp(lambda x: x, lambda x: (x, None), lambda _, t: -t),
    "other_value_vjp": with_vjp(lambda x: x, lambda x: (3 * x, x), lambda x, t: x * t),
    "custom_gradient": jax.custom_gradient(lambda x: (x * x, lambda t: 5 * x * t)),
}
TRANSFORMS = {
    "first": lambda f: jax.value_and_grad(squares(f)),
    "mapped": lambda f: jax.value_and_grad(squares(jax.vmap(f))),
    "second": lambda f: jax.grad(squares(jax.grad(squares(f)))),
    "hessian_product": lambda f: lambda x: jax.jvp(jax.grad(squares(f)), (x,), (x,)),
}
SURROUNDINGS = {
    "alone": lambda f: f,
    "checkpoint": jax.checkpoint,
    "saving": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.everything_saveable),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
}


class CustomRulesTest(FusedTestCase):
    def assert_as_under_jit(self, transform, function, backend="auto"):
        x = normal(4, 40) / 2
        with je.backend(backend):
            got = jax.jit(transform(je.fuse(function)))(x)
        self.assert_close(got, jax.jit(transform(function))(x), 1e-4)

    @parameterized.product(rule=list(RULES), transform=list(TRANSFORMS))
    def test_a_rule_gives_the_value_too(self, rule, transform):
        function = lambda x: RULES[rule](x) * x
        for backend in ("xla", "cpu", *[harness.KERNEL] * harness.FULL):
            self.assert_as_under_jit(TRANSFORMS[transform], function, backend)

    @parameterized.product(transform=list(TRANSFORMS), around=list(SURROUNDINGS))
    def test_a_fused_rule_gives_the_value_and_the_tangent_in_one_call(self, transform, around):
        def rule(x, t):
            shared = jnp.exp(-x * x)
            return x * shared, 3 * t * shared

        def result(wrap):
            custom = with_jvp(lambda x: x * jnp.exp(-x * x), wrap(rule))
            function = SURROUNDINGS[around](lambda x: jnp.sin(custom(jnp.cos(x))))
            return jax.jit(TRANSFORMS[transform](function))(normal(4, 40))

        with je.backend("cpu"):
            self.assert_close(result(je.fuse), result(jax.jit), 1e-4)

    def test_a_checkpoint_saves_a_fused_result_only_if_its_policy_says_so(self):
        def saved(policy):
            function = lambda x: jnp.square(je.fuse(lambda x: x * x * x + 1)(x))
            x = jnp.full(3, 2.0)
            _, backward = jax.vjp(jax.checkpoint(function, policy=policy), x)
            return sorted(float(x[0]) for x in jax.tree.leaves(backward) if jnp.ndim(x))

        self.assertEqual(saved(None), [2])
        self.assertEqual(saved(lambda primitive, *_, **__: primitive.name == "fused"), [2, 9])

    def test_a_rule_inside_a_checkpoint(self):
        function = jax.checkpoint(RULES["other_value_jvp"])
        self.assert_as_under_jit(TRANSFORMS["first"], function, "cpu")

    @parameterized.parameters(jnp.cos, lambda x: x)
    def test_optimize_remat(self, residual):
        forward = lambda x: (3 * jnp.sin(x), residual(x))
        sine = with_vjp(lambda x: jnp.sin(x), forward, jnp.multiply, optimize_remat=True)
        self.assert_as_under_jit(TRANSFORMS["first"], lambda x: 2 * sine(x), "cpu")
        self.assert_as_under_jit(lambda f: f, lambda x: jax.vjp(sine, x)[1](x), "cpu")

    def test_a_rule_with_a_loop_runs_on_xla_inside_shard_map_without_a_warning(self):
        thrice = lambda x: lax.fori_loop(0, 3, lambda _, y: jnp.sin(y), x)
        function = with_jvp(lambda x: 2 * x, lambda x, t: jax.jvp(thrice, (x,), (t,)))
        mesh, spec = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i")
        divided = lambda f: jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec)
        with self.assertNoLogs("jax_elemwise", "WARNING"):
            got, want = (
                jax.jit(TRANSFORMS["first"](divided(f)))(normal(400, 64))
                for f in (je.fuse(function), function)
            )
        self.assert_close(got, want, 1e-4)

    def test_a_rule_that_no_kernel_can_hold_runs_on_xla_without_a_warning(self):
        rule = lambda x, t: (jnp.sort(x), t * jnp.sort(x))
        with self.assertNoLogs("jax_elemwise", "WARNING"):
            function = je.fuse(with_jvp(lambda x: x, rule))
            got, want = (
                TRANSFORMS["hessian_product"](f)(normal(40, 64))
                for f in (function, with_jvp(lambda x: x, rule))
            )
        self.assert_close(got, want, 1e-4)

    def test_the_side_effect_of_a_rule_happens_once(self):
        seen = []

        def rule(x, t):
            jax.debug.callback(seen.append, x)
            return lax.sin(x), 2 * t

        function, x = je.fuse(lambda x, n: with_jvp(lax.sin, rule)(x) * n), normal(40, 64)
        got = jax.grad(lambda x: function(x, 3).sum())(x)
        jax.effects_barrier()
        self.assertLen(seen, 1)
        self.assert_close(got, jnp.full_like(x, 6))


if __name__ == "__main__":
    absltest.main()

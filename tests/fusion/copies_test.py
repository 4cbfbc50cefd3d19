"""An expression that is written inside a fused function and outside it has one value."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import jax_elemwise as je
from jax_elemwise.fusion import copies
from tests.support import swapping
from tests.support.on_cpu import CpuTest, has_kernel

DTYPES = (jnp.float32, jnp.bfloat16)
X = np.random.default_rng(0).standard_normal((1024, 64), np.float32)
SCALE, BIAS = np.random.default_rng(1).standard_normal((2, 64), np.float32)
SCORES = (
    lambda x: x * SCALE.astype(x.dtype) + BIAS.astype(x.dtype),
    lambda x: jax.nn.sigmoid(x / 4 + 0.1),
    lambda x: je.silu(je.multiply(x, 1.1) + 0.3),
)
REWRITTEN = (
    lambda x: jnp.where(jax.random.bernoulli(jax.random.key(1), 0.9, x.shape), x / 0.9, 0),
    lambda x: x + 0.3 * jax.random.normal(jax.random.key(1), x.shape, x.dtype),
    lambda x: je.silu_and_mul(x * 1.1),
    lambda x: jnp.select([x > 1, x < 0], [x * 2, x * 3], x),
    lambda x: x.at[:, 0].set(-9),
    lambda x: jnp.einsum("ij,j->ij", x, x[0]),
    lambda x: jnp.polyval(np.array([0.1, 0.2, 0.3, 0.4], x.dtype), x),
    lambda x: x.at[:, 1:].add(x[:, :-1]),
    lambda x: x.at[:, np.array([1, 5, 7])].set(0),
    lambda x: x.at[np.array([1, 5, 7])].add(x[:3]),
    lambda x: jnp.roll(x, 0, 1),
    lambda x: jnp.concatenate([x[:, :32] * 2, x[:, 32:], x[:, 64:]], 1),
)
THRESHOLDS = (
    lambda y: lax.top_k(y, 2)[0][:, 1:],
    lambda y: jnp.sort(y)[:, -2:-1],
    lambda y: y.max(-1, keepdims=True),
    lambda y: jnp.take_along_axis(y, y.argmax(-1, keepdims=True), -1),
)


def gated(wrap, score=SCORES[1], threshold=THRESHOLDS[0], around=lambda gate: gate):
    """Keeps each row's best scores, as the router of a mixture of experts does."""
    gate = around(wrap(lambda x, least: jnp.where(score(x) >= least, score(x), 0)))
    return lambda x: gate(x, threshold(score(x)))


def mixed(gate):
    return lambda *xs: (y := gate(*xs)) @ jnp.eye(y.shape[1], dtype=y.dtype)


def in_while(gate):
    def looped(x, least):
        step = lambda carry: (carry[0] + 1, gate(x, least))
        return lax.while_loop(lambda carry: carry[0] < x[0, 0] ** 2 + 1, step, (0, x))[1]

    return looped


def in_scan(gate):
    def mapped(*arrays):
        parts = [x.reshape(2, len(x) // 2, -1) for x in arrays]
        return jnp.concatenate(lax.map(lambda xs: gate(*xs), parts))

    return mapped


def in_branch(gate):
    return lambda x, least: lax.cond(x[0, 0] < 99, gate, lambda x, _: x, x, least)


def reasons(function, *args, **options):
    return [x.reason for x in je.explain(function, *args, **options).entries]


def dropout(x, key):
    return jnp.where(jax.random.uniform(key, x.shape, x.dtype, 0.1, 0.9) < 0.8, jnp.tanh(x), 0)


def norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def shifted(x):
    return jnp.exp(x - x.max(-1, keepdims=True))


def differences(x, axis):
    return jnp.diff(jnp.sin(x), axis=axis)


def clipped(x):
    return jnp.where(x / 3 > 1, 0, jnp.tanh(x))


def steps(x):
    return jnp.floor(x / 3)


class CopiesTest(CpuTest):
    def assert_keeps_the_same(self, program, x):
        got, want = (np.asarray(jax.jit(program(wrap))(x)) != 0 for wrap in (je.fuse, jax.jit))
        self.assertTrue(want.any(-1).all())
        np.testing.assert_array_equal(got, want)

    @parameterized.product(score=SCORES, threshold=THRESHOLDS, dtype=DTYPES)
    def test_a_score_reaches_the_threshold_that_was_picked_from_it(self, score, threshold, dtype):
        self.assert_keeps_the_same(lambda wrap: gated(wrap, score, threshold), X.astype(dtype))

    @parameterized.parameters(*REWRITTEN)
    def test_the_score_may_hold_what_fuse_rewrites(self, first):
        score = lambda x: SCORES[1](first(x))
        self.assert_keeps_the_same(lambda wrap: gated(wrap, score), X.astype(jnp.bfloat16))

    @parameterized.parameters(*REWRITTEN)
    def test_a_rewritten_score_may_be_mapped(self, first):
        score = lambda x: SCORES[1](first(x))
        program = lambda wrap: jax.vmap(gated(wrap, score))
        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16).reshape(2, -1, 64))

    @parameterized.parameters(*REWRITTEN)
    def test_a_rewritten_score_may_be_mapped_twice(self, first):
        score = lambda x: SCORES[1](first(x))
        program = lambda wrap: jax.vmap(jax.vmap(gated(wrap, score)))
        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16).reshape(2, 2, -1, 64))

    @parameterized.product(first=REWRITTEN, is_divided=(False, True))
    def test_a_rewritten_score_may_be_differentiated(self, first, is_divided):
        score = lambda x: SCORES[1](first(x))
        around = mixed if is_divided else lambda gate: gate
        router = lambda wrap: gated(lambda gate: wrap(around(gate)), score)
        program = lambda wrap: jax.grad(lambda x: router(wrap)(x).astype(np.float32).sum())
        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16))

    @parameterized.parameters(*REWRITTEN)
    def test_a_rewritten_score_may_be_only_in_the_backward_pass(self, first):
        score = lambda x: SCORES[1](first(x))

        def program(wrap):
            gate = wrap(lambda x, least, y: jnp.where(score(x) >= least, y, 0))
            total = lambda y, x: gate(x, THRESHOLDS[0](score(x)), y).sum()
            return lambda x: jax.grad(total)(score(x), x)

        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16))

    @parameterized.parameters(*REWRITTEN)
    def test_a_rewritten_score_may_be_in_a_divided_function(self, first):
        score = lambda x: SCORES[1](first(x))
        program = lambda wrap: gated(lambda gate: wrap(mixed(gate)), score)
        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16))

    @parameterized.parameters(
        lambda y: jax.ops.segment_max(y.ravel(), jnp.arange(y.size) // 64, len(y))[:, None],
        lambda y: (y * jax.nn.one_hot(y.argmax(-1), 64, dtype=y.dtype)).sum(-1, keepdims=True),
        lambda y: lax.optimization_barrier(y.max(-1, keepdims=True)),
        lambda y: jnp.maximum(y[:, :1], y[:, 1:2]),
    )
    def test_the_threshold_may_be_picked_in_other_ways(self, threshold):
        program = lambda wrap: gated(wrap, threshold=threshold)
        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16))

    @parameterized.parameters(
        lambda gate, x: lax.scan(lambda h, _: (h / 2 + x, gate(h)), jnp.zeros_like(x), length=2)[1][
            1
        ],
        lambda gate, x: gate(lax.fori_loop(0, 2, lambda _, h: h / 2 + x, jnp.zeros_like(x))),
        lambda gate, x: gate(lax.cond(x[0, 0] < 99, lambda: x * 2, lambda: jnp.zeros_like(x))),
        lambda gate, x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: gate(b)),
    )
    def test_the_operand_may_come_from_control_flow(self, control):
        program = lambda wrap: lambda x: control(gated(wrap), x)
        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16))

    @parameterized.parameters(0, 3)
    def test_a_function_and_its_gradient_round_alike(self, level):
        activation = je.fuse(lambda x, b: jax.nn.relu(x * 1.1 + b))

        def function(x, b):
            y, backward = jax.vjp(lambda x: activation(x, b), x)
            return y, *backward(jnp.ones_like(y)), x * 1.1 + b > level

        y, slope, _ = jax.jit(function)(X.astype(jnp.bfloat16), X[::-1].astype(jnp.bfloat16))
        np.testing.assert_array_equal(y > 0, slope != 0)

    @parameterized.parameters(*DTYPES)
    def test_the_gradient_reaches_the_same_scores(self, dtype):
        slope = lambda wrap: jax.grad(lambda x: (gated(wrap)(x) ** 2).sum())
        self.assert_keeps_the_same(slope, X.astype(dtype))

    @parameterized.parameters(in_while, in_scan, in_branch, jax.jit, jax.checkpoint, jax.vmap)
    def test_the_call_may_be_inside_other_code(self, around):
        self.assert_keeps_the_same(lambda wrap: gated(wrap, around=around), X.astype(jnp.bfloat16))

    def test_the_other_copy_may_be_in_another_fused_function(self):
        def program(wrap):
            is_best = wrap(lambda x, best: SCORES[0](x) >= best)
            return lambda x: is_best(x, wrap(SCORES[0])(x).max(-1, keepdims=True))

        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16))

    @parameterized.parameters(1.1, 3)
    def test_a_scalar_may_be_an_argument_inside_and_a_constant_outside(self, scale):
        def program(wrap):
            is_best = wrap(lambda x, scale, best: x * scale + 0.3 >= best)
            return lambda x: is_best(x, scale, lax.top_k(x * scale + 0.3, 1)[0])

        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16))

    def test_a_loop_carries_the_threshold_to_its_next_step(self):
        def program(wrap):
            is_best = wrap(lambda x, best: SCORES[1](x) >= best)
            step = lambda x: lambda best, _: (SCORES[1](x).max(-1, keepdims=True), is_best(x, best))
            return lambda x: lax.scan(step(x), jnp.zeros_like(x[:, :1]), length=2)[1][1]

        self.assert_keeps_the_same(program, X.astype(jnp.bfloat16))

    def test_an_index_and_its_fraction_agree(self):
        position = lambda t: t * 10 + 100
        fraction = je.fuse(lambda t: jnp.sin((position(t) - jnp.floor(position(t))) * (np.pi / 2)))
        t = (np.arange(200_000) % 200 / 10 - 10).astype(np.float32)
        whole, part = jax.jit(lambda t: (jnp.floor(position(t)), fraction(t)))(t)
        np.testing.assert_allclose(whole + part, t.astype(np.float64) * 10 + 100, atol=1e-3)

    def test_a_mask_agrees_with_the_same_test_inside(self):
        x = np.resize(np.linspace(2.9, 3.1, 1001), X.shape).astype(jnp.bfloat16)
        kept = je.fuse(lambda x: jnp.where(x / 3.01 > 1, 0, jnp.tanh(x)))
        mask, y = jax.jit(lambda x: (x / 3.01 > 1, kept(x)))(x)
        np.testing.assert_array_equal(mask, y == 0)
        self.assertIn(copies.REASON, reasons(lambda x: (x / 3.01 > 1, kept(x)), x))

    def test_a_value_cancels_its_own_maximum(self):
        gap = je.fuse(lambda x, best: jnp.sqrt(best - SCORES[1](x)))
        gaps = jax.jit(lambda x: gap(x, SCORES[1](x).max(-1, keepdims=True)))(
            X.astype(jnp.bfloat16)
        )
        np.testing.assert_array_equal(gaps.min(-1), 0)

    @parameterized.named_parameters(
        ("residual", lambda x: (x + x[::-1], je.fuse(lambda x: norm(x + x[::-1]))(x))),
        ("argmax", lambda x: ((x / 3).argmax(-1), je.fuse(lambda x: jax.nn.softmax(x / 3))(x))),
        ("shifted", lambda x: ((x / 3).argmax(-1), je.fuse(lambda x: shifted(x / 3))(x))),
        ("stencil", lambda x: [je.fuse(partial(differences, axis=i))(x) for i in range(2)]),
        ("parts", lambda x: [*map(je.fuse(lambda x: jnp.round(x / 3)), jnp.split(x, [48], -1))]),
        ("scalar", lambda x: (steps(x[0, 0]), je.fuse(lambda x: je.tanh(x) * steps(x[0, 0]))(x))),
        ("counted", lambda x: ((x / 3 > 1).mean(), je.fuse(clipped)(x))),
        ("scales", lambda x: je.fuse(lambda x, y: jnp.exp(x / 2) - y)(x, jnp.exp(x / 8))),
        ("halves", lambda x: je.fuse(lambda x, y: jnp.exp(x) - y)(x[:512], jnp.exp(x[512:]))),
        ("other_score", lambda x: je.fuse(lambda x, t: jnp.sin(x) >= t)(x, jnp.cos(x).max())),
        (
            "own_gradient",
            jax.grad(lambda x: (je.fuse(lambda x: je.floor(x / 3) * x)(x) ** 2).sum()),
        ),
    )
    def test_a_kernel_stays_where_no_two_copies_decide(self, function):
        self.assertNotIn(copies.REASON, reasons(function, X.astype(jnp.bfloat16)))
        self.assertTrue(has_kernel(function, X.astype(jnp.bfloat16)))

    def test_draws_from_two_keys_are_not_copies(self):
        def function(x, key):
            first, second = jax.random.split(key)
            return dropout(x, first), je.fuse(dropout)(x, second)

        self.assertNotIn(copies.REASON, reasons(function, X, jax.random.key(0)))

    def test_a_backend_that_demands_a_kernel_gets_one(self):
        with je.backend("cpu"):
            self.assertTrue(has_kernel(gated(je.fuse), X))


class GpuCopiesTest(parameterized.TestCase):
    @swapping.needs_pass
    def test_explain_gives_the_reason(self):
        x = swapping.shaped(65536, 64)
        self.assertIn(copies.REASON, reasons(gated(je.fuse), x, target="h100"))


if __name__ == "__main__":
    absltest.main()

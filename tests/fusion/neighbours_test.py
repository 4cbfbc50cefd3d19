"""Inside `jit` on a GPU, a fused function takes no more kernels or memory than the plain one."""

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized
from jax.interpreters import mlir
from jax.scipy.special import erf

import jax_elemwise as je
from jax_elemwise import offline
from tests.support import harness, swapping
from tests.support.swapping import shaped

VECTOR, STATE = shaped(1 << 22, dtype=jnp.float32), shaped(2, 1 << 22, dtype=jnp.float32)
X, W = shaped(4096, 1024), shaped(1024, 1024)


def price(spot, strike, volatility):
    d = jnp.log(spot / strike) / volatility + volatility / 2
    return (spot * (1 + erf(d / 2**0.5)) - strike * (1 + erf((d - volatility) / 2**0.5))) / 2


def with_greeks(function, *args):
    value, backward = jax.vjp(function, *args)
    return value, backward(jnp.ones_like(value))


def with_pullback(function, cotangent, *args):
    value, backward = jax.vjp(function, *args)
    return value, backward(cotangent)


def dropped_tanh(x, scale):
    return jnp.where(jax.random.bernoulli(jax.random.key(1), 0.9, x.shape), jnp.tanh(x) * scale, 0)


NARROW = {
    "price": lambda x, _: price(x, 2.0, 0.3),
    "silu": lambda x, _: jax.nn.silu(x),
    "dropout": dropped_tanh,
    "gelu": lambda x, bias: je.gelu(x + bias),
    "mish": lambda x, _: je.mish(x) * jnp.sin(x),
}


def pendulum(y):
    return jnp.stack([y[1], -jnp.sin(y[0])])


def runge_kutta(slope, y, h=0.01):
    k1 = slope(y)
    k2 = slope(y + h / 2 * k1)
    k3 = slope(y + h / 2 * k2)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))


def summed_with_gradient(function, *args):
    return jax.value_and_grad(lambda *xs: function(*xs).sum())(*args)


def squared_with_gradient(function, *args):
    return summed_with_gradient(lambda *xs: function(*xs) ** 2, *args)


def descent(function, x, bias):
    def step(x, _):
        loss, gradient = squared_with_gradient(function, x, bias)
        return x - gradient, loss

    return jax.lax.scan(step, x, length=3)


def with_row_maxima(function, x, bias):
    y = function(x, bias)
    return y.max(1), y * 3 + x


def in_a_loop(slope, y):
    return jax.lax.fori_loop(0, 9, lambda _, y: runge_kutta(slope, y), y)


def build(program, function, *args):
    return offline.build(lambda *xs: program(function, *xs), *args, compiler_options=swapping.QUICK)


class NeighboursTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("greeks", with_greeks, price, *[VECTOR] * 3),
        ("shared_operands", with_pullback, price, *[VECTOR] * 4),
        ("runge_kutta", in_a_loop, pendulum, STATE),
        ("reduction", lambda f, x: f(x).max(1), jnp.sin, X),
        (
            "narrow_passes",
            summed_with_gradient,
            lambda x: x * jnp.tanh(x),
            X.update(dtype="bfloat16"),
        ),
        ("narrow_greeks", with_greeks, price, *[VECTOR.update(dtype="bfloat16")] * 3),
    )
    def test_it_is_no_worse_than_jit(self, program, function, *args):
        plain, fused = (build(program, f, *args) for f in (function, je.fuse(function)))
        self.assertLessEqual(fused.pallas_kernels + fused.xla_kernels, plain.xla_kernels)
        sizes = (x.compiled.memory_analysis().temp_size_in_bytes for x in (fused, plain))
        self.assertLessEqual(*sizes)

    @swapping.needs_pass
    @parameterized.product(
        program=(squared_with_gradient, descent, with_row_maxima),
        function=list(NARROW) if harness.FULL else ["price"],
    )
    def test_a_narrow_function_moves_no_more_bytes(self, program, function):
        def run(f):
            return swapping.compiled(lambda *xs: program(f, *xs), shaped(2048, 2048), shaped(2048))

        plain, fused = run(NARROW[function]), run(je.fuse(NARROW[function]))
        moved = [sum(d.nbytes for d in x.decisions) >> 20 for x in (fused, plain)]
        self.assertLessEqual(*moved)
        fused.check_structure()
        fused.check_memory()

    @swapping.needs_pass
    @parameterized.parameters(((), 1), ((1,), 2))
    def test_an_operand_that_a_result_overwrites_is_read_before_it(self, donated, kernels):
        program = lambda x, bias: with_row_maxima(je.fuse(NARROW["gelu"]), x, bias)
        result = swapping.compiled(
            program, shaped(2048, 2048), shaped(2048), donate_argnums=donated
        )
        self.assertLen([d for d in result.decisions if d.nbytes >> 20], kernels)
        result.check_memory()

    @swapping.needs_pass
    def test_a_broadcast_operand_is_not_read_while_it_is_overwritten(self):
        def program(x, bias):
            y = je.gelu(x + bias).reshape(-1, 3)
            return bias + y.sum(1), y.max(1)

        args = shaped(3, 4096, dtype="f4"), shaped(4096, dtype="f4")
        self.assertLen(swapping.compiled(program, *args).decisions, 1)
        self.assertLen(swapping.compiled(program, *args, donate_argnums=1).decisions, 2)

    @swapping.needs_pass
    @parameterized.parameters(je.relu, je.sigmoid)
    def test_an_argmax_may_read_our_result(self, op):
        program = lambda x, w: op((x * w).sum(-1)).argmax(1)
        with self.assertNoLogs("jax_elemwise.plugin", "WARNING"):
            result = swapping.compiled(
                program, shaped(512, 512, 24, dtype="f4"), shaped(24, dtype="f4")
            )
        self.assertNotEmpty(result.decisions)

    def test_in_a_loop_it_overwrites_the_state(self):
        def loop(step, *state):
            return jax.lax.fori_loop(0, 9, lambda _, state: step(*state), state)

        def leapfrog(q, p):
            return q + 0.01 * p, p - 0.01 * jnp.sin(q + 0.01 * p)

        plain, fused = (build(loop, f, VECTOR, VECTOR) for f in (leapfrog, je.fuse(leapfrog)))
        self.assertEqual(fused.pallas_kernels, 1)
        self.assertLessEqual(1 + fused.xla_kernels, plain.xla_kernels)
        self.assertLess(fused.compiled.memory_analysis().temp_size_in_bytes, VECTOR.size)

    def test_between_products_it_is_a_kernel_in_both_passes(self):
        def gradient(function, x, w):
            y, backward = jax.vjp(lambda w: function(x @ w) @ w, w)
            return backward(y)

        # The pass would not swap this function.
        self.assertEqual(build(gradient, je.fuse(jnp.sin), X, W).pallas_kernels, 2)

    def test_a_backend_that_demands_a_kernel_gets_it(self):
        with je.backend("pallas"):
            built = build(lambda f, x: f(x * x) + x, je.fuse(jnp.sin), X)
        self.assertEqual(built.pallas_kernels, 1)

    def test_it_is_a_kernel_if_its_surroundings_are_unknown(self):
        loop = mlir.jaxpr_subcomp  # which a later JAX may rename
        self.addCleanup(setattr, loop, "__code__", loop.__code__)
        loop.__code__ = loop.__code__.replace(co_name="renamed")
        built = build(lambda f, x: f(x * x) + x, je.fuse(jnp.sin), X)
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 2))


if __name__ == "__main__":
    absltest.main()

"""A swapped kernel computes what its fusion did, and overwrites nothing that is still needed."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

import jax_elemwise as je
from benchmarks.models import measurement, networks
from jax_elemwise.pallas.intrinsics import DIALECT
from jax_elemwise.plugin import entry, hlo
from tests.support import harness, hlo_reference, swapping
from tests.support.random_programs import random_program
from tests.support.swapping import shaped

X, SQUARE, INDEX = shaped(16, 32), shaped(32, 32), shaped(dtype=jnp.int32)
FLOATS, INTEGERS = shaped(16, 32, dtype=jnp.float32), shaped(16, 32, dtype=jnp.int32)
barrier = lax.optimization_barrier


def _column_major(x):
    return with_layout_constraint(x * 3, Layout(major_to_minor=(2, 0, 1)))


def _integer_steps(a, b):
    shifts = (a << b) ^ (a >> b) ^ lax.shift_right_logical(a, b)
    return (shifts | ~a) & 0xFFF1, lax.population_count(a) + lax.rem(a, 5) - lax.div(b, 3)


def _library(x):
    positive = abs(x) + 1
    return jnp.tanh(x), jnp.exp(x), jnp.log1p(positive), jnp.sin(x), lax.rsqrt(positive), lax.erf(x)


# What a fusion of each program must hold, and the program with its arguments.
FEATURES = {
    "several_outputs": ("tuple", lambda a, b: (a * b, a * b - a, a > b), X, X),
    "broadcasts": ("broadcast", lambda a, r, c: a * r + c, X, shaped(32), shaped(16, 1)),
    "constants": ("constant", lambda a: jnp.where(a > 1, -np.inf, a * 0.3), X),
    "iota": ("iota", lambda a: jnp.tril(a) + jnp.arange(32, dtype=a.dtype), X),
    "bitcasts": ("bitcast", lambda a, b: (a + 1).reshape(8, 64) * b, X, shaped(64)),
    "bit_patterns": ("u32[16,32]{1,0} bitcast", lambda a: a.view(jnp.uint32) >> 9, FLOATS),
    "slices": ("slice", lambda a: a[1:9, :16] * a[::2, 16:], X),
    "reversal": ("reverse", lambda a: a[::-1] - a, X),
    "dynamic_slice": (
        "dynamic-slice",
        lambda a, i: lax.dynamic_slice(a, (i, i), (12, 8)) * 3,
        X,
        INDEX,
    ),
    "concatenate": ("concatenate", lambda a, b: jnp.concatenate([a * b, a - b], 1), X, X),
    "pad": ("pad", lambda a: lax.pad(a * 3, jnp.bfloat16(7), ((1, -2, 0), (2, 3, 1))), X),
    "transpose": ("transpose", lambda a: a.T * a, SQUARE),
    "layouts": ("{1,0,2}", lambda a: barrier(_column_major(a)) + a, shaped(4, 6, 8)),
    "integers": ("shift-left", _integer_steps, INTEGERS, INTEGERS),
    "conversions": (
        "convert",
        lambda a: (jnp.round(a * 90).astype("int8"), a.astype("f2")),
        FLOATS,
    ),
    "library_functions": ("tanh", _library, FLOATS),
    "loop": ("multiply", lambda a: lax.fori_loop(0, 9, lambda i, y: y * y - 1, a), X),
    "branches": (
        "subtract",
        lambda a, i: lax.cond(i > 0, lambda y: y * y, lambda y: 1 - y, a),
        X,
        INDEX,
    ),
    "scan": ("dynamic-update-slice", lambda a: lax.scan(lambda c, y: (c + y, c * y), a[0], a), X),
    "short_sums": ("reduce", lambda a: (a.reshape(2, 8, 32).sum(0) * 3).astype("f2"), FLOATS),
    "column_sums": ("reduce", lambda a: (a * a, (a * a).sum(0)), shaped(256, 32)),
}


@swapping.needs_pass
class TranslationTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(swapping.every_swap())

    @parameterized.named_parameters((name, *case) for name, case in FEATURES.items())
    def test_every_fusion_is_swapped_and_agrees(self, held, fn, *args):
        result = swapping.compiled(fn, *args)
        self.assertIn(held, result.before)
        kept = [d for d in result.decisions if not d.swapped and "XLA runs it" not in d.reason]
        self.assertEqual(kept, [])
        self.assertNotEmpty(result.swapped)
        result.check_values()
        result.check_memory()

    @parameterized.named_parameters(
        ("gather", lambda a, i: a[i[0]] * 2, "gather", X, INTEGERS),
        ("row_sum", lambda a: (a * a).sum(1), "sums along rows", shaped(16, 256)),
        ("maximum", lambda a: (a * a).max(0), "not a sum", X),
        ("complex", lambda a: a * a, "element type", shaped(64, dtype=jnp.complex64)),
    )
    def test_the_rest_stays_with_xla_for_a_reason(self, fn, reason, *args):
        result = swapping.compiled(fn, *args)
        self.assertEqual(result.build.pallas_kernels, 0)
        self.assertIn(reason, result.reasons)

    def test_random_bits_are_identical(self):
        result = swapping.compiled(
            lambda key: jax.random.bits(jax.random.wrap_key_data(key), (16, 32)),
            shaped(2, dtype=jnp.uint32),
        )
        self.assertTrue(any(d.kernel.results[0].size == 512 for d in result.swapped))
        result.check_values()

    def test_the_users_own_products_are_not_contracted(self):
        result = swapping.compiled(lambda a, b: je.add(je.multiply(a, b), a), FLOATS, FLOATS)
        self.assertNotIn("fma", result.build.ptx[0])
        result.check_values()

    @parameterized.parameters(
        ("log1p", "log", lambda x: jnp.log(1 + x)),
        ("sigmoid", "exp", lambda x: jnp.exp(-x)),
        ("rsqrt", "rsqrt", lax.rsqrt),
    )
    def test_the_users_own_call_of_a_function_is_not_approximated(self, ours, exact, theirs):
        result = swapping.compiled(lambda a: (getattr(je, ours)(a), theirs(a.astype("f4"))), X)
        nests = [nest for d in result.swapped for nest in d.kernel.nests]
        steps = [step for x in nests for step in x.program.hot_path(DIALECT).instructions]
        self.assertContainsSubset({"intrinsic", exact}, {step.primitive.name for step in steps})

    def test_the_value_check_notices_a_wrong_translation(self):
        x = shaped(3, 128, dtype=jnp.float16)
        result = swapping.compiled(lambda a: je.mish(a * 3), x)
        (other,) = swapping.compiled(lambda a: je.mish(a + 3), x).swapped
        result.check_values()
        result.decisions = [dataclasses.replace(d, kernel=other.kernel) for d in result.swapped]
        self.assertRaises(AssertionError, result.check_values)

    def test_a_swap_keeps_the_name_metadata_and_control_dependencies(self):
        def step(carry, y):
            return (carry[1] * y, carry[0] + carry[1]), carry[0] * 2

        result = swapping.compiled(lambda a: lax.scan(step, (a[0], a[1]), a), X)
        before = hlo_reference.parse(result.before)
        fusions = {name: line for c in before.values() for name, line in c.items()}
        self.assertTrue(any(x["control-predecessors"] for x in result.calls.values()))
        for name, call in result.calls.items():
            # XLA renumbers the stack frames of an edited module.
            self.assertEqual(
                *(x["metadata"].split(" stack_frame")[0] for x in (call, fusions[name]))
            )
            self.assertEqual(call["control-predecessors"], fusions[name]["control-predecessors"])

    def test_fields_that_the_pass_does_not_know_survive(self):
        module = jax.jit(lambda a: jnp.sort(a @ a)).lower(SQUARE).compile().runtime_executable()
        original = module.hlo_modules()[0]
        rewritten = hlo.Graph(original.as_serialized_hlo_module_proto()).module.SerializeToString()
        parsed = type(original).from_serialized_hlo_module_proto
        expected = parsed(original.as_serialized_hlo_module_proto())
        self.assertEqual(parsed(rewritten).to_string(), expected.to_string())


def _used_again(a, w):
    y = a @ w
    return barrier(y * y) @ w + y


def _used_again_in_another_shape(a, w):
    y, flat = barrier(a @ w), barrier(a)
    kept = barrier((y.reshape(-1), flat))
    return barrier(y * y) @ w, kept


# The number of results written in place, the program, and the arguments that it may overwrite.
ALIASES = {
    "a_temporary": (1, lambda a, w: jnp.square(a @ w) @ w, ()),
    "a_reshaped_temporary": (1, lambda a, w: jnp.square(a.reshape(2, 8, 32) @ w) @ w, ()),
    "a_donated_argument": (1, lambda a, w: a * a, (0,)),
    "an_argument": (0, lambda a, w: a * a, ()),
    "a_temporary_needed_later": (0, _used_again, ()),
    "a_temporary_needed_through_a_tuple": (0, _used_again_in_another_shape, ()),
    "a_temporary_read_elsewhere": (0, lambda a, w: ((y := a @ w) * y[::-1]) @ w, ()),
    # The result is tied to `a`, so the product would be written over its own operand.
    "a_temporary_made_from_the_donated": (0, lambda a, w: jnp.square(a @ w), (0,)),
    "a_temporary_made_from_the_carry": (
        0,
        lambda a, w: lax.while_loop(lambda y: y[0, 0] < 1, lambda y: jnp.square(y @ w), a),
        (),
    ),
    "an_update": (
        1,
        lambda a, w: lax.dynamic_update_slice(a, w[:2] * 2, (w[0, 0].astype(int), 0)),
        (0,),
    ),
}


@swapping.needs_pass
class AliasTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(swapping.every_swap())

    @parameterized.named_parameters((name, *case) for name, case in ALIASES.items())
    def test_only_dead_buffers_are_overwritten(self, expected, fn, donated):
        result = swapping.compiled(fn, X, SQUARE, donate_argnums=donated)
        self.assertTrue(any(d.kernel.results[0].size == 512 for d in result.swapped))
        self.assertEqual(result.check_memory(), expected)
        result.check_values()

    @parameterized.parameters(
        "an_argument", "a_temporary_needed_later", "a_temporary_made_from_the_donated"
    )
    def test_the_memory_check_notices_a_wrong_alias(self, name):
        _, fn, donated = ALIASES[name]

        def all_in_place(platform, module):
            graph = hlo.Graph(entry.transform(platform, module) or module)
            for x in graph.entry.instructions:
                if "mosaic_gpu" in x.custom_call_target and not x.output_operand_aliasing:
                    x.output_operand_aliasing.add(operand_index=0)
            return graph.module.SerializeToString()

        result = swapping.compiled(fn, X, SQUARE, donate_argnums=donated, transform=all_in_place)
        self.assertRaises(AssertionError, result.check_memory)

    def test_operands_and_results_follow_pallas_order(self):
        """Pallas puts the overwritten buffer last, on both sides."""
        result = swapping.compiled(lambda a, b: (a - b, a - b > a), X, X, donate_argnums=0)
        (call,) = result.calls.values()
        self.assertEqual([name[0] for name in call.operands], ["b", "a"])
        self.assertRegex(call.type, r"^\(pred.*bf16")
        self.assertEqual(result.check_memory(), 1)


@swapping.needs_pass
class WholeProgramTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(swapping.every_swap())

    @parameterized.parameters(range(60 if harness.FULL else 5))
    def test_random_programs(self, seed):
        rng = np.random.default_rng(seed)
        program, results = random_program(rng), int(rng.integers(2, 4))
        result = swapping.compiled(
            lambda a, b, w, i: (program([a, b], w, i)[-results:], w * w),
            *(X, X, SQUARE, INDEX),
            donate_argnums=tuple(range(seed % 3)),
        )
        self.assertNotEmpty(result.swapped)
        self.assertNotIn("failed", result.reasons)
        result.check_values(seed)
        result.check_memory()

    @parameterized.parameters(
        *(measurement.NAMES if harness.FULL else ("gelu_mlp-training", "llama-forward"))
    )
    def test_models(self, name):
        family, kind = name.split("-")
        model = networks.MODELS[family][0](measurement.SMALL)
        step, donated = model.step(kind, je.nn)
        result = swapping.compiled(step, model.weights, model.inputs, donate_argnums=donated)
        self.assertTrue(any(d.ops for d in result.swapped))
        self.assertNotIn("failed", result.reasons)
        result.check_values()
        result.check_memory()


if __name__ == "__main__":
    absltest.main()

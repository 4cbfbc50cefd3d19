"""What the ops compile to: one kernel, no local memory, and few enough instructions.

At full bandwidth an H100 has time for about 7 instructions per byte moved, and one in eight of them
on the special-function unit. The budgets leave a margin below that. They are counts, not timings.
Disassembly is slow, so the default run takes a sample, and `--full` takes every op and dtype.
"""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import offline
from tests.support import harness, operands, swapping
from tests.support.paths import ROOT
from tests.support.records import TABLE, special

ROWS = {row.id: row for row in TABLE}
SHAPE = (1024, 2048)
HALVES = ("bfloat16", "float16")
# Instructions per element, and how many of them may run at the special-function unit's rate.
UNARY, BINARY = (22, 3), (32, 4)

CORE = {
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "where", "clip"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("exp", "log", "tanh", "sigmoid", "relu", "leaky_relu", "elu", "selu", "gelu", "silu"),
    *("mish", "softplus", "hard_sigmoid", "hard_swish", "hard_tanh", "prelu"),
}
ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "sigmoid", "log_sigmoid"),
    *("silu", "mish", "softplus", "soft_sign", "squareplus", "hard_sigmoid", "hard_swish"),
    *("hard_tanh", "fast_tanh"),
}
# The ops for which XLA's code is too long to keep up with memory.
COMPUTE_BOUND = {
    *("sin", "cos", "tan", "erf", "erfc", "log1p", "expm1", "power", "logaddexp"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
}
HEADLINE = ("gelu", "gelu_tanh", "mish", "softplus")
WORKLOADS = json.loads((ROOT / "benchmarks/workloads.json").read_text())


def build(function, *args, target="h100"):
    with je.backend("pallas"), jax.enable_x64(any(x.dtype.itemsize == 8 for x in args)):
        return offline.build(function, *args, target=target)


def abstract(row, dtype):
    dtypes = operands.dtypes_for(row, jnp.dtype(dtype))
    return [jax.ShapeDtypeStruct(SHAPE, each) for each in dtypes]


@functools.cache
def build_row(row_id, dtype, target="h100"):
    return build(ROWS[row_id].ours, *abstract(ROWS[row_id], dtype), target=target)


def per_element(built):
    """Instructions and special-function instructions on the ordinary path, per result."""
    elements = built.hot.stored_bytes / jax.tree.leaves(built.compiled.out_info)[0].dtype.itemsize
    return built.hot.count() / elements, built.hot.slow_unit / elements


def per_point(built):
    """Instructions for one element of every result. Several kernels count as their mean."""
    stored = sum(y.dtype.itemsize for y in jax.tree.leaves(built.compiled.out_info))
    return built.hot.count() * stored / built.hot.stored_bytes


def backward(function):
    return lambda x, cotangent: jax.vjp(function, x)[1](cotangent)[0]


def cases(rows, dtypes, always=(), one_in=None):
    """Each row in each dtype it accepts. The default run takes a sample, in the first dtype."""
    for row in rows:
        chosen = row.id in always or (one_in and operands.seed(row) % one_in == 0)
        if harness.FULL or chosen:
            accepted = (d for d in map(jnp.dtype, dtypes) if operands.accepted(row, d))
            for dtype in accepted:
                yield f"{row.id}_{dtype}", row, dtype.name
                if not harness.FULL:
                    break


def named(names):
    return [row for row in TABLE if row.name in names]


def workloads():
    """The 16-bit workloads of one or two arrays. Only their sizes are left out."""
    found = {}
    for load in WORKLOADS:
        arrays = [x for x in load["args"] if isinstance(x, dict)]
        if any(row.name == load["op"] for row in TABLE) and len(arrays) in (1, 2):
            shapes = "_".join("x".join(map(str, x["shape"])) for x in arrays)
            odd = np.prod(arrays[0]["shape"]) % 8 != 0
            pattern = (odd, *(np.equal(x["shape"], 1).tobytes() for x in arrays[1:]))
            for dtype in set(load["dtypes"]) & set(HALVES):
                if np.prod(arrays[0]["shape"]) >= 2**17:
                    name = f"{load['op']}_{dtype}_{shapes}"
                    found.setdefault((load["op"], dtype, pattern), (name, load, dtype))
    everything = sorted(found.values(), key=lambda case: case[0])
    broadcasts = ("power_bfloat16_16x256x56x56_256x1x1", "prelu_bfloat16_16x256x56x56_256")
    return [case for case in everything if harness.FULL or case[0] in broadcasts]


class MachineCodeTest(parameterized.TestCase):
    def assert_one_kernel(self, built):
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 0))

    def assert_within(self, built, budget):
        instructions, special = per_element(built)
        self.assertLessEqual(instructions, budget[0], built.hot.opcodes)
        self.assertLessEqual(special, budget[1], built.hot.opcodes)

    @parameterized.named_parameters(
        cases(named(CORE), (*HALVES, "float32"), (*HEADLINE, "silu", "tanh", "divide"), 12)
    )
    def test_core_op_is_one_kernel_without_local_memory(self, row, dtype):
        built = build_row(row.id, dtype)
        self.assert_one_kernel(built)
        self.assertEqual(built.count("LDL|STL"), 0)

    @parameterized.named_parameters(
        cases(
            [row for row in named(CORE | ACTIVATIONS | COMPUTE_BOUND) if len(row.operands) < 3],
            HALVES,
            (*HEADLINE, "silu", "tanh", "divide", "sin"),
            12,
        )
    )
    def test_16_bit_op_is_within_budget(self, row, dtype):
        self.assert_within(build_row(row.id, dtype), UNARY if len(row.operands) == 1 else BINARY)

    @parameterized.named_parameters(workloads())
    def test_16_bit_workload_is_within_budget(self, load, dtype):
        arrays = [x for x in load["args"] if isinstance(x, dict)]

        def call(*given):
            rest = iter(given)
            args = [next(rest) if isinstance(x, dict) else x for x in load["args"]]
            return getattr(je, load["op"])(*args, **load.get("kwargs", {}))

        shapes = (
            jax.ShapeDtypeStruct(x["shape"], jnp.dtype(x.get("dtype", dtype))) for x in arrays
        )
        built = build(call, *shapes)
        self.assert_one_kernel(built)
        self.assert_within(built, UNARY if len(arrays) == 1 else BINARY)

    @parameterized.named_parameters(cases(named(ACTIVATIONS), HALVES, ("gelu", "mish")))
    def test_16_bit_backward_pass_is_one_kernel_within_the_binary_budget(self, row, dtype):
        built = build(backward(row.ours), *abstract(row, dtype) * 2)
        self.assert_one_kernel(built)
        self.assert_within(built, BINARY)

    @parameterized.parameters(*HEADLINE)
    def test_float32_is_shorter_than_xla_and_keeps_up_with_memory(self, row_id):
        built, row = build_row(row_id, "float32"), ROWS[row_id]
        self.assert_within(built, (2 * UNARY[0], 2 * UNARY[1]))
        if harness.FULL or row_id == "gelu_tanh":
            theirs = offline.build(row.theirs, *abstract(row, "float32"))
            self.assertLess(per_element(built)[0], per_element(theirs)[0])

    @parameterized.named_parameters(cases(TABLE, operands.KERNEL_DTYPES[::-1], one_in=30))
    def test_every_op_is_one_kernel(self, row, dtype):
        self.assert_one_kernel(build_row(row.id, dtype))

    @parameterized.named_parameters(
        (f"{name}_{target}", row, dtype, target)
        for name, row, dtype in cases(TABLE, ("bfloat16", "float32", "int32"), ("gelu", "divide"))
        for target in ("b200", "a100")
    )
    def test_compiles_for_other_gpus(self, row, dtype, target):
        if target == "a100" and jax.__version_info__ < (0, 11):
            self.skipTest("Mosaic GPU reaches Ampere from JAX 0.11")
        self.assert_one_kernel(build_row(row.id, dtype, target))


class UnderJitTest(parameterized.TestCase):
    @swapping.needs_pass
    @parameterized.named_parameters(
        *cases(TABLE, ("float32", *HALVES, "float64", "int32"), ("arctan", "squareplus"), 40),
        *cases(TABLE, ("int8", "bool"), ("sinh",)),
        *cases(TABLE, ("uint16", "int16"), ("softplus_threshold",)),
        *cases(TABLE, ("float8_e4m3fn", "float8_e5m2"), ("scaled_power",)),
        *cases(TABLE, ("int64",), ("power",)),
    )
    def test_an_op_keeps_up_with_memory_or_with_jax(self, row, dtype):
        args = [x.update(shape=(4096, 2048)) for x in abstract(row, dtype)]

        def under_jit(function):
            with jax.enable_x64(dtype.endswith("64")):
                quick = {"xla_gpu_autotune_level": 0}
                return offline.build(lambda *xs: function(*xs), *args, compiler_options=quick)

        ours = under_jit(row.ours)
        self.assertLessEqual(ours.pallas_kernels + ours.xla_kernels, 1)
        moved = sum(x.dtype.itemsize for x in jax.tree.leaves((args, ours.compiled.out_info)))
        if ours.ptx and per_point(ours) > 7 * moved:  # a copy or a constant has no code
            missed = f"instructions an element, over both JAX's count and the budget of {7 * moved}"
            self.assertLessEqual(per_point(ours), per_point(under_jit(row.theirs)), missed)


SPECIAL = [*special.ROWS, *named(("sinc", "log1mexp", "sparse_plus", "sparse_sigmoid"))]
FLOATS = (*HALVES, "float32", "float64")


class BesideXlaTest(parameterized.TestCase):
    def assert_no_longer(self, ours, theirs, args):
        built, original = build(ours, *args), build(theirs, *args)
        self.assertEqual((built.pallas_kernels, original.pallas_kernels), (1, 0))
        # A thread of each of XLA's kernels takes four elements.
        self.assertLessEqual(per_point(built), original.hot.count() / 4)

    @parameterized.named_parameters(cases(SPECIAL, FLOATS, ("sparse_sigmoid", "gammaln")))
    def test_a_value_takes_no_more_instructions(self, row, dtype):
        self.assert_no_longer(row.ours, row.theirs, abstract(row, dtype))

    @parameterized.product(
        name=("frexp", "modf", "isclose"), dtype=FLOATS if harness.FULL else FLOATS[-1:]
    )
    def test_an_exact_op_takes_no_more_instructions(self, name, dtype):
        args = [jax.ShapeDtypeStruct(SHAPE, jnp.dtype(dtype))] * (2 if name == "isclose" else 1)
        self.assert_no_longer(getattr(je, name), getattr(jnp, name), args)

    @parameterized.named_parameters(
        cases([row for row in SPECIAL if any(row.partials)], FLOATS, ("expit", "rel_entr"))
    )
    def test_a_gradient_takes_no_more_instructions(self, row, dtype):
        def pullback(function):
            return lambda t, *xs: jax.vjp(function, *xs)[1](t)

        args, theirs = abstract(row, dtype), pullback(row.theirs)
        if (row.id, dtype) == ("log1mexp", "float64"):
            # The shortest path through XLA's `expm1` is that of an overflow. This is less work.
            theirs = lambda t, x: t / (jnp.exp(x) - 1)
        self.assert_no_longer(pullback(row.ours), theirs, [args[0], *args])


if __name__ == "__main__":
    absltest.main()

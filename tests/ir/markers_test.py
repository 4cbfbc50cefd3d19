"""Inside `jit`, a swapped fusion runs the same formula as a direct kernel, on every target.

The default run takes a sample. `--full` takes every op and gradient, in four float dtypes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.extend import core

import jax_elemwise as je
from jax_elemwise import offline
from jax_elemwise._jax import compat
from jax_elemwise.core import primitive
from jax_elemwise.cpu import dialect as cpu
from jax_elemwise.ir import markers
from jax_elemwise.pallas import intrinsics as gpu
from jax_elemwise.plugin import hlo
from jax_elemwise.plugin.passes import translate
from tests.support import harness, operands, stand_ins, swapping
from tests.support.records import TABLE

DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float32, jnp.float16, jnp.float64)))
ROWS = [row for row in TABLE if row.operands.lstrip("b")[0] in "fna" and row.id != "positive"]
ALWAYS = ("sin", "cos", "log", "gelu", "floor_divide")
# HLO has other words for these, so they may differ where an op needs no marker.
RESPELLED = ("add", "add_any", "sub", "mul", "square", "max", "min", "clamp", "ne")
SHAPE = (2048, 1024)


def _for_gpu(function, args):
    with stand_ins.modules_seen(lambda *_: None) as seen:
        offline.build(function, *args, compiler_options=swapping.QUICK)
    return seen[-1][0]


def _for_cpu(function, args):
    with markers.enabled(cpu.DIALECT), je.backend("xla"):
        built = jax.jit(lambda *xs: function(*xs)).lower(*args).compile()
    return built.runtime_executable().hlo_modules()[0].as_serialized_hlo_module_proto()


TARGETS = {"gpu": (_for_gpu, gpu.DIALECT), "cpu": (_for_cpu, cpu.DIALECT)}


def _cases():
    for row in ROWS:
        cases = [
            (target, dtype, gradient)
            for gradient in (False, True)[
                : 1 + bool(row.partials and row.partials[0] and not row.exact)
            ]
            for dtype in DTYPES
            for target in TARGETS
        ]
        if not harness.FULL:
            turn = operands.seed(row) % (16 * len(cases))
            cases = cases[:2] if row.id in ALWAYS else cases[turn : turn + 1]
        for target, dtype, gradient in cases:
            name = f"{row.id}{'_gradient' * gradient}_{dtype}_{target}"
            yield name, row, dtype, gradient, *TARGETS[target]
    # Its portable form is the kernel's, but for the cold path.
    power = next(row for row in ROWS if row.id == "power")
    yield "power_int32_cpu", power, np.dtype("i4"), False, *TARGETS["cpu"]


def _steps(programs, dialect):
    """Their names, without casts, which XLA moves to where the hardware needs them."""
    names = (step.name for x in programs for step in x.basic_block(dialect).instructions)
    return [name for name in names if name not in ("convert_element_type", "recast")]


def _last_program(function, args):
    """That of the last op, which is what a direct kernel would run."""
    bodies, programs = [jax.make_jaxpr(function)(*args).jaxpr], []
    for body in bodies:
        for eqn in body.eqns:
            bodies += core.jaxprs_in_params(eqn.params)
            if eqn.primitive is primitive.elementwise_p:
                programs.append(eqn.params["program"])
    return next((x for x in programs if x.name.endswith("_vjp")), programs[-1])


class MarkersTest(parameterized.TestCase):
    @parameterized.named_parameters(_cases())
    def test_a_fusion_gets_the_kernels_formula(self, row, dtype, gradient, compile_, dialect):
        if compile_ is _for_gpu and not compat.HAS_GPU_PASSES:
            self.skipTest("the pass needs JAX 0.11 on a GPU")
        dtype = dtype if operands.accepted(row, dtype) else DTYPES[1]
        dtypes = [dtype] * gradient + operands.dtypes_for(row, dtype)
        args = [jax.ShapeDtypeStruct(SHAPE, x) for x in dtypes]

        def backward(cotangent, *xs):
            return jax.vjp(lambda x: row.ours(x, *xs[1:]), xs[0])[1](cotangent)

        function = backward if gradient else row.ours
        with jax.enable_x64(dtype == np.float64):
            want = _steps([_last_program(function, args)], dialect)
            # Where XLA splits an op, the last part has the marker, and the pass merges the others.
            *_, fusion = hlo.Graph(compile_(function, args)).fusions()
            got = _steps(translate.kernel(fusion).programs, dialect)
        self.assertCountEqual(*([x for x in side if x not in RESPELLED] for side in (got, want)))
        self.assertLessEqual(len(got), len(want) + 1)

    @swapping.needs_pass
    @parameterized.parameters(
        *((name, jnp.bfloat16) for name in ("floor_divide", "sin")),
        *((name, jnp.float32) for name in ("floor_divide", "erfinv")),
    )
    def test_an_op_that_xla_computes_slowly_keeps_up_with_an_h100(self, name, dtype):
        args = [jax.ShapeDtypeStruct((4096, 1024), dtype)] * (1 + (name == "floor_divide"))
        built = offline.build(
            lambda *xs: getattr(je, name)(*xs), *args, compiler_options=swapping.QUICK
        )
        self.assertEqual((built.pallas_kernels, built.xla_kernels), (1, 0))
        self.assertLessEqual(built.hot.count(), 7 * built.hot.stored_bytes * (1 + len(args)))


if __name__ == "__main__":
    absltest.main()

"""`rounding_mode` and `flush_to_zero`: the instruction, the bits and the errors."""

import math
import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jax_elemwise as je
from jax_elemwise import offline, simulator
from tests.support import harness, operands, ulps

MODES = ("rn", "rz", "rm", "rp")
FLOATS = [d.name for d in operands.FLOATS]


def exact_root(x, mode):
    """The root of each element, from integer square roots."""
    info = jnp.finfo(x.dtype)
    with np.errstate(invalid="ignore"):
        want = np.sqrt(ulps.widen(x))
    for i in np.flatnonzero(np.isfinite(want) & (want > 0)):
        exponent = (math.frexp(float(x[i]))[1] - 1) // 2 - info.nmant
        square = int(Fraction(float(x[i])) / Fraction(4) ** exponent)
        digits = math.isqrt(square)
        rest = square - digits**2
        want[i] = math.ldexp(digits + {"rp": rest > 0, "rn": rest > digits}.get(mode, 0), exponent)
    return want.astype(x.dtype)


def inputs(dtype):
    size = np.dtype(dtype).itemsize
    if size == 1 or (size == 2 and harness.FULL):
        return ulps.every(dtype)
    # Squares and their neighbours are where a directed rounding changes.
    squares = (np.arange(1, 200) ** 2).astype(dtype)
    near = [np.nextafter(squares, np.array(end, dtype)) for end in (0, np.inf)]
    subnormal = np.arange(1, 100, dtype=f"u{size}").view(dtype)
    spread = ulps.spread(dtype, 20000 if harness.FULL else 2000)
    return np.concatenate([ulps.special(dtype), squares, *near, subnormal, spread])


class RoundingModesTest(parameterized.TestCase):
    @parameterized.parameters(
        [(d, m) for d in FLOATS for m in MODES]
        if harness.FULL
        else [
            *(("float32", m) for m in MODES),
            *zip(("bfloat16", "float16", "float64", "float8_e5m2"), ("rp", "rz", "rp", "rm")),
        ]
    )
    def test_sqrt_rounds_as_asked_on_every_backend(self, dtype, mode):
        x = inputs(dtype)
        want = exact_root(x, mode)
        for backend in operands.BACKENDS:
            with jax.enable_x64(), operands.backend(backend):
                got = je.sqrt(x, rounding_mode=mode)
            checked = ~ulps.subnormal(x, x.dtype) | (not operands.flushes(backend))
            self.assertEqual(ulps.errors(got, want)[checked].max(), 0, backend)

    @parameterized.parameters(list(MODES) if harness.FULL else ["rn"])
    def test_flushing_treats_subnormals_as_zeros_of_their_sign(self, mode):
        x = inputs("float32")
        want = exact_root(np.where(ulps.subnormal(x, x.dtype), np.copysign(0, x), x), mode)
        for backend in operands.BACKENDS:
            with operands.backend(backend):
                got = je.sqrt(x, rounding_mode=mode, flush_to_zero=True)
            self.assertEqual(ulps.errors(got, want).max(), 0, backend)

    def test_approximate_sqrt_is_within_its_documented_error(self):
        x = inputs("float32")
        x = x[~(ulps.subnormal(x, x.dtype) & operands.flushes(harness.KERNEL))]
        for sign in (1, -1):
            with operands.backend(harness.KERNEL), simulator.approximation_errors({"sqrt": sign}):
                got = je.sqrt(x, rounding_mode=je.RoundingMode.APPROX)
            self.assertLessEqual(ulps.errors(got, exact_root(x, "rn")).max(), 2)

    @parameterized.parameters(*operands.BACKENDS)
    def test_the_mode_holds_for_runtime_scalars_and_constants(self, backend):
        for mode in ("rz", "rp"):
            want = exact_root(np.float32([2]), mode)[0]

            def root(x):
                return je.sqrt(x, rounding_mode=mode)

            with operands.backend(backend):
                found = [root(2.0), root(2), jax.jit(root)(2.0), jax.jit(lambda: root(2.0))()]
            self.assertEqual([x.item() for x in found], [want] * 4)

    @parameterized.parameters(
        *(("sqrt", "float32", dict(rounding_mode=m), f"sqrt.{m}.f32") for m in (*MODES, "approx")),
        ("sqrt", "float64", dict(rounding_mode="rp"), "sqrt.rp.f64"),
        ("sqrt", "bfloat16", dict(rounding_mode="rp"), "sqrt.rp.f32"),
        ("sqrt", "float32", dict(flush_to_zero=True), "sqrt.rn.ftz.f32"),
        ("sqrt", "int32", dict(rounding_mode="rz", flush_to_zero=True), "sqrt.rz.ftz.f32"),
        (
            "sqrt",
            "float32",
            dict(rounding_mode="approx", flush_to_zero=True),
            "sqrt.approx.ftz.f32",
        ),
    )
    def test_the_mode_reaches_the_ptx(self, name, dtype, controls, instruction):
        def function(x):
            return getattr(je, name)(x, **controls)

        with jax.enable_x64(dtype == "float64"):
            shapes = [inputs("float32" if dtype == "int32" else dtype).shape]
            for shape in shapes + [()] * harness.FULL:
                if harness.ON_GPU:
                    with je.backend("pallas"):
                        (ptx,) = offline.build(function, np.ones(shape, dtype)).ptx
                else:
                    with je.backend("simulate"), simulator.recording() as launches:
                        function(np.ones(shape, dtype)).block_until_ready()
                    ptx = launches[0].ptx
                self.assertEqual(set(re.findall(rf"\b{name}\.[\w.]+", ptx)), {instruction})

    def test_the_gradient_ignores_the_mode(self):
        for mode in (*MODES, "approx"):
            self.assertEqual(jax.grad(lambda x: je.sqrt(x, rounding_mode=mode))(16.0), 0.125)

    @parameterized.parameters("full", "rzi", je.RoundingMode.FULL, "RN", "nearest", None, 1)
    def test_another_mode_is_a_value_error(self, mode):
        with self.assertRaisesRegex(ValueError, "sqrt: rounding_mode must be one of 'rn'"):
            je.sqrt(2.0, rounding_mode=mode)

    @parameterized.parameters("float16", "bfloat16", "float64", "complex64")
    def test_float32_controls_refuse_other_floats(self, dtype):
        for controls in (dict(rounding_mode="approx"), dict(flush_to_zero=True)):
            with jax.enable_x64(), self.assertRaisesRegex(TypeError, f"sqrt.*float32, got {dtype}"):
                je.sqrt(np.ones(2, dtype), **controls)

    def test_a_complex_root_has_no_direction(self):
        with self.assertRaisesRegex(TypeError, "sqrt.*'rz'.*complex64"):
            je.sqrt(1j, rounding_mode="rz")


if __name__ == "__main__":
    absltest.main()

"""The PTX interpreter: its arithmetic against exact references, its control flow and its checks."""

import itertools
import math
import re
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
from absl.testing import absltest, parameterized

from jax_elemwise import simulator
from jax_elemwise.ir import spec
from jax_elemwise.simulator import launch
from tests.support import harness

FLOATS = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
INTEGERS = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in ("si", "uu")
    for size in (1, 2, 4, 8)
}
MODES = ("rn", "rz", "rm", "rp")
SAMPLES = 5000 if harness.FULL else 400


def compiled(body, operands, results, threads, aliases=(), preamble="", shared_bytes=0):
    """A kernel in which `%i` is the thread's number and `%base0`... point to the buffers."""
    count = len(operands) + len(results) - len(aliases)
    ptx = f"""
        .version 8.0
        .target sm_90a
        .address_size 64
        {preamble}
        .visible .entry test({", ".join(f".param .u64 p{k}" for k in range(count))})
        {{
            .reg .pred %p<4>;
            .reg .b16 %h<8>;
            .reg .b32 %r<8>, %i, %block;
            .reg .b64 %d<8>, %base<8>, %at;
            {"".join(f"ld.param.u64 %base{k}, [p{k}];" for k in range(count))}
            mov.u32 %i, %tid.x;
            mov.u32 %block, %ctaid.x;
            mad.lo.u32 %i, %block, 128, %i;
            setp.ge.u32 %p0, %i, {threads};
            @%p0 ret;
            {body}
            ret;
        }}"""
    buffers = (tuple(spec.Buffer(n, np.dtype(t)) for n, t in side) for side in (operands, results))
    kernel = spec.Kernel("test", *buffers, nests=(), aliases=aliases)
    return launch.Compiled(kernel, ptx, -(-threads // 128), 128, shared_bytes)


def evaluate(code, dtype, *operands, preamble=""):
    """Runs `code` on each element, with operands `$a`, `$b`, `$c` and `$e`, and the result `$d`."""
    operands = [np.asarray(x) for x in operands]
    size, sizes = len(operands[0]), [x.itemsize for x in operands] + [np.dtype(dtype).itemsize]
    body = []
    for k, (letter, n) in enumerate(zip("abce"[: len(operands)] + "d", sizes, strict=True)):
        register = f"%{'hhrd'[int(math.log2(n))]}{k}"
        code = code.replace(f"${letter}", register)
        body.append(f"mad.wide.u32 %at, %i, {n}, %base{k};")
        if letter == "d":
            body[-1:] = [code, body[-1], f"st.global.b{8 * n} [%at], {register};"]
        else:
            body.append(f"ld.global.b{8 * n} {register}, [%at];")
    inputs = [(size, x.dtype) for x in operands]
    kernel = compiled("\n".join(body), inputs, [(size, dtype)], size, preamble=preamble)
    return launch.run_compiled(kernel, operands)[0]


def instruction(opcode, dtype, *operands):
    arguments = ", ".join(f"${letter}" for letter in "abce"[: len(operands)])
    return evaluate(f"{opcode} $d, {arguments};", dtype, *operands)


def bits(x):
    return x.view(f"u{x.itemsize}")


def as_floats(x):
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64).tolist()


def round_exactly(value, dtype, mode):
    """Rounds a nonzero `Fraction` by the definition in IEEE 754."""
    info, size = ml_dtypes.finfo(dtype), abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    quantum = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    away = mode == ("rp" if value > 0 else "rm")
    size = (round if mode == "rn" else math.ceil if away else math.floor)(size / quantum) * quantum
    if size > float(info.max):
        size = math.inf if away or mode == "rn" else info.max
    return float(size) if value > 0 else -float(size)


def exact_fma(a, b, c, dtype, mode):
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    if total := Fraction(a) * Fraction(b) + Fraction(c):
        return round_exactly(total, dtype, mode)
    if math.copysign(1, a) * math.copysign(1, b) == math.copysign(1, c):
        return c
    return -0.0 if mode == "rm" else 0.0


def exact_divide(a, b, dtype, mode):
    if a and b and math.isfinite(a) and math.isfinite(b):
        return round_exactly(Fraction(a) / Fraction(b), dtype, mode)
    with np.errstate(all="ignore"):
        return np.float64(a) / b


def exact_sqrt(a, dtype, mode):
    if not 0 < a < math.inf:
        return math.nan if a < 0 else a
    scaled = int(Fraction(a) * 4**700)
    root = math.isqrt(scaled)
    return round_exactly(Fraction(2 * root + (root * root != scaled), 2**701), dtype, mode)


def hard_floats(dtype, arity):
    """Columns of operands: special values crossed, random bits, and values that tie or cancel."""
    rng, info = np.random.default_rng(arity), ml_dtypes.finfo(dtype)
    sizes = [0, 1, float(info.smallest_subnormal), float(info.max), math.inf]
    special = [math.nan, *sizes, *(-float(x) for x in sizes)]
    crossed = np.array(list(itertools.product(special, repeat=arity))).T
    shape, unsigned = (arity, SAMPLES), np.dtype(f"u{dtype.itemsize}")
    random = rng.integers(0, np.iinfo(unsigned).max, shape, unsigned).view(dtype)
    # Few set bits, far apart, put exact results on or next to a rounding boundary.
    sparse = sum(
        rng.choice([-1, 1], shape) * 2.0 ** -rng.choice([1, 2, info.nmant // 2, info.nmant], shape)
        for _ in range(2)
    )
    scales = [
        0,
        0,
        -info.nmant - 1,
        -2 * info.nmant,
        info.minexp,
        info.minexp // 2,
        info.maxexp - 2,
    ]
    with np.errstate(all="ignore"):
        sparse = np.ldexp(1 + sparse, rng.choice(scales, shape)) * rng.choice([-1, 1], shape)
        near = rng.normal(size=shape).astype(dtype)
        if arity == 3:
            near[2] = -near[0] * near[1]
        return np.concatenate([crossed.astype(dtype), random, sparse.astype(dtype), near], axis=1)


def hard_integers(dtype, arity):
    rng, info = np.random.default_rng(arity), np.iinfo(dtype)
    special = [0, 1, 2, info.max, info.max - 1, info.min, -1 if info.min else info.max // 2 + 1]
    crossed = np.array(list(itertools.product(special, repeat=arity)), dtype).T
    random = rng.integers(info.min, info.max, (arity, SAMPLES), dtype)
    random >>= rng.integers(0, info.bits, random.shape, dtype) * (rng.random(random.shape) < 0.5)
    return np.concatenate([crossed, random], axis=1)


class ExactCase(parameterized.TestCase):
    def assert_floats(self, actual, expected, *operands):
        expected = np.array(expected, np.float64).astype(actual.dtype)
        with np.errstate(invalid="ignore"):
            wrong = (bits(actual) != bits(expected)) & ~(np.isnan(actual) & np.isnan(expected))
        for k in np.flatnonzero(wrong)[:1]:
            self.fail(f"{[x[k] for x in operands]} gave {actual[k]!r}, not {expected[k]!r}")

    def assert_integers(self, opcode, dtype, reference, *operands):
        actual = instruction(opcode, dtype, *operands)
        rows = zip(*(x.tolist() for x in operands), strict=True)
        expected = [reference(*row) % 256**actual.itemsize for row in rows]
        np.testing.assert_array_equal(bits(actual), np.array(expected, np.uint64), err_msg=opcode)


class FloatTest(ExactCase):
    @parameterized.parameters(
        *itertools.product(("f32", "f64"), MODES), ("f16", "rn"), ("bf16", "rn")
    )
    def test_arithmetic_is_correctly_rounded(self, name, mode):
        dtype, zero = FLOATS[name], 0.0 if mode == "rm" else -0.0
        references = {
            "fma": (3, exact_fma),
            "add": (2, lambda a, b, *how: exact_fma(a, 1.0, b, *how)),
            "sub": (2, lambda a, b, *how: exact_fma(b, -1.0, a, *how)),
            "mul": (2, lambda a, b, *how: exact_fma(a, b, zero, *how)),
        }
        if dtype.itemsize > 2:
            references["div"] = (2, exact_divide)
            references["rcp"] = (1, lambda a, *how: exact_divide(1.0, a, *how))
            references["sqrt"] = (1, exact_sqrt)
        for op, (arity, reference) in references.items():
            with self.subTest(op):
                xs = hard_floats(dtype, arity)
                rows = zip(*map(as_floats, xs), strict=True)
                expected = [reference(*row, dtype, mode) for row in rows]
                self.assert_floats(instruction(f"{op}.{mode}.{name}", dtype, *xs), expected, *xs)

    @parameterized.parameters("f32", "f64")
    def test_fma_breaks_a_tie_by_an_addend_far_below_it(self, name):
        dtype = FLOATS[name]
        info = np.finfo(dtype)
        a, b, tiny = 1 + info.eps, 1.5, info.smallest_subnormal
        actual = instruction(
            f"fma.rn.{name}", dtype, *np.array([[a, a], [b, b], [tiny, -tiny]], dtype)
        )
        self.assert_floats(actual, [1.5 + 2 * info.eps, 1.5 + info.eps])

    @parameterized.product(
        pair=[("f32", "f64"), ("f16", "f64"), ("bf16", "f64"), ("f16", "f32"), ("bf16", "f32")],
        mode=MODES,
    )
    def test_narrowing_rounds_once(self, pair, mode):
        to, source = (FLOATS[name] for name in pair)
        (grid,) = hard_floats(to, 1)
        with np.errstate(all="ignore"):
            ties = grid.astype(source) / 2 + np.nextafter(grid, to.type(0)).astype(source) / 2
            beside = [np.nextafter(ties, source.type(end)) for end in (-np.inf, np.inf)]
        x = np.concatenate([ties, *beside, hard_floats(source, 1)[0]])
        expected = [exact_divide(value, 1.0, to, mode) for value in as_floats(x)]
        self.assert_floats(instruction(f"cvt.{mode}.{'.'.join(pair)}", to, x), expected, x)

    @parameterized.product(name=list(FLOATS), integer=["s16", "s32", "u32", "s64", "u64"])
    def test_integers_round_to_floats(self, name, integer):
        (x,) = hard_integers(INTEGERS[integer], 1)
        if x.itemsize == 8:  # Rounding to float64 first would land these on a tie.
            x = np.append(x, np.array([2**62 + 2**38 + 1, 2**62 + 2**54 + 1], x.dtype))
        for mode in MODES:
            expected = [n and round_exactly(Fraction(n), FLOATS[name], mode) for n in x.tolist()]
            actual = instruction(f"cvt.{mode}.{name}.{integer}", FLOATS[name], x)
            self.assert_floats(actual, expected, x)

    @parameterized.product(name=list(FLOATS), integer=list(INTEGERS))
    def test_floats_saturate_to_integers(self, name, integer):
        dtype, info = INTEGERS[integer], np.iinfo(INTEGERS[integer])
        with np.errstate(over="ignore"):
            edges = np.array([0.5, 1.5, -2.5, info.max, info.min], float).astype(FLOATS[name])
        x = np.append(hard_floats(FLOATS[name], 1), edges)
        nan = (info.min or info.max // 2 + 1) if 8 in (x.itemsize, dtype.itemsize) else 0
        for mode, whole in zip(MODES, (round, math.trunc, math.floor, math.ceil), strict=True):
            expected = [
                whole(min(max(v, info.min), info.max)) if v == v else nan for v in as_floats(x)
            ]
            actual = instruction(f"cvt.{mode}i.{integer}.{name}", dtype, x)
            self.assertEqual(actual.tolist(), expected)

    @parameterized.parameters(("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2))
    def test_float8_pairs_saturate_and_widen(self, name, dtype):
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.float32(as_floats(hard_floats(FLOATS["f16"], 1)[0]) + list(np.arange(-500, 500) / 2))
        pairs = instruction(f"cvt.rn.satfinite.{name}x2.f32", np.uint16, np.ones_like(x), x)
        expected = [exact_divide(v, 1.0, dtype, "rn") for v in as_floats(x.clip(-largest, largest))]
        self.assert_floats(pairs.view(dtype)[::2], expected, x)
        self.assert_floats(pairs.view(dtype)[1::2], [1] * len(x))
        widened = instruction(f"cvt.rn.f16x2.{name}x2", np.uint32, pairs)
        self.assert_floats(widened.view(np.float16), as_floats(pairs.view(dtype)))

    @parameterized.parameters(
        ("min.f32", (0.0, -0.0), -0.0),
        ("max.f32", (-0.0, 0.0), 0.0),
        ("max.f32", (math.nan, -3), -3),
        ("min.f64", (2, math.nan), 2),
        ("max.NaN.f32", (1, math.nan), math.nan),
        ("min.NaN.bf16", (math.nan, 1), math.nan),
        ("max.f32", (1, 5, 3), 5),
        ("max.xorsign.abs.f32", (-3, 2), -3),
        ("copysign.f32", (-0.0, 2), -2),
        ("neg.f16", (0.0,), -0.0),
        ("abs.f64", (-0.0,), 0.0),
        ("mul.f32", (2.0**-126, -0.5), -(2.0**-127)),
        ("mul.ftz.f32", (2.0**-126, -0.5), -0.0),
        ("mul.ftz.f32", (2.0**-127, 4), 0.0),
        ("add.sat.f32", (0.75, 0.5), 1),
        ("add.sat.f32", (math.nan, 0.5), 0.0),
        ("fma.rn.relu.f16", (2, -3, 1), 0.0),
        ("cvt.sat.f32.f32", (-2,), 0.0),
        ("cvt.rni.f32.f32", (-0.5,), -0.0),
        ("cvt.rmi.f32.f32", (-(2.0**-149),), -1),
        ("cvt.rmi.ftz.f32.f32", (-(2.0**-149),), -0.0),
        ("cvt.rpi.bf16.bf16", (1.25,), 2),
        ("set.ltu.f32.f32", (math.nan, 0), 1),
        ("slct.f32.f32", (1, 2, -0.0), 1),
        ("slct.f32.f32", (1, 2, math.nan), 2),
        ("div.approx.f32", (2.0**127, 2.0**127), 0.0),
        ("div.full.f32", (2.0**127, 2.0**127), 1),
    )
    def test_special_cases(self, opcode, operands, expected):
        dtype = FLOATS[opcode.split(".")[-1]]
        actual = instruction(opcode, dtype, *(np.array([x], dtype) for x in operands))
        self.assert_floats(actual, [expected])

    def test_mixed_precision_sums_are_computed_in_float32(self):
        a, c = np.array([1 + 2**-7], FLOATS["bf16"]), np.float32([2**-20])
        actual = instruction("fma.rn.f32.bf16", np.float32, a, a, c)
        self.assert_floats(actual, [(1 + 2**-7) ** 2 + 2**-20])

    def test_computed_nans_are_canonical(self):
        x = np.array([-np.nan, np.inf], np.float32)
        self.assertEqual(instruction("sub.f32", np.uint32, x, x).tolist(), [0x7FFFFFFF] * 2)
        self.assertEqual(instruction("cvt.rn.bf16.f32", np.uint16, x).tolist(), [0x7FFF, 0x7F80])

    def test_comparisons_and_classes(self):
        a, b = np.array([[1, 2, -0.0, np.nan], [2, 1, 0.0, 1]], np.float32)
        outcomes = {"lt": "1000", "gt": "0100", "eq": "0010", "le": "1010", "ge": "0110"}
        outcomes["ne"] = "1100"
        outcomes |= {f"{test}u": truth[:3] + "1" for test, truth in outcomes.items()}
        for test, truth in (outcomes | {"num": "1110", "nan": "0001"}).items():
            code = f"setp.{test}.f32 %p1, $a, $b; selp.u32 $d, 1, 0, %p1;"
            self.assertEqual("".join(map(str, evaluate(code, np.uint32, a, b))), truth, test)
        x = np.array([0, 1e-40, 1, -np.inf, np.nan], np.float32)
        classes = {"finite": "11100", "infinite": "00010", "normal": "10100", "subnormal": "01000"}
        for kind, truth in classes.items():
            code = f"testp.{kind}.f32 %p1, $a; selp.u32 $d, 1, 0, %p1;"
            self.assertEqual("".join(map(str, evaluate(code, np.uint32, x))), truth, kind)

    @parameterized.product(op=["fma.rn", "max.NaN", "neg", "ex2.approx.ftz"], name=["f16", "bf16"])
    def test_packed_forms_act_on_each_half(self, op, name):
        xs = hard_floats(FLOATS[name], {"fma.rn": 3, "max.NaN": 2}.get(op, 1))[:, :1000].copy()
        actual = instruction(f"{op}.{name}x2", np.uint32, *xs.view(np.uint32))
        expected = instruction(f"{op}.{name}", np.uint16, *xs)
        np.testing.assert_array_equal(actual.view(np.uint16), expected)

    def test_packed_comparisons_give_two_answers(self):
        a, b = np.array([[1, 2, 2, 1], [2, 1, 1, 2]], np.float16).view(np.uint32)
        code = "setp.lt.f16x2 %p1|%p2, $a, $b; selp.u32 $d, 1, 0, %p1; @%p2 add.u32 $d, $d, 2;"
        self.assertEqual(evaluate(code, np.uint32, a, b).tolist(), [1, 2])
        masks = instruction("set.lt.u32.f16x2", np.uint32, a, b)
        self.assertEqual(masks.tolist(), [0xFFFF, 0xFFFF0000])


def truncated(a, b):
    return int(Fraction(a, b))


class IntegerTest(ExactCase):
    @parameterized.parameters("s16", "u16", "s32", "u32", "s64", "u64")
    def test_arithmetic(self, name):
        dtype = INTEGERS[name]
        width, (a, b, c) = 8 * dtype.itemsize, hard_integers(dtype, 3)
        for op, reference in {
            "add": lambda a, b: a + b,
            "sub": lambda a, b: a - b,
            "mul.lo": lambda a, b: a * b,
            "mul.hi": lambda a, b: a * b >> width,
            "min": min,
            "max": max,
            "div": lambda a, b: truncated(a, b) if b else -1,
            "rem": lambda a, b: a - b * truncated(a, b) if b else -1,
        }.items():
            self.assert_integers(f"{op}.{name}", dtype, reference, a, b)
        self.assert_integers(f"mad.hi.{name}", dtype, lambda a, b, c: (a * b >> width) + c, a, b, c)
        self.assert_integers(f"sad.{name}", dtype, lambda a, b, c: abs(a - b) + c, a, b, c)
        self.assert_integers(f"set.lt.u32.{name}", np.uint32, lambda a, b: -(a < b), a, b)
        if width < 64:
            wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
            operands = a, b, c.astype(wide)
            self.assert_integers(f"mad.wide.{name}", wide, lambda a, b, c: a * b + c, *operands)

    @parameterized.parameters("s32", "u32", "s64", "u64")
    def test_shifts_and_bit_fields(self, name):
        dtype = INTEGERS[name]
        width, (a, b) = 8 * dtype.itemsize, hard_integers(dtype, 2)
        n, m = np.random.default_rng(0).integers(0, width + 5, (2, len(a)), np.uint32)

        def digits(x):
            return format(x % 2**width, f"0{width}b")

        def extract(x, start, length):
            field = x >> start & 2**length - 1
            return field - (2**length if name[0] == "s" and length and field >> length - 1 else 0)

        def insert(x, base, start, length):
            return base ^ (base ^ x << start) & 2**length - 1 << start

        self.assert_integers(f"shl.b{width}", dtype, lambda x, n: x << n, a, n)
        self.assert_integers(f"shr.{name}", dtype, lambda x, n: x >> n, a, n)
        self.assert_integers(f"bfe.{name}", dtype, extract, a, n, m)
        self.assert_integers(f"bfi.b{width}", dtype, insert, a, b, n, m)
        self.assert_integers(f"brev.b{width}", dtype, lambda x: int(digits(x)[::-1], 2), a)
        self.assert_integers(f"popc.b{width}", np.uint32, lambda x: digits(x).count("1"), a)
        self.assert_integers(f"clz.b{width}", np.uint32, lambda x: (digits(x) + "1").index("1"), a)
        self.assert_integers(f"bfind.{name}", np.uint32, lambda x: max(x, ~x).bit_length() - 1, a)

    def test_three_operand_bit_instructions(self):
        a, b, c = hard_integers(np.dtype(np.uint32), 3)

        def permute(a, b, c):
            source = (b << 32 | a).to_bytes(8, "little")
            picks = [(source[c >> 4 * k & 7], c >> 4 * k & 8) for k in range(4)]
            return int.from_bytes([255 * (x >> 7) if sign else x for x, sign in picks], "little")

        def dot(a, b, c):
            signed = np.frombuffer(a.to_bytes(4), np.int8).tolist()
            return c + sum(x * y for x, y in zip(signed, b.to_bytes(4), strict=True))

        for opcode, reference in {
            "prmt.b32": permute,
            "prmt.b32.f4e": lambda a, b, c: (b << 32 | a) >> 8 * (c & 3),
            "dp4a.s32.u32": dot,
            "shf.l.wrap.b32": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
            "shf.r.wrap.b32": lambda a, b, c: (b << 32 | a) >> c % 32,
            "shf.l.clamp.b32": lambda a, b, c: (b << 32 | a) << min(c, 32) >> 32,
            "shf.r.clamp.b32": lambda a, b, c: (b << 32 | a) >> min(c, 32),
            "mad24.lo.u32": lambda a, b, c: (a % 2**24) * (b % 2**24) + c,
        }.items():
            self.assert_integers(opcode, np.uint32, reference, a, b, c)
        table = (0xF0 & 0xCC | 0xAA) ^ 0xF0
        actual = evaluate(f"lop3.b32 $d, $a, $b, $c, {table};", np.uint32, a, b, c)
        np.testing.assert_array_equal(actual, (a & b | c) ^ a)

    def test_conversions_extend_truncate_and_saturate(self):
        a, b, c = hard_integers(np.dtype(np.int32), 3)

        def clip(x):
            return min(max(x, -128), 127)

        def pack(a, b, c):
            return c << 16 | clip(a) % 256 << 8 | clip(b) % 256

        self.assert_integers("cvt.s64.s8", np.int64, lambda x: (x + 128) % 256 - 128, a)
        self.assert_integers("cvt.u64.u32", np.int64, lambda x: x % 2**32, a)
        self.assert_integers("cvt.sat.s8.s32", np.int32, clip, a)
        self.assert_integers("cvt.pack.sat.s8.s32.b32", np.int32, pack, a, b, c)
        self.assert_integers(
            "add.sat.s32", np.int32, lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1), a, b
        )

    def test_carry_chains_give_64_bit_results(self):
        a, b = hard_integers(np.dtype(np.uint64), 2)
        low = np.uint64(2**32 - 1)
        for chain, expected in {
            "add.cc.u32 %r4, %r0, %r2; addc.u32 %r5, %r1, %r3;": a + b,
            "sub.cc.u32 %r4, %r0, %r2; subc.u32 %r5, %r1, %r3;": a - b,
            "mad.lo.cc.u32 %r4, %r0, %r1, %r2; madc.hi.u32 %r5, %r0, %r1, %r3;": (
                (a & low) * (a >> 32) + b
            ),
        }.items():
            code = f"mov.b64 {{%r0, %r1}}, $a; mov.b64 {{%r2, %r3}}, $b; {chain}"
            actual = evaluate(code + "mov.b64 $d, {%r4, %r5};", np.uint64, a, b)
            np.testing.assert_array_equal(actual, expected)


def ulp(y):
    return 2.0 ** (math.floor(mpmath.log(abs(y), 2)) - 23)


class ApproximationTest(ExactCase):
    @parameterized.parameters(
        # Two steps from the rounded result are up to 2.5 ULP from the true one.
        ("ex2.approx.ftz", lambda x: 2**x, lambda y: 2.5 * ulp(y)),
        ("lg2.approx", lambda x: mpmath.log(x, 2), lambda y: max(abs(y), 1) * 2**-22),
        ("rcp.approx", lambda x: 1 / x, ulp),
        ("rsqrt.approx", lambda x: 1 / mpmath.sqrt(x), lambda y: y * 2**-22.9),
        ("sqrt.approx", mpmath.sqrt, lambda y: y * 2**-23),
        ("sin.approx", mpmath.sin, lambda y: 2**-20.5),
        ("cos.approx", mpmath.cos, lambda y: 2**-20.5),
        ("tanh.approx", mpmath.tanh, lambda y: y * 2**-11),
        ("div.full", lambda x: x / 3, lambda y: 2 * ulp(y)),
    )
    def test_results_reach_each_end_of_the_documented_error(self, opcode, reference, bound):
        x = np.random.default_rng(0).uniform(0.01, 6, 100).astype(np.float32)
        kind, operands = opcode.split(".")[0], [x, np.full_like(x, 3)][: 1 + ("div" in opcode)]
        with mpmath.workprec(100):
            true = [reference(mpmath.mpf(value)) for value in x.tolist()]
            bounds = np.array([bound(y) for y in true], float)
        true = np.array(true, float)
        self.assert_floats(instruction(f"{opcode}.f32", np.float32, *operands), true, x)
        for sign in (1, -1):
            with simulator.approximation_errors({kind: sign}):
                pushed = instruction(f"{opcode}.f32", np.float32, *operands)
            further = np.nextafter(pushed, np.float32(sign * np.inf))
            self.assertTrue(np.all(sign * (pushed - true) <= bounds))
            self.assertTrue(np.all(sign * (further - true) > bounds))

    @parameterized.parameters(
        ("ex2", [0, 1, 1, math.inf]),
        ("lg2", [math.nan, -math.inf, -math.inf, math.inf]),
        ("rcp", [-0.0, -math.inf, math.inf, 0]),
        ("rsqrt", [math.nan, -math.inf, math.inf, 0]),
        ("sqrt", [math.nan, -0.0, 0, math.inf]),
        ("sin", [math.nan, -0.0, 0, math.nan]),
        ("cos", [math.nan, 1, 1, math.nan]),
        ("tanh", [-1, -0.0, 0, 1]),
    )
    def test_special_values_stay_exact(self, kind, expected):
        x = np.array([-np.inf, -0.0, 0, np.inf, np.nan], np.float32)
        for sign in (1, -1):
            with simulator.approximation_errors({kind: sign}):
                actual = instruction(f"{kind}.approx.f32", np.float32, x)
            self.assert_floats(actual, [*expected, math.nan], x)

    def test_float64_seeds_have_only_an_upper_word(self):
        x = np.array([3.0, -7e200, 1e-300])
        for sign in (0, 1, -1):
            with simulator.approximation_errors({"rcp": sign}):
                seed = instruction("rcp.approx.ftz.f64", np.float64, x)
            self.assertFalse(bits(seed).astype(np.uint32).any())
            np.testing.assert_allclose(seed, 1 / x, rtol=2**-19)

    def test_kinds_move_separately_and_are_listed(self):
        code = "ex2.approx.f32 $d, $a; rcp.approx.f32 $d, $d;"
        x = np.linspace(1, 2, 50, dtype=np.float32)
        with simulator.recording() as launches:
            nearest = evaluate(code, np.float32, x)
        outcomes = set()
        for signs in simulator.sign_combinations(launches[0]):
            self.assertCountEqual(signs, ["ex2", "rcp"])
            with simulator.approximation_errors(signs):
                outcomes.add(evaluate(code, np.float32, x).tobytes())
        self.assertLen(outcomes, 4)
        with simulator.approximation_errors({"lg2": 1}):
            np.testing.assert_array_equal(evaluate(code, np.float32, x), nearest)
        self.assertLen(launches, 1)
        self.assertEqual(simulator.sign_combinations([]), [{}])

    @parameterized.parameters(({"exp": 1}, "exp"), ({"ex2": 2}, "ex2 must be"))
    def test_bad_signs_are_rejected(self, signs, message):
        with self.assertRaisesRegex(ValueError, message), simulator.approximation_errors(signs):
            pass


class ControlFlowTest(parameterized.TestCase):
    def test_each_thread_loops_its_own_number_of_times(self):
        code = """
            mov.u32 $d, 0;
            $top: setp.eq.u32 %p1, $a, 1;
            @%p1 bra $last;
            add.u32 $d, $d, 1;
            and.b32 %r4, $a, 1;
            setp.eq.u32 %p2, %r4, 1;
            @!%p2 bra $halve;
            mad.lo.u32 $a, $a, 3, 1;
            bra.uni $top;
            $halve: shr.u32 $a, $a, 1;
            bra.uni $top;
            $last:"""

        def collatz(n):
            return n > 1 and 1 + collatz(3 * n + 1 if n % 2 else n // 2)

        x = np.arange(1, 300, dtype=np.uint32)
        self.assertEqual(evaluate(code, np.uint32, x).tolist(), [collatz(n) for n in x.tolist()])

    def test_calls_use_tables_and_local_memory(self):
        preamble = """
            .global .align 4 .b8 primes[12] = {2, 0, 0, 0, 3, 0, 0, 0, 5};
            .func (.param .b32 result) prime(.param .b32 n)
            {
                .local .align 4 .b8 depot[8];
                .reg .pred %p<1>; .reg .b32 %r<2>; .reg .b64 %d<2>;
                ld.param.b32 %r0, [n];
                mov.u64 %d1, depot;
                st.local.b32 [%d1+4], %r0;
                setp.gt.u32 %p0, %r0, 2;
                @%p0 bra $out;
                mov.u64 %d0, primes;
                mad.wide.u32 %d0, %r0, 4, %d0;
                ld.global.nc.b32 %r1, [%d0];
                st.local.b32 [%d1+4], %r1;
                $out: ld.local.b32 %r1, [%d1+4];
                st.param.b32 [result], %r1;
                ret;
            }"""
        code = """{
            .param .b32 param0; st.param.b32 [param0], $a;
            .param .b32 retval0; call.uni (retval0), prime, (param0);
            ld.param.b32 $d, [retval0]; }"""
        x = np.array([9, 2, 8, 0, 1, 7], np.uint32)
        self.assertEqual(
            evaluate(code, np.uint32, x, preamble=preamble).tolist(), [9, 5, 8, 2, 3, 7]
        )

    def test_jump_tables(self):
        code = """
            $table: .branchtargets $zero, $one;
            brx.idx $a, $table;
            $zero: mov.u32 $d, 10; bra $out;
            $one: mov.u32 $d, 20;
            $out:"""
        self.assertEqual(evaluate(code, np.uint32, np.uint32([1, 0, 1])).tolist(), [20, 10, 20])

    @parameterized.parameters(
        "atom.global.add.u32 $d, [%at], 1;",
        "add.rq.f32 $d, $a, $a;",
        "bar.sync 1, 64;",
        "shfl.sync.idx.b32 $d, $a, 0, 31, -1;",
    )
    def test_an_unknown_instruction_is_named(self, code):
        opcode = re.escape(code.split()[0])
        with self.assertRaisesRegex(simulator.UnsupportedInstructionError, opcode):
            evaluate(code, np.uint32, np.uint32([1]))


def copying(read="0", write="0", stride=4, store="st.global.b32 [%d1+WRITE], %r0;"):
    """Each thread copies one word of the first buffer to the last."""
    return f"""
        mad.wide.u32 %d0, %i, {stride}, %base0;
        mad.wide.u32 %d1, %i, 4, %baseLAST;
        ld.global.b32 %r0, [%d0+{read}];
        {store.replace("WRITE", write)}"""


class MemoryTest(parameterized.TestCase):
    def simulate(self, body, threads=200, size=200, aliased=False):
        body = body.replace("LAST", "0" if aliased else "1")
        buffers = [(size, np.int32)]
        kernel = compiled(body, buffers, buffers, threads, ((0, 0),) * aliased)
        x = np.arange(size, dtype=np.int32)
        (result,) = launch.run_compiled(kernel, [x])
        np.testing.assert_array_equal(x, np.arange(size))
        return result

    def test_a_correct_copy_passes_across_chunks(self):
        np.testing.assert_array_equal(self.simulate(copying(), 40001, 40001), np.arange(40001))

    @parameterized.parameters(
        (copying(read="4"), 200, "out of bounds: 4 bytes at offset 800 of operand 0.*ld.global"),
        (copying(read="-4"), 200, "out of bounds: 4 bytes at offset -4 of operand 0"),
        (copying(), 201, "out of bounds"),
        (copying(write="4"), 200, "out of bounds: 4 bytes at offset 800 of result 0"),
        (copying(read="2"), 100, "misaligned access: 4 bytes at offset 2 of operand 0"),
        (copying(store="st.global.v2.b32 [%d1], {%r0, %r0};"), 100, "misaligned access: 8 bytes"),
        (copying(store="st.global.b32 [%d0], %r0;"), 200, "operand 0, which is read-only"),
        (copying(store="ld.global.b32 %r0, [%d1];"), 200, "result 0, which holds no input"),
        (copying(store="st.global.b32 [%base1], %r0;"), 200, "byte 0 of result 0 is written twice"),
        (copying() + "st.global.b8 [%d1+3], %r0;", 200, "byte 3 of result 0 is written twice"),
        (copying(), 199, "byte 796 of result 0 is never written"),
        (copying(store="st.global.b16 [%d1], %r0;"), 200, "byte 2 of result 0 is never written"),
        ("", 200, "byte 0 of result 0 is never written"),
        ("mov.u64 %d0, 0; ld.b32 %r0, [%d0];", 200, "out of bounds"),
        ("trap;", 200, "trapped"),
    )
    def test_faults_are_reported(self, body, threads, message):
        with self.assertRaisesRegex(simulator.SimulationError, f"In kernel test: .*{message}"):
            self.simulate(body, threads)

    def test_an_aliased_result_may_be_written_in_part(self):
        body = copying(store="neg.s32 %r0, %r0; st.global.b32 [%d1], %r0;")
        self.assertEqual(self.simulate(body, 3, 5, aliased=True).tolist(), [0, -1, -2, 3, 4])
        shifted = self.simulate(copying(read="8"), 2, 5, aliased=True)
        self.assertEqual(shifted.tolist(), [2, 3, 2, 3, 4])

    @parameterized.parameters(
        copying(read="4"),
        copying(write="4"),
        # The first word read is the thread's own, and only the second belongs to another.
        "setp.eq.u32 %p1, %i, 0; @%p1 ld.global.v2.b32 {%r1, %r2}, [%base0];" + copying(),
    )
    def test_reading_what_another_thread_overwrites_is_a_race(self, body):
        with self.assertRaisesRegex(simulator.SimulationError, r"race: thread \d reads"):
            self.simulate(body, 2, 5, aliased=True)

    def test_threads_may_choose_between_buffers(self):
        code = """
            setp.lt.s32 %p1, $a, 0; selp.b64 %at, %base1, %base0, %p1;
            mad.wide.u32 %at, %i, 4, %at; ld.global.s8 $d, [%at];"""
        actual = evaluate(code, np.int32, np.int32([1, -1, 3]), np.int32([7, 255, 9]))
        self.assertEqual(actual.tolist(), [1, -1, 3])

    @parameterized.parameters((4, 1), (8, 0.5), (64, 0.125))
    def test_sector_efficiency_falls_with_the_stride(self, stride, efficiency):
        body = copying(stride=stride).replace("LAST", "1")
        kernel = compiled(body, [(4096, np.int32)], [(256, np.int32)], 256)
        with simulator.recording(sectors=True) as launches:
            launch.run_compiled(kernel, [np.zeros(4096, np.int32)])
        self.assertEqual(launches[0].sector_efficiency("operand 0"), efficiency)
        self.assertEqual(launches[0].sector_efficiency("result"), 1)

    def test_chosen_blocks_run_without_allocating_buffers(self):
        size = 2**32 - 5
        buffers = [(size, np.uint32)]
        kernel = compiled(copying().replace("LAST", "1"), buffers, buffers, size)
        (written,) = launch.run_compiled_blocks(kernel, [lambda i: i % 1000], [-1, 0])
        expected = np.r_[:128, 2**32 - 128 : size]
        np.testing.assert_array_equal(written.indices, expected)
        np.testing.assert_array_equal(written.values, expected % 1000)
        with self.assertRaisesRegex(ValueError, "no block"):
            launch.run_compiled_blocks(kernel, [lambda i: i], [2**25])

    def test_a_wrong_operand_is_rejected(self):
        kernel = compiled("", [(4, np.int32)], [], 4)
        with self.assertRaisesRegex(TypeError, r"must be int32\[4\], got float32\[4\]"):
            launch.run_compiled(kernel, [np.zeros(4, np.float32)])


class SharedMemoryTest(parameterized.TestCase):
    STEPS = {
        "load": "ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%d0];",
        "put": "st.shared.v4.b32 [%r1], {%r4, %r5, %r6, %r7};",
        "put_first": "st.shared.b8 [tile], %r4;",
        "copy": "cp.async.cg.shared.global [%r1], [%d0], 16;",
        "wait": "cp.async.wait_all;",
        "bar": "bar.sync 0;",
        "some_bar": "setp.lt.u32 %p1, %r0, 64; @%p1 bra $on; bar.sync 0; $on:",
        # Half of the threads put their words from code that lies beyond the barrier.
        "late_put": "setp.lt.u32 %p1, %r0, 64; @%p1 bra $late; PUT $back:",
        "late_end": "bra $end; $late: PUT bra $back; $end:",
        "get": "ld.shared.v4.b32 {%r4, %r5, %r6, %r7}, [%r2];",
        "get_own": "ld.shared.v4.b32 {%r4, %r5, %r6, %r7}, [%r1];",
        "get_beyond": "ld.shared.b32 %r4, [%r1+16];",
        "get_odd": "ld.shared.b32 %r4, [%r1+2];",
        "store": "st.global.v4.b32 [%d1], {%r4, %r5, %r6, %r7};",
        "store_other": "st.global.v4.b32 [%d2], {%r4, %r5, %r6, %r7};",
    }
    X = np.arange(3 * 512, dtype=np.int32)
    SWAPPED = X.reshape(3, 128, 4)[:, ::-1].ravel()

    def simulate(self, steps, aliased=False):
        """A thread has a vector of the tile at `%r1`. That of its opposite is at `%r2`."""
        body = f"""
            mov.u32 %r0, %tid.x; mov.u32 %r3, tile;
            mad.lo.u32 %r1, %r0, 16, %r3; xor.b32 %r2, %r0, 127; mad.lo.u32 %r2, %r2, 16, %r3;
            mad.wide.u32 %d0, %i, 16, %base0; mad.wide.u32 %d1, %i, 16, %base{1 - aliased};
            xor.b32 %r3, %i, 127; mad.wide.u32 %d2, %r3, 16, %base{1 - aliased};
            {" ".join(self.STEPS[step] for step in steps.split())}"""
        body, buffers = body.replace("PUT", self.STEPS["put"]), [(self.X.size, np.int32)]
        tile = ".extern .shared .align 16 .b8 tile[];"
        kernel = compiled(body, buffers, buffers, 3 * 128, ((0, 0),) * aliased, tile, 2048)
        return launch.run_compiled(kernel, [self.X])[0]

    @parameterized.parameters(
        "load put bar get store",
        "copy wait bar get store",
        "load late_put bar get store late_end",
        "copy wait get_own store_other",
        "load put bar get bar put get_own store",
    )
    def test_the_threads_of_each_block_exchange_values(self, steps):
        np.testing.assert_array_equal(self.simulate(steps), self.SWAPPED)

    @parameterized.parameters(
        ("bar get", "was never written"),
        ("load put get", "read with no barrier after another thread wrote it"),
        ("copy wait get", "read with no barrier after another thread wrote it"),
        ("copy bar get", "read before its copy is waited for"),
        ("load put bar get put", "written with no barrier after another thread read it"),
        ("load put bar get get_own put", "written with no barrier after another thread read it"),
        ("load put_first", "byte 0 of shared memory has two writers"),
        ("load put some_bar", "only 64 threads of a block reach"),
        ("load put bar get_beyond", "out of bounds: 4 bytes at offset 2048 of shared memory"),
        ("load put bar get_odd", "misaligned access: 4 bytes at offset 2 of shared memory"),
    )
    def test_faults_are_reported(self, steps, message):
        with self.assertRaisesRegex(simulator.SimulationError, message):
            self.simulate(steps)

    def test_a_barrier_lets_a_thread_overwrite_what_another_has_read(self):
        np.testing.assert_array_equal(self.simulate("load bar store_other", True), self.SWAPPED)
        with self.assertRaisesRegex(simulator.SimulationError, "race: thread"):
            self.simulate("bar load store_other", True)


if __name__ == "__main__":
    absltest.main()

"""Checks of a compiled module that share no code with the plugin. They work from XLA's text."""

import dataclasses
import math
import re

import jax.numpy as jnp
import numpy as np
from scipy import special

_DTYPES = {"pred": bool, "bf16": jnp.bfloat16, "f8e4m3fn": jnp.float8_e4m3fn}
_ARRAY = r"(\w+)\[([\d,]*)\](?:\{([\d,]*)[^}]*\})?"
_LINE = re.compile(r"\s*(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")


def integers(text):
    return [int(n) for n in re.findall(r"-?\d+", text)]


@dataclasses.dataclass
class Line:
    name: str
    type: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self):
        return re.findall(r"%([\w.-]+)", self.arguments)

    def __getitem__(self, key):
        found = re.search(rf"(?:^|, ){key}=(\{{.*?\}}(?=, \w+=|$)|[^,]*)", self.attributes)
        return found[1] if found else ""

    def called(self, key):
        return re.findall(r"%([\w.-]+)", self[key])

    @property
    def array(self):
        """Its dtype, shape, and axes from the outermost in memory to the innermost."""
        name, shape, layout = re.fullmatch(_ARRAY, self.type).groups()
        dtype = _DTYPES.get(name) or f"{name[0].replace('s', 'i')}{int(name[1:]) // 8}"
        return np.dtype(dtype), integers(shape), integers(layout or "")[::-1]

    @property
    def paths(self):
        """The index of each array in its type."""
        found, path = [], []
        for token in re.findall(
            r"[(),]|x", re.sub(_ARRAY, "x", re.sub(r"/\*.*?\*/", "", self.type))
        ):
            if token == "x":
                found.append(tuple(path))
            elif token == "(":
                path.append(0)
            elif token == ",":
                path[-1] += 1
            else:
                path.pop()
        return found


def parse(text):
    """Each computation's lines by name, with the root also under "ROOT"; the entry is "ENTRY"."""
    computations = {}
    for entry, name, body in re.findall(r"^(ENTRY )?%(\S+) .*\{\n((?:.+\n)*?)\}", text, re.M):
        lines = computations["ENTRY" if entry else name] = {}
        for root, *parts in (_LINE.match(x).groups("") for x in body.splitlines()):
            lines[parts[0]] = Line(*parts)
            if root:
                last = lines[parts[0]]
        lines["ROOT"] = last
    return computations


def parameters(lines):
    found = {int(x.arguments): x for x in lines.values() if x.opcode == "parameter"}
    return [found[i] for i in range(len(found))]


def _from_memory(flat, line):
    _, shape, order = line.array
    return np.moveaxis(flat.reshape([shape[i] for i in order]), range(len(order)), order)


def _to_memory(x, line):
    return x.transpose(line.array[2]).ravel()


def _is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift(function, signed):
    def shifted(a, n):
        bits, kind = 8 * a.itemsize, "i" if signed else "u"
        n = n.view(f"u{a.itemsize}")
        moved = function(a.view(f"{kind}{a.itemsize}"), np.minimum(n, bits - 1).astype(f"{kind}1"))
        return np.where((n < bits) | signed, moved, 0).astype(a.dtype)

    return shifted


_AS_IN_NUMPY = ("abs", "add", "subtract", "multiply", "floor", "ceil", "sign", "sqrt")
EXACT = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "negate": np.negative,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "divide": _divide,
    "remainder": np.fmod,
    "select": np.where,
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
    "is-finite": np.isfinite,
    "round-nearest-even": np.rint,
    "round-nearest-afz": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "shift-left": _shift(np.left_shift, False),
    "shift-right-logical": _shift(np.right_shift, False),
    "shift-right-arithmetic": _shift(np.right_shift, True),
    "popcnt": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
    "copy": lambda x: x,
}
INEXACT = {
    **{name: getattr(np, name) for name in ["log", "tanh", "power", "tan", "cbrt"]},
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "log-plus-one": np.log1p,
    "sine": np.sin,
    "cosine": np.cos,
    "atan2": np.arctan2,
    "erf": special.erf,
    "rsqrt": lambda x: x**-0.5,
}
_COMPARE = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def evaluate(lines, buffers):
    """A fused computation's flat results from its flat operands, each step correctly rounded."""
    values = {}
    for line in lines.values():
        if line.opcode != "tuple":
            with np.errstate(all="ignore"):
                value = _step(line, [values[x] for x in line.operands], lines, buffers)
                values[line.name] = np.asarray(value).astype(line.array[0]).reshape(line.array[1])
    root = lines["ROOT"]
    outputs = root.operands if root.opcode == "tuple" else [root.name]
    return [_to_memory(values[name], lines[name]) for name in outputs]


def _window(starts, shape, sizes):
    firsts = [min(max(int(s), 0), n - k) for s, n, k in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + k) for first, k in zip(firsts, sizes, strict=True))


def _step(line, xs, lines, buffers):
    dtype, shape, _ = line.array
    axes = integers(line["dimensions"])
    wide = [x.astype(np.float64) if _is_float(x.dtype) else x for x in xs]
    match line.opcode:
        case "parameter":
            return _from_memory(buffers[int(line.arguments)], line)
        case "constant":
            text = line.arguments.strip("{ }")
            if dtype.kind in "iu":
                return np.array(int(text), dtype)
            return text in ("true", "1") if dtype.kind == "b" else float(text)
        case "bitcast":
            return _from_memory(_to_memory(xs[0], lines[line.operands[0]]).view(dtype), line)
        case "bitcast-convert":
            return xs[0].view(dtype)
        case "convert" if dtype.kind in "iu" and _is_float(xs[0].dtype):
            return np.clip(np.nan_to_num(wide[0]), np.iinfo(dtype).min, np.iinfo(dtype).max)
        case "convert" | "reshape":
            return xs[0]
        case "broadcast":
            extended = xs[0].reshape(xs[0].shape + (1,) * (len(shape) - len(axes)))
            return np.broadcast_to(np.moveaxis(extended, range(len(axes)), axes), shape)
        case "iota":
            return np.indices(shape)[int(line["iota_dimension"])]
        case "transpose":
            return xs[0].transpose(axes)
        case "reverse":
            return np.flip(xs[0], axes)
        case "concatenate":
            return np.concatenate(xs, axes[0])
        case "slice":
            return xs[0][tuple(slice(*integers(x)) for x in line["slice"].split(","))]
        case "dynamic-slice":
            return xs[0][_window(xs[1:], xs[0].shape, shape)]
        case "dynamic-update-slice":
            updated = xs[0].copy()
            updated[_window(xs[2:], shape, xs[1].shape)] = xs[1]
            return updated
        case "pad":
            padded = np.full(shape, xs[1])
            config = [[*integers(x), 0] for x in line["padding"].split("x")]
            for index in np.ndindex(xs[0].shape):
                place = [c[0] + i * (c[2] + 1) for i, c in zip(index, config, strict=True)]
                if all(0 <= i < n for i, n in zip(place, shape, strict=True)):
                    padded[tuple(place)] = xs[0][index]
            return padded
        case "compare":
            return _COMPARE[line["direction"]](*wide)
        case "reduce":
            return wide[0].sum(tuple(axes))
        case "reduce-precision":
            fraction, exponent = np.frexp(wide[0])
            scale = 2.0 ** (min(int(line["mantissa_bits"]), 52) + 1)
            return np.ldexp(np.rint(fraction * scale) / scale, exponent)
    return (EXACT | INEXACT)[line.opcode](*wide)


def expressions(text):
    """A digest of what each loop body, branch and the entry computes, however it is fused."""
    computations = parse(text)

    def digest(lines, arguments=None):
        values = {}
        for key, line in lines.items():
            if key != "ROOT":
                values[key] = value(line, [values[x] for x in line.operands], arguments)
        return values[lines["ROOT"].name]

    def value(line, xs, arguments):
        match line.opcode:
            case "parameter" if arguments is not None:
                return arguments[int(line.arguments)]
            case "bitcast":
                return xs[0]
            case "tuple":
                return tuple(xs)
            case "get-tuple-element" if isinstance(xs[0], tuple):
                return xs[0][int(line["index"])]
            case "fusion":
                return digest(computations[line.called("calls")[0]], xs)
        attributes = re.split(r"(?:^|, )(?:control-pred|frontend_attr|metadata)", line.attributes)
        return hash((line.opcode, line.type, *(xs or [line.arguments]), attributes[0]))

    steps = [line for lines in computations.values() for line in lines.values()]
    fused = {name for line in steps if line.opcode == "fusion" for name in line.called("calls")}
    return {name: digest(lines) for name, lines in computations.items() if name not in fused}


def random_buffers(lines, rng):
    """Operands for a fused computation. The integers serve as start indices, in range or not."""
    buffers = []
    for dtype, shape, _ in (line.array for line in parameters(lines)):
        size = math.prod(shape)
        values = rng.normal(0, 2, size) if _is_float(dtype) else rng.integers(-3, 9, size)
        buffers.append((values > 2 if dtype.kind == "b" else values).astype(dtype))
    return buffers


class Memory:
    """Runs a module symbolically in the memory that XLA assigned to it.

    Each write leaves a new token, and each read must find the token of the value that it wants.
    Loops run twice, and every branch is taken.
    """

    def __init__(self, text, assignment):
        self.computations = parse(text)
        self.places, self.read_only, self.overwrites = {}, set(), 0
        slots, donated = {}, re.findall(r"\((\d+), \{\}, m\w+-alias\)", text.partition("\n")[0])
        for number, header, body in re.findall(
            r"^allocation (\d+):(.*)\n((?: .*\n)*)", assignment, re.M
        ):
            parameter = re.search(r"parameter (\d+)", header)
            if "constant" in header or (parameter and parameter[1] not in donated):
                self.read_only.add(number)
            for value, size, offset in re.findall(
                r"value: <(\d+) .*?size=(\d+),offset=(\d+)", body
            ):
                slots[value] = (number, int(offset), int(offset) + int(size))
        for value, positions in re.findall(
            r"^<(\d+) .*\n positions:\n((?:  .*\n)*)", assignment, re.M
        ):
            for name, path in re.findall(r"  (\S+)(.*)\n", positions):
                if value in slots:
                    self.places[name, tuple(integers(path))] = slots[value]
        self.contents = {}

    def check(self):
        entry = self.computations["ENTRY"]
        results = self._run(entry, [self._write(line) for line in parameters(entry)])
        self._read("the caller", entry["ROOT"].name, results)

    def _write(self, line):
        tokens = {path: object() for path in line.paths}
        for path, token in tokens.items():
            place = self.places[line.name, path]
            if line.opcode not in ("parameter", "constant"):
                assert place[0] not in self.read_only, f"{line.name} writes over an argument"
            self.contents = {k: v for k, v in self.contents.items() if not _overlap(k, place)}
            self.contents[place] = token
        return tokens

    def _read(self, reader, name, tokens):
        for path, token in tokens.items():
            place = self.places[name, path]
            intact = self.contents.get(place) is token or place[1] == place[2]
            assert intact, f"{reader} reads {name}{path} after it was overwritten"

    def _run(self, lines, arguments):
        values = {}
        for key, line in lines.items():
            if key != "ROOT":
                values[key] = self._step(line, [values[x] for x in line.operands], arguments)
        return values[lines["ROOT"].name]

    def _step(self, line, xs, arguments):
        def called(key):
            return [self.computations[name] for name in line.called(key)]

        match line.opcode:
            case "parameter":
                return arguments[int(line.arguments)]
            case "bitcast" | "opt-barrier" | "add-dependency":
                return xs[0]
            case "tuple":
                return {(i, *path): token for i, x in enumerate(xs) for path, token in x.items()}
            case "get-tuple-element":
                return {path[1:]: t for path, t in xs[0].items() if path[0] == int(line["index"])}
            case "call":
                return self._run(*called("to_apply"), xs)
            case "while":
                for _ in range(2):
                    self._run(*called("condition"), xs)
                    xs = [self._run(*called("body"), xs)]
                return xs[0]
            case "conditional":
                before, outcomes = self.contents, []
                keys = ("branch_computations", "true_computation", "false_computation")
                for branch, x in zip([x for key in keys for x in called(key)], xs[1:], strict=True):
                    self.contents = dict(before)
                    self._read(line.name, line.name, self._run(branch, [x]))
                    outcomes.append(self.contents.items())
                self.contents = dict(set.intersection(*map(set, outcomes)))
                return self._write(line)
        if line.opcode.endswith("-start") and line.paths != [()]:
            return self._start(line, xs)
        for name, tokens in zip(line.operands, xs, strict=True):
            self._read(line.name, name, tokens)
        if line.opcode == "custom-call" or "gemm" in line.name:
            self._check_aliases(line)
        return self._write(line)

    def _start(self, line, xs):
        """An asynchronous operation holds its operands, which its "done" reads again."""
        held = {}
        for name, tokens in zip(line.operands, xs, strict=True):
            self._read(line.name, name, tokens)
            held |= {self.places[name, path]: token for path, token in tokens.items()}
        places = {path: self.places.get((line.name, path)) for path in line.paths}
        return {path: held[place] for path, place in places.items() if place in held}

    def _check_aliases(self, line):
        """A custom call, or a product, may share memory with an operand only as it declares."""
        pairs = re.findall(r"\{(\d*)\}: \((\d+)", line["output_to_operand_aliasing"])
        declared = {(tuple(integers(path)), int(operand)) for path, operand in pairs}
        shared = {
            (path, i)
            for path in line.paths
            for i, name in enumerate(line.operands)
            if _overlap(self.places[line.name, path], self.places[name, ()])
        }
        if "cublas" in line["custom_call_target"]:  # it may also overwrite the matrix that it adds
            shared, declared = {(path, i) for path, i in shared if i < 2}, set()
        if line.opcode == "fusion":  # and a Triton product, an operand of its epilogue
            shared &= {(path, i) for path in line.paths for i in self._multiplied(line)}
        assert shared == declared, f"{line.name} shares {shared} but declares {declared}"
        self.overwrites += len(declared) * ("mosaic_gpu" in line["custom_call_target"])

    def _multiplied(self, fusion):
        """The positions of the operands that a fusion's products read."""
        lines = self.computations[fusion.called("calls")[0]]
        read = {x.name for x in lines.values() if x.opcode == "dot"}
        for line in reversed(lines.values()):
            read.update(line.operands if line.name in read else ())
        return [i for i, x in enumerate(parameters(lines)) if x.name in read]


def _overlap(a, b):
    return a[0] == b[0] and max(a[1], b[1]) < min(a[2], b[2])

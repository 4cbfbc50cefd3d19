"""Writes LLVM IR as text, with Python's operators for arithmetic and `with` for control flow.

A kernel is generated during an op's first call, so the time counts, and `llvmlite.ir` would take
about as long to print it as LLVM takes to compile it. Addresses are 64-bit integers.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Union

import numpy as np

from jax_elemwise.ir.dtypes import BF16, BOOL, F16, F32, F64, unsigned

I32, I64, U8, U16, U32, U64 = map(np.dtype, ("i4", "i8", "u1", "u2", "u4", "u8"))
CACHE_LINE = 64

_NAMES = {BOOL: "i1", BF16: "bfloat", F16: "half", F32: "float", F64: "double"}
# Without the widths LLVM would split the vectors of AVX-512 in two. Without a frame pointer it
# would not align the stack, so the vectors that it spills would straddle cache lines.
_ATTRIBUTES = (
    'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "frame-pointer"="all"'
)
_METADATA = '!0 = !{i32 1}\n!1 = !{!"branch_weights", i32 1, i32 2000}'

Operand = Union["Value", int, float]


class Field(Protocol):
    """A field of a `ctypes.Structure`, as its class holds it."""

    @property
    def offset(self) -> int: ...

    @property
    def size(self) -> int: ...


@functools.cache
def type_name(dtype: np.dtype, lanes: int) -> str:
    element = _NAMES.get(dtype) or f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {element}>" if lanes else element


def _arithmetic(floating: str, with_sign: str, without: str = "") -> Any:
    def apply(self: "Value", other: Operand) -> "Value":
        opcode = {"f": floating, "i": with_sign}.get(self.dtype.kind, without or with_sign)
        return self.derive(f"{opcode} {self}, {self.like(other).name}")

    return apply


def _comparison(name: str) -> Any:
    return lambda self, other: self.compare(name, other)


class Value:
    """A vector, or a scalar if it has no lanes. A number beside one takes its type.

    Integer `/` and `%` truncate. `number` is the value of a constant. `wide` is a float32 that
    is known to equal a float16, or that a bfloat16 was rounded from.
    """

    __slots__ = ("dtype", "function", "lanes", "name", "number", "wide")

    def __init__(
        self, function: "Function", dtype: np.dtype, lanes: int, name: str, number: Any = None
    ) -> None:
        self.function, self.dtype, self.lanes = function, dtype, lanes
        self.name, self.number = name, number
        self.wide: Value | None = None

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs; use Function.when")

    def like(self, x: Operand) -> "Value":
        return x if isinstance(x, Value) else self.function.constant(x, self.dtype, self.lanes)

    def derive(self, instruction: str, dtype: np.dtype | None = None) -> "Value":
        return self.function.emit(instruction, self.dtype if dtype is None else dtype, self.lanes)

    __add__: Callable[["Value", Operand], "Value"] = _arithmetic("fadd", "add")
    __sub__: Callable[["Value", Operand], "Value"] = _arithmetic("fsub", "sub")
    __mul__: Callable[["Value", Operand], "Value"] = _arithmetic("fmul", "mul")
    __truediv__: Callable[["Value", Operand], "Value"] = _arithmetic("fdiv", "sdiv", "udiv")
    __mod__: Callable[["Value", Operand], "Value"] = _arithmetic("", "srem", "urem")
    __and__: Callable[["Value", Operand], "Value"] = _arithmetic("", "and")
    __or__: Callable[["Value", Operand], "Value"] = _arithmetic("", "or")
    __xor__: Callable[["Value", Operand], "Value"] = _arithmetic("", "xor")
    __lshift__: Callable[["Value", Operand], "Value"] = _arithmetic("", "shl")
    __rshift__: Callable[["Value", Operand], "Value"] = _arithmetic("", "ashr", "lshr")
    __lt__: Callable[["Value", Operand], "Value"] = _comparison("lt")
    __le__: Callable[["Value", Operand], "Value"] = _comparison("le")
    __gt__: Callable[["Value", Operand], "Value"] = _comparison("gt")
    __ge__: Callable[["Value", Operand], "Value"] = _comparison("ge")
    eq: ClassVar[Callable[["Value", Operand], "Value"]] = _comparison("eq")
    ne: ClassVar[Callable[["Value", Operand], "Value"]] = _comparison("ne")

    def __neg__(self) -> "Value":
        return self.derive(f"fneg {self}") if self.dtype.kind == "f" else self.like(0) - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return self.intrinsic("abs", self.function.false) if self.dtype.kind == "i" else self

    def compare(self, relation: str, other: Operand) -> "Value":
        """Of floats, only `ne` holds for NaN."""
        if self.dtype.kind == "f":
            test = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
            test = f"icmp {sign}{relation}"
        return self.derive(f"{test} {self}, {self.like(other).name}", BOOL)

    def select(self, then: Operand, otherwise: Operand) -> "Value":
        model = then if isinstance(then, Value) else otherwise
        assert isinstance(model, Value)
        return model.derive(f"select {self}, {model.like(then)}, {model.like(otherwise)}")

    def at_least(self, bound: Operand) -> "Value":
        """A NaN stays. `at_most` is its twin."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Operand) -> "Value":
        return (self > bound).select(bound, self)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        overload = f"v{self.lanes}{element}" if self.lanes else element
        arguments = (self, *map(self.like, others))
        return self.function.call(
            f"llvm.{name}.{overload}", *arguments, result=self.dtype, lanes=self.lanes
        )

    def view(self, dtype: np.dtype) -> "Value":
        """The same bits, in as many lanes as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if type_name(dtype, lanes) == self.type:
            return Value(self.function, dtype, lanes, self.name)
        return self.function.emit(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    @property
    def bits(self) -> "Value":
        return self.view(unsigned(self.dtype))

    def cast(self, dtype: np.dtype) -> "Value":
        """As in C: an integer must hold the float that is cast to it."""
        source, target = self.dtype.kind, dtype.kind
        widens = source == "b" or dtype.itemsize > self.dtype.itemsize
        if type_name(dtype, self.lanes) == self.type:
            return self.view(dtype)
        if source == "f" and target == "f":
            opcode = "fpext" if widens else "fptrunc"
        elif source == "f":
            opcode = "fptosi" if target == "i" else "fptoui"
        elif target == "f":
            opcode = "sitofp" if source == "i" else "uitofp"
        else:
            opcode = "trunc" if not widens else "sext" if source == "i" else "zext"
        return self.derive(f"{opcode} {self} to {type_name(dtype, self.lanes)}", dtype)

    def shuffle(self, picks: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes at `picks`, where those of `other` follow its own."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {i}' for i in picks)}>"
        second = self if other is None else other
        return self.function.emit(f"shufflevector {self}, {second}, {mask}", self.dtype, len(picks))

    def splat(self, lanes: int) -> "Value":
        one = self.function.emit(f"bitcast {self} to {type_name(self.dtype, 1)}", self.dtype, 1)
        return one.shuffle([0] * lanes)

    def lane(self, index: int) -> "Value":
        return self.function.emit(f"extractelement {self}, i32 {index}", self.dtype)

    def with_lane(self, index: int, x: "Value") -> "Value":
        return self.derive(f"insertelement {self}, {x}, i32 {index}")

    def any(self) -> "Value":
        return self.function.call(f"llvm.vector.reduce.or.v{self.lanes}i1", self, result=BOOL)

    # The rest take the value for an address.

    def pointer(self, dtype: np.dtype = U8, index: Operand = 0) -> str:
        start = self.derive(f"inttoptr {self} to ptr").name
        if isinstance(index, int) and not index:
            return f"ptr {start}"
        element = f"getelementptr i{8 * dtype.itemsize}, ptr {start}, {self.like(index)}"
        return f"ptr {self.derive(element).name}"

    def load(self, dtype: np.dtype = I64, lanes: int = 0, index: Operand = 0) -> "Value":
        """From the element at `index`, which need not be aligned."""
        instruction = f"load {type_name(dtype, lanes)}, {self.pointer(dtype, index)}, align 1"
        return self.function.emit(instruction, dtype, lanes)

    def store(self, x: Operand, index: Operand = 0, *, streaming: bool = False) -> None:
        """A streaming store bypasses the caches. It is aligned to its size, or to a cache line."""
        x = self.like(x)
        alignment = min(CACHE_LINE, x.lanes * x.dtype.itemsize)
        options = f"align {alignment}, !nontemporal !0" if streaming else "align 1"
        self.function.statement(f"store {x}, {self.pointer(x.dtype, index)}, {options}")

    def prefetch(self) -> None:
        """Starts to load a cache line. It never faults, so the address may be any."""
        self.function.call("llvm.prefetch.p0", self.pointer(), "i32 0", "i32 3", "i32 1")

    def atomic(self, operation: str, x: Operand) -> "Value":
        """Updates a 64-bit counter, and gives what it held."""
        return self.derive(f"atomicrmw {operation} {self.pointer()}, {self.like(x)} seq_cst")

    def replace(self, old: Operand, new: Operand) -> "Value":
        """Sets a 64-bit word atomically if it holds `old`, and gives whether it did."""
        operands = f"{self.pointer()}, {self.like(old)}, {self.like(new)}"
        pair = self.derive(f"cmpxchg {operands} seq_cst seq_cst").name
        return self.derive(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)

    def __getitem__(self, field: Field) -> "Value":
        return (self + field.offset).load(np.dtype(f"i{field.size}")).cast(I64)

    def __setitem__(self, field: Field, x: Operand) -> None:
        (self + field.offset).store(self.like(x).cast(np.dtype(f"i{field.size}")))


def joined(parts: Sequence[Value]) -> Value:
    """One vector from a power of two of them."""
    while len(parts) > 1:
        picks = range(2 * parts[0].lanes)
        parts = [a.shuffle(picks, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


State = list[list[Value]]


def _zipped(*states: State) -> Iterator[tuple[Value, ...]]:
    return zip(*map(itertools.chain.from_iterable, states), strict=True)


class Function:
    """It takes 64-bit integers, and returns one."""

    def __init__(self, module: "Module", name: str, arity: int, internal: bool) -> None:
        self._module, self.name, self._linkage = module, name, "internal " * internal
        self.arguments = [Value(self, I64, 0, f"%a{i}") for i in range(arity)]
        self.false = self.constant(0, BOOL)
        self._numbers = itertools.count()
        self._frame: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"

    def __str__(self) -> str:
        arguments = ", ".join(map(str, self.arguments))
        head = f"define {self._linkage}i64 @{self.name}({arguments}) {_ATTRIBUTES} {{"
        return "\n".join([head, "entry:", *self._frame, *self._lines, "ret i64 0", "}"])

    def emit(self, instruction: str, dtype: np.dtype, lanes: int = 0) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, dtype, lanes, name)

    def statement(self, instruction: str) -> None:
        self._lines.append(instruction)

    def constant(self, number: Any, dtype: np.dtype = I64, lanes: int = 0) -> Value:
        if dtype.kind == "f":  # LLVM spells a float32 as the float64 of the same value
            with np.errstate(invalid="ignore"):
                text = f"0x{int(np.asarray(number, dtype).astype(F64).view(U64)):016X}"
        elif dtype == BOOL:
            text = "true" if number else "false"
        else:
            half = 1 << (8 * dtype.itemsize - 1)
            text = str((int(number) + half) % (2 * half) - half)
        name = f"splat ({type_name(dtype, 0)} {text})" if lanes else text
        return Value(self, dtype, lanes, name, number)

    def vector(self, dtype: np.dtype, numbers: Sequence[int]) -> Value:
        lanes = ", ".join(str(self.constant(number, dtype)) for number in numbers)
        return Value(self, dtype, len(numbers), f"<{lanes}>")

    def lane_numbers(self, dtype: np.dtype, lanes: int) -> Value:
        return self.vector(dtype, range(lanes))

    def call(
        self,
        callee: "str | Function | Value",
        *arguments: Operand | str,
        result: np.dtype | None = None,
        lanes: int = 0,
    ) -> Value:
        """Calls a symbol, a function of the module or an address. A string is a typed operand.

        Only a symbol may return nothing, or other than a 64-bit integer.
        """
        given = [self.constant(x) if isinstance(x, int | float) else x for x in arguments]
        returned = "i64"
        if isinstance(callee, str):
            returned = "void" if result is None else type_name(result, lanes)
            types = ", ".join(x.split()[0] if isinstance(x, str) else x.type for x in given)
            self._module.declarations[callee] = f"declare {returned} @{callee}({types})"
            name = f"@{callee}"
        else:
            name = f"@{callee.name}" if isinstance(callee, Function) else callee.pointer()[4:]
        instruction = f"call {returned} {name}({', '.join(map(str, given))})"
        if returned == "void":
            self.statement(instruction)
            return self.constant(0)
        return self.emit(instruction, I64 if result is None else result, lanes)

    def address_of(self, function: "Function") -> Value:
        return self.emit(f"ptrtoint ptr @{function.name} to i64", I64)

    def zeros(self, name: str, nbytes: int) -> Value:
        """The address of static memory, which lasts as long as the code."""
        return self._static(name, f"global [{nbytes} x i8] zeroinitializer, align {CACHE_LINE}")

    def string(self, name: str, text: str) -> Value:
        """The address of a C string, which must need no escapes."""
        return self._static(name, f'constant [{len(text) + 1} x i8] c"{text}\\00"')

    def _static(self, name: str, definition: str) -> Value:
        self._module.declarations[name] = f"@{name} = internal {definition}"
        return self.emit(f"ptrtoint ptr @{name} to i64", I64)

    def allocate(self, nbytes: Value | int) -> Value:
        """The address of stack memory, which lasts until the function returns."""
        name = f"%v{next(self._numbers)}"
        if isinstance(nbytes, int):
            self._frame.append(f"{name} = alloca i8, i64 {nbytes}, align 16")
        else:
            self._lines.append(f"{name} = alloca i8, {nbytes}, align {CACHE_LINE}")
        return self.emit(f"ptrtoint ptr {name} to i64", I64)

    def variable(self, initial: Operand) -> Value:
        """The address of a 64-bit integer on the stack."""
        address = self.allocate(8)
        address.store(initial)
        return address

    def leave(self, result: Operand = 0) -> None:
        self.statement(f"ret {self.constant(0).like(result)}")
        self._start(self._label())

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, otherwise = self.branches(condition)
        with then:
            yield
        with otherwise:
            pass

    def branches(
        self, condition: Value, *, rare: bool = False
    ) -> tuple[contextlib.AbstractContextManager[None], contextlib.AbstractContextManager[None]]:
        """The two sides of an `if`, both to be entered, in order."""
        then, otherwise, end = self._label(), self._label(), self._label()
        self.statement(f"br {condition}, label %{then}, label %{otherwise}{', !prof !1' * rare}")

        @contextlib.contextmanager
        def side(label: str) -> Iterator[None]:
            self._start(label)
            yield
            self.statement(f"br label %{end}")
            if label == otherwise:
                self._start(end)

        return side(then), side(otherwise)

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Counts upward, as `range` does."""
        first = self.constant(0).like(start)
        body, latch, end = self._label(), self._label(), self._label()
        index, following = (Value(self, I64, 0, f"%{body}.{x}") for x in ("index", "next"))
        self.statement(f"br {first < stop}, label %{body}, label %{end}")
        before = self._block
        self._start(body)
        self.statement(
            f"{index.name} = phi i64 [{first.name}, %{before}], [{following.name}, %{latch}]"
        )
        yield index
        self.statement(f"br label %{latch}")
        self._start(latch)
        self.statement(f"{following.name} = add {index}, {index.like(step).name}")
        self.statement(f"br {following < stop}, label %{body}, label %{end}")
        self._start(end)

    def fold(
        self, stop: Value, step: int, initial: State, update: Callable[[State, Value], State]
    ) -> State:
        """`state = update(state, i)` over `range(0, stop, step)`, at least once."""
        body, end, before = self._label(), self._label(), self._block
        self.statement(f"br label %{body}")
        self._start(body)
        first, line = [[self.constant(0)], *initial], len(self._lines)
        held = (index,), *state = [[x.derive("phi") for x in xs] for xs in first]
        following = [[index + step], *(final := update(state, index))]
        for i, (x, a, b) in enumerate(_zipped(held, first, following), line):
            self._lines[i] += f" {x.type} [{a.name}, %{before}], [{b.name}, %{self._block}]"
        self.statement(f"br {following[0][0] < stop}, label %{body}, label %{end}")
        self._start(end)
        return final

    def amend(self, condition: Value, usual: State, instead: Callable[[], State]) -> State:
        """`instead()` if the condition holds, which is rare, and else `usual`."""
        then, otherwise = self.branches(condition, rare=True)
        with then:
            others, cold = instead(), self._block
        with otherwise:
            hot = self._block
        merged = (
            a.derive(f"phi {a.type} [{a.name}, %{hot}], [{b.name}, %{cold}]")
            for a, b in _zipped(usual, others)
        )
        return [[next(merged) for _ in xs] for xs in usual]

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. What it yields ends the loop if its condition holds."""
        top, end = self._label(), self._label()

        def stop_if(condition: Value) -> None:
            rest = self._label()
            self.statement(f"br {condition}, label %{end}, label %{rest}")
            self._start(rest)

        self.statement(f"br label %{top}")
        self._start(top)
        yield stop_if
        self.statement(f"br label %{top}")
        self._start(end)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self._functions: list[Function] = []

    def function(self, name: str, arity: int, *, internal: bool = False) -> Function:
        self._functions.append(Function(self, name, arity, internal))
        return self._functions[-1]

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self._functions), _METADATA])

"""Assembles PTX to SASS, and counts instructions: all of them, or those on the usual path."""

import abc
import collections
import dataclasses
import pathlib
import re
import subprocess
import tempfile
from collections.abc import Iterator

from jax_elemwise.offline import cache, compiler, toolchain

_LINE = re.compile(
    r"^(?P<label>\S+):$|^\s+/\*[0-9a-f]{4,}\*/\s+(?P<guard>@!?U?P\w+\s+)?"
    r"(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);",
    re.M,
)
# `ptxas` waits on a scoreboard for each of these. It schedules I2FP, F2FP and F2IP at a fixed
# latency, like ordinary arithmetic.
_SLOW_UNIT = r"(MUFU|I2F|F2I|FRND|F2F|POPC|FLO|BREV)(\.|$)"


class Counted(abc.ABC):
    """Ways to count `instructions`, a sequence of opcodes such as `LDG.E.128`."""

    @property
    @abc.abstractmethod
    def instructions(self) -> tuple[str, ...]: ...

    @property
    def opcodes(self) -> collections.Counter[str]:
        return collections.Counter(self.instructions)

    def count(self, pattern: str = "") -> int:
        """How many opcodes start with a match of the regular expression `pattern`."""
        return sum(n for opcode, n in self.opcodes.items() if re.match(pattern, opcode))

    @property
    def slow_unit(self) -> int:
        """How many instructions issue at the special-function unit's rate."""
        return self.count(_SLOW_UNIT)


@dataclasses.dataclass(frozen=True)
class Path(Counted):
    """The instructions that one thread executes, in order, with each loop's body once."""

    executed: tuple[str, ...]

    @property
    def instructions(self) -> tuple[str, ...]:
        return self.executed

    @property
    def stored_bytes(self) -> int:
        """Bytes written to global memory. Divided by an element's size, it counts elements."""
        return sum(map(_stored_bytes, self.executed))


def assemble(ptx: str) -> str:
    """The SASS listing of a PTX module."""
    disassembler = toolchain.program("nvdisasm")
    (architecture,) = re.findall(r"^\.target (\w+)", ptx, re.M)

    def compute() -> str:
        with tempfile.TemporaryDirectory() as folder:
            source, cubin = pathlib.Path(folder, "kernel.ptx"), f"{folder}/kernel.cubin"
            source.write_text(ptx)
            _run(toolchain.program("ptxas"), "-arch", architecture, "-o", cubin, str(source))
            return _run(disassembler, "--print-code", cubin)

    return cache.remembered(("sass", disassembler, ptx), compute)


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise compiler.CompileError(f"{command[0]} failed: {done.stderr}")
    return done.stdout


def all_instructions(listing: str) -> list[str]:
    """Every opcode in a listing, apart from padding."""
    return [m["opcode"] for m in _LINE.finditer(listing) if m["opcode"] not in (None, "NOP")]


def hot_path(listing: str) -> list[str]:
    """The opcodes on the usual path through each kernel of a listing, one kernel after another."""
    sections = re.split(r"^\s*\.section\s+\.text\.", listing, flags=re.M)[1:]
    return [
        opcode
        for code in sections
        if "STO_CUDA_ENTRY" in code
        for opcode in _hot_path_of_kernel(code)
    ]


def _stored_bytes(opcode: str) -> int:
    if not re.match(r"STG?(\.|$)", opcode):
        return 0
    bits = re.search(r"\.[US]?(8|16|64|128|256)\b", opcode)
    return int(bits[1]) // 8 if bits else 4


def _hot_path_of_kernel(code: str) -> list[str]:
    """Of the paths from entry to exit, the shortest that makes the most stores of full width.

    A kernel may exit early with no store, redo its points with 16-bit stores, or make two 128-bit
    stores. The last is the hot path.
    """
    lines: list[re.Match[str]] = []
    labels: dict[str, int] = {}
    for line in _LINE.finditer(code):
        if line["label"]:
            labels[line["label"]] = len(lines)
        elif line["opcode"] != "NOP":
            lines.append(line)
    end = len(lines)

    def successors(at: int) -> Iterator[int]:
        line = lines[at]
        name = line["opcode"].split(".")[0]
        if name == "EXIT":
            yield end
        elif name in ("BRA", "BRX", "JMP"):
            yield from (labels[label] for label in re.findall(r"\.L_\w+", line["operands"]))
        conditional = line["guard"] or (name == "BRA" and "," in line["operands"])
        if (conditional or name not in ("EXIT", "BRA", "BRX", "JMP", "RET")) and at + 1 < end:
            yield at + 1

    # Depth first, so that an edge to an unfinished instruction closes a loop and is left out.
    # A route's cost is (minus its widest stores, its calls, its length).
    widest = max(_stored_bytes(line["opcode"]) for line in lines)
    cost, following = {end: (0, 0, 0)}, dict[int, int]()
    seen, stack = {0, end}, [(0, successors(0))]
    while stack:
        at, unexplored = stack[-1]
        step = next((n for n in unexplored if n not in seen), None)
        if step is not None:
            seen.add(step)
            stack.append((step, successors(step)))
            continue
        stack.pop()
        if onward := [n for n in successors(at) if n in cost]:
            following[at] = min(onward, key=cost.__getitem__)
            stores, calls, length = cost[following[at]]
            opcode = lines[at]["opcode"]
            stores -= _stored_bytes(opcode) == widest > 0
            cost[at] = (stores, calls + opcode.startswith("CALL"), length + 1)

    route, at = [], 0
    while at != end:
        route.append(lines[at]["opcode"])
        at = following[at]
    return route

"""Runs an elementwise function in the simulator, as XLA itself compiles it for an H100."""

import math
import re

import jax
import numpy as np

import jax_elemwise as je
from jax_elemwise import offline, simulator
from jax_elemwise.ir import spec
from jax_elemwise.simulator import launch
from tests.support import hlo_reference

# For an array that does not fill the GPU, each of a block's threads takes one element.
THREADS = 128
_KERNEL = re.compile(r"\.visible \.entry ([\w$]+)\(.*?^\}", re.M | re.S)


def at_both_ends_of_error(function, *args):
    """Lists of results, with approximate instructions at the nearest value and at each limit."""
    size = args[0].size
    padded = [np.resize(x, size + -size % THREADS) for x in args]
    with je.backend("xla"):
        built = offline.build(
            lambda *xs: jax.tree.leaves(function(*xs)),
            *padded,
            compiler_options={"xla_gpu_autotune_level": 0},
        )
    with simulator.recording() as launches:
        found = [_run(built, padded)]
    for signs in filter(None, simulator.sign_combinations(launches)):
        with simulator.approximation_errors(signs):
            found.append(_run(built, padded))
    return [[y[:size] for y in results] for results in found]


def _run(built, args):
    values = {}
    for name, line in hlo_reference.parse(built.hlo)["ENTRY"].items():
        operands = [values[x] for x in line.operands]
        if name == "ROOT":
            return jax.tree.leaves(values[line.name])
        if line.opcode == "parameter":
            values[name] = args[int(line.arguments)]
        elif line.opcode == "fusion":
            values[name] = launch_fusion(built, line, operands)
        elif line.opcode == "get-tuple-element":
            values[name] = operands[0][int(line["index"])]
        elif line.opcode in ("copy", "bitcast"):
            values[name] = operands[0].view(line.array[0])
        elif line.opcode == "tuple":
            values[name] = operands
        else:
            raise NotImplementedError(f"the program holds a {line.opcode}")
    raise ValueError("the program has no root")


def _written_parameters(ptx):
    """The pointers that a kernel stores through, by position, in the order of its stores."""
    loads = re.findall(r"ld\.param\S*\s+(%rd\d+), \[\S+_param_(\d+)\]", ptx)
    bases = {register: int(position) for register, position in loads}
    for made, sources in re.findall(r"(?:cvta|add|mad)\S*\s+(%rd\d+), (.*);", ptx):
        for source in bases.keys() & sources.split(", "):
            bases[made] = bases[source]
    return list(dict.fromkeys(bases[x] for x in re.findall(r"st\.global\S*\s+\[(%rd\d+)", ptx)))


def launch_fusion(built, fusion, operands):
    """The results of one loop fusion of a build, from its line of HLO and flat operands."""
    body = hlo_reference.parse(built.hlo)[fusion.called("calls")[0]]
    root, symbol = body["ROOT"], re.sub(r"\W", "_", fusion.name)
    outputs = [body[x] for x in root.operands] if root.opcode == "tuple" else [root]
    results = [spec.Buffer(math.prod(x.array[1]), x.array[0]) for x in outputs]
    (module,) = (x for x in built.ptx if f".entry {symbol}(" in x)
    ptx = _KERNEL.sub(lambda kernel: kernel[0] if kernel[1] == symbol else "", module)
    # A kernel that overwrites an operand is still passed that result, and ignores it.
    written, count = _written_parameters(ptx), len(operands)
    overwritten = (i for i in written if i < count)
    places = [count + k if count + k in written else next(overwritten) for k in range(len(results))]
    while places and places[-1] >= count:  # the simulator allocates these, and checks them whole
        places.pop()
    operands = [*operands, *(np.zeros(x.size, x.dtype) for x in results[: len(places)])]
    buffers = [spec.Buffer(x.size, x.dtype) for x in operands]
    aliases = tuple((place, k) for k, place in enumerate(places))
    kernel = spec.Kernel(symbol, tuple(buffers), tuple(results), (), aliases)
    code = launch.Compiled(kernel, ptx, results[0].size // THREADS, THREADS)
    found = launch.run_compiled(code, operands)
    return found if root.opcode == "tuple" else found[0]

"""Runs a kernel description as CPU code without XLA: between guard pages, or under qemu."""

import ctypes
import dataclasses
import functools
import inspect
import mmap
import pathlib
import struct
import subprocess
import tempfile
import types

import jax
import numpy as np

import jax_elemwise as je
from jax_elemwise.core import lowering
from jax_elemwise.cpu import builder, compiler, isa, plan, runtime

HOST = isa.for_host()
# The schedule and vectors of AVX-512, which LLVM splits into instructions that this host has.
WIDE = dataclasses.replace(
    HOST, name="avx512", vector_bytes=isa.AVX512.vector_bytes, ieee_extrema=False
)
_LIBC = ctypes.CDLL(None)
_PAGE = mmap.PAGESIZE


def described(function, *args):
    """The kernels that `function` lowers to on the `cpu` backend."""
    with je.backend("cpu"), jax.enable_x64(), lowering.recording() as routes:
        jax.jit(lambda *xs: function(*xs)).lower(
            *args,
        )
    return [route.kernel for route in routes if route.kernel]


def guarded(size, dtype, at_end):
    """An array that touches an inaccessible page, with its last byte or with its first."""
    nbytes = size * dtype.itemsize
    usable = -(-nbytes // _PAGE) * _PAGE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * _PAGE, flags), np.uint8)
    for start in (0, _PAGE + usable):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert _LIBC.mprotect(address, ctypes.c_size_t(_PAGE), 0) == 0
    start = _PAGE + (usable - nbytes) * at_end
    return memory[start : start + nbytes].view(dtype)


def generated(*generators):
    """By name, the host's code for each function of integer `Value`s. They share static memory."""
    module, signatures = builder.Module(), {}
    for generator in generators:
        arity = len(inspect.signature(generator).parameters)
        function = module.function(generator.__name__, arity)
        function.leave(generator(*function.arguments).cast(builder.I64))
        signatures[function.name] = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)
    library = compiler.link(compiler.object_code(module, HOST), list(signatures))
    functions = {name: signature(library[name]) for name, signature in signatures.items()}
    return types.SimpleNamespace(library=library, **functions)  # the code goes with the library


def _runtime(instruction_set):
    module = builder.Module()
    runtime.define_locate(module)
    runtime.define_run(module, instruction_set)
    return module


@functools.cache
def _linked_runtime(instruction_set):
    code = compiler.object_code(_runtime(instruction_set), instruction_set)
    return compiler.link(code, ["locate", "run"])


def run_in(kernel, buffers, instruction_set=HOST, streams=False):
    """Computes in `buffers`, the operands and then the results, taking the tiles backwards."""
    chosen = plan.make(kernel, instruction_set, threads=1, streams=streams)
    libraries = [compiler.link(compiler.compiled(x), [compiler.ROUTINE]) for x in chosen.routines]
    routines = np.array([x[compiler.ROUTINE] for x in libraries], np.uint64)
    table = ctypes.create_string_buffer(chosen.table)
    header = plan.Header.from_buffer(table)
    state = runtime.Kernel(ctypes.addressof(table), routines.ctypes.data, 1)
    addresses = np.array([x.ctypes.data for x in buffers], np.uint64)
    origins = np.zeros(header.access_count, np.uint64)

    def call(name, *arguments):
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(arguments) + 1))
        signature(_linked_runtime(instruction_set)[name])(ctypes.addressof(state), *arguments)

    call("locate", addresses.ctypes.data, origins.ctypes.data)
    for first in range(0, header.tiles, 3)[::-1]:
        call("run", origins.ctypes.data, first, min(first + 3, header.tiles))


def run(kernel, operands, instruction_set=HOST, *, at_end=True, streams=False):
    buffers = [guarded(x.size, x.dtype, at_end) for x in (*kernel.operands, *kernel.results)]
    for buffer, x in zip(buffers, operands):
        buffer[:] = np.ravel(x)
    for i, j in kernel.aliases:
        buffers[len(operands) + j] = buffers[i]
    run_in(kernel, buffers, instruction_set, streams)
    return [x.copy() for x in buffers[len(operands) :]]


_DRIVER = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
int64_t locate(void *, void *, void *), run(void *, void *, int64_t, int64_t);
extern void *all[];
static int64_t word(void) { int64_t x; if (!fread(&x, 8, 1, stdin)) exit(0); return x; }
static void *bytes(int64_t n) { void *p = malloc(n + 1); fread(p, 1, n, stdin); return p; }
int main(void) {
  for (;;) {
    void *routines[256], *buffers[256], *origins[4096];
    int64_t sizes[256], tiles = word();
    void *kernel[] = {bytes(word()), routines};
    for (int64_t i = 0, n = word(); i < n; i++) routines[i] = all[word()];
    int64_t count = word();
    for (int64_t i = 0; i < count; i++) buffers[i] = bytes(sizes[i] = word());
    locate(kernel, buffers, origins);
    run(kernel, origins, 0, tiles);
    for (int64_t i = 0; i < count; i++) fwrite(buffers[i], 1, sizes[i], stdout);
  }
}
"""


def run_on_neon(cases):
    """The results of each pair of a kernel and its operands, from one emulated process."""

    def words(*numbers):
        return struct.pack(f"<{len(numbers)}q", *numbers)

    numbers, request = {}, b""
    for kernel, operands in cases:
        chosen = plan.make(kernel, isa.NEON, threads=1, streams=False)
        used = [numbers.setdefault(x, len(numbers)) for x in chosen.routines]
        buffers = [x.tobytes() for x in operands] + [bytes(x.nbytes) for x in kernel.results]
        request += words(plan.Header.from_buffer_copy(chosen.table).tiles, len(chosen.table))
        request += chosen.table + words(len(used), *used, len(buffers))
        request += b"".join(words(len(x)) + x for x in buffers)

    names = [f"routine{i}" for i in numbers.values()]
    listed = f"int {'(), '.join(names)}();\nvoid *all[] = {{{', '.join(names)}}};"
    texts = [str(x.generate()).replace("@routine(", f"@{n}(") for x, n in zip(numbers, names)]
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "main.c").write_text(_DRIVER + listed)
        for i, text in enumerate([_runtime(isa.NEON), *texts]):
            (folder / f"{i}.o").write_bytes(compiler.object_code(text, isa.NEON))
        link = ["aarch64-linux-gnu-gcc", "-w", "-static", *folder.iterdir(), "-lm", "-o", "main"]
        subprocess.run(link, cwd=folder, check=True)
        reply = subprocess.check_output(["qemu-aarch64", "main"], cwd=folder, input=request)

    results, start = [], 0
    for kernel, _ in cases:
        start += sum(x.nbytes for x in kernel.operands)
        results.append([])
        for x in kernel.results:
            results[-1].append(np.frombuffer(reply, x.dtype, x.size, start))
            start += x.nbytes
    return results

"""Compiles LLVM IR to object code, and links that into this process, with llvmlite."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from jax_elemwise.cpu import isa as instruction_sets
from jax_elemwise.cpu.builder import Module
from jax_elemwise.cpu.isa import InstructionSet

ROUTINE = "routine"

_lock = threading.RLock()
_numbers = itertools.count()


class Routine(Protocol):
    """A hashable description of one function, which its module calls `ROUTINE`."""

    @property
    def isa(self) -> InstructionSet: ...

    def generate(self) -> Module: ...

    def __hash__(self) -> int: ...


@functools.lru_cache(maxsize=1024)
def compiled(routine: Routine) -> bytes:
    return object_code(routine.generate(), routine.isa)


def object_code(module: Module, isa: InstructionSet, triple: str = "") -> bytes:
    """The generator leaves nothing for LLVM's optimiser to do, so only its back end runs."""
    text = str(module)
    with _lock, _llvm().create_context() as context:
        machine = _machine(isa, triple)
        with _llvm().parse_assembly(text, context) as parsed:
            parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
            parsed.verify()  # the back end would abort the process
            with _in_source_order():
                return bytes(machine.emit_object(parsed))


@contextlib.contextmanager
def _in_source_order() -> Iterator[None]:
    """To save registers, LLVM's scheduler would finish one vector's chain before the next begins.

    A long polynomial then waits on its own latency. The option is global, and Numba shares it.
    """
    _llvm().set_option("jax_elemwise", "-enable-misched=false")
    try:
        yield
    finally:
        _llvm().set_option("jax_elemwise", "-enable-misched=true")


def link(code: bytes, symbols: Sequence[str]) -> Any:
    """Maps each symbol to its address. The code is unloaded when the result is collected."""
    with _lock:
        library = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            library.export_symbol(symbol)
        return library.link(linker(), f"elemwise_{next(_numbers)}")


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def _machine(isa: InstructionSet, triple: str) -> Any:
    native = isa.architecture == instruction_sets.architecture()
    usual = _llvm().get_process_triple() if native else f"{isa.architecture}-unknown-linux-gnu"
    target = _llvm().Target.from_triple(triple or usual)
    features = ",".join(f"+{name}" for name in sorted(isa.features))
    return target.create_target_machine(isa.model, features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def linker() -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=True)

"""Calls a kernel from XLA.

Every call has the same target, and carries its plan and object code as attributes. So an
executable from the persistent cache needs nothing but the handler, and code is unloaded with the
last executable that uses it.
"""

import ctypes
import dataclasses
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.mlir import ir

from jax_elemwise.cpu import compiler, ffi, handler, runtime
from jax_elemwise.cpu import isa as instruction_sets
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.cpu.plan import Plan
from jax_elemwise.ir import spec, tags

TARGET = "jax_elemwise_cpu"

_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_lock = threading.RLock()
_type_id = ctypes.c_int64(0)
# How many kernels have run in this process, which tells a kernel from a fallback.
executions = ctypes.c_int64(0)


def attributes(plan: Plan, isa: InstructionSet) -> dict[str, bytes]:
    """Compiles the plan's routines, and registers the handler that will load them.

    It links them too: a failure inside XLA's compile would come too late to fall back.
    """
    register()
    code = {f"routine{i}": compiler.compiled(x) for i, x in enumerate(plan.routines)}
    if isa in instruction_sets.available():
        with _lock:
            for routine in code.values():
                _library(routine)
    return {
        "isa": isa.name.encode(),
        "library": tags.version().encode(),
        "table": plan.table,
        **code,
    }


def call(kernel: spec.Kernel, given: dict[str, bytes], operands: Sequence[Array]) -> list[Array]:
    """The kernel's flat results from its flat operands, and its `attributes`."""
    results = [jax.ShapeDtypeStruct((x.size,), x.dtype) for x in kernel.results]
    bound = jax.ffi.ffi_call(TARGET, results, input_output_aliases=dict(kernel.aliases))
    return list(bound(*operands, **given))


def backend_config(given: dict[str, bytes]) -> bytes:
    """The `attributes` as HLO holds them: the text of an MLIR dictionary."""
    with ir.Context():
        return str(ir.DictAttr.get({k: ir.StringAttr.get(v) for k, v in given.items()})).encode()


def register() -> None:
    with _lock:
        _registered()


@functools.cache
def _registered() -> None:
    load = _Handler(_load)
    isa = instruction_sets.for_host()
    assert not isinstance(isa, str)
    module = handler.generate(
        isa, ctypes.addressof(_type_id), _address(load), ctypes.addressof(executions)
    )
    library = compiler.link(compiler.object_code(module, isa), handler.EXPORTS)
    info = ffi.TypeInfo(ctypes.sizeof(ffi.TypeInfo), None, library["retire"])
    state: Any = {"type_id": ctypes.addressof(_type_id), "type_info": ctypes.addressof(info)}
    jax.ffi.register_ffi_type(TARGET, _capsules(state), platform="cpu")
    stages = {stage: library[stage] for stage in ("instantiate", "execute")}
    jax.ffi.register_ffi_target(TARGET, _capsules(stages), platform="cpu")
    # XLA's threads may still run a kernel while Python exits, so these are never freed.
    in_use = load, library, info, _type_id, executions, _loaded, compiler.linker()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(in_use))


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def _capsules(addresses: dict[str, int]) -> Any:
    return {name: jax.ffi.pycapsule(_Handler(address)) for name, address in addresses.items()}


@dataclasses.dataclass
class _Loaded:
    """A call's state, and what that points to. XLA clears `state.used` when it is done with it."""

    state: runtime.Kernel
    referents: tuple[Any, ...]


_loaded: list[_Loaded] = []
_libraries: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()


def resident() -> tuple[int, int]:
    """How many calls of compiled programs, and how many routines, this process holds in memory."""
    return len(_loaded), len(_libraries)


def _load(address: int) -> int | None:
    """Runs once for each call in an executable, when XLA has compiled or read that."""
    frame = ffi.CallFrame.from_address(address)
    try:
        spans = [
            (frame.attrs.names[i][0], frame.attrs.attrs[i][0]) for i in range(frame.attrs.size)
        ]
        loaded = _linked({_bytes(name).decode(): _bytes(value) for name, value in spans})
    except Exception as error:  # it cannot pass through XLA
        message = f"jax_elemwise could not load a CPU kernel: {error}".encode()
        return _ask(frame, ffi.Error_Create_Args, message, ffi.INTERNAL_ERROR)
    state = ctypes.addressof(_type_id), ctypes.addressof(loaded.state)
    return _ask(frame, ffi.State_Set_Args, frame.ctx, ffi.INSTANTIATE_STAGE, *state)


def _bytes(span: ffi.ByteSpan) -> bytes:
    return ctypes.string_at(span.ptr, span.len)


def _ask(frame: ffi.CallFrame, record: Any, *fields: Any) -> int | None:
    function = ctypes.c_void_p.from_address(frame.api + ffi.function_for(record).offset)
    arguments = record(ctypes.sizeof(record), None, *fields)
    error: int | None = _Handler(function.value or 0)(ctypes.addressof(arguments))
    return error


def _linked(given: dict[str, bytes]) -> _Loaded:
    if given["library"] != tags.version().encode():
        raise ValueError("another version of the library compiled it; compile the program again")
    if instruction_sets.BY_NAME[name := given["isa"].decode()] not in instruction_sets.available():
        raise ValueError(f"it needs {name}, which this processor lacks; compile the program again")
    count = sum(key.startswith("routine") for key in given)
    with _lock:
        libraries = [_library(given[f"routine{i}"]) for i in range(count)]
        routines = (ctypes.c_void_p * count)(*(x[compiler.ROUTINE] for x in libraries))
        table = ctypes.create_string_buffer(given["table"])
        state = runtime.Kernel(ctypes.addressof(table), ctypes.addressof(routines), 1)
        _loaded[:] = [x for x in _loaded if x.state.used]
        _loaded.append(_Loaded(state, (libraries, routines, table)))
        return _loaded[-1]


def _library(code: bytes) -> Any:
    if (library := _libraries.get(code)) is None:
        library = _libraries[code] = compiler.link(code, [compiler.ROUTINE])
    return library

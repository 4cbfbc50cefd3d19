"""The cases in oneDNN, through its C API. It writes into buffers that are made beforehand."""

import contextlib
import ctypes
import functools
import pathlib
import sys
import weakref
from typing import Any

import numpy as np

from benchmarks.peers.call import Call, Ready

# These numbers are those of dnnl_types.h and dnnl_common_types.h.
_UNIMPLEMENTED, _CPU, _IN_ORDER, _INFERENCE, _MOST_AXES = 3, 1, 1, 96, 12
_SOURCES, _DESTINATION = (1, 2), 17
# Integers are left out, because oneDNN saturates where the cases wrap.
_DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3}
# Each unary op's algorithm, alpha and beta.
_UNARY = {
    "relu": (0x20, 0, 0),
    "leaky_relu": (0x20, 0.01, 0),
    "tanh": (0x21, 0, 0),
    "elu": (0x22, 1, 0),
    "abs": (0x24, 0, 0),
    "sqrt": (0x25, 0, 0),
    "negative": (0x26, -1, 0),
    "softplus": (0x27, 1, 0),
    "hard_sigmoid": (0x28, 1 / 6, 0.5),
    "sigmoid": (0x29, 0, 0),
    "exp": (0x2A, 0, 0),
    "gelu_tanh": (0x2B, 0, 0),
    "silu": (0x2C, 1, 0),
    "log": (0x2D, 0, 0),
    "hard_tanh": (0x2E, -1, 1),
    "reciprocal": (0x30, 1, -1),
    "rsqrt": (0x30, 1, -0.5),
    "gelu": (0x31, 0, 0),
    "round": (0x32, 0, 0),
    "mish": (0x33, 0, 0),
    "hard_swish": (0x34, 1 / 6, 0.5),
}
_BINARY = {
    name: 0x1FFF0 + i
    for i, name in enumerate(("add", "multiply", "maximum", "minimum", "divide", "subtract"))
}


class _Argument(ctypes.Structure):
    _fields_ = (("index", ctypes.c_int), ("memory", ctypes.c_void_p))


@functools.cache
def _library() -> Any:
    folder = pathlib.Path(sys.prefix, "onednn", "lib")
    for name in ("libdnnl.so", "libdnnl.dylib"):
        if (folder / name).exists():
            return ctypes.CDLL(str(folder / name))
    raise FileNotFoundError(f"there is no libdnnl in {folder}")


def describe() -> str:
    _library().dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    return ".".join(map(str, _library().dnnl_version().contents))


class _Primitives:
    """A sequence of primitives, and every handle and buffer that they use."""

    def __init__(self) -> None:
        self._handles = contextlib.ExitStack()
        weakref.finalize(self, self._handles.close)
        self._engine = self._new("engine", "engine_create", _CPU, ctypes.c_size_t(0))
        self._stream = self._new("stream", "stream_create", self._engine, _IN_ORDER)
        self._steps: list[tuple[Any, Any]] = []
        self._buffers: list[np.ndarray] = []

    def _new(self, kind: str, function: str, *arguments: Any) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        status = getattr(_library(), f"dnnl_{function}")(ctypes.byref(handle), *arguments)
        if status:
            kind_of_error = NotImplementedError if status == _UNIMPLEMENTED else RuntimeError
            raise kind_of_error(f"dnnl_{function} returned {status}")
        self._handles.callback(getattr(_library(), f"dnnl_{kind}_destroy"), handle)
        return handle

    def append(self, op: str, operands: list[np.ndarray]) -> np.ndarray:
        result = _aligned(operands[0])
        tensors = [x.reshape((1,) * (result.ndim - x.ndim) + x.shape) for x in (*operands, result)]
        layouts = [
            self._new(
                "memory_desc",
                "memory_desc_create_with_strides",
                x.ndim,
                (ctypes.c_int64 * _MOST_AXES)(*x.shape),
                _DTYPES[x.dtype.name],
                None,
            )
            for x in tensors
        ]
        if op in _BINARY:
            kind, details = "binary", (_BINARY[op], *layouts)
        else:
            algorithm, *parameters = _UNARY[op]
            kind = "eltwise_forward"
            details = (_INFERENCE, algorithm, *layouts, *map(ctypes.c_float, parameters))
        plan = self._new(
            "primitive_desc", f"{kind}_primitive_desc_create", self._engine, *details, None
        )
        memories = [
            self._new("memory", "memory_create", layout, self._engine, x.ctypes)
            for layout, x in zip(layouts, tensors, strict=True)
        ]
        indices = (*_SOURCES[: len(operands)], _DESTINATION)
        table = (_Argument * len(tensors))(*map(_Argument, indices, memories))
        self._steps.append((self._new("primitive", "primitive_create", plan), table))
        self._buffers += tensors
        return result

    def run(self) -> None:
        library = _library()
        for primitive, table in self._steps:
            if status := library.dnnl_primitive_execute(primitive, self._stream, len(table), table):
                raise RuntimeError(f"dnnl_primitive_execute returned {status}")
        library.dnnl_stream_wait(self._stream)


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts a cache line, as the other libraries' arrays do."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def prepare(column: str, call: Call, arrays: list[np.ndarray]) -> Ready | None:
    known = call.variant in {1: _UNARY, 2: _BINARY}.get(len(arrays), ())
    if not known or call.group == "gradient" or any(x.dtype.name not in _DTYPES for x in arrays):
        return None
    if arrays[0].shape != np.broadcast_shapes(*(x.shape for x in arrays)):
        return None
    if call.name == "round" and arrays[0].dtype != np.float32:  # an error, not "unimplemented"
        return None
    primitives, values = _Primitives(), list(map(_aligned, arrays))
    try:
        for stage in call.stages:
            values = [primitives.append(stage.variant, values)]
    except NotImplementedError:  # 16-bit types need AVX-512 or a recent AVX2.
        return None

    def results() -> list[np.ndarray]:
        primitives.run()
        return values

    return Ready(primitives.run, results)

"""The parts of XLA's C interface for custom calls, `xla/ffi/api/c_api.h`, that the handler uses.

A class is named as its struct is, without `XLA_FFI_`. Newer versions only append fields.
"""

import ctypes
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

VERSION = (0, 3)
METADATA_EXTENSION = 1
INSTANTIATE_STAGE = 0
RESOURCE_EXHAUSTED = 8
INTERNAL_ERROR = 13


def _fields(**fields: Any) -> list[tuple[str, Any]]:
    return [("struct_size", c_size_t), ("extension_start", c_void_p), *fields.items()]


class ByteSpan(ctypes.Structure):
    _fields_ = (("ptr", c_void_p), ("len", c_size_t))


class Api_Version(ctypes.Structure):
    _fields_ = _fields(major_version=c_int32, minor_version=c_int32)


class Metadata(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("api_version", Api_Version),
        ("traits", c_int32),
        ("state_type_id", c_int64),
    )


class Extension(ctypes.Structure):
    """`Metadata_Extension`, with the fields of its base, which other kinds share."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int32),
        ("next", c_void_p),
        ("metadata", c_void_p),
    )


class Buffer(ctypes.Structure):
    _fields_ = _fields(dtype=c_int32, data=c_void_p)


class Args(ctypes.Structure):
    _fields_ = _fields(size=c_int64, types=c_void_p, args=c_void_p)


class Rets(ctypes.Structure):
    _fields_ = _fields(size=c_int64, types=c_void_p, rets=c_void_p)


class Attrs(ctypes.Structure):
    """Ours are all strings."""

    _SPANS = ctypes.POINTER(ctypes.POINTER(ByteSpan))
    _fields_ = _fields(size=c_int64, types=c_void_p, names=_SPANS, attrs=_SPANS)


class CallFrame(ctypes.Structure):
    _fields_ = _fields(
        api=c_void_p,
        ctx=c_void_p,
        stage=c_int32,
        args=Args,
        rets=Rets,
        attrs=Attrs,
        future=c_void_p,
    )


class TypeInfo(ctypes.Structure):
    _fields_ = _fields(deleter=c_void_p)


class Error_Create_Args(ctypes.Structure):
    _fields_ = _fields(message=ctypes.c_char_p, errc=c_int32)


class Error_Destroy_Args(ctypes.Structure):
    _fields_ = _fields(error=c_void_p)


class State_Set_Args(ctypes.Structure):
    _fields_ = _fields(ctx=c_void_p, stage=c_int32, type_id=c_void_p, state=c_void_p)


class State_Get_Args(ctypes.Structure):
    _fields_ = State_Set_Args._fields_


class ThreadPool_Schedule_Args(ctypes.Structure):
    _fields_ = _fields(ctx=c_void_p, task=c_void_p, data=c_void_p)


class ThreadPool_NumThreads_Args(ctypes.Structure):
    _fields_ = _fields(ctx=c_void_p, num_threads=c_void_p)


class Future_Create_Args(ctypes.Structure):
    _fields_ = _fields(future=c_void_p)


class Future_SetAvailable_Args(ctypes.Structure):
    _fields_ = _fields(future=c_void_p)


class Future_SetError_Args(ctypes.Structure):
    _fields_ = _fields(future=c_void_p, error=c_void_p)


class Api(ctypes.Structure):
    """Each function takes the address of its `_Args`, and returns an error or null."""

    _FUNCTIONS = """Error_Create Error_GetDetails Error_Destroy Handler_Register Stream_Get
    Type_Register InvokeContext_Get State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free
    ThreadPool_Schedule ThreadPool_NumThreads Future_Create Future_SetAvailable Future_SetError"""
    _fields_ = _fields(
        api_version=Api_Version,
        internal_api=c_void_p,
        **{f"XLA_FFI_{name}": c_void_p for name in _FUNCTIONS.split()},
    )


def function_for(arguments: type[ctypes.Structure]) -> Any:
    """The field of `Api` that holds the function with these arguments."""
    return getattr(Api, f"XLA_FFI_{arguments.__name__.removesuffix('_Args')}")

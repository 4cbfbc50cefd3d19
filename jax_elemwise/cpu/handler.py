"""Generates the FFI handler, which shares a kernel's tiles among XLA's threads.

The calling thread works too. Each thread starts on a part of its own, which its cache may hold from
the last call, and then helps with the others, so a thread that wakes late delays nothing. The
caller never blocks: if others are still at work, it returns a future.
"""

import ctypes
from typing import Any

from jax_elemwise.cpu import ffi, runtime, standby
from jax_elemwise.cpu.builder import CACHE_LINE, I64, Function, Module, Operand, Value
from jax_elemwise.cpu.isa import InstructionSet
from jax_elemwise.cpu.plan import Header
from jax_elemwise.cpu.runtime import Kernel

EXPORTS = ("instantiate", "execute", "retire")

# A claim is half of what is left of a part, so that the threads end together.
_MOST_TILES_A_CLAIM = 128
# How often the caller looks whether the last tiles are done, before it settles for a future.
_POLLS = 2000
_MADV_HUGEPAGE = 14
_LARGEST_SMALL_PAGE = 1 << 16
_OUT_OF_MEMORY = "Out of memory: jax_elemwise could not allocate the rows of a CPU kernel"


class _Job(ctypes.Structure):
    """One call, followed by a `_Part` for each thread and the origins of its accesses.

    `unfinished` counts the tiles, and 1 until the caller has made its future. A task may start
    after the call has ended and its kernel is gone, so `owners` keeps the job alive.
    """

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "unfinished",
            "owners",
            "threads",
            "kernel",
            "api",
            "future",
            "stands_by",
            "failed",
        )
    )


class _Part(ctypes.Structure):
    """A thread's share of a job's tiles. `cursor` is the number of the next unclaimed one."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("cursor", "end", "job", "number"))


def generate(isa: InstructionSet, type_id: int, load: int, executions: int) -> Module:
    """`type_id` is the address of the id of our state's type, and `load` that of a handler.

    `instantiate` leaves its work to `load`, which sets a `runtime.Kernel` as the call's state.
    `retire` is that state's deleter. `execute` adds one to the counter at `executions`.
    """
    module = Module()
    function = module.function("instantiate", 1)
    _answer_metadata(function, type_id)
    function.leave(function.call(function.constant(load), *function.arguments))

    function = module.function("retire", 1)
    (function.arguments[0] + Kernel.used.offset).atomic("xchg", 0)

    _define_execute(module, isa, type_id, executions)
    return module


def _answer_metadata(function: Function, type_id: int) -> None:
    """XLA calls a handler once with an extension, to ask for its version."""
    extension = function.arguments[0][ffi.CallFrame.extension_start]
    with function.when(extension.ne(0)):
        with function.when(extension[ffi.Extension.type].eq(ffi.METADATA_EXTENSION)):
            metadata = extension[ffi.Extension.metadata]
            version = metadata + ffi.Metadata.api_version.offset
            version[ffi.Api_Version.major_version] = ffi.VERSION[0]
            version[ffi.Api_Version.minor_version] = ffi.VERSION[1]
            metadata[ffi.Metadata.traits] = 0
            metadata[ffi.Metadata.state_type_id] = function.constant(type_id).load()
            function.leave()


def _ask(api: Value, record: Any, **fields: Operand) -> tuple[Value, Value]:
    """Calls the function of XLA's that takes a `record`. Gives its error, and the record."""
    arguments = api.function.allocate(ctypes.sizeof(record))
    for name, value in {
        "struct_size": ctypes.sizeof(record),
        "extension_start": 0,
        **fields,
    }.items():
        arguments[getattr(record, name)] = value
    return api.function.call(api[ffi.function_for(record)], arguments), arguments


def _attempt(api: Value, record: Any, **fields: Operand) -> Value:
    """As `_ask`, for what the call can do without. Gives whether it failed."""
    error, _ = _ask(api, record, **fields)
    with api.function.when(error.ne(0)):
        _ask(api, ffi.Error_Destroy_Args, error=error)
    return error.ne(0)


def _part(job: Value, number: Operand) -> Value:
    """Each one's cursor has a cache line to itself."""
    return job + ctypes.sizeof(_Job) + (job.like(number) + 1) * CACHE_LINE


def _origins(job: Value) -> Value:
    return _part(job, job[_Job.threads])


def _out_of_memory(api: Value) -> Value:
    message = api.function.string("out_of_memory", _OUT_OF_MEMORY)
    return _ask(api, ffi.Error_Create_Args, message=message, errc=ffi.RESOURCE_EXHAUSTED)[0]


def _finish(api: Value, failed: Value) -> None:
    with api.function.when(failed.ne(0)):
        api.function.leave(_out_of_memory(api))
    api.function.leave()


def _count_off(job: Value, count: Operand) -> None:
    with job.function.when((job + _Job.unfinished.offset).atomic("sub", count).eq(count)):
        api, future = job[_Job.api], job[_Job.future]
        failed, done = job.function.branches(job[_Job.failed].ne(0))
        with failed:
            _attempt(api, ffi.Future_SetError_Args, future=future, error=_out_of_memory(api))
        with done:
            _attempt(api, ffi.Future_SetAvailable_Args, future=future)


def _release(job: Value) -> None:
    with job.function.when((job + _Job.owners.offset).atomic("sub", 1).eq(1)):
        job.function.call("free", job)


def _define_work(module: Module, run: Function) -> Function:
    function = module.function("work", 1)
    job, own = (function.arguments[0][field] for field in (_Part.job, _Part.number))
    threads, kernel, origins = job[_Job.threads], job[_Job.kernel], _origins(job)
    with function.loop(own, own + threads) as turn:
        part = _part(job, turn % threads)
        cursor, limit = part + _Part.cursor.offset, part[_Part.end]
        done = function.variable(0)
        with function.repeat() as stop_if:
            left = limit - cursor.atomic("add", 0)
            stop_if(left <= 0)
            count = (left / 2).at_least(1).at_most(_MOST_TILES_A_CLAIM)
            first = cursor.atomic("add", count)
            stop_if(first >= limit)
            end = (first + count).at_most(limit)
            with function.when(function.call(run, kernel, origins, first, end).ne(0)):
                (job + _Job.failed.offset).atomic("xchg", 1)
            done.store(done.load() + end - first)
        with function.when(done.load() > 0):
            _count_off(job, done.load())
    return function


def _define_task(module: Module, work: Function) -> Function:
    """What one of XLA's threads runs: a part, and any that it is handed while it stands by."""
    function = module.function("task", 1)
    current = function.variable(*function.arguments)
    with function.repeat() as stop_if:
        part = current.load()
        job, number = part[_Part.job], part[_Part.number]
        kernel, stands_by = job[_Job.kernel], job[_Job.stands_by]
        began = standby.now(function)
        function.call(work, part)
        _release(job)
        stop_if(stands_by.eq(0))
        current.store(standby.wait(number, kernel, began))
        stop_if(current.load().eq(0))
    return function


def _define_execute(module: Module, isa: InstructionSet, type_id: int, executions: int) -> None:
    run, locate = runtime.define_run(module, isa), runtime.define_locate(module)
    work = _define_work(module, run)
    task = _define_task(module, work)

    function = module.function("execute", 1)
    _answer_metadata(function, type_id)
    (frame,) = function.arguments
    api, context = frame[ffi.CallFrame.api], frame[ffi.CallFrame.ctx]
    error, state = _ask(
        api, ffi.State_Get_Args, ctx=context, stage=ffi.INSTANTIATE_STAGE, type_id=type_id, state=0
    )
    with function.when(error.ne(0)):
        function.leave(error)
    kernel = state[ffi.State_Get_Args.state]
    table = kernel[Kernel.table]

    function.constant(executions).atomic("add", 1)
    threads = function.variable(1)
    with function.when(table[Header.threads] > 1):
        _attempt(api, ffi.ThreadPool_NumThreads_Args, ctx=context, num_threads=threads)
    threads = threads.load().at_most(table[Header.threads]).at_least(1)
    buffers = _buffers(frame, table)
    allocated = function.variable(0)
    with function.when(threads > 1):
        nbytes = _part(function.constant(0), threads) + table[Header.access_count] * 8
        allocated.store(function.call("malloc", nbytes, result=I64))
    job = allocated.load()
    with function.when(job.eq(0)):  # it has nothing to share, or no memory for a job
        origins = function.allocate(table[Header.access_count] * 8)
        function.call(locate, kernel, buffers, origins)
        with function.when(table[Header.tiles] > 0):
            _finish(api, function.call(run, kernel, origins, 0, table[Header.tiles]))
        function.leave()

    tiles = table[Header.tiles]
    job[_Job.unfinished], job[_Job.owners], job[_Job.threads] = tiles + 1, threads, threads
    job[_Job.kernel], job[_Job.api], job[_Job.stands_by] = kernel, api, standby.count_run(kernel)
    job[_Job.failed] = 0
    with function.loop(0, threads) as number:
        part = _part(job, number)
        part[_Part.cursor], part[_Part.end] = (tiles * n / threads for n in (number, number + 1))
        part[_Part.job], part[_Part.number] = job, number
    function.call(locate, kernel, buffers, _origins(job))

    with function.loop(1, threads) as number:
        start, part = function.address_of(task), _part(job, number)
        with (
            function.when(~standby.hand_over(number, part)),
            function.when(
                _attempt(api, ffi.ThreadPool_Schedule_Args, ctx=context, task=start, data=part)
            ),
        ):
            _release(job)
    function.call(work, _part(job, 0))
    with (
        function.loop(0, _POLLS),
        function.when((job + _Job.unfinished.offset).atomic("add", 0).eq(1)),
    ):
        failed = job[_Job.failed]
        _release(job)
        _finish(api, failed)
    _, made = _ask(api, ffi.Future_Create_Args, future=0)
    job[_Job.future] = frame[ffi.CallFrame.future] = made[ffi.Future_Create_Args.future]
    _count_off(job, 1)
    _release(job)


def _buffers(frame: Value, table: Value) -> Value:
    """Lists the addresses of the operands and results, and asks for huge pages under large ones."""
    function = frame.function
    operands, results = frame + ffi.CallFrame.args.offset, frame + ffi.CallFrame.rets.offset
    count = operands[ffi.Args.size]
    buffers = function.allocate((count + results[ffi.Rets.size]) * 8)
    with function.loop(0, count) as i:
        buffers.store(operands[ffi.Args.args].load(index=i)[ffi.Buffer.data], i)
    with function.loop(0, results[ffi.Rets.size]) as i:
        data = results[ffi.Rets.rets].load(index=i)[ffi.Buffer.data]
        buffers.store(data, count + i)
        nbytes = (table + table[Header.huge]).load(index=i)
        with function.when(nbytes > 0):
            start, end = (
                x & -_LARGEST_SMALL_PAGE for x in (data + _LARGEST_SMALL_PAGE, data + nbytes)
            )
            function.call("madvise", start, end - start, _MADV_HUGEPAGE)
    return buffers

"""Compiles a lowered Mosaic GPU kernel to PTX in a worker process."""

import atexit
import contextlib
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import threading
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_elemwise.offline import cache, toolchain
from jax_elemwise.pallas.target import CALL_TARGET

# Mosaic never frees a compiled kernel, so a worker is replaced after this many.
_KERNELS_PER_WORKER = 500


class CompileError(RuntimeError):
    """The GPU compiler rejected a kernel, or died on it."""


def mosaic_ptx(backend_config: str, target: str) -> str:
    """The PTX of a Mosaic custom call, given its configuration as MLIR text."""
    request = json.dumps(
        {
            "call_target": CALL_TARGET,
            "config": _portable_config(backend_config),
            "description": toolchain.description(target),
        }
    )
    return cache.remembered(("ptx", request), lambda: _compile(request, target))


def _portable_config(backend_config: str) -> dict[str, Any]:
    """The configuration without source locations and serial numbers, which vary between callers."""
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        attributes: Any = ir.Attribute.parse(backend_config)
        config = {
            a.name: a.attr.value for a in attributes if a.name not in ("module", "kernel_hash")
        }
        stored = attributes["module"].value_bytes
        try:
            module = ir.Module.parse(stored)
        except ir.MLIRError:
            # An exported kernel is in an older syntax, which only Mosaic's own compiler reads.
            return dict(config, bytecode=stored.hex())
        if "mosaic_gpu.dump_basename" in module.operation.attributes:
            del module.operation.attributes["mosaic_gpu.dump_basename"]
        return dict(config, module=module.operation.get_asm(enable_debug_info=False))


class Worker:
    """A process that compiles one request after another, and ends when its parent does."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.served = 0
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(pathlib.Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=_environment(),
            text=True,
        )

    def usable(self) -> bool:
        fresh = self.owner == os.getpid() and self.served < _KERNELS_PER_WORKER
        return fresh and self.process.poll() is None

    def compile(self, request: str) -> str:
        assert self.process.stdin and self.process.stdout
        self.served += 1
        self.log.seek(0)
        self.log.truncate()
        try:
            print(request, file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
        except BrokenPipeError:
            line = ""
        except BaseException:
            self.stop()  # Otherwise the unread reply would answer the next request.
            raise
        if line.endswith("\n"):
            reply = json.loads(line)
        else:
            reply = {"error": f"the compiler's process ended with status {self.process.wait()}"}
        if "ptx" in reply:
            return str(reply["ptx"])
        self.log.seek(0)
        log = self.log.read().decode(errors="replace")[-4000:]
        raise CompileError(f"Could not compile the kernel: {reply['error']}\n{log}".rstrip())

    def stop(self) -> None:
        if self.owner != os.getpid():  # A forked child must leave its parent's worker alone.
            return
        self.process.kill()
        self.process.wait()
        assert self.process.stdin and self.process.stdout
        self.log.close()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()


def _environment() -> dict[str, str]:
    """The parent's environment, less the settings that would redirect or skip the dump."""
    dropped = ("JAX_", "MOSAIC_GPU_DUMP")
    flags = os.environ.get("XLA_FLAGS", "").split()
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
        "JAX_PLATFORMS": "cpu",
        "MOSAIC_GPU_DUMP_PTX": "1",
        # The `ptxas` that the cache's key names, and that later assembles the SASS.
        "PATH": os.pathsep.join((os.path.dirname(toolchain.program("ptxas")), *os.get_exec_path())),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "XLA_FLAGS": " ".join(f for f in flags if f.startswith("--xla_gpu_cuda_data_dir")),
    }


_lock = threading.Lock()
# Each target has its own, because Mosaic serves only one GPU generation in a process.
_workers: dict[str, Worker] = {}


def _compile(request: str, target: str) -> str:
    with _lock:
        if target in _workers and not _workers[target].usable():
            _workers.pop(target).stop()
        if target not in _workers:
            _workers[target] = Worker()
        return _workers[target].compile(request)


@atexit.register
def _stop_workers() -> None:
    for worker in _workers.values():
        worker.stop()

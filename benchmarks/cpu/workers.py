"""The peers' processes. Each is stopped between its turns, because idle threads spin."""

import contextlib
import multiprocessing
import os
import pathlib
import signal
import subprocess
import tempfile
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[2]
ENVIRONMENT = ROOT / ".venv-peers"
# The module of `benchmarks.peers` that serves each column.
MODULES = {
    "torch": "pytorch",
    "compile": "pytorch",
    "onednn": "onednn",
    "xnnpack": "xnnpack",
    "numpy": "numpy_scipy",
}
# XNNPACK has no such setting.
_AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    # torch.compile would reuse loops that it made for wider vectors, and give wrong results.
    "TORCHINDUCTOR_CACHE_DIR": str(ROOT / "build/inductor-avx2"),
}


class PeerError(Exception):
    """A peer is not installed, raised an error, or died."""


class Worker:
    """A `benchmarks.peers` server. One that dies is started again by the next request."""

    def __init__(self, module: str, environment: pathlib.Path, malloc: str) -> None:
        self._module, self._malloc = module, malloc
        self._python = environment.absolute() / "bin" / "python"
        self._process: subprocess.Popen[bytes] | None = None
        self._resources = contextlib.ExitStack()

    def _start(self) -> subprocess.Popen[bytes]:
        if not self._python.exists():
            raise PeerError(f"there is no environment in {self._python.parents[1]}")
        self._connection, theirs = multiprocessing.Pipe()
        self._resources.enter_context(self._connection)
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        variables = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
        # Two OpenMP threads that wake on one core spin for each other, milliseconds at a time.
        variables.setdefault("OMP_PROC_BIND", "true")
        if self._module == "onednn":
            # It needs its own C++ runtime, where NumPy would load the system's older one first.
            variables["LD_LIBRARY_PATH"] = str(self._python.parents[1] / "onednn/lib")
        if os.environ.get("JAX_ELEMWISE_CPU") == "avx2":
            variables |= _AVX2_ONLY
        arguments = self._module, self._malloc, str(theirs.fileno())
        with theirs:
            # The system ends a stopped process group of its own when its parent dies.
            return subprocess.Popen(
                [self._python, "-m", "benchmarks.peers", *arguments],
                cwd=ROOT,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def ask(self, method: str, *arguments: Any) -> Any:
        process = self._process = self._process or self._start()
        try:
            os.killpg(process.pid, signal.SIGCONT)
            self._connection.send((method, arguments))
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip()[-300:]
            self.close()
            raise PeerError(f"its process died: {last_words}") from None
        os.killpg(process.pid, signal.SIGSTOP)
        if not succeeded:
            raise PeerError(value)
        return value

    def close(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._process = None
        self._resources.close()

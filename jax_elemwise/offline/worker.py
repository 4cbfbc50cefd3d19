"""A script that turns Mosaic GPU modules into PTX: one JSON request a line, one reply a line.

Mosaic reveals PTX only by printing it during a compile, and some failures abort. Both are kept out
of the user's process by running here. The script ends when its standard input closes.
"""

import ctypes
import functools
import json
import os
import signal
import sys
import tempfile
from typing import IO, Any

import jax
import jax.experimental.mosaic.gpu  # Tells the compiler where libdevice is.
from jax.experimental import topologies


@functools.cache
def _sharding(description: str) -> jax.sharding.Sharding:
    jax.devices()  # Plugins are discovered along with the first backend.
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def _compile(request: dict[str, Any], serial: int, printed: IO[bytes]) -> str:
    # Mosaic skips a kernel whose hash it has seen, so each request gets a hash of its own.
    config = dict(request["config"], kernel_hash=f"{serial:032}")
    if "module" not in config:
        config["module"] = bytes.fromhex(config.pop("bytecode"))
    call = jax.ffi.ffi_call(request["call_target"], jax.ShapeDtypeStruct((1,), "int8"))
    printed.seek(0)
    printed.truncate()
    sharding = _sharding(request["description"])
    jax.jit(lambda: call(**config), out_shardings=sharding).lower().compile()
    ctypes.CDLL(None).fflush(None)
    printed.seek(0)
    ptx = printed.read().decode()
    if ".entry" not in ptx:
        raise RuntimeError(f"Mosaic compiled the kernel but printed no PTX: {ptx!r}")
    return ptx


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    with os.fdopen(os.dup(1), "w") as replies, tempfile.TemporaryFile(buffering=0) as printed:
        os.dup2(printed.fileno(), 1)
        for serial, line in enumerate(sys.stdin):
            try:
                reply = {"ptx": _compile(json.loads(line), serial, printed)}
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()

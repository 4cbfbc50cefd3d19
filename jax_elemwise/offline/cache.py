"""Compiler output kept on disk between processes. Losing any of it costs only time."""

import contextlib
import hashlib
import os
import pathlib
import tempfile
import zlib
from collections.abc import Callable, Sequence

from jax_elemwise.offline import toolchain


def remembered(inputs: Sequence[str], compute: Callable[[], str]) -> str:
    """`compute()`, or what it returned earlier for the same `inputs` and toolchain."""
    key = _digest(repr((toolchain.fingerprint(), *inputs)).encode()).hex()
    text = _read(key)
    if text is None:
        text = compute()
        _write(key, text)
    return text


def _directory() -> pathlib.Path:
    if chosen := os.environ.get("JAX_ELEMWISE_CACHE_DIR"):
        return pathlib.Path(chosen).expanduser()
    return (
        pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jax_elemwise"
    )


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _read(key: str) -> str | None:
    try:
        data = (_directory() / key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home directory.
        return None
    checksum, body = data[:32], data[32:]
    return zlib.decompress(body).decode() if checksum == _digest(key.encode() + body) else None


def _write(key: str, text: str) -> None:
    body = zlib.compress(text.encode(), 1)
    with contextlib.suppress(OSError, RuntimeError):
        directory = _directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A rename is atomic, so concurrent readers see a whole entry or none.
        with tempfile.TemporaryDirectory(dir=directory) as staging:
            entry = pathlib.Path(staging, key)
            entry.write_bytes(_digest(key.encode() + body) + body)
            entry.replace(directory / key)

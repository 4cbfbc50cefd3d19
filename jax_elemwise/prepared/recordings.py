"""The file that holds a prepared operator. `docs/reference/recordings.md` specifies the format."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import struct
import uuid
from typing import Any

import jax
from jax import export

from jax_elemwise.quantization.arrays import QuantizedArray
from jax_elemwise.quantization.layouts import NAMES
from jax_elemwise.quantization.mixed import Sum

Path = str | os.PathLike[str]

VERSION = 1
_MAGIC = b"\x89JEREC\r\n"
# The magic, the version, and the sizes of the header and of the exported function.
_PREFIX = struct.Struct("<8sIIQ")
_DIGEST_SIZE = hashlib.sha256().digest_size
_CHUNK_SIZE = 2**20

# These names are part of the format.
for _type, _static in ((QuantizedArray, None), (Sum, ())):
    export.register_pytree_node_serialization(
        _type,
        serialized_name=f"jax_elemwise.{_type.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _, static=_static: static,  # type: ignore[misc]
    )


@dataclasses.dataclass(frozen=True)
class Recording:
    """An exported function and what JAX does not keep with it.

    `capability` is the GPU generation that its Pallas kernels were lowered for, if it has any.
    """

    exported: export.Exported
    capability: tuple[int, int] | None
    donate_argnums: tuple[int, ...]
    operand_layouts: tuple[str | None, ...]
    result_layouts: tuple[str | None, ...]
    jax_version: str = jax.__version__


def write(path: Path, recording: Recording) -> None:
    """Replaces the file in one step, so that a failure leaves what was there."""
    fields = {k: v for k, v in vars(recording).items() if k != "exported"}
    header, payload = json.dumps(fields).encode(), bytes(recording.exported.serialize())
    body = _PREFIX.pack(_MAGIC, VERSION, len(header), len(payload)) + header + payload
    target = pathlib.Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FileExistsError(f"{path} exists and is not a regular file")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(draft, target.stat().st_mode & 0o777)
            file.write(body + hashlib.sha256(body).digest())
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def read(path: Path) -> Recording:
    header, payload = _sections(os.fspath(path))
    try:
        fields = json.loads(header)
        made_by = str(fields["jax_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} has a malformed header: {error!r}") from None
    try:
        exported = export.deserialize(bytearray(payload))
        exported.mlir_module()
    except Exception as error:  # JAX has no error type of its own for this
        raise ValueError(
            f"{path} was recorded with JAX {made_by}, and JAX {jax.__version__} cannot read its"
            f" program: {error}"
        ) from error
    try:
        return _recording(exported, fields, made_by)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} has a malformed header: {error!r}") from None


def _sections(path: str) -> tuple[bytes, bytes]:
    """The header and the exported function, once the file has proved whole."""
    with open(path, "rb") as file:
        data = file.read(_PREFIX.size)
        if not _MAGIC.startswith(data[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a jax_elemwise recording")
        if len(data) < _PREFIX.size:
            raise ValueError(f"{path} is truncated: it has only {len(data)} bytes")
        _, version, header_size, payload_size = _PREFIX.unpack(data)
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, newer than the version {VERSION} that this"
                " jax_elemwise reads. Upgrade jax_elemwise."
            )
        end = _PREFIX.size + header_size + payload_size
        size, expected = file.seek(0, os.SEEK_END), end + _DIGEST_SIZE
        if size < expected:
            raise ValueError(f"{path} is truncated: it has {size} of {expected} bytes")
        if size > expected:
            raise ValueError(f"{path} is damaged: it has {size} bytes, and declares {expected}")
        # In pieces, so that memory is spent only on a file that is whole.
        file.seek(0)
        digest = hashlib.sha256()
        for start in range(0, end, _CHUNK_SIZE):
            digest.update(file.read(min(_CHUNK_SIZE, end - start)))
        if version < 1 or digest.digest() != file.read(_DIGEST_SIZE):
            raise ValueError(f"{path} is damaged: its checksum does not match")
        file.seek(_PREFIX.size)
        return file.read(header_size), file.read(payload_size)


def _recording(exported: export.Exported, fields: dict[str, Any], made_by: str) -> Recording:
    capability = None
    if fields["capability"] is not None:
        major, minor = map(int, fields["capability"])
        capability = (major, minor)
    operands, results = tuple(fields["operand_layouts"]), tuple(fields["result_layouts"])
    counts = (len(exported.in_avals), len(exported.out_avals))
    if (len(operands), len(results)) != counts or not {*operands, *results} <= {None, *NAMES}:
        raise ValueError("the layouts do not fit the program")
    donated = tuple(map(int, fields["donate_argnums"]))
    return Recording(exported, capability, donated, operands, results, made_by)

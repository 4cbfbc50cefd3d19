"""Result files: JSON that says what was measured, on what, and by which version of the code."""

import dataclasses
import hashlib
import json
import os
import pathlib
import tempfile
from typing import Any

FORMAT, VERSION = "jax_elemwise benchmark", 1
MODES = ("gpu", "static", "cpu", "host")
# The groups of cases that come from real workloads.
WORKLOAD_GROUPS = ("op", "gradient", "chain", "quantized")


class BadFile(Exception):
    """A result file cannot be used. The message says why."""


@dataclasses.dataclass(frozen=True)
class Row:
    """A case's figures by column, or why it has none."""

    id: str
    bytes_moved: int
    figures: dict[str, float]
    failure: str = ""

    @property
    def group(self) -> str:
        return self.id.partition("/")[0]

    @property
    def name(self) -> str:
        """The group and the op, without the operands."""
        return self.id.partition("(")[0]


@dataclasses.dataclass(frozen=True)
class Results:
    mode: str
    environment: dict[str, str]
    rows: dict[str, Row]


def source_digest() -> str:
    """Changes whenever the library or the benchmark does, so that their results are not mixed."""
    root, digest = pathlib.Path(__file__).parent.parent, hashlib.sha256()
    for pattern in ("jax_elemwise/**/*.py", "benchmarks/**/*.py"):
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def save(results: Results, path: pathlib.Path) -> None:
    """Replaces `path` in one step, so that an interruption leaves the previous contents."""
    head = {"format": FORMAT, "version": VERSION, "mode": results.mode}
    opening = json.dumps(head | {"environment": results.environment}).removesuffix("}")
    rows = ",\n".join(json.dumps(dataclasses.asdict(row)) for row in results.rows.values())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            with open(draft := pathlib.Path(staging, path.name), "w") as file:
                file.write(f'{opening}, "rows": [\n{rows}\n]}}\n')
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror}") from None


def load(path: pathlib.Path) -> Results:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise BadFile(f"{path} is truncated or is not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BadFile(f"{path} is not a benchmark result file")
    if data.get("version") != VERSION:
        raise BadFile(
            f"{path} has format version {data.get('version')!r}, and this code reads {VERSION}"
        )
    if data.get("mode") not in MODES:
        raise BadFile(f"{path} is damaged: {data.get('mode')!r} is not a mode")
    for key, kind in (("environment", dict), ("rows", list)):
        if not isinstance(data.get(key), kind):
            raise BadFile(f"{path} is damaged: it has no {key}")
    for number, fields in enumerate(data["rows"], start=1):
        if not _is_row(fields):
            raise BadFile(f"{path} is damaged: row {number} is {str(fields)[:200]}")
    rows = {fields["id"]: Row(**fields) for fields in data["rows"]}
    return Results(data["mode"], data["environment"], rows)


def _is_row(fields: Any) -> bool:
    types = {"id": str, "bytes_moved": int, "figures": dict, "failure": str}
    return (
        isinstance(fields, dict)
        and {key: type(value) for key, value in fields.items()} == types
        and all(type(x) in (int, float) and x >= 0 for x in fields["figures"].values())
    )

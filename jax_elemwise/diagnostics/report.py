"""What `explain` returns, and how it prints."""

import dataclasses
from collections.abc import Iterable

_STATUSES = {
    "kernel": "{} kernel",
    "xla": "left to XLA",
    "swapped": "fusion swapped for a {} kernel",
    "kept": "fusion kept",
    "copy": "XLA's copy",
    "other": "XLA's operation",
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """An op, a fused function, or one of XLA's launches, and what computes it.

    `status` is "kernel" or "xla" for the first two, "swapped" or "kept" for a fusion, "copy" for a
    copy, and "other" for the rest, such as a sort or a library call. `nbytes` is what one launch
    reads and writes, counting a broadcast operand once. `count` is the number of places in the
    program that launch the same, and `family` is "Pallas" or "CPU".
    """

    name: str
    status: str
    reason: str = ""
    nbytes: int | None = None
    plan: tuple[str, ...] = ()
    count: int = 1
    family: str = ""

    def __str__(self) -> str:
        repeats = f" ({self.count} times)" * (self.count > 1)
        moved = "" if self.nbytes is None else f", moves {_size(self.nbytes)}"
        reason = f" ({self.reason})" if self.reason else ""
        head = f"{self.name}{repeats}: {_STATUSES[self.status].format(self.family)}{moved}{reason}"
        return "\n".join([head, *(f"  {line}" for line in self.plan)])


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a report. The counts are of places in the program, so a loop's body counts once."""

    name: str
    target: str
    pallas_kernels: int
    cpu_kernels: int
    xla_kernels: int
    entries: tuple[Entry, ...]
    notes: tuple[str, ...] = ()

    @property
    def share(self) -> float:
        """Of the bytes that the entries move, the part that our kernels do."""
        moved = [(x.status, x.count * (x.nbytes or 0)) for x in self.entries]
        ours = sum(nbytes for status, nbytes in moved if status in ("kernel", "swapped"))
        return ours / max(1, sum(nbytes for _, nbytes in moved))

    def __repr__(self) -> str:
        counts = {"Pallas": self.pallas_kernels, "CPU": self.cpu_kernels}
        listed = ", ".join(f"{count} {family}" for family, count in counts.items() if count)
        head = (
            f"Our kernels move {self.share:.0%} of the bytes of {self.name} on {self.target}:"
            f" {listed or 'none of ours'}, {self.xla_kernels} XLA"
        )
        return "\n".join([head, *map(str, self.entries), *self.notes])


def grouped(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """Counts launches that differ only in XLA's numbering, under the name of the first."""
    groups: dict[Entry, Entry] = {}
    for entry in entries:
        instruction, space, ops = entry.name.partition(" ")
        stem = instruction.rstrip("0123456789").removesuffix(".")
        name = entry.name if entry.status in ("kernel", "xla") else stem + space + ops
        key = dataclasses.replace(entry, name=name, count=1)
        first = groups.get(key, dataclasses.replace(entry, count=0))
        groups[key] = dataclasses.replace(first, count=first.count + entry.count)
    return tuple(groups.values())


def _size(nbytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:.1f} {unit}"
    return f"{nbytes} B"

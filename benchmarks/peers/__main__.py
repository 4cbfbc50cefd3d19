"""Serves one library to the benchmark: `python -m benchmarks.peers MODULE MALLOC DESCRIPTOR`.

Each request on the connection is a method of `Server` and its arguments. Each reply says whether
the method succeeded, and holds its value or its error.
"""

import importlib
import sys
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.peers import clock
from benchmarks.peers.call import Call, Ready


class Server:
    def __init__(self, module: str) -> None:
        self._name = f"benchmarks.peers.{module}"
        self._ready: dict[str, Ready] = {}

    def describe(self) -> str:
        return importlib.import_module(self._name).describe()

    def prepare(self, slot: str, column: str, call: Call, arrays: list[np.ndarray]) -> bool:
        """Whether the library has this case."""
        if ready := importlib.import_module(self._name).prepare(column, call, arrays):
            self._ready[slot] = ready
            ready.run()
        return ready is not None

    def results(self, slot: str) -> list[np.ndarray]:
        return self._ready[slot].results()

    def turn(self, slot: str) -> float:
        return clock.turn(self._ready[slot].run)

    def forget(self) -> None:
        self._ready.clear()


def main(module: str, malloc: str, descriptor: str) -> None:
    if malloc == "raised":
        clock.keep_freed_memory()
    server, connection = Server(module), Connection(int(descriptor))
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        reply: tuple[bool, Any]
        try:
            reply = True, getattr(server, method)(*arguments)
        except Exception as error:  # The benchmark reports it.
            reply = False, f"{type(error).__name__}: {error}"
        connection.send(reply)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Does each translation and each trial compile once, in threads that the pass can give up on."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Any, TypeVar

import jax

from jax_elemwise._jax import compat
from jax_elemwise.ir.errors import UnsupportedError

T = TypeVar("T")

# The pass runs inside XLA's compile, so a step that never ended would hang the user's program.
_PATIENCE_SECONDS = 120
_REMEMBERED = 512

_outcomes: collections.OrderedDict[Hashable, futures.Future[Any]] = collections.OrderedDict()
_overdue: list[futures.Future[Any]] = []
_lock = threading.Lock()
_workers = threading.Semaphore(8)


def start(key: Hashable, compute: Callable[[], T]) -> Callable[[], T]:
    """Starts `compute()` unless `key` is known, and returns a function that waits for the result.

    It runs on a thread of its own, which is outside any trace or mesh.
    """

    def work(outcome: futures.Future[T]) -> None:
        try:
            with _workers, compat.single_device(), jax.disable_jit(False):
                outcome.set_result(compute())
        except UnsupportedError as reason:  # without the traceback, which holds the module
            outcome.set_result(str(reason))  # type: ignore[arg-type]
        except Exception as error:
            outcome.set_exception(error)

    with _lock:
        _refuse_if_stuck()
        if key not in _outcomes:
            started: futures.Future[T] = futures.Future()
            threading.Thread(target=work, args=(started,), daemon=True).start()
            _outcomes[key] = started
            if len(_outcomes) > _REMEMBERED:
                _outcomes.popitem(last=False)
        _outcomes.move_to_end(key)
        return functools.partial(_result, _outcomes[key])


def _refuse_if_stuck() -> None:
    if not all(outcome.done() for outcome in _overdue):
        raise UnsupportedError("an earlier step of the pass has not ended")


def _result(outcome: futures.Future[T]) -> T:
    if not outcome.done():
        _refuse_if_stuck()
    if futures.wait([outcome], _PATIENCE_SECONDS).not_done:
        _overdue.append(outcome)
        raise TimeoutError(f"a step took over {_PATIENCE_SECONDS} seconds")
    result: T = outcome.result()
    if isinstance(result, str):
        raise UnsupportedError(result)
    return result


def forget() -> None:
    """Drops the remembered translations and calls."""
    with _lock:
        _outcomes.clear()
        _overdue.clear()

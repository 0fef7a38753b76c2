"""Steps that Ctrl-C cannot leave half done.

These are functions and no context managers: Python may run a signal's handler between a block's
last statement and the first of its `finally` or `__exit__`.
"""

import inspect
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


def finishing(work: Callable[[], T], finish: Callable[[], object]) -> T:
    """Calls `work`, and `finish` however that ends. Ctrl-C can stop only the first."""
    previous = signal.getsignal(signal.SIGINT)
    is_ours = callable(previous) and threading.current_thread() is threading.main_thread()
    own = id(inspect.currentframe())
    pending: list[int] = []

    def interruptible() -> T:
        deliver()
        return work()

    def deliver() -> None:
        if pending:
            pending.clear()
            signal.raise_signal(signal.SIGINT)

    def handle(number: int, frame: FrameType | None) -> None:
        callee = frame
        while callee is not None and id(callee.f_back) != own:
            callee = callee.f_back
        if callee is not None and callee.f_code is interruptible.__code__ and callable(previous):
            previous(number, frame)
        else:
            pending.append(number)

    if is_ours:
        signal.signal(signal.SIGINT, handle)
    try:
        return interruptible()
    finally:
        try:
            finish()
        finally:
            if is_ours:
                signal.signal(signal.SIGINT, previous)
            deliver()


def uninterrupted(step: Callable[[], T]) -> T:
    """Calls `step`. A Ctrl-C meanwhile takes effect when it has ended."""
    results: list[T] = []
    finishing(lambda: None, lambda: results.append(step()))
    return results[0]

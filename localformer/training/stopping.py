"""Stopping on a signal without losing work.

A time limit sends SIGUSR2; pre-emption sends SIGTERM, then SIGKILL. A handler only sets a flag. The ranks
agree on it between two steps, save, and raise `Stopped`.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class Stopped(BaseException):
    """A signal ended the work. It is no `Exception`: it is not a failure, and it must end a sweep too."""

    def __init__(self, number: int) -> None:
        self.number = number


class StopFlag:
    """The first stop signal that any process of this node received, or 0. It lives in shared memory."""

    def __init__(self) -> None:
        self._shared = multiprocessing.get_context("spawn").RawValue("i", 0)
        self._interrupted = False

    @property
    def number(self) -> int:
        return int(self._shared.value)

    def raise_flag(self, number: int, frame: FrameType | None = None) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self._interrupted |= number == signal.SIGINT
        self.record(number)

    def record(self, number: int) -> None:
        self._shared.value = self._shared.value or number

    def listening(self, patient: bool = True) -> AbstractContextManager[None]:
        """Within the block, signals raise the flag. With nothing to save yet, stop at once instead."""
        return handling(SIGNALS, self.raise_flag if patient else _stop_now)


@contextmanager
def handling(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _stop_now(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)


def exit_after(stop: Stopped) -> None:
    """End the process. At a time limit, first call submitit's handler, which requeues the job."""
    requeue = signal.getsignal(signal.SIGUSR2)
    if stop.number == signal.SIGUSR2 and callable(requeue):
        requeue(stop.number, None)
        time.sleep(60)  # it returns on all nodes but the first, which must get to requeue before they fail
    raise SystemExit(128 + stop.number)


def end_with_parent(number: int) -> None:
    """In a process that `multiprocessing` started: send it the signal `number` when its parent is gone."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), number)

    threading.Thread(target=watch, daemon=True).start()

"""The setup of every job: the lock on its folder, its log, the user's modules, and the stop signals.

A time limit sends SIGUSR2; pre-emption sends SIGTERM, then SIGKILL. A handler only sets a flag. The ranks
agree on it between two steps, save, and raise `Stopped`.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType

from localformer.config.schema import JobConfig
from localformer.provenance.source import Snapshot
from localformer.runs.decision import StoredRun, check_is_same_job
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import logging_to
from localformer.training.meeting import meeting
from localformer.training.placement import is_first_process
from localformer.user_modules import import_modules

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


class Stopped(BaseException):
    """A signal stopped the job. It is not an `Exception`, because it is not a failure and must also end a sweep."""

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
        """Within the block, a signal sets the flag. If not `patient` (nothing to save yet), it raises `Stopped`."""
        return handling(SIGNALS, self.raise_flag if patient else _stop_now)


@contextmanager
def handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None] | int
) -> Iterator[None]:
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
        time.sleep(60)  # the handler returns on all nodes but the first, which must requeue before they exit
    raise SystemExit(128 + stop.number)


def end_with_parent(number: int) -> None:
    """Send this `multiprocessing` child the signal `number` when its parent exits."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), number)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def job_context(config: JobConfig, folder: RunFolder, snapshot: Snapshot) -> Iterator[StopFlag]:
    """Lock `folder` for this job. Until the ranks are launched, a stop signal ends the process immediately."""
    is_first, stop = is_first_process(), StopFlag()
    try:
        with (
            meeting() as others,
            folder.claim(snapshot.source(config).code) if is_first else nullcontext(),
            stop.listening(patient=False),
        ):
            if is_first and folder.submission.exists():  # under SLURM, only the note reaches the user
                others.on_failure = folder.note_failure
            # Another job may have come before the lock.
            check_is_same_job(StoredRun(config, folder, snapshot))
            with logging_to(folder.log, is_first):
                import_modules(config.imports)
                yield stop
    except Stopped as stopped:
        exit_after(stopped)

"""The setup of every job: its rank, the lock on its folder, its log, the user's modules, and the stop signals.

A time limit sends SIGUSR2; pre-emption sends SIGTERM, then SIGKILL. A handler only sets a flag. The ranks
agree on it between two steps, save, and raise `Stopped`.
"""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

from localformer.config.schema import JobConfig
from localformer.runs.decision import StoredRun, check_is_same_job
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import logging_to
from localformer.runs.source import Snapshot
from localformer.user_modules import import_modules


class GivenRank(NamedTuple):
    rank: int
    world: int
    local_rank: int
    on_this_node: int


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))


def given_rank() -> GivenRank | None:
    """The rank that torchrun or srun assigned. None with one SLURM task per node: that task spawns the ranks."""
    if under_torchrun():
        return GivenRank(
            *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        )
    if (tasks := _step_size("TASKS")) <= _step_size("NODES"):
        return None
    here = len(os.environ["SLURM_GTIDS"].split(","))
    return GivenRank(int(os.environ["SLURM_PROCID"]), tasks, int(os.environ["SLURM_LOCALID"]), here)


def slurm_node() -> tuple[int, int]:
    """(this node's number, the number of nodes) of an `srun` step."""
    nodes = _step_size("NODES")
    return (int(os.environ["SLURM_NODEID"]), nodes) if nodes > 1 else (0, 1)


def _step_size(unit: str) -> int:
    """In a shell from `srun --pty`, only the first task runs what the user types."""
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get(f"SLURM_STEP_NUM_{unit}", 1))


def is_first_process() -> bool:
    """Whether this process owns the run's folder, of all the processes that run the same command together."""
    given = given_rank()
    return (slurm_node()[0] if given is None else given.rank) == 0


def slurm_address() -> tuple[str, int]:
    """The step's first node, and a port below the ephemeral range that all of its tasks can work out."""
    if not (host := os.environ.get("MASTER_ADDR")):
        first = _ask("scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"])
        # The node's name may not resolve, so SLURM is asked for its address.
        host = _ask("sinfo", "--noheader", "--all", f"--nodes={first}", "--format=%o")
    number = 101 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
    return host, int(os.environ.get("MASTER_PORT") or 20000 + number % 10000)


def _ask(*command: str) -> str:
    return subprocess.check_output(command, text=True).split()[0]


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
def job_context(config: JobConfig, folder: RunFolder) -> Iterator[StopFlag]:
    """Lock `folder` for this job. Until the ranks are launched, a stop signal ends the process immediately."""
    is_first, stop, snapshot = is_first_process(), StopFlag(), Snapshot()
    try:
        with (
            folder.claim(snapshot.source(config).code) if is_first else nullcontext(),
            stop.listening(patient=False),
        ):
            check_is_same_job(
                StoredRun(config, folder, snapshot)
            )  # another job may have come before the lock
            with logging_to(folder.log, is_first):
                import_modules(config.imports)
                yield stop
    except Stopped as stopped:
        exit_after(stopped)

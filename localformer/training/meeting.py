"""How the processes that torchrun or srun started for one job talk before, and apart from, their process group.

They meet in a key-value store as soon as they start. There they exchange facts, and a process that fails leaves its
error, which stops the others. A job with one such process has nobody to meet.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, ClassVar, TypeVar

from localformer.errors import RunFailure, UserError
from localformer.runs.failures import explain
from localformer.training.placement import given_rank, slurm_address, slurm_node, under_torchrun

if TYPE_CHECKING:
    from torch.distributed import Store, TCPStore

Value = TypeVar("Value")
TIMEOUT = timedelta(minutes=30)  # for one process to catch up with the others
POLL_SECONDS = 0.05
# After a failure: how long the failed process waits for the others to start and then to hear of it, and how long a
# process that has heard may take to stop by itself.
START_SECONDS, HEAR_SECONDS, STOP_SECONDS = 120, 5, 2


def open_store(host: str, port: int, is_master: bool = False) -> "TCPStore":
    from torch.distributed import TCPStore

    return TCPStore(host, port, is_master=is_master, wait_for_workers=False, timeout=TIMEOUT)


@cache
def _store() -> "Store":
    """One for the life of the process, since a job may consist of several commands."""
    if under_torchrun():
        from torch.distributed import rendezvous

        return next(rendezvous("env://", timeout=TIMEOUT))[0]
    return open_store(*slurm_address(), is_master=_place()[0] == 0)


def _place() -> tuple[int, int]:
    """This process's index among those that run the command, and their number."""
    return (given.rank, given.world) if (given := given_rank()) else slurm_node()


class Meeting:
    current: ClassVar["Meeting | None"] = None

    def __init__(self) -> None:
        self.index, self.size = _place()
        self.node = int(os.environ.get("GROUP_RANK" if under_torchrun() else "SLURM_NODEID", 0))
        self.on_failure: Callable[[str], None] = lambda _: None  # gets another process's error
        self._has_ended = threading.Event()
        if self.size > 1:
            from torch.distributed import PrefixStore

            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            self.prefix = f"localformer/{attempt}/{_store().add(f'meetings/{attempt}/{self.index}', 1)}"
            self.store = PrefixStore(self.prefix, _store())
            self.store.add("started", 1)
            threading.Thread(target=self._watch, args=(self.store.clone(),), daemon=True).start()

    @property
    def name(self) -> str:
        rank = f", rank {self.index}" if (given := given_rank()) and given.on_this_node > 1 else ""
        return f"node {self.node} ({socket.gethostname()}{rank})"

    def exchange(self, topic: str, value: Value) -> list[tuple[str, Value]]:
        """Wait for every process. Returns the name and the value of the first process, and then of this one.

        The value must be JSON. Each process compares itself with the first alone, so that many nodes stay cheap.
        """
        if self.size == 1:
            return [(self.name, value)] * 2
        if self.index == 0:
            self.store.set(f"{topic}/first", json.dumps([self.name, value]))
        self.store.add(f"{topic}/count", 1)
        deadline = time.monotonic() + TIMEOUT.total_seconds()
        while self.store.add(f"{topic}/count", 0) < self.size:  # a blocking call would not hear a stop signal
            if failure := _failure(self.store):
                raise UserError(failure)
            if time.monotonic() > deadline:
                raise RunFailure(f"Not all {self.size} processes of this job arrived within {TIMEOUT}.")
            time.sleep(POLL_SECONDS)
        name, first = json.loads(self.store.get(f"{topic}/first"))
        return [(name, first), (self.name, value)]

    def wait_for_all(self, topic: str) -> None:
        self.exchange(topic, None)

    def end(self) -> None:
        self._has_ended.set()

    def fail(self, error: Exception) -> str | None:
        """Tell the others. Returns the error of another process, if that came first."""
        if self.size == 1 or self._has_ended.is_set():
            return None
        self._has_ended.set()
        own = f"On {self.name}: {explain(error)}"
        with suppress(RuntimeError):  # the store is gone with the process that held it
            first = self.store.compare_set("failure", "", own).decode()
            self._acknowledge(self.store)
            return None if first == own else first
        return None

    def _acknowledge(self, store: "Store") -> None:
        """The store ends with the first node, so the processes there stay until all have read the failure."""
        if store.add(f"heard/{self.index}", 1) == 1:
            store.add("heard", 1)
        for key, seconds in (("started", START_SECONDS), ("heard", HEAR_SECONDS)):
            deadline = time.monotonic() + seconds
            while self.node == 0 and store.add(key, 0) < self.size and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)

    def _watch(self, store: "Store") -> None:
        """End this process after another has failed, even while it lists its data or waits in a collective."""
        failure = None
        with suppress(RuntimeError):
            while not (failure or self._has_ended.wait(0.5)):
                failure = _failure(store)
            if failure:
                self._acknowledge(store)
        if failure and not self._has_ended.wait(STOP_SECONDS):
            with suppress(OSError):
                self.on_failure(failure)
            print(f"Error: {failure}", file=sys.stderr, flush=True)
            os._exit(1)


def _failure(store: "Store") -> str | None:
    return store.get("failure").decode() if store.check(["failure"]) else None


@contextmanager
def meeting() -> Iterator[Meeting]:
    """An error in the block stops the job's other processes. Within another such block, this is the same meeting."""
    outer = Meeting.current
    Meeting.current = current = outer or Meeting()
    try:
        yield current
    except Exception as error:
        # A lost connection is only the effect of the other process's error.
        if (first := current.fail(error)) and not isinstance(error, UserError):
            raise RunFailure(first) from None
        raise
    finally:
        Meeting.current = outer
        if outer is None:
            current.end()

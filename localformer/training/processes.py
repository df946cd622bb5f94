"""Starting the ranks: run in this process, spawn one per device, or join those that `torchrun` or `srun` started."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from localformer.config.schema import JobConfig
from localformer.errors import RunFailure, UserError
from localformer.runs.failures import explain_kill
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import logging_to
from localformer.training.agreement import check_same
from localformer.training.context import SIGNALS, StopFlag, Stopped, end_with_parent
from localformer.training.cpu import keep_freed_memory
from localformer.training.meeting import TIMEOUT, Meeting, meeting, open_store
from localformer.training.placement import GivenRank, given_rank, slurm_address, under_torchrun
from localformer.training.ranks import Ranks
from localformer.user_modules import import_modules

Config = TypeVar("Config", bound=JobConfig)
Work = Callable[[Config, RunFolder, Ranks, StopFlag], None]
BINDS_GPUS = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"}
STOPPED = 75  # the exit status of a rank that saved and stopped on a signal


@dataclass(frozen=True)
class _Rendezvous:
    host: str
    port: int
    prefix: str  # of its keys in the store
    first_rank: int
    world: int
    on_this_node: int


@dataclass(frozen=True)
class _Job(Generic[Config]):
    """What each rank runs. It must be picklable, because it is sent to spawned ranks."""

    work: Work[Config]
    config: Config
    folder: RunFolder

    def run(self, ranks: Ranks, stop: StopFlag) -> None:
        import_modules(self.config.imports)  # a spawned rank is a new interpreter
        if ranks.device.type == "cpu":
            keep_freed_memory()
        with logging_to(self.folder.log, ranks.is_main_rank):
            self.work(self.config, self.folder, ranks, stop)


def launch(
    work: Work[Config], config: Config, folder: RunFolder, devices: int | None, stop: StopFlag
) -> None:
    """Call `work(config, folder, ranks, stop)` on every rank of this node, and re-raise any rank's error here."""
    with meeting() as others:
        check_gpus(config.slurm.gpus if config.launcher == "slurm" else 0)
        check_same(others, "their devices", _device(0).type, "Give every node GPUs, or none.")
        job, given = _Job(work, config, folder), given_rank()
        if given:
            return _join(job, given, devices, others, stop)
        devices = devices or max(torch.cuda.device_count(), 1)
        _check_devices(devices)
        check_same(others, "their number of ranks", devices, "Give them all the same train.devices.")
        with stop.listening():
            _start(job, devices, others, stop)


def _start(job: _Job, devices: int, others: Meeting, stop: StopFlag) -> None:
    if devices * others.size == 1:
        return job.run(Ranks.alone(), stop)
    if others.size > 1:
        (host, port), prefix = slurm_address(), others.prefix
    else:  # holding the store here lets the system pick a free port
        store = open_store("127.0.0.1", 0, is_master=True)
        host, port, prefix = store.host, store.port, ""
    _spawn(job, _Rendezvous(host, port, prefix, others.index * devices, others.size * devices, devices), stop)


def _join(job: _Job, given: GivenRank, devices: int | None, others: Meeting, stop: StopFlag) -> None:
    """Run the job as one of the ranks that `torchrun` or `srun` started."""
    if devices not in (None, given.on_this_node):
        raise UserError(
            f"{given.on_this_node} processes were started here, but train.devices={devices}. Drop train.devices."
        )
    own_cores = None if under_torchrun() else int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or None
    local_rank = given.local_rank
    if torch.cuda.device_count() == 1 and os.environ.keys() & BINDS_GPUS:  # each task sees only its own
        local_rank = 0
    else:
        _check_devices(given.on_this_node)
    others.wait_for_all("ready")
    ranks = Ranks(_device(local_rank), given.rank, given.world, given.on_this_node, own_cores)
    with stop.listening():
        _run_rank(job, ranks, stop, others.store if others.size > 1 else None)


def _check_devices(devices: int) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < devices:
        raise UserError(
            f"{devices} processes were asked for, but {gpus} GPUs are visible. Lower train.devices, "
            "or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )


def _device(local_rank: int) -> torch.device:
    return torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")


def _spawn(job: _Job, rendezvous: _Rendezvous, stop: StopFlag) -> None:
    """Avoids torch's `start_processes`, which sends SIGTERM to surviving ranks: they would take it for pre-emption."""
    context, notes = multiprocessing.get_context("spawn"), job.folder.rank_notes
    children = [
        context.Process(target=_spawned, args=(local_rank, job, rendezvous, stop))
        for local_rank in range(rendezvous.on_this_node)
    ]
    try:
        for child in children:
            child.start()
        while True:
            statuses = [child.exitcode for child in children]
            if None not in statuses or _failed(statuses):
                break
            # With a timeout, because a dead rank's loader workers keep its sentinel open for a while.
            wait([child.sentinel for child in children if child.exitcode is None], timeout=0.5)
    finally:
        for child in children:
            if child.is_alive():
                child.kill()
                child.join()
    failed = {rendezvous.first_rank + local_rank: status for local_rank, status in _failed(statuses).items()}
    # A stop signal also ends a rank that is still starting, and that has nothing to save.
    was_signalled = any(-status in SIGNALS for status in failed.values())
    if stop.number and failed and (was_signalled or not notes.earliest()):
        raise Stopped(stop.number)
    for rank, status in failed.items():
        if status < 0:
            notes.note_death(rank, explain_kill(signal.Signals(-status).name))
    if failed:
        rank, status = min(failed.items())
        raise notes.earliest() or RunFailure(f"Rank {rank} ended with status {status}.")
    if STOPPED in statuses:
        raise Stopped(stop.number)


def _failed(statuses: list[int | None]) -> dict[int, int]:
    return {rank: status for rank, status in enumerate(statuses) if status and status != STOPPED}


def _spawned(local_rank: int, job: _Job, rendezvous: _Rendezvous, stop: StopFlag) -> None:
    end_with_parent(signal.SIGKILL)  # the parent holds the run's lock, so a rank must not outlive it
    rank = rendezvous.first_rank + local_rank
    ranks = Ranks(_device(local_rank), rank, rendezvous.world, rendezvous.on_this_node)
    try:
        with stop.listening():
            store = open_store(rendezvous.host, rendezvous.port)
            _run_rank(job, ranks, stop, dist.PrefixStore(rendezvous.prefix, store))
    except Stopped as stopped:
        stop.record(stopped.number)  # the signal may have reached only another node
        sys.exit(STOPPED)
    except Exception:
        sys.stdout.flush()
        os._exit(1)  # the error is already on disk, and a normal exit could wait for the other ranks


def _run_rank(job: _Job, ranks: Ranks, stop: StopFlag, store: dist.Store | None) -> None:
    try:
        torch.set_num_threads(min(torch.get_num_threads(), ranks.cores))
        cuda = ranks.device.type == "cuda"
        if cuda:
            torch.cuda.set_device(ranks.device)
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        dist.init_process_group(
            backend, store=store, rank=ranks.rank, world_size=ranks.world, timeout=TIMEOUT
        )
        job.run(ranks, stop)
    except Stopped:
        dist.destroy_process_group()
        raise
    except Exception as error:  # the group is left as it is: other ranks may be waiting in a collective
        job.folder.rank_notes.note_error(ranks.rank, error)
        raise
    dist.destroy_process_group()


OLDER_WHEEL = (
    "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
)
HIDDEN = ("", "-1")  # the values of CUDA_VISIBLE_DEVICES with which a user chooses the CPU


def driver_report() -> tuple[str | None, list[str]]:
    """The driver's version and the GPUs' names. They come from nvidia-smi, which works where torch does not."""
    command = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None, []
    rows = [line.split(", ", 1) for line in listing.splitlines() if ", " in line]
    return (rows[0][0] if rows else None), [name for _, name in rows]


def check_gpus(asked_for: int = 0) -> None:
    """Refuse GPUs that torch cannot use, or the job would train on the CPU. `asked_for` is the job's GPU request."""
    if torch.cuda.is_available():
        return _check_architecture()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in HIDDEN:
        return
    driver, names = driver_report()
    named = [] if visible in (None, "NoDevFiles") else str(visible).split(",")  # SLURM's word for no GPUs
    if count := torch.cuda.device_count() or len(names) or asked_for or len(named):
        raise UserError(
            f"{count} GPU(s) are visible or were asked for, but torch cannot use them. The driver is "
            f"{driver or 'not found'}, and torch {torch.__version__} is built for CUDA {torch.version.cuda or 'none'}. "
            f"CUDA 13 needs driver 580 or later. For an older driver, run:\n  {OLDER_WHEEL}\n"
            "To run on the CPU, set CUDA_VISIBLE_DEVICES= (empty), or under SLURM slurm.gpus=0."
        )


def _check_architecture() -> None:
    """A wheel without kernels for an old GPU still calls it available, and fails at the first operation."""
    built = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    for device in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(device)
        if built and 10 * major + minor < min(built):
            raise UserError(
                f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, has no kernels for the "
                f"{torch.cuda.get_device_name(device)} (driver {driver_report()[0]}). Run:\n  {OLDER_WHEEL}"
            )

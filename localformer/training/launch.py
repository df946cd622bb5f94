"""Starting the ranks: this process alone, one spawned for each device, or those that `torchrun` made."""

import multiprocessing
import os
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from localformer.errors import UserError
from localformer.runs.nodes import slurm_node, under_torchrun
from localformer.runs.provenance import cores
from localformer.training.ranks import Ranks
from localformer.training.stopping import StopFlag, Stopped

Work = Callable[[Ranks, StopFlag], None]  # it must pickle, to reach spawned ranks
TIMEOUT = timedelta(minutes=30)  # for one rank to catch up with the others


@dataclass(frozen=True)
class _Meeting:
    host: str
    port: int
    first_rank: int
    world: int
    on_this_node: int


def launch(work: Work, devices: int | None, stop: StopFlag) -> None:
    """Run `work` on every rank of this node, and raise here what ended it there."""
    if under_torchrun():
        rank, world, local, here = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        if devices not in (None, here):
            raise UserError(
                f"torchrun started {here} processes here, but train.devices={devices}. Drop that key."
            )
        _check_devices(here)
        return _run_rank(work, Ranks(_device(local), rank, world, here), stop, store=None)
    devices = devices or max(torch.cuda.device_count(), 1)
    _check_devices(devices)
    node, nodes = slurm_node()
    if devices * nodes == 1:
        return work(Ranks.alone(), stop)
    host, port = _slurm_address() if nodes > 1 else ("127.0.0.1", 0)
    if node == 0:  # holding the store here lets the system pick a free port
        store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, timeout=TIMEOUT)
        port = store.port
    _spawn(work, _Meeting(host, port, node * devices, nodes * devices, devices), stop)


def _check_devices(devices: int) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < devices:
        raise UserError(
            f"{devices} processes were asked for, but {gpus} GPUs are visible. Lower train.devices, "
            "or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )


def _device(local_rank: int) -> torch.device:
    return torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")


def _slurm_address() -> tuple[str, int]:
    """The job's first node, and a port below the ephemeral range that all of its nodes can work out."""
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]
    host = os.environ.get("MASTER_ADDR") or subprocess.check_output(command, text=True).split()[0]
    return host, int(os.environ.get("MASTER_PORT") or 20000 + int(os.environ["SLURM_JOB_ID"]) % 10000)


def _spawn(work: Work, meeting: _Meeting, stop: StopFlag) -> None:
    outcomes = multiprocessing.get_context("spawn").SimpleQueue()
    try:
        start_processes(_spawned, (work, meeting, stop, outcomes), nprocs=meeting.on_this_node)
    except ProcessException:
        # One rank's exit breaks the others' connections. Its own reason is the one worth showing.
        if outcomes.empty() and not stop.number:
            raise
        raise (Stopped(stop.number) if outcomes.empty() else outcomes.get()) from None
    except KeyboardInterrupt:
        for child in multiprocessing.active_children():
            child.kill()
        raise
    if not outcomes.empty():
        raise outcomes.get()


def _spawned(local_rank: int, work: Work, meeting: _Meeting, stop: StopFlag, outcomes: Any) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    torch.set_num_threads(max(min(torch.get_num_threads(), cores() // meeting.on_this_node), 1))
    ranks = Ranks(_device(local_rank), meeting.first_rank + local_rank, meeting.world, meeting.on_this_node)
    try:
        with stop.listening():
            _run_rank(work, ranks, stop, dist.TCPStore(meeting.host, meeting.port, timeout=TIMEOUT))
    except Stopped as stopped:
        outcomes.put(stopped)
    except UserError as error:
        outcomes.put(error)
        raise


def _die_with_parent() -> None:
    """The parent holds the run's lock, so a rank that outlived it could write beside the next attempt."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_rank(work: Work, ranks: Ranks, stop: StopFlag, store: dist.Store | None) -> None:
    cuda = ranks.device.type == "cuda"
    if cuda:
        torch.cuda.set_device(ranks.device)
    backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
    dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.world, timeout=TIMEOUT)
    try:
        work(ranks, stop)
    except Stopped:
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()  # not after an error: other ranks may be waiting in a collective

"""What the doctor can see of the machine and the data without training."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from localformer.config.schema import RunConfig
from localformer.config.site import minutes
from localformer.config.sizes import shortfall
from localformer.launch.doctor.report import FAILURE, OK, Finding, judged
from localformer.launch.nodes import given_place, slurm_node
from localformer.runs.provenance import cores, cpu_name, software

GIB = 2**30
SHARED_MEMORY = Path("/dev/shm")
GPU_BINDING = (
    "With --gpus-per-task, each task sees only its own GPU, and NCCL can hang as it looks for the others. "
    "Add --gpu-bind=none, or use --gpus-per-node."
)
GLOO_INTERFACE = (
    "On several nodes, gloo uses the address of each node's host name, which the others may not reach. "
    "Name an interface that they share, as in `export GLOO_SOCKET_IFNAME=ib0`, under setup in site.yaml."
)


def machine_findings(config: RunConfig, folder: Path) -> Iterator[Finding]:
    import torch

    from localformer.launch.gpus import driver_report

    used = software()
    versions = ", ".join(f"{name} {version}" for name, version in used["versions"].items())
    yield Finding(OK, "versions", f"{versions}; commit {used['commit']}")
    driver, names = driver_report()
    yield Finding(
        OK,
        "driver",
        f"{driver or 'none'}; torch is built for CUDA {torch.version.cuda or 'none'}; {len(names)} GPU(s)",
    )
    yield _cores(config)
    yield _locking(folder)
    if config.launcher == "slurm":
        yield from _time_limit(config)


def hang_findings() -> Iterator[Finding]:
    """The two usual causes of ranks that wait for each other for ever."""
    place = given_place()
    if "SLURM_GPUS_PER_TASK" in os.environ and place and place.on_this_node > 1:
        binding = os.environ.get("SLURM_GPU_BIND", "") + os.environ.get("SLURM_TRES_BIND", "")
        yield judged("none" in binding, "GPU binding", "the job has --gpus-per-task", GPU_BINDING)
    if place.world > place.on_this_node if place else slurm_node()[1] > 1:
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            yield Finding(OK, "network", f"gloo uses {interface}")
            return
        address = "127.0.0.1"  # where gloo goes if the name does not resolve
        with suppress(OSError):
            address = socket.gethostbyname(socket.gethostname())
        yield judged(not address.startswith("127."), "network", f"gloo uses {address}", GLOO_INTERFACE)


def _cores(config: RunConfig) -> Finding:
    asked = config.slurm.cpus if config.launcher == "slurm" else int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
    fact = f"{cores()} of {cpu_name()}" + (f"; {asked} were asked for" if asked else "")
    fix = "The job has fewer cores than it asked for. Remove any CPU binding from setup and sbatch in site.yaml."
    return judged(cores() >= asked, "cores", fact, fix)


def _locking(folder: Path) -> Finding:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        fix = "Never start one run twice, or set runs_dir to a file system with POSIX locks."
        return judged(False, "locks", f"the folder of runs cannot be locked ({error.strerror})", fix)
    return Finding(OK, "locks", "the folder of runs can be locked")


def _time_limit(config: RunConfig) -> Iterator[Finding]:
    """The doctor's own job is short, so SLURM has not judged the time that the real one asks for."""
    partition = config.slurm.partition or os.environ.get("SLURM_JOB_PARTITION")
    if not (partition and shutil.which("sinfo")):
        return
    command = ["sinfo", "--noheader", f"--partition={partition}", "--format=%l"]
    limits = subprocess.run(command, capture_output=True, text=True).stdout.split()
    if limits and all(limit[0].isdigit() for limit in limits):  # else it is infinite
        longest = max(limits, key=minutes)
        fact = f"the run asks for {config.slurm.time}, and {partition} allows {longest}"
        fix = f"Set time: {longest} in site.yaml, unless your QOS allows more. A longer run is requeued."
        yield judged(minutes(config.slurm.time) <= minutes(longest), "time limit", fact, fix)


def data_finding(config: RunConfig, summary: dict[str, Any]) -> Finding:
    from localformer.data.formats.imagenet import IMAGENETS, layout

    dataset, counts = config.dataset, (summary["train"], summary["val"])
    place = f" in {dataset.root}" if dataset.root else ""
    if dataset.name in IMAGENETS:
        place += f", as {layout(Path(str(dataset.root)))}"
    fact = f"{dataset.name}{place}: {counts[0]:,} training and {counts[1]:,} validation images"
    fact += f", {summary['classes']} classes"
    lacking = shortfall(dataset, summary)
    return judged(
        not lacking, "data", fact, f"{lacking} Complete the copy, or scores will not be comparable."
    )


def shared_memory_finding(needed: int) -> Finding:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.exists() else 0
    fact = f"{free / GIB:,.1f} GiB free; the loaders hold up to {needed / GIB:,.1f}"
    return judged(
        free >= needed,
        "shared memory",
        fact,
        "Enlarge /dev/shm (in Docker, --shm-size), or lower train.workers.",
    )


def disk_finding(folder: Path, needed: int) -> Finding:
    free = shutil.disk_usage(folder).free
    fact = f"{free / GIB:,.1f} GiB free; its checkpoints need {needed / GIB:,.2f}"
    return judged(free >= needed, "disk", fact, "Free some space, or set runs_dir.", FAILURE)

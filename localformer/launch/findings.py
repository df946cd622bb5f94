"""The doctor's checks that need no training, its report, and the measured speeds that RUN=plan uses."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localformer.config.schema import RunConfig
from localformer.config.site import minutes, site_path
from localformer.config.sizes import shortfall
from localformer.errors import UserError
from localformer.files import Json, write_text
from localformer.machine import cores, cpu_name, physical_cores
from localformer.provenance.software import software
from localformer.training.placement import given_rank, slurm_node

OK, WARNING, FAILURE = "ok", "warn", "FAIL"


class Finding(NamedTuple):
    status: str
    topic: str
    fact: str
    fix: str = ""


def judged(is_fine: object, topic: str, fact: str, fix: str, status: str = WARNING) -> Finding:
    return Finding(OK, topic, fact) if is_fine else Finding(status, topic, fact, fix)


def would_fail(findings: Sequence[Finding]) -> bool:
    return any(finding.status == FAILURE for finding in findings)


def as_text(findings: Sequence[Finding]) -> str:
    lines = []
    for status, topic, fact, fix in findings:
        text = textwrap.indent(f"{fact}\nFix: {fix}" if fix else fact, " " * 20).lstrip()
        lines.append(f"{status:<6}{topic:<14}{text}")
    warnings = sum(finding.status == WARNING for finding in findings)
    verdict = "The run would fail." if would_fail(findings) else f"The run should work. Warnings: {warnings}."
    return "\n".join([*lines, "", verdict])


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

    from localformer.training.processes import driver_report

    used = software()
    versions = ", ".join(f"{name} {version}" for name, version in used["versions"].items())
    yield Finding(OK, "versions", f"{versions}; commit {used['commit']}")
    driver, names = driver_report()
    fact = f"{driver or 'none'}; torch is built for CUDA {torch.version.cuda or 'none'}; {len(names)} GPU(s)"
    yield Finding(OK, "driver", fact)
    yield _cores(config)
    yield _locking(folder)
    if config.launcher == "slurm":
        yield from _time_limit(config)


def hang_findings() -> Iterator[Finding]:
    """The two usual causes of ranks that wait for each other for ever."""
    given = given_rank()
    if "SLURM_GPUS_PER_TASK" in os.environ and given and given.on_this_node > 1:
        binding = os.environ.get("SLURM_GPU_BIND", "") + os.environ.get("SLURM_TRES_BIND", "")
        yield judged("none" in binding, "GPU binding", "the job has --gpus-per-task", GPU_BINDING)
    if given.world > given.on_this_node if given else slurm_node()[1] > 1:
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            yield Finding(OK, "network", f"gloo uses {interface}")
            return
        address = "127.0.0.1"  # where gloo goes if the name does not resolve
        with suppress(OSError):
            address = socket.gethostbyname(socket.gethostname())
        yield judged(not address.startswith("127."), "network", f"gloo uses {address}", GLOO_INTERFACE)


def _cores(config: RunConfig) -> Finding:
    asked = config.slurm.cpus if config.launcher == "slurm" else int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
    threads = f" hardware threads on {physical_cores()} cores" if physical_cores() < cores() else ""
    fact = f"{cores()}{threads} of {cpu_name()}" + (f"; {asked} were asked for" if asked else "")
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
    """Check the real run's time limit against the partition's. SLURM has seen only the doctor's short job."""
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


def data_finding(config: RunConfig, summary: Json) -> Finding:
    from localformer.data.imagenet import IMAGENETS, layout

    dataset = config.dataset
    where = f" in {dataset.root}" if dataset.root else ""
    if dataset.name in IMAGENETS:
        where += f", as {layout(Path(str(dataset.root)))}"
    fact = f"{dataset.name}{where}: {summary['train']:,} training and {summary['val']:,} validation images"
    fact += f", {summary['classes']} classes"
    lacking = shortfall(dataset, summary)
    fix = f"{lacking} Complete the copy, or scores will not be comparable."
    return judged(not lacking, "data", fact, fix)


def shared_memory_finding(needed: int) -> Finding:
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.exists() else 0
    fact = f"{free / GIB:,.1f} GiB free; the loaders hold up to {needed / GIB:,.1f}"
    fix = "Enlarge /dev/shm (in Docker, --shm-size), or lower train.workers."
    return judged(free >= needed, "shared memory", fact, fix)


def disk_finding(folder: Path, needed: int) -> Finding:
    free = shutil.disk_usage(folder).free
    fact = f"{free / GIB:,.1f} GiB free; its checkpoints need {needed / GIB:,.2f}"
    return judged(free >= needed, "disk", fact, "Free some space, or set runs_dir.", FAILURE)


MEASUREMENT = "measurement.json"  # in the rehearsal's folder


class Measurement(NamedTuple):
    model: str
    gpu: str | None  # its name; None on a CPU
    multiply_adds: int  # of one image's forward pass
    training: float  # device-seconds per image, including data loading
    evaluation: float
    data_wait: float = 0.0  # the share of `training` that was spent waiting for the loader
    activation_checkpointing: bool = False


def measurements_path() -> Path:
    return site_path().with_suffix(".speeds.json")


def read_measurements() -> list[Measurement]:
    if not (path := measurements_path()).exists():
        return []
    try:
        return [Measurement(**entry) for entry in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, and run the doctor again.") from error


def keep_measurement(rehearsal: Path) -> None:
    """Save the rehearsal's measurement, replacing any earlier one of the same model and size."""
    new = Measurement(*json.loads((rehearsal / MEASUREMENT).read_bytes()))
    others = [
        old for old in read_measurements() if (old.model, old.multiply_adds) != (new.model, new.multiply_adds)
    ]
    write_text(measurements_path(), json.dumps([each._asdict() for each in (*others, new)], indent=1))

"""Which SLURM job was given a run, and whether the queue still has it."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from localformer.errors import UserError
from localformer.files import write_text
from localformer.runs.folder import RunFolder

ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"),
)
# NFS can go on saying that a file is missing for a minute after another node has written it.
FILE_DELAY_SECONDS = 90


class QueueError(UserError):
    """SLURM did not answer. That says nothing about the jobs."""


@dataclass(frozen=True)
class Submission:
    """Written before sbatch is called, and found again by the job's name, so no job is ever unaccounted for."""

    name: str
    index: int
    logs: str
    needs: str | None = None  # the folder of the run that its job waits for

    def write(self, folder: RunFolder) -> None:
        write_text(folder.submission, json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: RunFolder) -> "Submission | None":
        """None if there is none. If it is damaged, the run's lock still keeps a second job out."""
        try:
            return cls(**json.loads(folder.submission.read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def log(self) -> Path | None:
        """submitit names it JOB_INDEX_0_log.out, or JOB_0_log.out when an array has one job."""
        logs = Path(self.logs).glob("*_0_log.out")
        return next((path for path in logs if path.name.split("_")[1:-2] in ([], [str(self.index)])), None)


class Queued(NamedTuple):
    id: str
    state: str
    reason: str  # why it waits

    @property
    def has_started(self) -> bool:
        return self.state in ("RUNNING", "COMPLETING", "COMPLETED")

    def __str__(self) -> str:
        why = "" if self.has_started or self.reason == "None" else f" ({self.reason})"
        return f"SLURM job {self.id}, {self.state.lower()}{why}"


def queued(submissions: Collection[Submission]) -> dict[Submission, Queued]:
    """Those that wait or run. One that has only just completed counts too."""
    if not submissions or not shutil.which("squeue"):
        return {}
    names = ",".join({submission.name for submission in submissions})
    command = [
        "squeue",
        "--noheader",
        "--array",
        "--all",
        "--states=all",
        f"--name={names}",
        "--format=%j %K %i %T %e %r",
    ]
    in_seconds = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        listing = subprocess.run(
            command, capture_output=True, text=True, timeout=120, check=True, env=in_seconds
        ).stdout
    except subprocess.SubprocessError as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise QueueError(f"Cannot ask SLURM which jobs are queued: {reason}. Try again later.") from error
    jobs = {
        (name, int(index) if index.isdecimal() else 0): Queued(job, state, reason)
        for name, index, job, state, end, reason in (line.split(maxsplit=5) for line in listing.splitlines())
        if state not in ENDED
        or (state == "COMPLETED" and end.isdecimal() and time.time() - int(end) < FILE_DELAY_SECONDS)
    }
    return {each: jobs[each.name, each.index] for each in submissions if (each.name, each.index) in jobs}

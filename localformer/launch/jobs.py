"""One job of a sweep: running it, finding it in SLURM's queue, and reporting its state.

A run is done when its `result.json` exists.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from localformer.config.schema import JobConfig, RunConfig
from localformer.errors import UserError
from localformer.evaluate import evaluate
from localformer.files import write_text
from localformer.provenance.source import Snapshot
from localformer.provenance.versions import OtherCode
from localformer.runs.decision import Action, MixedCode, StoredRun, decide
from localformer.runs.failures import explain
from localformer.runs.finding import run_path, stored_record
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import format_progress, read_metrics
from localformer.runs.record import RunRecord
from localformer.runs.reuse import matching_result
from localformer.train import train

Work = Callable[[Any], None]


def execute(configs: Sequence[Any], work: Work | None = None) -> str | None:
    """Call `work` (by default, train or evaluate) on each config. Returns the cause of a failure, or None."""
    try:
        for config in configs:
            (work or (train if isinstance(config, RunConfig) else evaluate))(config)
    except Exception as error:
        sys.stderr.write(f"Error: {explain(error)}\n")
        return explain(error)
    return None


ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"),
)
# NFS can go on saying that a file is missing for a minute after another node has written it.
FILE_DELAY_SECONDS = 90


class QueueError(UserError):
    """SLURM did not answer, so the state of the jobs is unknown."""


@dataclass(frozen=True)
class Submission:
    """A run's slurm.json. It is written before sbatch runs and holds the job's name, so no job is ever lost."""

    name: str
    index: int
    logs: str
    needs: str | None = None  # the folder of the run that its job waits for

    def write(self, folder: RunFolder) -> None:
        write_text(folder.submission, json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: RunFolder) -> "Submission | None":
        """None if slurm.json is missing or damaged. The run's lock still keeps a second job out."""
        try:
            return cls(**json.loads(folder.submission.read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def log(self) -> Path | None:
        """The job's log: JOB_INDEX_0_log.out, or JOB_0_log.out when an array has one job."""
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
    """The submissions that are pending or running, or that completed within FILE_DELAY_SECONDS."""
    if not submissions or not shutil.which("squeue"):
        return {}
    names = ",".join({submission.name for submission in submissions})
    every_job = ["squeue", "--noheader", "--array", "--all", "--states=all"]
    command = [*every_job, f"--name={names}", "--format=%j %K %i %T %e %r"]
    env = os.environ | {"SLURM_TIME_FORMAT": "%s"}  # in seconds
    try:
        squeue = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True, env=env)
    except subprocess.SubprocessError as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise QueueError(f"Cannot ask SLURM which jobs are queued: {reason}. Try again later.") from error
    rows = (line.split(maxsplit=5) for line in squeue.stdout.splitlines())
    jobs = {
        (name, int(index) if index.isdecimal() else 0): Queued(job, state, reason)
        for name, index, job, state, end, reason in rows
        if state not in ENDED
        or (state == "COMPLETED" and end.isdecimal() and time.time() - int(end) < FILE_DELAY_SECONDS)
    }
    return {each: jobs[each.name, each.index] for each in submissions if (each.name, each.index) in jobs}


Resources = tuple[tuple[str, int], ...]  # each a name in `hydra.launcher`, and its value
STATES = ("done", "running", "pending", "failed", "collapsed", "missing")


@dataclass(frozen=True)
class Job:
    config: JobConfig
    needs: Path | None = None  # the folder of a job that must be done first
    rescorings: tuple[JobConfig, ...] = ()  # the same run, to be scored in other ways afterwards
    resources: Resources = ()  # what it asks SLURM for, where that is less than the sweep's request

    @cached_property
    def path(self) -> Path:
        return run_path(self.config)

    @property
    def configs(self) -> list[JobConfig]:
        return [self.config, *self.rescorings]


class State(NamedTuple):
    name: str
    detail: str = ""
    slurm_job: str | None = None  # its id, while the queue has it
    other_code: OtherCode | None = None  # what keeps an unfinished run from resuming under today's code
    is_redone: bool = False  # the state is "missing" because again=true will move the stored run aside

    @property
    def is_live(self) -> bool:
        return self.name in ("running", "pending")


def tally(states: Sequence[State]) -> str:
    counts = Counter(state.name for state in states)
    return ", ".join(f"{counts[name]} {name}" for name in STATES if counts[name])


def describe(path: Path, state: State) -> str:
    return f"{state.name:<9} {path}" + "".join(f"\n{'':10}{line}" for line in state.detail.splitlines())


def survey(runs: Sequence[Job | Path], snapshot: Snapshot | None = None) -> list[State]:
    """The state of each job or run folder. Stored code is compared with `snapshot`, by default the current code."""
    snapshot = snapshot or Snapshot()
    folders = [RunFolder(run.path if isinstance(run, Job) else run) for run in runs]
    submissions = [Submission.read(folder) for folder in folders]
    # The queue is read before the results, or a job that finished in between would look lost.
    undone = [each for each, run in zip(submissions, runs, strict=True) if each and not _is_done(run)]
    waiting = queued(undone)
    states, redone = [], set[Path]()
    for run, folder, submission in zip(runs, folders, submissions, strict=True):
        job = waiting.get(submission) if submission else None
        try:
            stored = _stored(run, folder, snapshot)
            if (
                isinstance(run, Job)
                and stored
                and not job
                and (reason := _reason_to_redo(run, stored, redone))
            ):
                redone.add(run.path)
                states.append(State("missing", f"{reason} It will be made again.", is_redone=True))
            else:
                states.append(_under_todays_code(_state(run, folder, job), stored))
        except (UserError, OSError) as error:  # one damaged run must not hide the others
            states.append(State("failed", str(error)))
    return states


def _stored(run: Job | Path, folder: RunFolder, snapshot: Snapshot) -> StoredRun | None:
    """None for a folder whose settings cannot be read."""
    if isinstance(run, Job):
        return StoredRun(run.config, folder, snapshot)
    record = stored_record(folder)
    return StoredRun(record.config, folder, snapshot) if record else None


def _reason_to_redo(job: Job, stored: StoredRun, redone: Collection[Path]) -> str | None:
    """Asks `decide`, as the job's own command would. Raises what that command would refuse."""
    # A finished evaluation is not started, so it is redone only with again=true.
    is_settled = not (isinstance(job.config, RunConfig) or job.config.again) and _is_done(job)
    if stored.folder.is_claimed() or is_settled:
        return None
    if job.needs in redone and stored.has_work:
        return f"It needs {job.needs}, which is made again."
    with suppress(MixedCode):  # the state keeps the run's progress, and has `other_code`
        if decide(stored).action is Action.REDO:
            return stored.difference_from_today
    return None


def _result(run: Job | Path) -> RunRecord | None:
    if isinstance(run, Path):
        return RunFolder(run).read_result()
    results = [matching_result(config, RunFolder(run.path)) for config in run.configs]
    return results[0] if all(results) else None


def _is_done(run: Job | Path) -> bool:
    try:
        return _result(run) is not None
    except UserError:
        return False


def _state(run: Job | Path, folder: RunFolder, job: Queued | None) -> State:
    with suppress(FileNotFoundError):  # listing a folder makes NFS ask the server about the files in it
        os.listdir(folder.path)  # noqa: PTH208
    claimed = folder.is_claimed()
    result, lines = _result(run), read_metrics(folder.metrics)
    if result and result.collapse:
        return State("collapsed", folder.read_failure() or result.collapse)
    if result:
        return State("done", format_progress(lines, with_time=False))
    progress = format_progress(lines)
    # A completed job stays in the queue briefly. Any result that it left here covers other evaluation cells.
    if job and not (job.state == "COMPLETED" and folder.result.exists()):
        name = "running" if job.has_started else "pending"
        return State(name, "; ".join(filter(None, [progress, str(job)])), job.id)
    if claimed:
        return State("running", progress)
    folder.read_record()  # raises if the record is damaged
    if failure := _failure(folder):
        submission = Submission.read(folder)
        logs = [path for path in (folder.log, submission and submission.log()) if path and path.exists()]
        see = f"Log: {', '.join(map(str, logs))}" if logs else ""
        return State("failed", "\n".join(filter(None, [failure, progress, see])))
    if folder.checkpoint.exists():
        return State("missing", f"stopped at {progress or 'a checkpoint'}; it will resume")
    return State("missing")


def _failure(folder: RunFolder) -> str | None:
    """Why an unfinished, idle run failed, or None. SLURM cancels a job whose parent failed."""
    if failure := folder.read_failure():
        return failure.partition("\nTraceback")[0]
    if (submission := Submission.read(folder)) is None:
        return None
    if submission.needs and (parent := RunFolder(Path(submission.needs))).path.exists():
        is_over = parent.failure.exists() or not parent.result.exists()
        if is_over and (cause := _failure(parent)):
            return f"It needs {parent.path}, which failed: {cause}"
    return "Its SLURM job left the queue without a result."


def _under_todays_code(state: State, stored: StoredRun | None) -> State:
    if not (stored and (state.is_live or stored.has_work)):
        return state
    try:
        changed = stored.other_code
    except UserError:  # the run's `imports` modules have moved. The job itself will report that
        return state
    if not changed:
        return state
    # A live job has its own copy of the code, and an evaluation starts anew by itself.
    is_stuck = isinstance(stored.config, RunConfig) and not (state.is_live or stored.folder.result.exists())
    label = f"It was {'begun' if is_stuck else 'made'} by earlier code. What differs: {changed}"
    return state._replace(detail=f"{state.detail}\n{label}".strip(), other_code=changed if is_stuck else None)

"""Starting every job that is missing, under SLURM or on this machine, and waiting for them.

Local jobs run one after another from a snapshot of the code. A runner process imports the snapshot and torch
once. It then forks for each job, so that not even a crash ends the others.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from localformer.config.schema import JobConfig, from_settings
from localformer.errors import UserError
from localformer.launch.from_snapshot import python_in
from localformer.launch.jobs import Job, QueueError, State, Submission, describe, execute, survey, tally
from localformer.launch.slurm import Request, submit
from localformer.runs.again import set_aside
from localformer.runs.decision import mixed_code_message
from localformer.runs.folder import RunFolder, explain_kill
from localformer.runs.reuse import has_finished_well, run_path
from localformer.runs.source import Snapshot
from localformer.training.context import SIGNALS, end_with_parent, handling


def complete(jobs: Sequence[Job], snapshot: Snapshot, request: Request | None = None) -> list[str]:
    """Give every job one attempt, and describe those that are still not done. A live job counts as its attempt.

    The jobs go to SLURM with `request`, or run locally without one. A job must be listed after the job that it needs.
    """
    states = survey(jobs, snapshot)
    refuse_other_code(jobs, states)
    # Move all redone runs aside now. Otherwise a run that starts from one of them would look done until its turn.
    for job, state in zip(jobs, states, strict=True):
        if state.is_redone and job.path.exists():  # an evaluation has moved with its run
            print(f"The earlier run is kept as {set_aside(RunFolder(job.path))}", flush=True)
    attempted, causes = set[Path](), dict[Path, str]()
    printed, pause = "", 1.0
    while True:
        by_path = {job.path: state for job, state in zip(jobs, states, strict=True)}
        attempted |= {path for path, state in by_path.items() if state.name not in ("missing", "failed")}
        summary = tally(states)
        if summary != printed:
            print(f"Runs: {summary}", flush=True)
            printed = summary
        if ready := _ready([job for job in jobs if job.path not in attempted], by_path, request is not None):
            attempted |= {job.path for job in ready}
            if request is None:
                causes |= run_locally(ready, snapshot)
            else:
                in_queue = {path: state.slurm_job for path, state in by_path.items() if state.slurm_job}
                submit(request, ready, snapshot, in_queue)
        elif any(state.is_live for state in states):
            time.sleep(pause)
            pause = min(pause * 1.1, 60)  # a long wait asks the scheduler once a minute
        else:
            unfinished = [job for job in jobs if by_path[job.path].name != "done"]
            return [describe(job.path, _outcome(job, by_path, causes)) for job in unfinished]
        states = _patient_survey(jobs, snapshot)


def other_code_message(jobs: Sequence[Job], states: Sequence[State]) -> str | None:
    changed = {
        job.path: state.other_code for job, state in zip(jobs, states, strict=True) if state.other_code
    }
    return mixed_code_message(changed, jobs[0].config) if changed else None


def refuse_other_code(jobs: Sequence[Job], states: Sequence[State]) -> None:
    """Refuse the sweep before any job starts, if an unfinished run began under different code."""
    if message := other_code_message(jobs, states):
        raise UserError(message)


def _ready(jobs: Sequence[Job], states: dict[Path, State], can_queue: bool) -> list[Job]:
    """The jobs that can be started: their dependency, if any, is done, is started with them, or is in SLURM's queue."""
    coming = {
        path for path, state in states.items() if state.name == "done" or (can_queue and state.slurm_job)
    }
    ready = []
    for job in jobs:
        if job.needs is None or job.needs in coming:
            ready.append(job)
            coming.add(job.path)
    return ready


def _patient_survey(jobs: Sequence[Job], snapshot: Snapshot) -> list[State]:
    while True:
        try:
            return survey(jobs, snapshot)
        except QueueError as error:
            print(error, flush=True)
            time.sleep(60)


def _outcome(job: Job, states: dict[Path, State], causes: dict[Path, str]) -> State:
    """The job's final state. A job that was refused or never started left no failure note in its folder."""
    if (state := states[job.path]).name != "missing":
        return state
    if job.path in causes:
        return State("failed", causes[job.path])
    return State("missing", f"It needs {job.needs}, which is not done.") if job.needs else state


PRELOADED = ("localformer.classification.task", "localformer.training.processes")
JOBS = "jobs.json"  # in the snapshot's folder, where job N also leaves the cause of its failure as N.txt


def run_locally(jobs: Sequence[Job], snapshot: Snapshot) -> dict[Path, str]:
    """Run the jobs in turn, and return the cause of each failure. A job whose dependency failed is skipped."""
    configs = [config for job in jobs for config in job.configs]
    # Beside the runs, since a system may clear its temporary files during a sweep of weeks.
    sweeps = Path(configs[0].runs_dir, ".sweeps")
    try:
        sweeps.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix="local-", dir=sweeps)
        folder = Path(scratch.name)
        snapshot.write(folder, configs)
    except OSError as error:
        raise UserError(f"Cannot write to {sweeps}: {error.strerror}. Set runs_dir.") from error
    with scratch:
        listed = [[[*map(asdict, job.configs)], job.needs and str(job.needs)] for job in jobs]
        (folder / JOBS).write_text(json.dumps(listed))
        runner = subprocess.Popen([*python_in(folder), "-m", __name__, folder, str(os.getpid())])
        with _passing_signals_to(runner):
            runner.wait()
        if runner.returncode:
            raise SystemExit(runner.returncode if runner.returncode > 0 else 128 - runner.returncode)
        causes = {job.path: folder / f"{number}.txt" for number, job in enumerate(jobs)}
        return {path: cause.read_text(encoding="utf-8") for path, cause in causes.items() if cause.exists()}


@contextmanager
def _passing_signals_to(child: Any) -> Iterator[None]:
    """Pass a stop signal on to `child`, and end the whole sweep once the child has saved and exited."""
    received = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        with suppress(ProcessLookupError):
            # A terminal sends Ctrl-C to the child too, and a second one would not wait for the save.
            os.kill(child.pid, signal.SIGTERM)

    with handling(SIGNALS, handle):
        yield
    if received:
        raise SystemExit(128 + received[0])


def _run_jobs(folder: Path, parent: int) -> None:
    listed = json.loads((folder / JOBS).read_bytes())
    needs_digits = any(
        each["dataset"]["name"] in ("digits", "digit_scenes") for job, _ in listed for each in job
    )
    for module in (*PRELOADED, *(["sklearn.datasets"] if needs_digits else [])):
        import_module(module)
    Snapshot().source(from_settings(listed[0][0][0])).code  # noqa: B018  (each job then finds the digests cached)
    for number, (settings, needs) in enumerate(listed):
        if needs is None or has_finished_well(RunFolder(Path(needs))):
            _run_job([*map(from_settings, settings)], folder / f"{number}.txt", parent)


def _run_job(configs: list[JobConfig], cause: Path, parent: int) -> None:
    run = RunFolder(run_path(configs[0]))
    if Submission.read(run):
        run.submission.unlink()
    process = multiprocessing.get_context("fork").Process(target=_forked, args=(configs, cause))
    process.start()
    with _passing_signals_to(process):
        while process.is_alive():
            if os.getppid() != parent:  # the sweep was killed outright. The job then saves and stops
                os._exit(1)
            process.join(0.5)
    status = process.exitcode or 0
    if status - 128 in SIGNALS or -status in SIGNALS:
        raise SystemExit(status if status > 0 else 128 - status)
    if status < 0:
        text = f"The job {explain_kill(signal.Signals(-status).name)}"
        with suppress(OSError):
            cause.write_text(text)
            run.note_failure(text)


def _forked(configs: list[JobConfig], cause: Path) -> None:
    end_with_parent(signal.SIGTERM)
    try:
        if failure := execute(configs):
            cause.write_text(failure, encoding="utf-8", errors="backslashreplace")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    try:
        _run_jobs(Path(sys.argv[1]), int(sys.argv[2]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)

"""Starting every job that is missing, under SLURM or on this machine, and waiting for them."""

import time
from collections.abc import Sequence
from pathlib import Path

from localformer.errors import UserError
from localformer.launch.jobs import Job, QueueError, State, describe, survey, tally
from localformer.launch.local import run_locally
from localformer.launch.slurm import Request, submit
from localformer.provenance.source import Snapshot
from localformer.runs.again import set_aside
from localformer.runs.decision import mixed_code_message
from localformer.runs.folder import RunFolder


def complete(jobs: Sequence[Job], snapshot: Snapshot, request: Request | None = None) -> list[str]:
    """Give every job one attempt, and describe those that are still not done. A live job counts as its attempt.

    The jobs go to SLURM with `request`, or run locally without one. A job must be listed after the job that it needs.
    """
    states = survey(jobs, snapshot)
    refuse_other_code(jobs, states)
    # Move all redone runs aside now. Otherwise a run that starts from one of them would look done until its turn.
    for job, state in zip(jobs, states, strict=True):
        if state.is_redone and job.path.exists():  # an evaluation has moved with its run
            set_aside(RunFolder(job.path), state.detail)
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
    changed = {job.path: code for job, state in zip(jobs, states, strict=True) if (code := state.other_code)}
    return mixed_code_message(changed, jobs[0].config) if changed else None


def refuse_other_code(jobs: Sequence[Job], states: Sequence[State]) -> None:
    """Refuse the sweep before any job starts, if an unfinished run began under different code."""
    if message := other_code_message(jobs, states):
        raise UserError(message)


def _ready(jobs: Sequence[Job], states: dict[Path, State], can_queue: bool) -> list[Job]:
    """The jobs that can be started: their dependency, if any, is done, is started with them, or is in SLURM's queue."""
    coming = {path for path, each in states.items() if each.name == "done" or (can_queue and each.slurm_job)}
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

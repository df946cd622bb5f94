"""Starting every job that is missing, at once, and waiting for them."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from localformer.errors import UserError, first_few
from localformer.launch.local import run_locally
from localformer.launch.queue import QueueError
from localformer.launch.slurm import Request, submit
from localformer.launch.state import Job, State, describe, survey, tally
from localformer.runs.changes import ways_on
from localformer.runs.source import Snapshot


def complete(jobs: Sequence[Job], snapshot: Snapshot, request: Request | None = None) -> list[str]:
    """Give every job one attempt, and describe those that are still not done. A live job counts as its attempt.

    The jobs go to SLURM with `request`, and run here without one. Each stands after the job that it needs.
    """
    states = survey(jobs, snapshot)
    refuse_other_code(jobs, states)
    attempted, causes = set[Path](), dict[Path, str]()
    printed, pause = "", 1.0
    while True:
        by_path = {job.path: state for job, state in zip(jobs, states, strict=True)}
        attempted |= {path for path, state in by_path.items() if state.name not in ("missing", "failed")}
        if (summary := tally(states)) != printed:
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
    if not changed:
        return None
    config, listed = jobs[0].config, first_few(list(changed), 5, "\n  ")
    runs = os.path.commonpath([*changed]) if config.run_dir else config.runs_dir
    advice = ways_on(changed.values(), runs, config.imports)
    return f"{len(changed)} run(s) were made or submitted with other code:\n  {listed}\n{advice}"


def refuse_other_code(jobs: Sequence[Job], states: Sequence[State]) -> None:
    """Before anything starts, since new runs could not be compared with those. Only waiting for them is fine."""
    message = other_code_message(jobs, states)
    if message and any(state.name in ("outdated", "missing", "failed") for state in states):
        raise UserError(message)


def _ready(jobs: Sequence[Job], states: dict[Path, State], can_queue: bool) -> list[Job]:
    """Those that need nothing, or a job that is done, that is among them, or that SLURM can make them wait for."""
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
    """A job that was refused, or that never started, has no note in its folder."""
    if (state := states[job.path]).name != "missing":
        return state
    if job.path in causes:
        return State("failed", causes[job.path])
    return State("missing", f"It needs {job.needs}, which is not done.") if job.needs else state

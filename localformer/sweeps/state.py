"""Whether a job is done, running, failed or missing. Only `result.json` says done."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from localformer.config.identity import CELLS, differences, run_path
from localformer.config.schema import JobConfig
from localformer.errors import UserError
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import read_metrics
from localformer.sweeps.queue import Submission, queued

STATES = ("done", "running", "failed", "missing")


class State(NamedTuple):
    name: str
    detail: str = ""


def matching_result(config: JobConfig, folder: RunFolder | None = None) -> dict[str, Any] | None:
    """The job's result, by default from its own folder. One of other settings is an error."""
    folder = folder or RunFolder(run_path(config))
    if (result := folder.read_result()) is None:
        return None
    settings = asdict(config)
    if changed := differences(result["config"], settings):
        raise UserError(
            f"{folder.result} is from other settings ({'; '.join(changed)}). Move that folder away."
        )
    covered = all(set(settings[key]) <= set(result["config"][key]) for key in CELLS if key in settings)
    return result if covered else None


def survey(configs: Sequence[JobConfig]) -> list[State]:
    folders = [RunFolder(run_path(config)) for config in configs]
    submissions = [Submission.read(folder) for folder in folders]
    # The queue is read before the results, or a job that finished in between would look lost.
    waiting = queued(
        [
            each
            for each, folder in zip(submissions, folders, strict=True)
            if each and not folder.result.exists()
        ]
    )
    return [
        _state(config, folder, submission, waiting.get(submission) if submission else None)
        for config, folder, submission in zip(configs, folders, submissions, strict=True)
    ]


def _state(config: JobConfig, folder: RunFolder, submission: Submission | None, job: str | None) -> State:
    claimed = folder.is_claimed()
    try:
        if matching_result(config) is not None:
            return State("done")
    except UserError as error:
        return State("failed", str(error))
    lines = read_metrics(folder.metrics)
    reached = f"at step {lines[-1]['step']:,}" if lines else ""
    if job or claimed:
        return State("running", ", ".join(filter(None, [job, reached])))
    logs = [path for path in (folder.log, submission and submission.log()) if path and path.exists()]
    see = f"\nLog: {', '.join(map(str, logs))}" if logs else ""
    if folder.failure.exists():
        return State("failed", folder.failure.read_text(encoding="utf-8").strip() + see)
    if submission:
        return State("failed", f"Its SLURM job left the queue without a result.{see}")
    return State("missing", f"stopped {reached}; it will resume" if folder.checkpoint.exists() else "")

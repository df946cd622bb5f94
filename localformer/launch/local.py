"""Running jobs on this machine, one after another, from a snapshot of the code.

A process of its own, the runner, imports the snapshot and torch once. It then forks for each job, so that not even
a crash ends the others.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from localformer.config.schema import JobConfig
from localformer.config.stored import from_settings
from localformer.errors import UserError
from localformer.launch.execute import execute
from localformer.launch.from_snapshot import python_in
from localformer.launch.queue import Submission
from localformer.launch.state import Job
from localformer.runs.failures import explain_kill
from localformer.runs.folder import RunFolder
from localformer.runs.paths import has_finished_well, run_path
from localformer.runs.source import Snapshot
from localformer.training.stopping import SIGNALS, end_with_parent, handling

PRELOADED = ("localformer.classification.task", "localformer.training.loop", "localformer.launch.ranks")
JOBS = "jobs.json"  # in the snapshot's folder, where job N also leaves the cause of its failure as N.txt


def run_locally(jobs: Sequence[Job], snapshot: Snapshot) -> dict[Path, str]:
    """Returns why each job failed that did. One that needs a job that did not finish well is left out."""
    configs = [config for job in jobs for config in job.configs]
    # Beside the runs, since a system may clear its temporary files during a sweep of weeks.
    sweeps = Path(configs[0].runs_dir, ".sweeps")
    try:
        sweeps.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix="local-", dir=sweeps)
        snapshot.write(folder := Path(scratch.name), configs)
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
    """A stop signal is meant for the whole sweep. It ends this process once the child has saved and stopped."""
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
        with suppress(OSError):
            cause.write_text(text := f"The job {explain_kill(signal.Signals(-status).name)}")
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

"""Running a sweep's jobs on this machine, from a snapshot of the code.

A runner process imports the snapshot and torch once. It then forks for each job, so that not even a crash ends the
others. The jobs run one after another, but a nano cannot keep several cores busy, so nanos on a CPU run side by side.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import import_module
from math import prod
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from localformer.config.schema import JobConfig, RunConfig, from_settings
from localformer.config.sizes import image_shape
from localformer.errors import UserError
from localformer.launch.from_snapshot import python_in
from localformer.launch.jobs import Job, Submission, execute
from localformer.machine import memory
from localformer.provenance.source import Snapshot
from localformer.runs.failures import explain_kill
from localformer.runs.finding import has_finished_well, run_path
from localformer.runs.folder import RunFolder
from localformer.training.context import SIGNALS, end_with_parent, handling

PRELOADED = ("localformer.classification.task", "localformer.training.processes")
JOBS = "jobs.json"  # in the snapshot's folder, where job N also leaves the cause of its failure as N.txt
# Jobs run side by side if no micro-batch has more pixels than this. Each such job needs less than JOB_BYTES.
MOST_PIXELS, JOB_BYTES = 2**18, 3 * 2**30


def run_locally(jobs: Sequence[Job], snapshot: Snapshot) -> dict[Path, str]:
    """Run the jobs, and return the cause of each failure. A job whose dependency failed is skipped."""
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
        with _passing_signals_to([runner]):
            runner.wait()
        if runner.returncode:
            raise SystemExit(runner.returncode if runner.returncode > 0 else 128 - runner.returncode)
        causes = {job.path: folder / f"{number}.txt" for number, job in enumerate(jobs)}
        return {path: cause.read_text(encoding="utf-8") for path, cause in causes.items() if cause.exists()}


@contextmanager
def _passing_signals_to(children: Collection[subprocess.Popen | BaseProcess]) -> Iterator[list[int]]:
    """Pass a stop signal on to these processes, and end the whole sweep after the block. Yields the signals so far."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        _stop(children)

    with handling(SIGNALS, handle):
        yield received
    if received:
        raise SystemExit(128 + received[0])


def _stop(children: Iterable[subprocess.Popen | BaseProcess]) -> None:
    """By SIGTERM. A terminal sends Ctrl-C to the child too, and a second one would not wait for the save."""
    for child in children:
        child.terminate()


class _Waiting(NamedTuple):
    configs: list[JobConfig]
    needs: Path | None
    cause: Path  # the file for the cause of its failure

    @property
    def path(self) -> Path:
        return run_path(self.configs[0])

    @property
    def output(self) -> Path:
        return self.cause.with_suffix(".out")


def _run_jobs(folder: Path, parent: int) -> None:
    waiting = [
        _Waiting([*map(from_settings, settings)], needs and Path(needs), folder / f"{number}.txt")
        for number, (settings, needs) in enumerate(json.loads((folder / JOBS).read_bytes()))
    ]
    needs_digits = any(job.configs[0].dataset.name in ("digits", "digit_scenes") for job in waiting)
    for module in (*PRELOADED, *(["sklearn.datasets"] if needs_digits else [])):
        import_module(module)
    Snapshot().source(waiting[0].configs[0]).code  # noqa: B018  (each job then finds the digests cached)
    at_once, threads = _side_by_side(waiting)
    running: dict[BaseProcess, _Waiting] = {}
    with _passing_signals_to(running.keys()) as received:
        while running or (waiting and not received):
            while not received and len(running) < at_once and (job := _take_ready(waiting, running.values())):
                running[_start(job, threads)] = job
            if os.getppid() != parent:  # the sweep was killed outright. The jobs then save and stop
                os._exit(1)
            wait([process.sentinel for process in running], timeout=0.5 if running else 0)
            for process in list(running):
                status = process.exitcode
                if status is not None and (number := _finish(running.pop(process), status)):
                    received.append(number)
                    _stop(running)


def _side_by_side(jobs: Sequence[_Waiting]) -> tuple[int, int | None]:
    """How many jobs run at once, and the threads of each if that is more than one job."""
    import torch

    trainings = [job.configs[0] for job in jobs if isinstance(job.configs[0], RunConfig)]
    # Unlike `is_available`, `device_count` leaves CUDA fit for a fork.
    if torch.cuda.device_count() or not all(map(_is_small, trainings)):
        return 1, None
    at_once = min(torch.get_num_threads(), len(trainings), memory() // JOB_BYTES)
    return (at_once, torch.get_num_threads() // at_once) if at_once > 1 else (1, None)


def _is_small(config: RunConfig) -> bool:
    train = config.train
    pixels = min(train.batch_size, train.micro_batch_size) * prod(image_shape(config.dataset.image_size))
    return config.model.name.endswith("_nano") and (train.devices or 1) == 1 and pixels <= MOST_PIXELS


def _take_ready(waiting: list[_Waiting], running: Iterable[_Waiting]) -> _Waiting | None:
    """Take the first job that can start out of `waiting`, and drop those before it whose dependency has failed."""
    unfinished = {job.path for job in running}
    for job in list(waiting):
        if job.needs in unfinished:
            unfinished.add(job.path)
            continue
        waiting.remove(job)
        if job.needs is None or has_finished_well(RunFolder(job.needs)):
            return job
    return None


def _start(job: _Waiting, threads: int | None) -> BaseProcess:
    run = RunFolder(job.path)
    if Submission.read(run):
        run.submission.unlink()
    if threads and not run.result.exists():
        print(
            f"Started {run.path}. Its output follows when it ends, and {run.log.name} has it now.", flush=True
        )
    process = multiprocessing.get_context("fork").Process(target=_forked, args=(job, threads))
    process.start()
    return process


def _finish(job: _Waiting, status: int) -> int | None:
    """Report a job that has exited. Returns the stop signal that ended it, if one did."""
    if job.output.exists():
        sys.stdout.buffer.write(job.output.read_bytes())
        sys.stdout.flush()
    if status - 128 in SIGNALS or -status in SIGNALS:
        return status - 128 if status > 0 else -status
    if status < 0:
        text = f"The job {explain_kill(signal.Signals(-status).name)}"
        with suppress(OSError):
            job.cause.write_text(text)
            RunFolder(job.path).note_failure(text)
    return None


def _forked(job: _Waiting, threads: int | None) -> None:
    # The runner's handler would pass a signal on to the other jobs, and stop nothing here.
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    end_with_parent(signal.SIGTERM)
    if threads:
        import_module("torch").set_num_threads(threads)
        with job.output.open("wb") as output:  # or the lines and progress bars of the jobs would run together
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
    try:
        if failure := execute(job.configs):
            job.cause.write_text(failure, encoding="utf-8", errors="backslashreplace")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    try:
        _run_jobs(Path(sys.argv[1]), int(sys.argv[2]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)

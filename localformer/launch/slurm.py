"""Submitting jobs as SLURM arrays, through submitit.

Each job carries its own settings, and runs from a snapshot of the code. So one array can hold any mix of jobs, and
editing the checkout changes nothing that is queued or requeued.
"""

import os
import re
import shlex
import shutil
import signal
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from localformer.config.schema import from_settings
from localformer.data.cifar import download_if_missing
from localformer.errors import UserError, require
from localformer.files import Json
from localformer.launch.from_snapshot import python_in
from localformer.launch.jobs import Job, Resources, Submission, Work, execute
from localformer.provenance.source import Snapshot
from localformer.runs.decision import StoredRun, check_files_are_safe
from localformer.runs.folder import RunFolder
from localformer.training.context import handling

Request = Mapping[str, Any]  # what each job asks for, under the names of Hydra's `hydra.launcher.*`
# In SLURM 22.05 to 23.02, srun does not inherit the job's --cpus-per-task, and its task would get one core.
INHERIT_CPUS = 'export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'
# A job that is pre-empted with a grace time saves and exits, which SLURM may take for a failure. So it requeues
# itself. `scancel` sends the same signal, but that job is no longer RUNNING. SLURM does not count `scontrol requeue`
# towards MaxBatchRequeue.
REQUEUE_IF_PREEMPTED = """\
status=$?
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
if [ $status -ne 0 ] && scontrol --oneliner show job $job | grep -q 'JobState=RUNNING.* PreemptTime=[0-9]'; then
    scontrol requeue $job
fi
exit $status"""
# The names that Hydra and submitit spell differently.
SBATCH_NAMES = {"timeout_min": "time", "mem_gb": "mem", "tasks_per_node": "ntasks_per_node"}


@dataclass
class _Requeueable(submitit.helpers.Checkpointable):
    """submitit requeues only a Checkpointable, which it calls again with the same settings."""

    work: Work | None

    def __call__(self, settings: list[Json]) -> None:
        if execute([*map(from_settings, settings)], self.work):
            raise SystemExit(1)  # or SLURM would show COMPLETED, and start the jobs that depend on this one


def submit(
    request: Request,
    jobs: Sequence[Job],
    snapshot: Snapshot,
    in_queue: Mapping[Path, str] | None = None,
    work: Work | None = None,
) -> None:
    """Queue all the jobs and return. Each trains or evaluates, or else calls `work` with its settings.

    A job waits for the job that it needs, if that job is earlier in `jobs` or has its id in `in_queue`.
    """
    require(shutil.which("sbatch"), "There is no sbatch here. Use a cluster's login node, or run locally.")
    configs = [config for job in jobs for config in job.configs]
    for job in jobs:
        check_files_are_safe(StoredRun(job.config, RunFolder(job.path), snapshot))
    for config in configs:  # here, since compute nodes often have no network
        dataset = vars(config)["dataset"]
        download_if_missing(dataset.name, dataset.root)
    name = f"localformer-{uuid.uuid4().hex[:8]}"
    home = Path(configs[0].runs_dir, ".sweeps", name)
    if pattern := re.search(r"%\d*[%A-Za-z]", str(home)):
        raise UserError(
            f"SLURM would expand the {pattern[0]} in {home.parents[1]}. Choose a runs_dir without %."
        )
    try:
        snapshot.write(home / "code", configs)
    except OSError as error:
        raise UserError(f"Cannot write to {home}: {error.strerror}. Set runs_dir.") from error
    if work:  # `work` saves no checkpoint, so a requeue would gain nothing
        request = {**request, "max_num_timeout": 0}
    ids, arrays = dict(in_queue or {}), []
    # submitit writes the jobs' files after sbatch returns. Exiting in between would leave the array without them.
    with handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), signal.SIG_IGN), _outside_this_job():
        for number, ((needs, resources), members) in enumerate(_arrays(jobs, ids).items()):
            array = Submission(f"{name}-{number}", 0, str(home / str(number)), str(needs) if needs else None)
            executor = _executor({**request, **dict(resources)}, array, after=ids[needs] if needs else None)
            queued = _submit_array(executor, array, members, snapshot, work)
            ids |= {job.path: job_id for job, job_id in zip(members, queued, strict=True)}
            arrays.append(queued[0].partition("_")[0])
    print(f"Submitted {len(jobs)} job(s) as {name}, with their code and logs in {home}", flush=True)
    if work is None:
        print(f"The jobs no longer need this process. To cancel them: scancel {' '.join(arrays)}", flush=True)


def _arrays(
    jobs: Sequence[Job], in_queue: Mapping[Path, str]
) -> dict[tuple[Path | None, Resources], list[Job]]:
    """An array has one dependency and one request. Each array comes after those that it waits for."""
    unfinished, arrays = {*in_queue, *(job.path for job in jobs)}, defaultdict(list)
    for job in jobs:
        arrays[job.needs if job.needs in unfinished else None, job.resources].append(job)
    return arrays


def _submit_array(
    executor: "_Executor", array: Submission, jobs: Sequence[Job], snapshot: Snapshot, work: Work | None
) -> list[str]:
    folders = [RunFolder(job.path) for job in jobs]
    new = [folder for folder in folders if not folder.path.exists()]
    for index, (job, folder) in enumerate(zip(jobs, folders, strict=True)):
        if not folder.has_work():
            folder.describe(job.config, snapshot.source(job.config))
        replace(array, index=index).write(folder)
        folder.failure.unlink(missing_ok=True)
    try:
        submitted = executor.map_array(_Requeueable(work), [[*map(asdict, job.configs)] for job in jobs])
    except (FailedJobError, FailedSubmissionError) as error:
        for folder in folders:
            folder.submission.unlink()
        for folder in new:
            shutil.rmtree(folder.path)
        raise UserError(
            f"SLURM did not take the jobs:\n{str(error).strip()}\nCheck site.yaml, and repeat the command. "
            f"The script is in {array.logs}."
        ) from error
    return [each.job_id for each in submitted]


def sbatch_script(request: Request, jobs: int, runs: Path) -> str:
    """The first script that `submit` would give to sbatch. This works without SLURM."""
    array = Submission("localformer-ID-0", 0, str(runs / ".sweeps" / "localformer-ID" / "0"))
    return _executor(request, array).script(jobs)


class _Executor(submitit.SlurmExecutor):
    """A subclass, as submitit's plugins are, so that it can show its script on a machine without SLURM."""

    @classmethod
    def affinity(cls) -> int:
        return 1

    def script(self, jobs: int) -> str:
        self.parameters["map_count"] = jobs if jobs > 1 else None
        return self._make_submission_file_text(self._submitit_command_str, uid="")


def _executor(request: Request, array: Submission, after: str | None = None) -> _Executor:
    """`after` is the id of a job that must succeed first. If it fails, SLURM cancels this array."""
    parameters = {SBATCH_NAMES.get(key, key): value for key, value in request.items() if value is not None}
    parameters |= {"job_name": array.name, "setup": [INHERIT_CPUS, *request["setup"]]}
    # Some sites refuse submitit's own wckey.
    parameters |= {"teardown": [REQUEUE_IF_PREEMPTED], "wckey": None}
    if after:
        options = dict(parameters["additional_parameters"])
        dependency = ",".join(filter(None, [options.get("dependency"), f"afterok:{after}"]))
        options |= {"dependency": dependency, "kill-on-invalid-dep": "yes"}
        parameters["additional_parameters"] = options
    if "mem" in parameters:
        parameters["mem"] = f"{parameters['mem']}GB"
    python = shlex.join(python_in(Path(array.logs).absolute().with_name("code")))
    executor = _Executor(array.logs, max_num_timeout=parameters.pop("max_num_timeout"), python=python)
    executor.update_parameters(**parameters)
    return executor


@contextmanager
def _outside_this_job() -> Iterator[None]:
    """Hide the current job's SLURM_* variables, which a job submitted from it would inherit."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    with submitit.helpers.clean_env() if "SLURM_JOB_ID" in os.environ else nullcontext():
        os.environ.update(kept)  # these are the site's and the user's
        yield

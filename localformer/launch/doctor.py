"""Run the doctor's checks. The rehearsal (a short trial run) uses a scratch folder beside the run's folder."""

import json
import shutil
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

from localformer.config.schema import RunConfig
from localformer.errors import UserError
from localformer.files import Json, write_text
from localformer.inputs import changed_inputs, open_data
from localformer.launch.findings import (
    FAILURE,
    MEASUREMENT,
    OK,
    WARNING,
    Finding,
    data_finding,
    hang_findings,
    keep_measurement,
    machine_findings,
    measurements_path,
)
from localformer.provenance.source import Snapshot
from localformer.runs.decision import Action, StoredRun, decide
from localformer.runs.failures import explain
from localformer.runs.finding import run_path
from localformer.runs.folder import RunFolder
from localformer.runs.record import Facts, RunRecord
from localformer.runs.recovery import damage, whole_checkpoint
from localformer.runs.reuse import check_resume, refuse
from localformer.train import task_type
from localformer.training.context import job_context
from localformer.training.placement import is_first_process

REPORT = "report.json"
REQUEST = ".request.json"  # the real run's folder, and how long to time training


def prepare(config: RunConfig, seconds: float) -> RunConfig:
    """The same settings with a new scratch folder, on the file system that the run would use."""
    parent = Path(config.run_dir).parent if config.run_dir else Path(config.runs_dir)
    scratch = parent / f".doctor-{uuid.uuid4().hex[:8]}"
    write_text(scratch / REQUEST, json.dumps({"run": str(run_path(config)), "seconds": seconds}))
    return replace(config, run_dir=str(scratch))


def examine(config: RunConfig) -> None:
    """Run the checks on a config from `prepare`. Every node calls this, and the first writes the report."""
    from localformer.launch.rehearsal import FINDINGS, Rehearsal, rehearse
    from localformer.training.processes import launch

    folder = RunFolder(Path(str(config.run_dir)))
    request = json.loads((folder.path / REQUEST).read_bytes())
    hangs = list(hang_findings())
    for finding in hangs:  # at once, since after a hang there is no report
        if finding.fix and is_first_process():
            print(f"Warning: {finding.fact}. {finding.fix}", flush=True)
    findings, failure = [*machine_findings(config, folder.path), *hangs], []
    try:
        with job_context(config, folder, Snapshot()) as stop:
            run = RunFolder(Path(request["run"]))
            data = open_data(config, run)
            summary = data.summary()
            findings.append(data_finding(config, summary))
            finding, checkpoint = _own_folder(config, run, summary)
            findings.append(finding)
            rehearsal = Rehearsal(task_type(config), data, request["seconds"], checkpoint)
            launch(partial(rehearse, rehearsal), config, folder, config.train.devices, stop)
    except Exception as error:
        failure = [Finding(FAILURE, "rehearsal", explain(error))]
    if is_first_process():
        write_text(folder.path / REPORT, json.dumps([*findings, *_read(folder.path / FINDINGS), *failure]))


def _own_folder(config: RunConfig, run: RunFolder, data: Json) -> tuple[Finding, Path | None]:
    """What the real command would do with the run's folder, and the checkpoint that it would resume from."""
    from localformer.weights.saved import read_checkpoint

    try:
        action, result = decide(stored := StoredRun(config, run))
        if action is Action.REDO:
            fact = f"{run.path} would be trained anew. {stored.difference_from_today}"
            return Finding(OK, "run", fact), None
        if result:
            refuse(changed_inputs(config, run, result), run.path)
            is_whole = run.checkpoint.exists() and not damage(run.checkpoint)
            return Finding(OK, "run", f"{run.path} is finished"), run.checkpoint if is_whole else None
        checkpoint = whole_checkpoint(run) or (Path(config.continue_from) if config.continue_from else None)
        if checkpoint is None:
            return Finding(OK, "run", f"{run.path} would be new"), None
        saved = read_checkpoint(checkpoint)
        check_resume(run, saved, RunRecord(config, Facts.of(config, data)))
    except UserError as error:
        return Finding(FAILURE, "run", str(error)), None
    return Finding(OK, "run", f"{run.path} would resume after step {saved['step']:,}"), checkpoint


def read_report(config: RunConfig) -> list[Finding]:
    return _read(Path(str(config.run_dir), REPORT))


def keep_speed(config: RunConfig) -> list[Finding]:
    """Save the measured speed for RUN=plan, if the rehearsal got far enough to measure it."""
    if not (folder := Path(str(config.run_dir))).joinpath(MEASUREMENT).exists():
        return []
    try:
        keep_measurement(folder)
    except UserError as error:
        return [Finding(WARNING, "plan", f"The speed is not kept. {error}")]
    return [Finding(OK, "plan", f"the speed is kept in {measurements_path()}, for RUN=plan")]


def clean_up(config: RunConfig) -> None:
    shutil.rmtree(str(config.run_dir), ignore_errors=True)


def _read(path: Path) -> list[Finding]:
    return [Finding(*entry) for entry in json.loads(path.read_bytes())] if path.exists() else []

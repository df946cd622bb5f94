"""Finding the folder of a job."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from localformer.config.identity import default_path
from localformer.config.schema import JobConfig, RunConfig
from localformer.errors import UserError
from localformer.runs.folder import RunFolder
from localformer.runs.record import Kind, RunRecord
from localformer.runs.reuse import RESCUED_WITH

MAX_FOLDERS = 20_000


def run_path(config: JobConfig) -> Path:
    """`run_dir`, or else the job's folder in `runs_dir`."""
    return Path(config.run_dir) if config.run_dir is not None else find_run(config, Path(config.runs_dir))


def find_run(config: JobConfig, runs: Path) -> Path:
    """The folder that is named after the settings, unless the same run is already stored under another digest.

    That happens when the project's folder was renamed, and when an earlier release named the run.
    """
    default, wanted = runs / default_path(config), RunRecord(config)
    if default.exists() and not wanted.scoring:
        return default
    same = {
        path: stored
        for path in sorted(runs.glob(str(default_path(config, digest="*"))))
        if (stored := _stored_record(RunFolder(path))) and not stored.differences(wanted, Kind.SETTING)
    }
    return min(
        same, key=lambda path: (same[path].scoring != wanted.scoring, path != default), default=default
    )


def begun_run(config: JobConfig) -> RunRecord | None:
    """The stored run of exactly these settings, if it has a checkpoint or a result."""
    folder = RunFolder(run_path(config))
    stored = _stored_record(folder) if folder.has_work() else None
    return stored if stored and not stored.differences(RunRecord(config), Kind.SETTING) else None


def begun_runs(root: Path, pattern: str) -> Iterator[tuple[Path, RunRecord]]:
    """Those with a checkpoint or a result, whose folders below `root` match. The pattern "." is `root` itself."""
    for path in [root] if pattern == "." else sorted(root.glob(pattern)):
        if RunFolder(path).has_work() and (stored := _stored_record(RunFolder(path))):
            yield path, stored


def run_folders(root: Path) -> Iterator[RunFolder]:
    """The runs and evaluations below `root`, at any depth."""
    seen = set()
    for path, inner, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(path)) in seen:
            inner.clear()
            continue
        seen.add(real)
        if len(seen) > MAX_FOLDERS:
            raise UserError(f"{root} has more than {MAX_FOLDERS:,} folders. Give one that holds only runs.")
        is_run = bool({"result.json", "train.log", "slurm.json", "last.pt"} & set(files))
        skipped = ("imports", "wandb") if is_run else ()
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name not in skipped)
        if is_run:
            yield RunFolder(Path(path))


def find_rescue(config: RunConfig) -> RunRecord | None:
    """The run that goes on in place of this one, if this one has not finished well.

    It lies in `runs_dir`, and changes only what a rescue may. Of several, no score decides: one that has not
    failed comes first, and then the one with the highest rate.
    """
    folder, wanted = RunFolder(run_path(config)), RunRecord(config)
    if not folder.path.exists() or has_finished_well(folder):
        return None
    found: list[tuple[bool, float, int, RunRecord]] = []
    for path in sorted(Path(config.runs_dir).glob(str(default_path(config, digest="*")))):
        stored = _stored_record(RunFolder(path))
        if stored is None or Path(stored.config.continue_from or "").parent.name != folder.path.name:
            continue
        if all(each.key in RESCUED_WITH for each in stored.differences(wanted, Kind.SETTING)):
            last = find_rescue(rescued(config, stored.config)) or stored
            has_failed = RunFolder(run_path(rescued(config, last.config))).failure.exists()
            found.append((has_failed, -last.config.optimizer.lr, len(found), last))
    return min(found)[-1] if found else None


def rescued(config: RunConfig, rescue: RunConfig) -> RunConfig:
    """The settings of a rescue, to run where and how `config` would."""
    start = Path(str(rescue.continue_from))
    return replace(
        config,
        continue_from=str(run_path(config).parent / start.parent.name / start.name),
        optimizer=rescue.optimizer,
        train=replace(config.train, precision=rescue.train.precision),
    )


def has_finished_well(folder: RunFolder) -> bool:
    try:
        result = folder.read_result()
    except UserError:
        return False
    return result is not None and not result.collapse


def _stored_record(folder: RunFolder) -> RunRecord | None:
    try:
        files = [file for file in (folder.config, folder.result) if file.exists()]
        return _read(folder.path.absolute(), tuple(file.stat().st_mtime_ns for file in files))
    except (OSError, UserError):  # a damaged run is reported when it is the one that was asked for
        return None


@lru_cache(maxsize=4096)
def _read(path: Path, modified: tuple[int, ...]) -> RunRecord | None:
    return RunFolder(path).read_record()

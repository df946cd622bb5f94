"""Finding the folder of a job."""

from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from localformer.config.identity import default_path, scoring_settings
from localformer.config.schema import JobConfig
from localformer.errors import UserError
from localformer.runs.folder import RunFolder


def run_path(config: JobConfig) -> Path:
    """`run_dir`, or else the job's folder in `runs_dir`."""
    return Path(config.run_dir) if config.run_dir is not None else find_run(config, Path(config.runs_dir))


def find_run(config: JobConfig, runs: Path) -> Path:
    """The folder that is named after the settings, unless the same run is already stored under another digest.

    That happens when the project's folder was renamed, and when an earlier release named the run.
    """
    default, settings = runs / default_path(config), asdict(config)
    scoring = scoring_settings(settings)
    if default.exists() and not scoring:
        return default
    same = {}
    for path in sorted(runs.glob(str(default_path(config, digest="*")))):
        stored = _stored_settings(RunFolder(path))
        if stored is not None and not RunFolder(path).differences(stored, settings):
            same[path] = scoring_settings(stored)
    return min(same, key=lambda path: (same[path] != scoring, path != default), default=default)


def began_in_format_1(config: JobConfig) -> bool:
    """Whether the first release stored a run of exactly these settings."""
    folder = RunFolder(run_path(config))
    stored = _stored_settings(folder)
    if stored is None or stored["first_format"] != 1 or not folder.has_work():
        return False
    return not folder.differences(stored, asdict(config))


def _stored_settings(folder: RunFolder) -> dict[str, Any] | None:
    try:
        return _read(
            folder.path.absolute(),
            (folder.config if folder.config.exists() else folder.result).stat().st_mtime_ns,
        )
    except (OSError, UserError):  # a damaged run is reported when it is the one that was asked for
        return None


@lru_cache(maxsize=4096)
def _read(path: Path, modified: int) -> dict[str, Any] | None:
    return RunFolder(path).stored_settings()

"""Finding a job's folder, and the runs that a folder holds."""

import json
import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from localformer.config.families import PRESETS
from localformer.config.identity import PATH_SETTINGS, default_path, is_public
from localformer.config.schema import JobConfig, RunConfig
from localformer.errors import UserError
from localformer.files import Json
from localformer.provenance.weights import read_description
from localformer.runs.folder import RunFolder, weights_file
from localformer.runs.record import Kind, RunRecord

MAX_FOLDERS = 20_000


def run_path(config: JobConfig) -> Path:
    """`run_dir`, or else the job's folder in `runs_dir`."""
    return Path(config.run_dir) if config.run_dir is not None else find_run(config, Path(config.runs_dir))


def find_run(config: JobConfig, runs: Path) -> Path:
    """The folder that is named after the settings.

    The name's digest covers absolute paths. If a folder in such a path was renamed, other digests are searched too.
    """
    default, wanted = runs / default_path(config), RunRecord(config)
    if default.exists() or not any(Path(wanted.identity.get(key, "")).is_absolute() for key in PATH_SETTINGS):
        return default
    for path in sorted(runs.glob(str(default_path(config, digest="*")))):
        if (stored := stored_record(RunFolder(path))) and not stored.differences(wanted, Kind.SETTING):
            return path
    return default


def resumed_folder(config: RunConfig, folder: RunFolder) -> RunFolder:
    """The run that `config` resumes: the `continue_from` run, until the job's own `folder` has a checkpoint."""
    if config.continue_from and not folder.has_work():
        return RunFolder(Path(config.continue_from).parent)
    return folder


def begun_run(config: JobConfig) -> RunRecord | None:
    """The stored run of exactly these settings, if it has a checkpoint or a result."""
    folder = RunFolder(run_path(config))
    stored = stored_record(folder) if folder.has_work() else None
    return stored if stored and not stored.differences(RunRecord(config), Kind.SETTING) else None


def begun_runs(root: Path, pattern: str) -> Iterator[tuple[Path, RunRecord]]:
    """The runs that match `pattern` below `root` and have a checkpoint or a result. "." matches `root` itself."""
    for path in [root] if pattern == "." else sorted(root.glob(pattern)):
        if RunFolder(path).has_work() and (stored := stored_record(RunFolder(path))):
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


def has_finished_well(folder: RunFolder) -> bool:
    try:
        result = folder.read_result()
    except UserError:
        return False
    return result is not None and not result.collapse


def stored_record(folder: RunFolder) -> RunRecord | None:
    try:
        files = [file for file in (folder.config, folder.result) if file.exists()]
        return _read(folder.path.absolute(), tuple(file.stat().st_mtime_ns for file in files))
    except (OSError, UserError):  # a damaged run is reported when it is the one that was asked for
        return None


@lru_cache(maxsize=4096)
def _read(path: Path, modified: tuple[int, ...]) -> RunRecord | None:
    return RunFolder(path).read_record()


def trained_curve(source: str) -> str | None:
    """The curve that the weights of `init=` belong to. None if they fit every curve, or name none."""
    if is_public(source):
        architecture = _exported(source)
    else:
        architecture = read_description(weights_file(source)).get("architecture")
    if not isinstance(architecture, dict):
        return None
    preset = PRESETS.get(architecture["name"])
    arguments = (preset.arguments if preset else {}) | architecture["arguments"]
    is_plain_vit = (
        arguments.get("aggregator") is False
        and arguments.get("tokens") != "runs"
        and not (arguments.get("window") or architecture.get("ablation"))
    )
    return None if is_plain_vit else arguments.get("flatten")


def _exported(source: str) -> Json | None:
    """The architecture in a timm config.json, or None. Among public weights, only our own exports name a curve."""
    kind, _, place = source.removeprefix("timm:").partition(":")
    try:
        if kind == "hf-hub":
            from huggingface_hub import hf_hub_download

            repo, _, revision = place.partition("@")
            file = Path(hf_hub_download(repo, "config.json", revision=revision or None))
        elif kind == "local-dir":
            file = Path(place, "config.json").expanduser()
        else:
            return None
        config = json.loads(file.read_bytes())
        plain = {"name": config["architecture"], "arguments": config["model_args"]}
        return config["model_args"]["architecture"] if plain["name"] == "with_ablation" else plain
    except (OSError, ValueError, KeyError):  # what is wrong is reported when the weights are read
        return None

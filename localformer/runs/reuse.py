"""Find a job's folder, and check that any run stored there matches the job."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from localformer.config.families import PRESETS
from localformer.config.identity import RUN_SETTINGS, default_path, role
from localformer.config.schema import JobConfig, RunConfig
from localformer.errors import UserError, first_few, require
from localformer.files import Json
from localformer.runs.checkpoints import read_description, weights_digest
from localformer.runs.folder import RunFolder
from localformer.runs.record import Difference, Facts, Kind, RunRecord

MAX_FOLDERS = 20_000


def run_path(config: JobConfig) -> Path:
    """`run_dir`, or else the job's folder in `runs_dir`."""
    return Path(config.run_dir) if config.run_dir is not None else find_run(config, Path(config.runs_dir))


def find_run(config: JobConfig, runs: Path) -> Path:
    """The folder that is named after the settings.

    The name's digest covers absolute paths. If a folder in such a path was renamed, other digests are searched too.
    """
    default, wanted = runs / default_path(config), RunRecord(config)
    paths = (wanted.identity.get(key, "") for key in ("dataset.root", *RUN_SETTINGS))
    if default.exists() or not any(Path(path).is_absolute() for path in paths):
        return default
    for path in sorted(runs.glob(str(default_path(config, digest="*")))):
        if (stored := _stored_record(RunFolder(path))) and not stored.differences(wanted, Kind.SETTING):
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
    stored = _stored_record(folder) if folder.has_work() else None
    return stored if stored and not stored.differences(RunRecord(config), Kind.SETTING) else None


def begun_runs(root: Path, pattern: str) -> Iterator[tuple[Path, RunRecord]]:
    """The runs that match `pattern` below `root` and have a checkpoint or a result. "." matches `root` itself."""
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
    """The run's rescue, if it failed or is unfinished: a run in `runs_dir` that continues from it.

    A rescue changes only the keys in RESCUED_WITH. Scores never choose among several rescues: one that has not
    failed comes first, and then the one with the highest learning rate.
    """
    folder, wanted = RunFolder(run_path(config)), RunRecord(config)
    if not folder.path.exists() or has_finished_well(folder):
        return None
    found: list[tuple[bool, float, int, RunRecord]] = []
    for path in sorted(Path(config.runs_dir).glob(str(default_path(config, digest="*")))):
        stored = _stored_record(RunFolder(path))
        if (
            stored is None
            or Path(getattr(stored.config, "continue_from", None) or "").parent.name != folder.path.name
        ):
            continue
        if all(each.key in RESCUED_WITH for each in stored.differences(wanted, Kind.SETTING)):
            last = find_rescue(rescued(config, stored.training)) or stored
            has_failed = RunFolder(run_path(rescued(config, last.training))).failure.exists()
            found.append((has_failed, -last.training.optimizer.lr, len(found), last))
    return min(found)[-1] if found else None


def rescued(config: RunConfig, rescue: RunConfig) -> RunConfig:
    """`config` with the checkpoint, the optimizer settings and the precision of `rescue`."""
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


# A run may resume without an unreadable image, and on other GPUs.
STOPS_A_RESUME = (Kind.DATA, Kind.WEIGHTS, Kind.ORDER)
CHANGES_A_RESULT = (*STOPS_A_RESUME, Kind.SKIPPED, Kind.MICRO_BATCH)
# What `continue_from` may change. Any other setting is part of the model, the optimizer's state or the steps taken.
RESCUED_WITH = (
    *("continue_from", "optimizer.lr", "optimizer.warmup_lr", "optimizer.min_lr"),
    *("optimizer.clip_norm", "train.precision"),
)
CONTINUED_WITH = (
    *RESCUED_WITH,
    *("train.epochs", "train.max_steps", "train.warmup_", "train.ema", "augment.", "optimizer.decay"),
)

_ADVICE = {
    Kind.SETTING: "{run} holds another experiment:\n  {lines}\n"
    "Choose another run_dir. To train this run for longer, also add continue_from={quoted}, and to fine-tune "
    "its weights init={quoted}",
    Kind.DATA: "{run} was made with other data than dataset.root now holds:\n  {lines}\n"
    "Restore the data, or choose another run_dir (for a table, another RUNS). If you removed an unreadable image "
    "from a classifier's data, list its path in a file and add dataset.skip=FILE.",
    Kind.SKIPPED: "{run} was finished with other images in dataset.skip:\n  {lines}\n"
    "Give the run's original list, or choose another run_dir. localformer-eval scores it on other images.",
    Kind.WEIGHTS: "{run} was made from other weights than init= or continue_from= now holds. "
    "Restore the old weights, or add again=true to train it anew from the new ones.",
    Kind.ORDER: "{run} began along another order than its curve now gives. Restore the curve and any file that it "
    "reads, or add again=true to train it anew.",
    Kind.MICRO_BATCH: "{run} was trained with another train.micro_batch_size or train.devices:\n  {lines}\n"
    "Under mixup, CutMix, batch norm or extra losses that is another experiment. Give the old values, "
    "or another run_dir.",
}


def refuse(differences: list[Difference], run: Path | str) -> None:
    """Raise the error for the first kind of difference, if there is one."""
    for kind, advice in _ADVICE.items():
        if found := [each for each in differences if each.kind is kind]:
            raise UserError(
                advice.format(run=run, quoted=shlex.quote(str(run)), lines=first_few(found, 20, "\n  "))
            )


def check_resume(folder: RunFolder, checkpoint: Mapping[str, object], wanted: RunRecord) -> RunRecord:
    """Returns the record in `checkpoint`: the content of the folder's last.pt, or else that of `continue_from`."""
    is_own = folder.checkpoint.exists() or folder.previous_checkpoint.exists()
    path = folder.checkpoint if is_own else Path(str(wanted.training.continue_from))
    stored = RunRecord.read(checkpoint, path, f"Restore it, or delete {path.parent}.")
    # `decide` has compared the settings, unless config.yaml is gone.
    kinds = STOPS_A_RESUME if folder.config.exists() else (Kind.SETTING, *STOPS_A_RESUME)
    refuse(stored.differences(wanted, *(kinds if is_own else (Kind.DATA, Kind.ORDER))), path.parent)
    return stored if is_own else replace(stored, first_format=wanted.first_format)


def matching_result(config: JobConfig, folder: RunFolder, parent: Path | None = None) -> RunRecord | None:
    """The job's stored result, checked without torch or the data. Raises if the result belongs to another job.

    `parent` is the new folder of the run that the job starts from or scores, if that run was moved aside.
    """
    if (result := folder.read_result(scored_as=config)) is None:
        return None
    facts = Facts.of(config, hash_public_weights=False)
    if parent is not None:
        facts = replace(facts, init_digest=weights_digest(str(RunFolder(parent).checkpoint)))
    # Without dataset.skip, a table still shows the runs that skipped images, and says that they did.
    wanted = RunRecord(config, replace(facts, skip_list=facts.skip_list or None))
    refuse(result.differences(wanted, Kind.SETTING, Kind.WEIGHTS, Kind.SKIPPED), folder.path)
    return result if _has_cells(result.config, config) else None


def _has_cells(stored: JobConfig, wanted: JobConfig) -> bool:
    """Whether an evaluation covers all that is asked for. No sizes means the model's own."""
    keys = [key for key in vars(wanted) if role(wanted.task, key) == "cells"]
    lacks_own_size = "sizes" in keys and vars(stored)["sizes"] and not vars(wanted)["sizes"]
    return not lacks_own_size and all(set(vars(wanted)[key]) <= set(vars(stored)[key]) for key in keys)


def trained_curve(source: str) -> str | None:
    """The curve that the weights of `init=` belong to. None if they fit every curve, or name none."""
    if source.startswith(("hf:", "timm:")):
        architecture = _exported(source)
    else:
        path = Path(source).expanduser()
        architecture = read_description(RunFolder(path).weights() if path.is_dir() else path).get(
            "architecture"
        )
    if not isinstance(architecture, dict):
        return None
    preset = PRESETS.get(architecture["name"])
    arguments = (preset.arguments if preset else {}) | architecture["arguments"]
    is_plain_vit = (
        arguments.get("aggregator") is False
        and arguments.get("tokens") != "runs"
        and not arguments.get("window")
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
        return {"name": config["architecture"], "arguments": config["model_args"]}
    except (OSError, ValueError, KeyError):  # what is wrong is reported when the weights are read
        return None


def refuse_other_scores(folder: RunFolder, stored: Facts, data: Json) -> None:
    """An evaluation's folder is for one set of weights, on one set of images."""
    changed = {each.kind for each in stored.differences(Facts(data))}
    other = "weights" if Kind.WEIGHTS in changed else "images"
    require(not changed, f"{folder.path} holds the scores of other {other}. Choose another run_dir.")

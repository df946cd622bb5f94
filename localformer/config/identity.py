"""Which settings affect a run's result. They name its folder, and tell two experiments apart."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from localformer.config.schema import SCHEMAS, GroupConfig, JobConfig, RunConfig

CELLS = ("sizes", "resize", "curves")  # an evaluation can be given more of these, and keeps what it has
# Where and how fast a run goes. These may change when it resumes.
CIRCUMSTANCES = (
    "format_version",
    "experiment",
    "paper.*",
    "launcher",
    "*_dir",
    "dataset.root",
    "dataset.classes",
    "train.micro_batch_size",
    "train.devices",
    "train.workers",
    "train.compile",
    "train.activation_checkpointing",
    "train.*_every",
    "wandb.*",
    "slurm.*",
    "batch_size",
    "devices",
    "workers",
    *CELLS,
)
OWN_DATA = ("folder", "seg_folder")  # the datasets that only their root identifies


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The (dotted key, value) pairs of nested settings."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that affect the result, by dotted key.

    Those at the schema's default are left out, so a run that was stored before a setting existed keeps its
    identity and its name.
    """
    defaults = _defaults(settings)
    found = {
        key: value
        for key, value in leaves(settings)
        if (key not in defaults or value != defaults[key])
        and not any(fnmatchcase(key, pattern) for pattern in CIRCUMSTANCES)
    }
    if settings["dataset"]["name"] in (*OWN_DATA, None) and settings["dataset"]["root"]:
        found["dataset.root"] = _within(settings["dataset"]["root"], settings["data_dir"])
    for key in found.keys() & {"init", "checkpoint"}:
        found[key] = _within(found[key], settings["runs_dir"])
    return found


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """One line for each setting that makes two runs different experiments."""
    old, new = identity(stored), identity(wanted)
    defaults = _defaults(stored) | _defaults(wanted)
    return [
        f"{key}: {old.get(key, defaults.get(key))} there, {new.get(key, defaults.get(key))} here"
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    ]


def run_path(config: JobConfig) -> Path:
    """`run_dir`, or else RUNS/DATASET/MODEL-CURVE-DIGEST-seedN. The digest stands for the other settings."""
    if config.run_dir is not None:
        return Path(config.run_dir)
    settings = {key: value for key, value in identity(asdict(config)).items() if key != "seed"}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    if not isinstance(config, RunConfig):
        return Path(config.runs_dir, config.task, digest)
    name = f"{config.model.name}-{config.flatten.name}-{digest}-seed{config.seed}"
    return Path(config.runs_dir, config.dataset.name, name)


def _defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    schema = SCHEMAS[settings["task"]]()
    if isinstance(schema, RunConfig):
        schema.optimizer.groups = dict.fromkeys(settings["optimizer"]["groups"], GroupConfig())
    return dict(leaves(asdict(schema)))


def _within(path: str, home: str) -> str:
    """Paths inside their usual home count from there, so that moving the home renames no run."""
    return str(Path(path).relative_to(home)) if Path(path).is_relative_to(home) else path

"""Which settings affect a run's result. They name its folder, and tell two experiments apart."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from localformer.config.schema import SCHEMAS, GroupConfig, JobConfig, RunConfig

Settings = Mapping[str, Any]
OWN_DATA = ("folder", "seg_folder")  # the datasets that only their root identifies
PATH_SETTINGS = ("dataset.root", "init", "checkpoint")
FILE_KEYS = ("format_version", "first_format")  # what config.yaml holds besides settings


def leaves(tree: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The (dotted key, value) pairs of nested settings."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def role(task: str, key: str) -> str | None:
    """The role that the schema declares for a setting, or None for one that is part of the identity."""
    kind: Any = SCHEMAS[task]
    for name in key.split("."):
        if not is_dataclass(kind) or (declared := _fields(kind).get(name)) is None:  # type: ignore[arg-type]
            return None
        if "role" in declared.metadata:
            return str(declared.metadata["role"])
        kind = declared.type
    return None


@cache
def _fields(kind: type) -> dict[str, Any]:
    return {field.name: field for field in fields(kind)}


def identity(settings: Settings) -> dict[str, Any]:
    """The settings that affect the weights, by dotted key.

    Those at the schema's default are left out, so a run that was stored before a setting existed keeps its
    identity and its name.
    """
    default = defaults(settings)
    found = {
        key: value
        for key, value in leaves(settings)
        if (key not in default or value != default[key])
        and key not in FILE_KEYS
        and role(settings["task"], key) is None
    }
    if settings["dataset"]["name"] in (*OWN_DATA, None) and settings["dataset"]["root"]:
        found["dataset.root"] = _within(settings["dataset"]["root"], settings["data_dir"])
    for key in found.keys() & {"init", "checkpoint"}:
        found[key] = _within(found[key], settings["runs_dir"])
    return found


def scoring_settings(settings: Settings) -> dict[str, Any]:
    """The settings that affect only the score, without those that change nothing."""
    found = {
        key: value
        for key, value in leaves(settings)
        if value is not None and role(settings["task"], key) == "scoring"
    }
    return {} if found.get("test.mode", "whole") == "whole" else found


def differences(stored: Settings, wanted: Settings) -> dict[str, str]:
    """The settings that make two runs different experiments, each with a line that describes it."""
    old, new = identity(stored), identity(wanted)
    default = defaults(stored) | defaults(wanted)
    return {
        key: f"{key}: {old.get(key, default.get(key))} there, {new.get(key, default.get(key))} here"
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key) and not (key in PATH_SETTINGS and _moved(key, stored, wanted))
    }


def _moved(key: str, stored: Settings, wanted: Settings) -> bool:
    """Whether a path changed only because a folder above it was renamed. Its content is checked later."""
    old, new = (dict(leaves(settings)).get(key) for settings in (stored, wanted))
    if not (old and new and Path(old).is_absolute()) or Path(old).exists():
        return False
    named_by = 2 if Path(old).name == "last.pt" else 1
    return Path(old).parts[-named_by:] == Path(new).parts[-named_by:]


def default_path(config: JobConfig, digest: str | None = None) -> Path:
    """DATASET/MODEL-CURVE-DIGEST-seedN, below the folder of runs. The digest stands for the other settings."""
    if digest is None:
        settings = {key: value for key, value in identity(asdict(config)).items() if key != "seed"}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    if not isinstance(config, RunConfig):
        return Path(config.task, digest)
    return Path(config.dataset.name, f"{config.model.name}-{config.flatten.name}-{digest}-seed{config.seed}")


def defaults(settings: Settings) -> dict[str, Any]:
    """The schema's defaults by dotted key, with those of the parameter groups that `settings` has."""
    return _defaults(settings["task"], tuple(settings.get("optimizer", {}).get("groups", ())))


@cache
def _defaults(task: str, groups: tuple[str, ...]) -> dict[str, Any]:
    schema = SCHEMAS[task]()
    if isinstance(schema, RunConfig):
        schema.optimizer.groups = dict.fromkeys(groups, GroupConfig())
    return dict(leaves(asdict(schema)))


def _within(path: str, home: str) -> str:
    """Paths inside their usual home count from there, so that moving the home renames no run."""
    return str(Path(path).relative_to(home)) if Path(path).is_relative_to(home) else path

"""Which settings affect a run's result. They name its folder, and `runs/record.py` compares them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from localformer.config.families import PRESETS, SWITCHES
from localformer.config.schema import SCHEMAS, GroupConfig, JobConfig, RunConfig
from localformer.config.switches import effective_default
from localformer.files import Json

Settings = Mapping[str, Any]
OWN_DATA = ("folder", "seg_folder")  # the datasets that only their root identifies
RUN_SETTINGS = ("init", "continue_from", "checkpoint")  # they may name another run
PATH_SETTINGS = ("dataset.root", *RUN_SETTINGS)  # a run's facts cover what they point to
# Run names omit these values, not the current defaults, so a changed default never reuses an old run's name.
UNNAMED = {"model.identity_start": False, "model.grid_conv": False}


def leaves(tree: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The (dotted key, value) pairs of nested settings."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@cache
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
def _fields(kind: type) -> Json:
    return {field.name: field for field in fields(kind)}


def identity(config: JobConfig) -> Json:
    """The settings that affect the weights, by dotted key.

    Those at their default are left out, so a run that was stored before a setting existed keeps its identity
    and its name.
    """
    settings = asdict(config)
    default = defaults(config)
    found = {
        key: value
        for key, value in leaves(settings)
        if (key not in default or value not in (default[key], implied(config, key)))
        and role(config.task, key) is None
    }
    if settings["dataset"]["name"] in (*OWN_DATA, None) and settings["dataset"]["root"]:
        found["dataset.root"] = _within(settings["dataset"]["root"], config.data_dir)
    for key in found.keys() & RUN_SETTINGS:
        found[key] = _within(found[key], config.runs_dir)
    if isinstance(config, RunConfig):
        groups = config.optimizer.groups
        decays = {name: each.weight_decay for name, each in groups.items() if each.weight_decay is not None}
        if len(set(decays.values())) > 1:  # where these overlap, the last one wins
            found["optimizer.groups"] = list(decays)
    return found


def is_public(weights: str) -> bool:
    """Whether `init` or `checkpoint` names a library's weights, and not a run."""
    return weights.startswith(("hf:", "timm:"))


def source_weights(config: JobConfig) -> list[Path]:
    """The checkpoints that the job starts from or scores."""
    return [Path(value) for key in RUN_SETTINGS if (value := getattr(config, key, None))]


def implied(config: JobConfig, key: str) -> Any:
    """The value that a setting has when `identity` omits it. For a model's switch, that depends on the model."""
    if isinstance(config, RunConfig) and key in UNNAMED and config.model.name in PRESETS:
        return UNNAMED[key]
    switch = key.removeprefix("model.")
    if isinstance(config, RunConfig) and key.startswith("model.") and switch in SWITCHES:
        return effective_default(config.model.name, switch, has_init=config.init is not None)
    return defaults(config).get(key)


def scoring_settings(config: JobConfig) -> Json:
    """The settings that affect only the score, without those that change nothing."""
    found = {
        key: value
        for key, value in leaves(asdict(config))
        if value is not None and role(config.task, key) == "scoring"
    }
    return {} if found.get("test.mode", "whole") == "whole" else found


def default_path(config: JobConfig, digest: str | None = None) -> Path:
    """DATASET/MODEL+ABLATION-CURVE-DIGEST-seedN, below the folder of runs. The digest stands for the other settings."""
    if digest is None:
        settings = {key: value for key, value in identity(config).items() if key != "seed"}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    if not isinstance(config, RunConfig):
        return Path(config.task, digest)
    name = f"{config.model.full_name}-{config.flatten.name}-{digest}-seed{config.seed}"
    return Path(config.dataset.name, name)


def defaults(config: JobConfig) -> Json:
    """The schema's defaults by dotted key, with those of the parameter groups that `config` has."""
    return _defaults(config.task, tuple(config.optimizer.groups if isinstance(config, RunConfig) else ()))


@cache
def _defaults(task: str, groups: tuple[str, ...]) -> Json:
    schema = SCHEMAS[task]()
    if isinstance(schema, RunConfig):
        schema.optimizer.groups = dict.fromkeys(groups, GroupConfig())
    return dict(leaves(asdict(schema)))


def _within(path: str, home: str) -> str:
    """`path` relative to `home` if it lies inside, so that moving data_dir or runs_dir renames no run."""
    return str(Path(path).relative_to(home)) if Path(path).is_relative_to(home) else path

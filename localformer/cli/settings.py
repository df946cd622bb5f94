"""From Hydra's composed config to typed, checked settings, with errors that name the fix."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from localformer.cli.overrides import CONFIG_FOLDER, PATH_KEYS, normalize, serves
from localformer.config import schema, site
from localformer.config.checks import check, patch_in
from localformer.config.identity import leaves
from localformer.errors import UserError, suggest

CONFIG_MODULE = "localformer.conf"
COMMANDS: dict[str, type] = {
    "train_cls": schema.ClassificationConfig,
    "train_seg": schema.SegmentationConfig,
    "eval_extrapolation": schema.ExtrapolationConfig,
    "predict": schema.PredictConfig,
}
GROUPS = ("model", "flatten", "dataset", "optimizer", "launcher", "experiment")


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIG_FOLDER / group).glob("*.yaml"))


def _list_choices(command: str, *groups: str) -> str:
    """For --help. Hydra's own list would include the folders that only other configs refer to."""
    lines = (
        f"{group + '=':<12}" + " ".join(each for each in choices(group) if serves(command, group, each))
        for group in groups
    )
    return "\n".join(
        textwrap.fill(line, 100, initial_indent="  ", subsequent_indent=" " * 14) for line in lines
    )


OmegaConf.register_new_resolver("choices", _list_choices, replace=True)
OmegaConf.register_new_resolver("site", site.setting, replace=True)
OmegaConf.register_new_resolver("minutes", site.minutes, replace=True)
OmegaConf.register_new_resolver("notice", site.notice_seconds, replace=True)
OmegaConf.register_new_resolver("nonzero", lambda number: int(number) or None, replace=True)
OmegaConf.register_new_resolver(
    "whole_patches", lambda side, model: side - side % patch_in(model), replace=True
)
for _name, _schema in COMMANDS.items():
    # Plain values, which `typed` checks later: Hydra cannot add a new group to a typed mapping.
    ConfigStore.instance().store(name=f"{_name}_schema", node=asdict(_schema()))


def compose(command: str, overrides: list[str]) -> Any:
    """The settings that `command` would run with."""
    with composing(command):
        return typed(command, hydra.compose(command, normalize(command, overrides)))


@contextmanager
def composing(command: str) -> Iterator[None]:
    with explained(command), hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        yield


def typed(command: str, composed: DictConfig) -> Any:
    return settled(structured(command, composed))


def structured(command: str, composed: DictConfig) -> Any:
    with explained(command):
        if composed.get("launcher") == "slurm":
            site.read_site()  # its errors read better from here than from inside an interpolation
        # Merged once more, because `+key=value` gets a misspelt key past Hydra.
        merged = OmegaConf.merge(COMMANDS[command], OmegaConf.to_container(composed, resolve=True))
        if missing := sorted(OmegaConf.missing_keys(merged)):
            raise UserError(f"Give {' and '.join(f'{key}=...' for key in missing)}. --help has examples.")
        return OmegaConf.to_object(merged)


def settled(config: Any) -> Any:
    _settle_paths(config)
    if isinstance(config, schema.JobConfig):
        check(config)
    return config


def _settle_paths(config: Any) -> None:
    """One spelling for each path, so that `x`, `./x/` and `~/x` are one run."""
    for key, value in leaves(asdict(config)):
        if key not in PATH_KEYS or value is None or value.startswith(("hf:", "timm:")):
            continue
        if not value:
            raise UserError(f"{key} is empty. Give {key}=PATH.")
        path = Path(value).expanduser()
        if isinstance(config, schema.JobConfig):
            path = (path / "last.pt" if key in ("init", "checkpoint") and path.is_dir() else path).resolve()
        owner, _, name = key.rpartition(".")
        setattr(attrgetter(owner)(config) if owner else config, name, str(path))


@contextmanager
def explained(command: str) -> Iterator[None]:
    """Reword the errors of Hydra, which answers a misspelt key by advising to add it with `+`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, command)) from error


def _explain(error: Exception, command: str) -> str:
    text, cause = (
        str(error),
        error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error,
    )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        options = sorted(each for each in error.options if serves(command, group, each))
        return f"There is no {group}={choice}.{suggest(choice, options)} Choose from {', '.join(options)}."
    unknown = re.match(r"Could not override '(.+?)'", text)
    if unknown or isinstance(cause, (KeyError, AttributeError)):
        key = unknown[1] if unknown else getattr(cause, "full_key", "")
        keys = [name for name, _ in leaves(asdict(COMMANDS[command]()))]
        if key.startswith(("optimizer.groups.", "model.extra.", "slurm.sbatch.")):
            return f"There is no setting {key} yet. If it is spelt right, add it with +{key}=..."
        same_end = [name for name in keys if name.endswith(f".{key.rpartition('.')[2]}")]
        hint = f" Did you mean {same_end[0]}?" if same_end else suggest(key, [*keys, *GROUPS])
        return f"There is no setting {key}.{hint} --help lists them all."
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return f"{cause.full_key}: {str(cause).splitlines()[0]}"
    if hasattr(error, "override"):
        return f"Cannot parse `{error.override}`. Write key=value, with no spaces, or key=[a,b] for a list."
    return text

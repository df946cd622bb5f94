"""`site.yaml`: the SLURM settings of one cluster."""

import math
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf, ValidationError

from localformer.config.schema import SlurmConfig
from localformer.errors import UserError, suggest
from localformer.files import Json

MAX_BYTES = 2**16


def site_path() -> Path:
    return Path(os.environ.get("LOCALFORMER_SITE") or "site.yaml").expanduser()


def setting(key: str) -> object:
    return read_site().get(key, getattr(SlurmConfig(), key))


def read_site() -> Json:
    path = site_path()
    if not path.exists() and not os.environ.get("LOCALFORMER_SITE"):
        names = (file.name for file in Path().glob("[sS]*"))
        if near := [name for name in names if re.fullmatch(r"site\.ya?ml(\.txt)?", name.lower())]:
            raise UserError(f"Rename {near[0]} to site.yaml. A file of any other name is not read.")
        return {}
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(
                f"{path} is larger than {MAX_BYTES:,} bytes. site.example.yaml shows a site file."
            )
        # Everything as text: YAML would read 24:00:00 as 86400, and an account 0123 as 83.
        site = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
        tree = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {error}\nSave it as UTF-8, like site.example.yaml.") from error
    if not isinstance(site, dict):
        raise UserError(f"{path} needs lines of `key: value`, as in site.example.yaml.")
    keys = [name.value.lower() for name, _ in tree.value] if site and tree else []
    known = asdict(SlurmConfig())
    for key in keys:
        if key not in known:
            raise UserError(f"{path} has no setting {key}.{suggest(key, known)} It takes {', '.join(known)}.")
        if keys.count(key) > 1:
            raise UserError(f"{path} sets {key} twice. Keep one.")
    given = {key.lower(): value for key, value in site.items() if str(value).lower() not in ("", "null", "~")}
    return _checked(given, path)


def _checked(site: Json, path: Path) -> Json:
    # Keep the shell lines out of OmegaConf, which would treat their ${VARIABLES} as interpolations.
    setup = site.pop("setup", [])
    setup = setup.splitlines() if isinstance(setup, str) else setup
    if not isinstance(setup, list) or not all(isinstance(line, str) for line in setup):
        raise UserError(f"{path}: setup needs a list of shell lines. Put a line with a colon in quotes.")
    for key, value in site.items():
        if "${" in str(value):
            raise UserError(f"{path}: SLURM expands no variables in {key}. Write the value out.")
        if isinstance(value, dict) != (key == "sbatch") or isinstance(value, list):
            raise UserError(f"{path}: {key} is not laid out as in site.example.yaml.")
        for text in [*value, *value.values()] if key == "sbatch" else [value]:
            if not isinstance(text, str) or "\n" in text or "\r" in text:
                raise UserError(
                    f"{path}: {key} has {text!r}. Write it on one line. Shell lines go under setup."
                )
        if key != "sbatch" and len(value.split()) > 1:
            raise UserError(f"{path}: SLURM takes no spaces in the {key}, `{value}`.")
    try:
        typed: Any = OmegaConf.merge(SlurmConfig, site)
    except ValidationError as error:  # the other settings are text, so only a number can fail
        raise UserError(f"{path}: {error.key} needs a whole number.") from error
    minutes(typed.time, f"{path}: time")
    sbatch = {
        name.lstrip("-"): True if str(value).lower() in ("", "true") else value
        for name, value in site.get("sbatch", {}).items()
    }
    return {key: typed[key] for key in site} | {"setup": setup, "sbatch": sbatch}


def minutes(time: str | int, key: str = "slurm.time") -> int:
    """Convert an sbatch time to minutes. It may be M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(time))
    if found:
        parts = [int(part) for part in found[2].split(":")]
        units = (60, 1, 1 / 60) if found[1] or len(parts) == 3 else (1, 1 / 60)
        total = 1440 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
        if total >= 2:
            return math.ceil(total)
    raise UserError(f"{key} is `{time}`. Give at least 2 minutes, written as 90, 12:00:00 or 2-00:00:00.")


def notice_seconds(time: str | int) -> int:
    """How long before its time limit a job is told to save."""
    return min(600, 15 * minutes(time))

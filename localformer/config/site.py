"""`site.yaml`: the SLURM settings of one cluster."""

import math
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from localformer.config.schema import SlurmConfig
from localformer.errors import UserError, suggest

MAX_BYTES = 2**16
WHOLE_NUMBERS = ("nodes", "gpus", "cpus", "memory_gb", "throttle")


def site_path() -> Path:
    return Path(os.environ.get("LOCALFORMER_SITE") or "site.yaml").expanduser()


def setting(key: str) -> Any:
    return read_site().get(key, getattr(SlurmConfig(), key))


def read_site() -> dict[str, Any]:
    path = site_path()
    if not path.exists() and not os.environ.get("LOCALFORMER_SITE"):
        if near := [
            p.name for p in Path().glob("[sS]*") if re.fullmatch(r"site\.ya?ml(\.txt)?", p.name.lower())
        ]:
            raise UserError(f"Rename {near[0]} to site.yaml, or it is not read.")
        return {}
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(
                f"{path} is larger than {MAX_BYTES:,} bytes. site.example.yaml shows a site file."
            )
        # As a tree of texts: YAML would read 24:00:00 as 86400, and an account 0123 as 83.
        tree = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {error}\nSave it as UTF-8, like site.example.yaml.") from error
    if tree is not None and not isinstance(tree, yaml.MappingNode):
        raise UserError(f"{path} needs lines of `key: value`, as in site.example.yaml.")
    site: dict[str, Any] = {}
    known = asdict(SlurmConfig())
    for name, node in tree.value if tree else []:
        key = str(name.value).strip().lower()
        if key not in known:
            raise UserError(f"{path} has no setting {key}.{suggest(key, known)} It takes {', '.join(known)}.")
        if key in site:
            raise UserError(f"{path} sets {key} twice. Keep one.")
        site[key] = _value(key, node, f"{path}, line {name.start_mark.line + 1}")
    return {key: value for key, value in site.items() if value is not None}


def _value(key: str, node: yaml.Node, place: str) -> Any:
    def text(part: yaml.Node) -> str:
        if not isinstance(part, yaml.ScalarNode):
            raise UserError(f"{place}: {key} is not laid out as in site.example.yaml.")
        if key != "setup" and "${" in part.value:
            raise UserError(f"{place}: SLURM expands no variables in {key}. Write the value out.")
        return str(part.value).strip()

    if isinstance(node, yaml.SequenceNode) and key == "setup":
        return [text(line) for line in node.value]
    if isinstance(node, yaml.MappingNode) and key == "sbatch":
        options = {text(name).lstrip("-"): text(value) for name, value in node.value}
        return {name: True if value.lower() in ("", "true") else value for name, value in options.items()}
    value = text(node)
    if value.lower() in ("", "null", "~"):
        return None
    if key == "setup":
        return value.splitlines()
    if key == "sbatch" or (key in WHOLE_NUMBERS and not value.isdecimal()):
        raise UserError(
            f"{place}: {key} needs {'indented options' if key == 'sbatch' else 'a whole number'}."
        )
    if key == "time":
        minutes(value, f"{place}: time")
    elif re.search(r"\s", value):
        raise UserError(f"{place}: SLURM takes no spaces in the {key}, `{value}`.")
    return int(value) if key in WHOLE_NUMBERS else value


def minutes(time: str | int, key: str = "slurm.time") -> int:
    """Of any of sbatch's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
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

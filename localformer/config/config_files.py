"""What the files in `conf/` declare, for the checks that run before torch is loaded."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

CONFIG_FOLDER = Path(__file__).parents[1] / "conf"


@dataclass(frozen=True)
class ModelTraits:
    """The `traits` of `conf/model/NAME.yaml`. The module has the last word, and a test holds the two equal."""

    vit: bool = False  # it takes the switches of a Localformer, and can be a segmentation backbone
    aggregator: bool = False
    runs: bool = False  # it takes model.tokens=runs
    patch_size: int | None = None  # null: chosen from the image size


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIG_FOLDER / group).glob("*.yaml"))


@cache
def read_choice(group: str, name: str) -> dict[str, Any]:
    """The content of `conf/GROUP/NAME.yaml`, or nothing if there is no such file."""
    if name not in choices(group):
        return {}
    return yaml.safe_load((CONFIG_FOLDER / group / f"{name}.yaml").read_bytes()) or {}


def model_traits(name: str) -> ModelTraits | None:
    """None for a model without a config file, such as one of timm's. It is checked when it is built."""
    declared = read_choice("model", name).get("traits")
    return None if declared is None else ModelTraits(**declared)


def serves(command: str, group: str, choice: str) -> bool:
    """Whether a choice is one for this command. The two tasks share their folders in `conf/`."""
    if group == "model":
        traits = model_traits(choice)
        return command != "train_seg" or traits is None or traits.vit
    if group in ("dataset", "experiment"):
        return (read_choice(group, choice).get("task") == "segmentation") == (command == "train_seg")
    return True

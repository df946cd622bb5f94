"""From overrides as users type them to Hydra's grammar, which rejects accents, commas and `=` in a path."""

import re
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from localformer.errors import UserError

CONFIG_FOLDER = Path(__file__).parents[1] / "conf"
PATH_KEYS = (
    "init",
    "checkpoint",
    "images",
    "masks",
    "out",
    "data_dir",
    "runs_dir",
    "run_dir",
    "dataset.root",
)
# An evaluation takes training's words for these. Hydra would read the first two as choices of a config file.
EVALUATION_KEYS = {
    "flatten": "curves",
    "dataset": "dataset.name",
    **{f"train.{key}": key for key in ("devices", "workers", "precision")},
}


SEGMENTATION_DATA = ("ade20k", "camvid", "digit_scenes", "seg_folder")


def serves(command: str, group: str, choice: str) -> bool:
    """Whether a choice is one for this command. The two tasks share their folders in `conf/`."""
    if group == "model":
        return command != "train_seg" or choice.startswith(("vit_", "localformer_"))
    segments = choice in SEGMENTATION_DATA or choice.startswith("upernet_")
    return group not in ("dataset", "experiment") or segments == (command == "train_seg")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def normalize(command: str, words: list[str], sweeping: bool = False) -> list[str]:
    """In a sweep, commas still separate the choices of a path."""
    return [_normalize(command, word, sweeping) if "=" in word else word for word in words]


def _normalize(command: str, word: str, sweeping: bool) -> str:
    key, _, value = word.partition("=")
    choices = value.split(",") if sweeping else [value]
    if key in ("+experiment", "+launcher"):  # a habit from other Hydra projects
        key = key[1:]
    if command == "eval_extrapolation":
        key = EVALUATION_KEYS.get(key, key)
        if key in ("curves", "sizes", "resize") and not value.startswith("["):
            return f"{key}={','.join(f'[{choice}]' for choice in choices)}"
    if key in ("model", "flatten", "dataset", "optimizer", "experiment") and value.startswith("["):
        raise UserError(f"{key}= takes one choice. To sweep, write -m {key}={value.strip('[]')}")
    for choice in choices:
        if re.fullmatch(r"\w{1,99}=\w{1,99}", f"{key}={choice}"):
            _check_choice(command, key, choice)
    if key.lstrip("+") in PATH_KEYS and value and not re.fullmatch(r"""(['"]).*\1""", value):
        value = ",".join(choice if choice == "null" else quote(choice) for choice in choices)
    return f"{key}={value}"


def _check_choice(command: str, group: str, choice: str) -> None:
    if not (path := CONFIG_FOLDER / group / f"{choice}.yaml").exists():
        return
    if not serves(command, group, choice):
        other = "train_cls" if command == "train_seg" else "train_seg"
        raise UserError(f"{group}={choice} is for {other}.py. --help lists the choices here.")
    # A new curve's file starts as a copy. Left unchanged, it would train on the other curve.
    if group == "flatten" and OmegaConf.select(OmegaConf.load(path), "name") != choice:
        raise UserError(f"conf/flatten/{path.name} must name its own curve. Write `name: {choice}` in it.")

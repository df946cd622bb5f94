"""From overrides as users type them to Hydra's grammar, which rejects accents, commas and `=` in a path."""

import re

from hydra.core.override_parser.types import Quote, QuotedString

from localformer.errors import UserError

PATH_KEYS = ("init", "checkpoint", "images", "out", "data_dir", "runs_dir", "run_dir", "dataset.root")
# An evaluation takes training's words for these. Hydra would read the first two as choices of a config file.
EVALUATION_KEYS = {
    "flatten": "curves",
    "dataset": "dataset.name",
    **{f"train.{key}": key for key in ("devices", "workers", "precision")},
}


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
    if key.lstrip("+") in PATH_KEYS and value and not re.fullmatch(r"""(['"]).*\1""", value):
        value = ",".join(choice if choice == "null" else quote(choice) for choice in choices)
    return f"{key}={value}"

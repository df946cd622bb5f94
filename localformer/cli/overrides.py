"""Translate the user's overrides into Hydra's grammar, and Hydra's errors into advice.

That grammar rejects accents, commas and `=` in a path, and reads an account such as 2024_017 as a number.
Hydra answers a misspelt key by advising to add it with `+`.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from localformer.config import schema
from localformer.config.checks import choices, read_choice, serves
from localformer.config.identity import leaves
from localformer.curves.names import in_turn
from localformer.errors import UserError, suggest
from localformer.files import Json

COMMANDS: dict[str, type] = {
    "train_cls": schema.ClassificationConfig,
    "train_seg": schema.SegmentationConfig,
    "eval_extrapolation": schema.EvaluationConfig,
    "predict": schema.PredictConfig,
    "features": schema.FeaturesConfig,
    "export": schema.ExportConfig,
}
INSTALLED = {name: f"localformer-{name.replace('_', '-')}" for name in COMMANDS}
INSTALLED["eval_extrapolation"] = "localformer-eval"
TRAININGS = ("train_cls", "train_seg")
GROUPS = ("model", "flatten", "dataset", "optimizer", "launcher", "experiment", "init_recipe")
PATH_KEYS = (
    *("init", "continue_from", "checkpoint", "images", "masks", "out", "features"),
    *("data_dir", "runs_dir", "run_dir", "dataset.root", "dataset.subset", "dataset.skip"),
)
# Evaluation also accepts these training keys. Hydra would treat `flatten` and `dataset` as config groups.
EVALUATION_KEYS = {
    "flatten": "curves",
    "dataset": "dataset.name",
    **{f"train.{key}": key for key in ("devices", "workers", "precision")},
}
HYDRA_SYNTAX = ("'", '"', "choice(", "range(", "glob(", "sort(", "shuffle(", "str(")  # begins a value


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal(value: object) -> Any:
    """Escape each ${...} in `value`, which OmegaConf would otherwise evaluate."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def normalize(command: str, words: list[str], sweeping: bool = False) -> list[str]:
    """Quote paths and strings for Hydra. In a sweep, commas still separate their values."""
    return [_normalize(command, word, sweeping) if "=" in word else word for word in words]


def as_typed(command: str, words: Sequence[str]) -> str:
    """The command for a shell, without the quotes that `normalize` adds again."""
    plain = (re.sub(r"(?<=[=\[,])'([\w./:-]+)'(?=$|[\],])", r"\1", word) for word in words)
    return shlex.join([INSTALLED[command], *plain])


def _normalize(command: str, word: str, sweeping: bool) -> str:
    key, _, value = word.partition("=")
    values = value.split(",") if sweeping else [value]
    if key in ("+experiment", "+launcher"):  # a habit from other Hydra projects
        key = key[1:]
    if command == "eval_extrapolation":
        key = EVALUATION_KEYS.get(key, key)
    name = key.lstrip("+")
    if name in GROUPS and (command in TRAININGS or name == "launcher"):
        if value.startswith("["):
            raise UserError(f"{key}= takes one choice. To sweep, write -m {key}={value.strip('[]')}")
        for choice in value.removeprefix("choice(").removesuffix(")").split(","):
            _prepare_choice(command, name, choice)
        return f"{key}={value}"
    kind = str if name.startswith("slurm.sbatch.") and value.lower() != "true" else _types(command).get(name)
    if name in PATH_KEYS:
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        return f"{key}={value if is_quoted or not value else ','.join(map(_as_text, values))}"
    if not value or value.startswith(HYDRA_SYNTAX) or "${" in value or "\\" in value:
        return f"{key}={value}"
    if kind in (str, str | None):
        return f"{key}={','.join(map(_as_text, values))}"
    if kind == list[str] or name == "sizes":
        lists = [value] if value.startswith("[") else [f"[{each}]" for each in values]
        return f"{key}={','.join(map(_as_texts, lists) if kind == list[str] else lists)}"
    return f"{key}={value}"


def _as_text(value: str) -> str:
    return value if value == "null" else quote(value)


def _as_texts(listed: str) -> str:
    """[a,b] with each item as text, unless the user has quoted or nested something in it."""
    inner = listed[1:-1]
    if not inner.strip() or not listed.endswith("]") or set(inner) & set("'\"[]"):
        return listed
    return f"[{','.join(quote(item.strip()) for item in inner.split(','))}]"


@cache
def _types(command: str) -> Json:
    def walk(kind: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for field in fields(kind):
            if is_dataclass(field.type):
                yield from walk(field.type, f"{prefix}{field.name}.")
            else:
                yield f"{prefix}{field.name}", field.type

    return dict(walk(COMMANDS[command], ""))


def _prepare_choice(command: str, group: str, choice: str) -> None:
    if group == "model" and choice.startswith("timm:"):
        raise UserError(
            f"Write model=timm model.name={choice.removeprefix('timm:')}. To start from its pretrained weights, "
            f"add init={choice}."
        )
    if choice not in choices(group):
        # A curve needs no file. Its name is checked later.
        if group == "flatten" and all(name.isidentifier() for name in in_turn(choice)):
            ConfigStore.instance().store(choice, {"name": choice}, group="flatten")
    elif not serves(command, group, choice):
        other = "train_cls" if command == "train_seg" else "train_seg"
        raise UserError(f"{group}={choice} is for {other}.py. --help lists the choices here.")
    # A YAML file that was copied from another curve's, with `name` unchanged, would train on that other curve.
    elif group == "flatten" and read_choice(group, choice).get("name") != choice:
        raise UserError(f"conf/flatten/{choice}.yaml must name its own curve. Write `name: {choice}` in it.")


# Users may add keys here.
OPEN_SETTINGS = ("optimizer.groups", "model.extra", "model.ablation_args", "slurm.sbatch", "paper")


@contextmanager
def explained(command: str, words: Sequence[str] = ()) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, command, words)) from error


def _explain(error: Exception, command: str, words: Sequence[str]) -> str:
    if isinstance(error, OverrideParseException):
        return f"Cannot parse `{error.override}`. Write key=value, with no spaces, or key=[a,b] for a list."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        options = sorted(each for each in error.options if serves(command, group, each))
        other = f" For any other model, write model=timm model.name={choice}." if group == "model" else ""
        return f"There is no {group}={choice}.{suggest(choice, options)} Choose from {', '.join(options)}.{other}"
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    keys = [name for name, _ in leaves(asdict(COMMANDS[command]()))]
    groups = GROUPS if command in TRAININGS else ()
    settings = (*keys, *OPEN_SETTINGS, "hydra")
    inner = tuple(f"{name}{separator}" for name in settings if name not in groups for separator in "./")
    given = (key_of(word) for word in words if "=" in word and not word.startswith("-"))
    unknown = [key for key in given if key not in (*settings, *groups) and not key.startswith(inner)]
    if unknown or isinstance(cause, KeyError | AttributeError):
        key = unknown[0] if unknown else str(getattr(cause, "full_key", ""))
        if key.startswith(OPEN_SETTINGS):
            return f"There is no setting {key} yet. If it is spelt right, add it with +{key}=..."
        same_end = [name for name in keys if name.endswith(f".{key.rpartition('.')[2]}")]
        hint = f" Did you mean {same_end[0]}?" if same_end else suggest(key, [*keys, *groups])
        return f"There is no setting {key}.{hint} --help lists them all."
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return f"{cause.full_key}: {str(cause).splitlines()[0]}"
    return str(error)

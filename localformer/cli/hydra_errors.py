"""Rewording the errors of Hydra, which answers a misspelt key by advising to add it with `+`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from localformer.cli.overrides import COMMANDS, GROUPS, TRAININGS, key_of
from localformer.config.config_files import serves
from localformer.config.identity import leaves
from localformer.errors import UserError, suggest

OPEN_SETTINGS = ("optimizer.groups", "model.extra", "slurm.sbatch", "paper")  # their keys are the user's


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
    known = (*keys, *groups, *OPEN_SETTINGS, "hydra")
    unknown = [
        key
        for key in (key_of(word) for word in words if "=" in word and not word.startswith("-"))
        if not any(
            key == name or (name not in groups and key.startswith((f"{name}.", f"{name}/"))) for name in known
        )
    ]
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

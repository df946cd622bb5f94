"""Where Muon is the default optimizer: for a nano that starts from scratch on a dataset that has a recipe for it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from localformer.cli.overrides import key_of
from localformer.config.checks import choices
from localformer.config.schema import RunConfig
from localformer.runs.finding import begun_run, run_path
from localformer.runs.folder import RunFolder

MUON = "optimizer=muon"
OPTIMIZER_KEYS = {"optimizer", "optimizer.name"}


def has_muon_recipe(words: Sequence[str]) -> bool:
    """Whether a command with these overrides names no optimizer, and conf/nano_optimizer/ has Muon's recipe for it."""
    given = {key_of(word): word.partition("=")[2] for word in words if not word.endswith("=null")}
    return (
        given.keys().isdisjoint({*OPTIMIZER_KEYS, "init", "experiment"})
        and given.get("model", "").endswith("_nano")
        and f"{given.get('dataset')}_muon" in choices("nano_optimizer")
    )


def has_begun_with_adamw(config: RunConfig) -> bool:
    """Whether the command means a stored run, which keeps its optimizer. `config` has the command's AdamW settings."""
    if config.continue_from and (source := RunFolder(Path(config.continue_from).parent).read_record()):
        return source.training.optimizer.name == "adamw"
    if (stored := begun_run(config)) is None:
        return False
    if config.run_dir:
        return True
    # A run that asked for AdamW by name belongs to another command.
    was_default = OPTIMIZER_KEYS.isdisjoint(map(key_of, shlex.split(stored.config.command)))
    return was_default and not config.again and not RunFolder(run_path(config)).result.exists()

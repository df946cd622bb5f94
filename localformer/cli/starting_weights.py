"""The settings that follow from `init=` and `continue_from=`, also once those weights are deleted."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from localformer.cli.overrides import key_of
from localformer.config.schema import RunConfig
from localformer.files import resolved
from localformer.runs.paths import begun_run, begun_runs
from localformer.runs.trained_curve import trained_curve


def following_init(config: Any, words: Sequence[str]) -> Any:
    """A curve that `words` do not give is that of the weights."""
    if not isinstance(config, RunConfig) or config.init is None or config.continue_from:
        return config
    has_curve = bool(config.experiment or {"flatten", "flatten.name"} & set(map(key_of, words)))
    if not (config.init.startswith(("hf:", "timm:")) or Path(config.init).exists()):
        return config if begun_run(config) else _as_it_began(config, Path(config.init), has_curve)
    if not has_curve and (curve := trained_curve(config.init)):
        config.flatten.name = curve
    return config


def _as_it_began(config: RunConfig, init: Path, has_curve: bool) -> RunConfig:
    """The weights are gone. The run that began from them knows their curve, and which file their folder stood for."""
    pattern = "." if config.run_dir else f"{config.dataset.name}/*-seed{config.seed}"
    for _, stored in begun_runs(Path(config.run_dir or config.runs_dir), pattern):
        theirs = Path(getattr(stored.config, "init", None) or "")
        if theirs.parent.name != init.parent.name:
            continue
        flatten = config.flatten if has_curve else stored.config.flatten
        candidate = replace(config, init=str(init.with_name(theirs.name)), flatten=flatten)
        if begun_run(candidate):
            return candidate
    return config


def continuations(composed: DictConfig, source: Path, command: str) -> list[Path]:
    """The stored runs that went on from the run `source`. Those that this very command started come first."""
    runs = resolved(Path(composed.run_dir or composed.runs_dir).expanduser())
    commands = {
        path: stored.config.command
        for path, stored in begun_runs(runs, "." if composed.run_dir else "*/*")
        if Path(getattr(stored.config, "continue_from", None) or "").parent == resolved(source)
    }
    return sorted(commands, key=lambda path: commands[path] != command)

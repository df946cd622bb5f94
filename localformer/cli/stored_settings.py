"""The settings that come from a stored run: by `--config-path`, `continue_from=` or `init=`."""

import argparse
import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from hydra.core.config_store import ConfigStore

from localformer.cli.overrides import COMMANDS, INSTALLED, key_of, literal
from localformer.config.checks import check_new_run
from localformer.config.identity import OWN_DATA, is_public
from localformer.config.schema import SCHEMAS, JobConfig, RunConfig
from localformer.curves.names import SHUFFLE, renamed
from localformer.errors import UserError, first_few, require
from localformer.files import Json, resolved
from localformer.runs.decision import StoredRun, mixed_code_message
from localformer.runs.finding import begun_run, begun_runs, resumed_folder, run_path, trained_curve
from localformer.runs.folder import RunFolder
from localformer.runs.record import Kind, RunRecord
from localformer.runs.reuse import CONTINUED_WITH

# Settings that are not copied from a stored run, because they describe its owner's setup.
OWN_SETUP = ("runs_dir", "run_dir", "overwrite", "again", "imports", "command", "launcher", "slurm", "wandb")
# Each of these groups sets many settings.
WHOLE_RECIPES = ("model", "dataset", "experiment", "optimizer", "init_recipe")


def split_config_path(words: list[str]) -> tuple[Path | None, list[str]]:
    """The run that --config-path names, and the other arguments. A path that is not a run is left to Hydra."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", type=Path)
    parser.add_argument("--config-name", "-cn", default="config")
    parser.add_argument("-c", "--cfg")  # or argparse would take it for the start of the flags above
    flags, others = parser.parse_known_args(words)
    if flags.config_path is None or flags.config_name.removesuffix(".yaml") != "config":
        return None, words
    folder = RunFolder(flags.config_path.expanduser())
    is_run = any(path.exists() for path in (folder.result, folder.checkpoint, folder.log))
    if not (is_run or (folder.config.exists() and folder.config.read_bytes().startswith(b"format_version"))):
        return None, words
    return folder.path, [*others, *(["--cfg", flags.cfg] if flags.cfg else [])]


def stored_config(command: str, run: Path, words: Sequence[str]) -> str:
    """Give Hydra a config with the settings of `run`, and return its name. `words` are the command's overrides."""
    folder, given = RunFolder(run), set(map(key_of, words))
    if (record := folder.read_record()) is None:
        raise UserError(f"{run} holds no config.yaml or result.json. Give the folder of a run.")
    config = record.config
    own = next(name for name, schema in COMMANDS.items() if schema is SCHEMAS[config.task])
    require(own == command, f"{run} is a run of {INSTALLED[own]}. Use that command.")
    for group in given.intersection(WHOLE_RECIPES):
        raise UserError(
            f"{group}= would replace the recipe of {run}. Change single settings, such as train.epochs=10."
        )
    if config.imports and "imports" not in given:
        copies = [_copy_of(name, folder) for name in config.imports]
        named = f"imports=[{','.join(copies)}]"
        raise UserError(
            f"{run} was trained with imports=[{','.join(config.imports)}], and no stored file is imported unless you "
            f"name it. If you trust that code, add {shlex.quote(named)}."
        )
    groups = [{"flatten": None}, {"launcher": "local"}, {"override hydra/job_logging": "none"}]
    name = f"stored_{hashlib.sha256(bytes(run.absolute())).hexdigest()[:8]}"
    settings = {"defaults": ["plain_hydra", "_self_", *groups], **_handed_over(config)}
    ConfigStore.instance().store(name, settings)
    return name


def _copy_of(name: str, folder: RunFolder) -> str:
    """The path of the run's copy of the module `name`. A package has no single file, so it keeps its name."""
    copy = folder.imports / f"{Path(name).name.removesuffix('.py')}.py"
    return str(copy) if copy.exists() else name


def _handed_over(config: JobConfig) -> Json:
    fresh, stored = asdict(type(config)()), asdict(config)
    settings: Json = literal(stored | {key: fresh[key] for key in OWN_SETUP if key in fresh})
    if not Path(config.data_dir).is_dir():
        settings["data_dir"] = "${oc.env:LOCALFORMER_DATA,data}"
    if (root := stored["dataset"]["root"]) and Path(root).is_relative_to(config.data_dir):
        settings["dataset"]["root"] = "${data_dir}/" + literal(str(Path(root).relative_to(config.data_dir)))
    if "subset" in settings["dataset"]:
        settings["dataset"]["subset"] = None  # subset_classes already holds the file's content
    return settings


def completed_from_runs(config: RunConfig, has_curve: bool) -> RunConfig:
    """Fill in the settings that come from stored runs. No later step changes the settings.

    `has_curve` is whether the command chose a curve. If it did not, the curve is that of the weights of `init=`.
    """
    config = _following_init(config, has_curve)
    if not begun_run(config):
        check_new_run(config)
        if config.continue_from:
            _check_continuation(config)
    return _with_stored_split(config)


def _following_init(config: RunConfig, has_curve: bool) -> RunConfig:
    if config.init is None or config.continue_from:
        return config
    if not (is_public(config.init) or Path(config.init).exists()):
        return config if begun_run(config) else _as_it_began(config, Path(config.init), has_curve)
    if not has_curve and (curve := trained_curve(config.init)):
        # The shuffle of this run's own seed is named `shuffle`, so that such seeds are pooled.
        config.flatten.name = renamed(curve, f"{SHUFFLE}{config.seed}", SHUFFLE)
    return config


def _as_it_began(config: RunConfig, init: Path, has_curve: bool) -> RunConfig:
    """The `init=` weights were deleted. Recover their curve and file name from the run that started from them."""
    pattern = "." if config.run_dir else f"{config.dataset.name}/*-seed{config.seed}"
    for _, stored in begun_runs(Path(config.run_dir or config.runs_dir), pattern):
        theirs = stored.source("init")
        if theirs.parent.name != init.parent.name:
            continue
        flatten = config.flatten if has_curve else stored.training.flatten
        candidate = replace(config, init=str(init.with_name(theirs.name)), flatten=flatten)
        if begun_run(candidate):
            return candidate
    return config


def _with_stored_split(config: RunConfig) -> RunConfig:
    """Reuse the stored `dataset.split`, so that a resumed run on the user's data holds out the same images."""
    if config.dataset.name not in OWN_DATA or config.dataset.split:
        return config
    resumed = resumed_folder(config, RunFolder(run_path(config)))
    stored = resumed.read_record() if resumed.has_work() else None
    split = getattr(stored.config.dataset, "split", None) if stored else None  # an evaluation has none
    return replace(config, dataset=replace(config.dataset, split=split))


def _check_continuation(config: RunConfig) -> None:
    start = Path(str(config.continue_from))
    source = RunFolder(start.parent)
    earlier = source.earlier_checkpoints()
    found = [path for path in (source.checkpoint, source.previous_checkpoint, *earlier) if path.exists()]
    if start not in found or (stored := source.read_record()) is None:
        raise UserError(
            f"continue_from={start} is not a checkpoint that a run can continue from. "
            + (f"That run has {', '.join(path.name for path in found)}." if found else "Give a run's folder.")
        )
    if start not in earlier and source.is_claimed():
        raise UserError(
            f"{source.path} is being trained, so its {start.name} will change. Stop it, or give one of its step-N.pt."
        )
    differences = stored.differences(RunRecord(config), Kind.SETTING)
    if changed := [each for each in differences if not each.key.startswith(CONTINUED_WITH)]:
        raise UserError(
            "continue_from changes the length, the learning rates, the clipping, the precision and the augmentation of "
            f"{source.path}, but not:\n  "
            + first_few(changed, 20, "\n  ")
            + "\nLeave out model=, dataset= and experiment= to take that run's settings, or fine-tune it with init=."
        )
    if code := StoredRun(config, source).other_code:
        first_way = "Either fine-tune its weights with init="
        raise UserError(mixed_code_message({source.path: code}, config, first_way))


def continuations(asked: RunConfig, source: Path, command: str) -> list[Path]:
    """The stored runs that continued from the run `source`. Those that `command` started come first."""
    runs = resolved(Path(asked.run_dir or asked.runs_dir).expanduser())
    begun = begun_runs(runs, "." if asked.run_dir else "*/*")
    found = {path: each for path, each in begun if each.source("continue_from").parent == resolved(source)}
    return sorted(found, key=lambda path: found[path].config.command != command)

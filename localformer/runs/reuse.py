"""What a difference means to a command that finds a run already there."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from localformer.config.identity import role
from localformer.config.schema import JobConfig, RunConfig
from localformer.errors import UserError, first_few
from localformer.runs.changes import OtherCode, other_code, ways_on
from localformer.runs.folder import RunFolder
from localformer.runs.record import Difference, Facts, Kind, RunRecord
from localformer.runs.source import Snapshot, Source

# A run may resume without an unreadable image, and on other GPUs.
STOPS_A_RESUME = (Kind.DATA, Kind.WEIGHTS)
CHANGES_A_RESULT = (*STOPS_A_RESUME, Kind.SKIPPED, Kind.PASS)
# What `continue_from` may change. Any other setting is part of the model, the optimizer's state or the steps taken.
RESCUED_WITH = (
    *("continue_from", "optimizer.lr", "optimizer.warmup_lr", "optimizer.min_lr"),
    *("optimizer.clip_norm", "train.precision"),
)
CONTINUED_WITH = (
    *RESCUED_WITH,
    *("train.epochs", "train.max_steps", "train.warmup_", "train.ema", "augment.", "optimizer.decay"),
)

_ADVICE = {
    Kind.SETTING: "{run} holds another experiment:\n  {lines}\n"
    "Choose another run_dir. To train this run for longer, also add continue_from={quoted}, and to fine-tune "
    "its weights init={quoted}",
    Kind.DATA: "{run} was made with other data than dataset.root now holds:\n  {lines}\n"
    "Restore the data, or choose another run_dir. If you removed an unreadable image from a classifier's "
    "data, list its path in a file and add dataset.skip=FILE.",
    Kind.SKIPPED: "{run} was finished with other images in dataset.skip:\n  {lines}\n"
    "Give the list that it had, or choose another run_dir. localformer-eval scores it on other images.",
    Kind.WEIGHTS: "{run} was made from other weights than init= or continue_from= now holds. "
    "Restore them, or move that folder away or choose another run_dir to use the new ones.",
    Kind.PASS: "{run} was trained with another train.micro_batch_size or train.devices:\n  {lines}\n"
    "Under mixup, CutMix or batch norm that is another experiment. Give the old values, or another run_dir.",
}


def refuse(differences: list[Difference], run: Path | str) -> None:
    """Raise the error for the first kind of difference, if there is one."""
    for kind, advice in _ADVICE.items():
        if found := [each for each in differences if each.kind is kind]:
            raise UserError(
                advice.format(run=run, quoted=shlex.quote(str(run)), lines=first_few(found, 20, "\n  "))
            )


def check_owner(folder: RunFolder, config: JobConfig, source: Source) -> None:
    """Refuse the folder of another experiment, or of other code. One without a checkpoint or result is reused."""
    if not folder.has_work():
        return
    if stored := folder.read_record():
        refuse(stored.differences(RunRecord(config), Kind.SETTING), folder.path)
    _check_code(folder, config, source)


def changed_code(folder: RunFolder, source: Source) -> OtherCode | None:
    return other_code(folder.read_code(), source.code, folder.read_harmless())


def _check_code(folder: RunFolder, config: JobConfig, source: Source) -> None:
    if changed := changed_code(folder, source):
        runs = config.runs_dir if folder.path.is_relative_to(config.runs_dir) else folder.path
        raise UserError(f"{folder.path} was made with other code. {ways_on([changed], runs, config.imports)}")


def check_resume(folder: RunFolder, checkpoint: dict[str, Any], wanted: RunRecord) -> RunRecord:
    """Returns the record in `checkpoint`: the content of the folder's last.pt, or else that of `continue_from`."""
    is_own = folder.checkpoint.exists() or folder.previous_checkpoint.exists()
    path = folder.checkpoint if is_own else Path(wanted.config.continue_from)
    stored = RunRecord.read(checkpoint, path, f"Restore it, or delete {path.parent}.")
    # `check_owner` has compared the settings, unless config.yaml is gone.
    kinds = STOPS_A_RESUME if folder.config.exists() else (Kind.SETTING, *STOPS_A_RESUME)
    refuse(stored.differences(wanted, *(kinds if is_own else (Kind.DATA,))), path.parent)
    return stored if is_own else replace(stored, first_format=wanted.first_format)


def check_continuation(config: RunConfig) -> None:
    start = Path(str(config.continue_from))
    source = RunFolder(start.parent)
    earlier = source.earlier_checkpoints()
    found = [path for path in (source.checkpoint, source.previous_checkpoint, *earlier) if path.exists()]
    if start not in found or (stored := source.read_record()) is None:
        raise UserError(
            f"continue_from={start} is not a checkpoint that a run can go on from. "
            + (f"That run has {', '.join(path.name for path in found)}." if found else "Give a run's folder.")
        )
    if start not in earlier and source.is_claimed():
        raise UserError(
            f"{source.path} is being trained, so its {start.name} will change. Stop it, or give one of its step-N.pt."
        )
    differences = stored.differences(RunRecord(config), Kind.SETTING)
    if changed := [each for each in differences if not each.key.startswith(CONTINUED_WITH)]:
        raise UserError(
            "continue_from changes the length, the rates, the clipping, the precision and the augmentation of "
            f"{source.path}, but not:\n  "
            + first_few(changed, 20, "\n  ")
            + "\nLeave out model=, dataset= and experiment= to take that run's settings, or fine-tune it with init=."
        )
    _check_code(source, config, Snapshot().source(config))


def matching_result(config: JobConfig, folder: RunFolder) -> RunRecord | None:
    """The job's result, as far as can be told without torch and without the data. Another job's is an error."""
    if (result := folder.read_result(scored_as=config)) is None:
        return None
    facts = Facts.of(config, hash_public_weights=False)
    # A table that is given no list still shows the runs that had to skip an image, and says so.
    wanted = RunRecord(config, replace(facts, skip_list=facts.skip_list or None))
    refuse(result.differences(wanted, Kind.SETTING, Kind.WEIGHTS, Kind.SKIPPED), folder.path)
    return result if _has_cells(result.config, config) else None


def _has_cells(stored: JobConfig, wanted: JobConfig) -> bool:
    """Whether an evaluation covers all that is asked for. No sizes means the model's own."""
    keys = [key for key in vars(wanted) if role(wanted.task, key) == "cells"]
    lacks_own_size = "sizes" in keys and vars(stored)["sizes"] and not vars(wanted)["sizes"]
    return not lacks_own_size and all(set(vars(wanted)[key]) <= set(vars(stored)[key]) for key in keys)

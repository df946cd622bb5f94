"""Checking that the run which a job's folder holds matches the job."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from localformer.config.identity import role
from localformer.config.schema import JobConfig
from localformer.errors import UserError, first_few, require
from localformer.files import Json
from localformer.provenance.weights import weights_digest
from localformer.runs.folder import RunFolder
from localformer.runs.record import Difference, Facts, Kind, RunRecord

# A run may resume without an unreadable image, and on other GPUs.
STOPS_A_RESUME = (Kind.DATA, Kind.WEIGHTS, Kind.ORDER)
CHANGES_A_RESULT = (*STOPS_A_RESUME, Kind.SKIPPED, Kind.MICRO_BATCH)

_ADVICE = {
    Kind.SETTING: "{run} holds another experiment:\n  {lines}\n"
    "Choose another run_dir. To train this run for longer, also add continue_from={quoted}, and to fine-tune "
    "its weights init={quoted}",
    Kind.DATA: "{run} was made with other data than dataset.root now holds:\n  {lines}\n"
    "Restore the data, or choose another run_dir (for a table, another RUNS). If you removed an unreadable image "
    "from a classifier's data, list its path in a file and add dataset.skip=FILE.",
    Kind.SKIPPED: "{run} was finished with other images in dataset.skip:\n  {lines}\n"
    "Give the run's original list, or choose another run_dir. localformer-eval scores it on other images.",
    Kind.WEIGHTS: "{run} was made from other weights than init= or continue_from= now holds. "
    "Restore the old weights, or add again=true to train it anew from the new ones.",
    Kind.ORDER: "{run} began along another order than its curve now gives. Restore the curve and any file that it "
    "reads, or add again=true to train it anew.",
    Kind.MICRO_BATCH: "{run} was trained with another train.micro_batch_size or train.devices:\n  {lines}\n"
    "Under mixup, CutMix, batch norm or extra losses that is another experiment. Give the old values, "
    "or another run_dir.",
}


def refuse(differences: list[Difference], run: Path | str) -> None:
    """Raise the error for the first kind of difference, if there is one."""
    for kind, advice in _ADVICE.items():
        if found := [each for each in differences if each.kind is kind]:
            lines = first_few(found, 20, "\n  ")
            raise UserError(advice.format(run=run, quoted=shlex.quote(str(run)), lines=lines))


def check_resume(folder: RunFolder, checkpoint: Mapping[str, object], wanted: RunRecord) -> RunRecord:
    """Returns the record in `checkpoint`: the content of the folder's last.pt, or else that of `continue_from`."""
    is_own = folder.checkpoint.exists() or folder.previous_checkpoint.exists()
    path = folder.checkpoint if is_own else Path(str(wanted.training.continue_from))
    stored = RunRecord.read(checkpoint, path, f"Restore it, or delete {path.parent}.")
    # `decide` has compared the settings, unless config.yaml is gone.
    kinds = STOPS_A_RESUME if folder.config.exists() else (Kind.SETTING, *STOPS_A_RESUME)
    refuse(stored.differences(wanted, *(kinds if is_own else (Kind.DATA, Kind.ORDER))), path.parent)
    return stored if is_own else replace(stored, first_format=wanted.first_format)


def matching_result(config: JobConfig, folder: RunFolder, parent: Path | None = None) -> RunRecord | None:
    """The job's stored result, checked without torch or the data. Raises if the result belongs to another job.

    `parent` is the new folder of the run that the job starts from or scores, if that run was moved aside.
    """
    if (result := folder.read_result(scored_as=config)) is None:
        return None
    facts = Facts.of(config, hash_public_weights=False)
    if parent is not None:
        facts = replace(facts, init_digest=weights_digest(str(RunFolder(parent).checkpoint)))
    # Without dataset.skip, a table still shows the runs that skipped images, and says that they did.
    wanted = RunRecord(config, replace(facts, skip_list=facts.skip_list or None))
    refuse(result.differences(wanted, Kind.SETTING, Kind.WEIGHTS, Kind.SKIPPED), folder.path)
    return result if _has_cells(result.config, config) else None


def _has_cells(stored: JobConfig, wanted: JobConfig) -> bool:
    """Whether an evaluation covers all that is asked for. No sizes means the model's own."""
    keys = [key for key in vars(wanted) if role(wanted.task, key) == "cells"]
    lacks_own_size = "sizes" in keys and vars(stored)["sizes"] and not vars(wanted)["sizes"]
    return not lacks_own_size and all(set(vars(wanted)[key]) <= set(vars(stored)[key]) for key in keys)


def refuse_other_scores(folder: RunFolder, stored: Facts, data: Json) -> None:
    """An evaluation's folder is for one set of weights, on one set of images."""
    changed = {each.kind for each in stored.differences(Facts(data))}
    other = "weights" if Kind.WEIGHTS in changed else "images"
    require(not changed, f"{folder.path} holds the scores of other {other}. Choose another run_dir.")


# What `continue_from` may change. Any other setting is part of the model, the optimizer's state or the steps taken.
RESCUED_WITH = (
    *("continue_from", "optimizer.lr", "optimizer.warmup_lr", "optimizer.min_lr"),
    *("optimizer.clip_norm", "train.precision"),
)
CONTINUED_WITH = (
    *RESCUED_WITH,
    *("train.epochs", "train.max_steps", "train.warmup_", "train.ema", "augment.", "optimizer.decay"),
)

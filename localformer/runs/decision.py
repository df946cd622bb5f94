"""Decide what a job does with its folder: start, resume, report a finished run, redo the run, or refuse."""

import time
from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from localformer.config.identity import source_weights
from localformer.config.schema import JobConfig, RunConfig
from localformer.errors import UserError, first_few, require
from localformer.provenance.order_digests import changed_orders
from localformer.provenance.source import Snapshot
from localformer.provenance.versions import OtherCode, Version, accept_command, other_code
from localformer.provenance.weights import read_description
from localformer.runs.again import set_aside
from localformer.runs.folder import RunFolder
from localformer.runs.formats import is_stored
from localformer.runs.record import Facts, Kind, RunRecord
from localformer.runs.reuse import refuse
from localformer.user_modules import import_modules

WAIT_SECONDS = 120  # for the job's first process to move an earlier run aside


class MixedCode(UserError):
    """An unfinished run began under other code than today's."""


class StoredRun:
    """What a job's folder holds. Each file is read at most once, and a damaged file matters only if it is needed."""

    def __init__(
        self, config: JobConfig, folder: RunFolder, snapshot: Snapshot | None = None, may_import: bool = True
    ) -> None:
        """`may_import` is false where `config` comes from a stored file, and not from the user's command."""
        self.may_import = may_import
        self.config, self.folder, self.snapshot = config, folder, snapshot or Snapshot()
        self.has_work, self.has_checkpoint = folder.has_work(), folder.checkpoint.exists()
        self.is_finished_training = isinstance(config, RunConfig) and folder.result.exists()

    @cached_property
    def record(self) -> RunRecord | None:
        return self.folder.read_record()

    @cached_property
    def other_code(self) -> OtherCode | None:
        """How the code that began the run differs from today's."""
        stored = self.folder.read_version()
        if stored is None:
            return None
        return other_code(stored, Version.of(self.snapshot.source(self.config, stored.code)))

    @cached_property
    def difference_from_today(self) -> str | None:
        """Why the job would give a different run today, or None. This may import the user's modules."""
        if self.other_code:
            return f"It was made by earlier code. What differs: {self.other_code}."
        result = self.folder.read_result()
        facts = result.facts if result else Facts.read(read_description(self.folder.checkpoint))
        if facts.differences(Facts.of(self.config, hash_public_weights=False), Kind.WEIGHTS):
            return "It was made from other weights than its source now holds."
        # A change to a built-in curve is a change of the code.
        if self.config.imports and facts.orders and self.may_import:
            import_modules(self.config.imports)
            if orders := changed_orders(facts.orders):
                return f"It read another order than today's: {', '.join(orders)}."
        return None


class Action(Enum):
    START = auto()
    RESUME = auto()  # also scores a finished run with other settings, and adds cells to an evaluation
    REPORT = auto()  # the training is finished
    REDO = auto()  # moves the stored run aside, and then starts


class Decision(NamedTuple):
    action: Action
    result: RunRecord | None = None  # to report


def decide(stored: StoredRun) -> Decision:
    """Choose the job's action, or raise a `UserError` if the job may not use the folder. No file is changed."""
    check_files_are_safe(stored)
    if not stored.has_work:
        return Decision(Action.START)
    if reason_to_redo(stored):
        return Decision(Action.REDO)
    check_is_same_job(stored)
    if not stored.is_finished_training:
        return Decision(Action.RESUME)
    if result := stored.folder.read_result(scored_as=stored.config):
        return Decision(Action.REPORT, result)
    require(
        stored.has_checkpoint,
        f"{stored.folder.path} has no last.pt to score with these settings. Choose another run_dir.",
    )
    return Decision(Action.RESUME)


def check_files_are_safe(stored: StoredRun) -> None:
    """Refuse a folder that holds files but no run, or whose files this job would destroy."""
    config, folder = stored.config, stored.folder
    if not isinstance(config, RunConfig) and is_stored(folder.config):
        require(
            not (stored.record and isinstance(stored.record.config, RunConfig)),
            f"{folder.path} is the folder of a training run. Give the evaluation a run_dir of its own, or none.",
        )
    for path in source_weights(config):
        require(
            stored.has_work or not folder.removable.owns(path),
            f"This job needs {path}, and starting in {folder.path} would delete it. Choose another run_dir.",
        )
    if not config.overwrite and (file := folder.foreign_file()):
        raise UserError(
            f"{folder.path} is not the folder of a run, and holds other files, such as {file.name}. "
            "Choose a new or empty folder as run_dir, or add overwrite=true."
        )


def reason_to_redo(stored: StoredRun) -> str | None:
    """Why the stored run must be moved aside and redone, or None. An evaluation is quick, so needs no `again=true`."""
    config = stored.config
    if not (stored.has_work and (config.again or not isinstance(config, RunConfig))):
        return None
    is_same_job = stored.record and not stored.record.differences(RunRecord(config), Kind.SETTING)
    holds_the_source = any(path.is_relative_to(stored.folder.path) for path in source_weights(config))
    return stored.difference_from_today if is_same_job and not holds_the_source else None


def check_is_same_job(stored: StoredRun) -> None:
    """Refuse a folder that holds another experiment, or an unfinished run that began under different code."""
    if not stored.has_work:
        return
    if stored.record:
        refuse(stored.record.differences(RunRecord(stored.config), Kind.SETTING), stored.folder.path)
    if not stored.is_finished_training and stored.other_code:
        raise MixedCode(mixed_code_message({stored.folder.path: stored.other_code}, stored.config))


def mixed_code_message(
    runs: Mapping[Path, OtherCode],
    config: JobConfig,
    first_way: str = "Either add again=true, which trains this command's runs of other code anew and keeps them too",
) -> str:
    """The error for runs that cannot resume, because they began under different code."""
    listed = first_few([f"{path} ({code})" for path, code in runs.items()], 5, "\n  ")
    versions = (each for code in runs.values() for each in (code.there, code.here))
    return (
        f"Continuing would mix two versions of the code in one run:\n  {listed}\n{first_way}. Or, if the change cannot "
        f"affect a result, declare it harmless and repeat the command:\n  {accept_command(versions, config.imports)}"
    )


def make_way(stored: StoredRun, is_first_process: bool) -> None:
    """Carry out `Action.REDO`. The job's first process moves the run aside, and the others wait for that."""
    if is_first_process:
        set_aside(stored.folder, str(stored.difference_from_today))
        return
    deadline = time.monotonic() + WAIT_SECONDS
    look_again = partial(StoredRun, stored.config, stored.folder, stored.snapshot)
    while time.monotonic() < deadline and reason_to_redo(look_again()):
        time.sleep(0.5)

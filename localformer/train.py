"""From checked settings to a finished run, top to bottom.

torch is imported late, so that whatever can be refused without it is refused first.
"""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from localformer.config.identity import OWN_DATA
from localformer.config.schema import ClassificationConfig, RunConfig, SegmentationConfig
from localformer.errors import RunFailure, require
from localformer.runs.again import differs_from_today, make_way
from localformer.runs.folder import RunFolder, recover_checkpoint
from localformer.runs.formats import read_stored
from localformer.runs.metrics import format_result, logging_to
from localformer.runs.record import Facts, RunRecord
from localformer.runs.reuse import (
    CHANGES_A_RESULT,
    check_owner,
    refuse,
    resumed_folder,
    run_path,
    with_stored_split,
)
from localformer.runs.sheet import training_images_note
from localformer.runs.source import Snapshot
from localformer.training.context import is_first_process, job_context

if TYPE_CHECKING:
    from localformer.data.trained_on import Data
    from localformer.training.loop import TaskType

log = logging.getLogger(__name__)


def train(config: RunConfig) -> None:
    """Train, resume, or say that the run is done. Each node calls this once."""
    folder = RunFolder(run_path(config))
    if is_first_process():
        folder.check_is_ours(config)
    with logging_to(is_main_rank=is_first_process()):
        make_way(config, folder, is_first_process())
        config = with_stored_split(config, folder)  # from here on, the settings are final
        if result := finished_result(config, folder):
            return _report_done(config, folder, result)
    with job_context(config, folder) as stop:
        data = open_data(config, folder)
        if is_first_process():
            recover_checkpoint(folder)
        from localformer.training.loop import train_on_rank
        from localformer.training.processes import launch

        launch(partial(train_on_rank, task_type(config), data), config, folder, config.train.devices, stop)


def open_data(config: RunConfig, folder: RunFolder) -> "Data":
    if isinstance(config, SegmentationConfig):
        from localformer.data.pairs import open_pairs

        return open_pairs(config.dataset)
    from localformer.data.datasets import open_dataset

    assert isinstance(config, ClassificationConfig)
    path = resumed_folder(config, folder).image_digests
    stored = read_stored(path, "Delete it, and repeat the command.") if config.dataset.skip else None
    return open_dataset(config.dataset, config.runs_dir, stored and stored.get("files"))


def task_type(config: RunConfig) -> "TaskType":
    if isinstance(config, SegmentationConfig):
        from localformer.segmentation.task import Segmentation

        return Segmentation
    from localformer.classification.task import Classification

    return Classification


def finished_result(config: RunConfig, folder: RunFolder) -> RunRecord | None:
    """The folder's result, if it has one. The same settings can stand for other images or weights."""
    check_owner(folder, config, Snapshot().source(config))
    if (result := folder.read_result(scored_as=config)) is None:
        require(
            folder.checkpoint.exists() or not folder.result.exists(),
            f"{folder.path} has no last.pt to score with these settings. Choose another run_dir.",
        )
        return None
    root = config.dataset.root
    is_data_gone = config.dataset.name not in OWN_DATA and not (root and Path(root).is_dir())
    data = (
        None if is_data_gone and root == result.config.dataset.root else open_data(config, folder).summary()
    )
    refuse(result.differences(RunRecord(config, Facts.of(config, data)), *CHANGES_A_RESULT), folder.path)
    return result


def _report_done(config: RunConfig, folder: RunFolder, result: RunRecord) -> None:
    how = differs_from_today(config, folder, Snapshot())
    label = [f"{how} To train it anew, add again=true."] if how else []
    if result.collapse and "chosen" not in result.details:
        raise RunFailure("\n".join([folder.read_failure() or result.collapse, *label]))
    log.info("\n".join([f"{folder.path} is already done: {format_result(result.details)}", *label]))
    if note := training_images_note(result.facts.data or {}):
        log.info(note)
    if result.shortfall:
        log.warning(f"Warning: {result.shortfall}")
    if config.train.keep_best and not folder.best.exists():
        log.warning("Warning: it kept no best.pt. To get one, train it again in another run_dir.")

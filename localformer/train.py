"""From checked settings to a finished run, top to bottom.

torch is imported late, so that whatever can be refused without it is refused first.
"""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from localformer.config.identity import OWN_DATA
from localformer.config.schema import ClassificationConfig, RunConfig, SegmentationConfig
from localformer.errors import RunFailure
from localformer.runs.decision import Action, StoredRun, decide, make_way
from localformer.runs.folder import RunFolder, recover_checkpoint
from localformer.runs.formats import read_stored
from localformer.runs.metrics import format_result, logging_to
from localformer.runs.record import Facts, RunRecord
from localformer.runs.reuse import (
    CHANGES_A_RESULT,
    refuse,
    resumed_folder,
    run_path,
)
from localformer.runs.sheet import training_images_note
from localformer.training.context import is_first_process, job_context

if TYPE_CHECKING:
    from localformer.data.trained_on import Data
    from localformer.training.loop import TaskType

log = logging.getLogger(__name__)


def train(config: RunConfig) -> None:
    """Train, resume, or say that the run is done. Each node calls this once."""
    folder = RunFolder(run_path(config))
    with logging_to(is_main_rank=is_first_process()):
        stored = StoredRun(config, folder)
        action, result = decide(stored)
        if result:
            check_same_inputs(config, folder, result)
            return _report_done(config, folder, result, stored.difference_from_today)
        if action is Action.REDO:
            make_way(stored, is_first_process())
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


def check_same_inputs(config: RunConfig, folder: RunFolder, result: RunRecord) -> None:
    """Refuse to report a finished run if its settings now point to different images or weights."""
    root = config.dataset.root
    is_data_gone = config.dataset.name not in OWN_DATA and not (root and Path(root).is_dir())
    data = (
        None if is_data_gone and root == result.config.dataset.root else open_data(config, folder).summary()
    )
    refuse(result.differences(RunRecord(config, Facts.of(config, data)), *CHANGES_A_RESULT), folder.path)


def _report_done(config: RunConfig, folder: RunFolder, result: RunRecord, difference: str | None) -> None:
    label = [f"{difference} To train it anew, add again=true."] if difference else []
    if result.collapse and "chosen" not in result.details:
        raise RunFailure("\n".join([folder.read_failure() or result.collapse, *label]))
    log.info("\n".join([f"{folder.path} is already done: {format_result(result.details)}", *label]))
    if note := training_images_note(result.facts.data or {}):
        log.info(note)
    if result.shortfall:
        log.warning(f"Warning: {result.shortfall}")
    if config.train.keep_best and not folder.best.exists():
        log.warning(
            "Warning: the run was trained without keeping a best.pt. To get one, train it again in another run_dir."
        )

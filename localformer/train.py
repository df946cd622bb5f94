"""From checked settings to a finished run, top to bottom.

torch is imported late, so that whatever can be refused without it is refused first.
"""

import logging
from functools import partial
from typing import TYPE_CHECKING

from localformer.config.schema import RunConfig, SegmentationConfig
from localformer.errors import RunFailure
from localformer.inputs import changed_inputs, open_data
from localformer.runs.decision import Action, StoredRun, decide, make_way
from localformer.runs.finding import run_path
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import format_result, logging_to, training_images_note
from localformer.runs.record import RunRecord
from localformer.runs.recovery import recover_checkpoint
from localformer.runs.reuse import refuse
from localformer.training.agreement import SAME_FOLDER, check_same, check_same_settings, check_same_start
from localformer.training.context import job_context
from localformer.training.meeting import meeting
from localformer.training.placement import is_first_process

if TYPE_CHECKING:
    from localformer.training.loop import TaskType

log = logging.getLogger(__name__)


def train(config: RunConfig) -> None:
    """Train, resume, or say that the run is done. Each node calls this once."""
    with meeting() as others:
        check_same_settings(others, config)
        folder = RunFolder(run_path(config))
        with logging_to(is_main_rank=is_first_process()):
            stored = StoredRun(config, folder)
            action, result = decide(stored)
            check_same(others, "the state of the run", "finished" if result else "unfinished", SAME_FOLDER)
            if result:
                refuse(changed_inputs(config, folder, result), folder.path)
                return _report_done(config, folder, result, stored.difference_from_today)
            if action is Action.REDO:
                make_way(stored, is_first_process())
        with job_context(config, folder, stored.snapshot) as stop:
            if config.model.ablation:
                from localformer.ablations import check_ablation

                check_ablation(config.model.ablation, config.model.ablation_args)
            data = open_data(config, folder)
            if is_first_process():
                recover_checkpoint(folder)
            if others.size > 1:
                others.wait_for_all("opened")
                check_same_start(others, config, data.summary(), folder)
            from localformer.training.loop import train_on_rank
            from localformer.training.processes import launch

            work = partial(train_on_rank, task_type(config), data)
            launch(work, config, folder, config.train.devices, stop)


def task_type(config: RunConfig) -> "TaskType":
    if isinstance(config, SegmentationConfig):
        from localformer.segmentation.task import Segmentation

        return Segmentation
    from localformer.classification.task import Classification

    return Classification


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

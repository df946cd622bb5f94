"""From checked settings to a finished run, top to bottom.

torch is imported late, so that whatever can be refused without it is refused first.
"""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localformer.config.identity import OWN_DATA
from localformer.config.schema import ClassificationConfig, RunConfig
from localformer.errors import RunFailure, require
from localformer.files import write_text
from localformer.launch.holding import holding
from localformer.launch.nodes import is_first_process
from localformer.runs.checksums import recover_checkpoint
from localformer.runs.folder import RunFolder
from localformer.runs.formats import FORMAT_VERSION, read_stored
from localformer.runs.logs import logging_to
from localformer.runs.metrics import format_result
from localformer.runs.paths import run_path
from localformer.runs.record import Facts, RunRecord
from localformer.runs.reuse import CHANGES_A_RESULT, check_owner, refuse
from localformer.runs.source import Snapshot
from localformer.runs.summaries import training_images_note
from localformer.training.stopping import StopFlag
from localformer.training.wandb_logger import WandbLogger

if TYPE_CHECKING:
    from localformer.training.loop import Trainer
    from localformer.training.ranks import Ranks
    from localformer.training.task import Task

log = logging.getLogger(__name__)
DIGESTS = "image_digests.json"  # in a run's folder: what its images were, before one may have been damaged


def train(config: RunConfig) -> None:
    """Train, resume, or say that the run is done. Each node calls this once."""
    folder = RunFolder(run_path(config))
    with logging_to(is_main_rank=is_first_process()):
        if result := finished_result(config, folder):
            if result.collapse and "chosen" not in result.details:
                raise RunFailure(folder.read_failure() or result.collapse)
            log.info(f"{folder.path} is already done: {format_result(result.details)}")
            if note := training_images_note(result.facts.data or {}):
                log.info(note)
            if result.shortfall:
                log.warning(f"Warning: {result.shortfall}")
            if config.train.keep_best and not folder.best.exists():
                log.warning("Warning: it kept no best.pt. To get one, train it again in another run_dir.")
            return
    config = _with_stored_split(config, folder)
    with holding(config, folder) as stop:
        data = open_data(config, folder)
        if is_first_process():
            recover_checkpoint(folder)
        from localformer.launch.ranks import launch

        launch(train_on_rank, config, folder, data, config.train.devices, stop)


def train_on_rank(config: RunConfig, folder: RunFolder, data: Any, ranks: "Ranks", stop: StopFlag) -> None:
    log.info(f"{config.model.name} on {config.flatten.name}, {config.dataset.name}, in {folder.path}")
    trainer = make_trainer(config, folder, data, ranks)
    with WandbLogger(config, folder, ranks.is_main_rank) as wandb:
        trainer.run(stop, wandb)


def make_trainer(
    config: RunConfig, folder: RunFolder, data: Any, ranks: "Ranks", model_from: Path | None = None
) -> "Trainer":
    """From the folder's checkpoint, or else from that of `continue_from`, if there is one.

    A new run can take its model, and nothing else, from the checkpoint `model_from`.
    """
    import torch

    from localformer.training.checkpoint import read_checkpoint
    from localformer.training.loop import Trainer

    ranks.barrier()  # the first node has checked last.pt, and may have replaced it
    start = folder.checkpoint if folder.checkpoint.exists() else config.continue_from
    saved = read_checkpoint(Path(start)) if start else None
    torch.manual_seed(config.seed)
    task = make_task(
        config, data, ranks, saved or (read_checkpoint(model_from) if model_from else None), folder
    )
    trainer = Trainer(task, config, folder, ranks, saved)
    ranks.barrier()  # no rank has refused the run
    if ranks.is_main_rank:
        folder.begin(config)
        if digests := getattr(data, "digests_by_name", None):
            write_text(
                folder.path / DIGESTS, json.dumps({"format_version": FORMAT_VERSION, "files": digests})
            )
    return trainer


def make_task(
    config: Any, data: Any, ranks: "Ranks", saved: dict[str, Any] | None, folder: RunFolder
) -> "Task":
    if isinstance(config, ClassificationConfig):
        from localformer.classification.task import Classification

        return Classification(config, data, ranks, saved, folder.path)
    from localformer.segmentation.task import Segmentation

    return Segmentation(config, data, ranks, saved, folder.path)


def open_data(config: Any, folder: RunFolder | None = None) -> Any:
    """The task's training and validation data, which has a `summary()`. A run in `folder` keeps its split."""
    folder = folder or RunFolder(run_path(config))
    config = _with_stored_split(config, folder)
    if isinstance(config, ClassificationConfig):
        from localformer.data.datasets import open_dataset

        path = _resumed_folder(config, folder).path / DIGESTS
        stored = read_stored(path, "Delete it, and repeat the command.") if config.dataset.skip else None
        return open_dataset(config.dataset, config.runs_dir, stored and stored.get("files"))
    from localformer.data.formats.pairs import open_pairs

    return open_pairs(config.dataset)


def _resumed_folder(config: RunConfig, folder: RunFolder) -> RunFolder:
    if config.continue_from and not folder.has_work():
        return RunFolder(Path(config.continue_from).parent)
    return folder


def _with_stored_split(config: RunConfig, folder: RunFolder) -> RunConfig:
    if config.dataset.name not in OWN_DATA or config.dataset.split:
        return config
    resumed = _resumed_folder(config, folder)
    stored = resumed.read_record() if resumed.has_work() else None
    split = stored.config.dataset.split if stored else None
    return replace(config, dataset=replace(config.dataset, split=split))


def finished_result(config: RunConfig, folder: RunFolder) -> RunRecord | None:
    """The folder's result, if it has one. The same settings can stand for other images, weights or code."""
    if is_first_process():
        folder.check_is_ours(config.overwrite)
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

"""From checked settings to a finished run, top to bottom.

torch is imported late, so that whatever can be refused without it is refused first.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localformer.config.identity import OWN_DATA
from localformer.config.schema import ClassificationConfig, RunConfig
from localformer.errors import RunFailure, require
from localformer.launch.holding import holding
from localformer.launch.nodes import is_first_process
from localformer.runs.checksums import recover_checkpoint
from localformer.runs.folder import RunFolder
from localformer.runs.logs import logging_to
from localformer.runs.metrics import format_scores
from localformer.runs.paths import run_path
from localformer.runs.record import Facts, RunRecord
from localformer.runs.reuse import CHANGES_A_RESULT, check_owner, refuse
from localformer.runs.source import Snapshot
from localformer.training.stopping import StopFlag
from localformer.training.wandb_logger import WandbLogger

if TYPE_CHECKING:
    from localformer.training.loop import Trainer
    from localformer.training.ranks import Ranks
    from localformer.training.task import Task

log = logging.getLogger(__name__)


def train(config: RunConfig) -> None:
    """Train, resume, or say that the run is done. Each node calls this once."""
    folder = RunFolder(run_path(config))
    with logging_to(is_main_rank=is_first_process()):
        if result := finished_result(config, folder):
            if result.collapse:
                raise RunFailure(folder.read_failure() or result.collapse)
            log.info(f"{folder.path} is already done: {format_scores(result.details)}")
            if result.shortfall:
                log.warning(f"Warning: {result.shortfall}")
            if config.train.keep_best and not folder.best.exists():
                log.warning("Warning: it kept no best.pt. To get one, train it again in another run_dir.")
            return
    with holding(config, folder) as stop:
        data = open_data(config)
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
    return trainer


def make_task(
    config: Any, data: Any, ranks: "Ranks", saved: dict[str, Any] | None, folder: RunFolder
) -> "Task":
    if isinstance(config, ClassificationConfig):
        from localformer.classification.task import Classification

        return Classification(config, data, ranks, saved, folder.path)
    from localformer.segmentation.task import Segmentation

    return Segmentation(config, data, ranks, saved, folder.path)


def open_data(config: Any) -> Any:
    """The task's training and validation data, which has a `summary()`."""
    if isinstance(config, ClassificationConfig):
        from localformer.data.datasets import open_dataset

        return open_dataset(config.dataset, config.runs_dir)
    from localformer.data.formats.pairs import open_pairs

    return open_pairs(config.dataset)


def finished_result(config: RunConfig, folder: RunFolder) -> RunRecord | None:
    """The folder's result, if it has one. The same settings can stand for other images, weights or code."""
    check_owner(folder, config, Snapshot().source(config))
    if (result := folder.read_result(scored_as=config)) is None:
        require(
            folder.checkpoint.exists() or not folder.result.exists(),
            f"{folder.path} has no last.pt to score with these settings. Choose another run_dir.",
        )
        return None
    root = config.dataset.root
    is_data_gone = config.dataset.name not in OWN_DATA and not (root and Path(root).is_dir())
    data = None if is_data_gone and root == result.config.dataset.root else open_data(config).summary()
    refuse(result.differences(RunRecord(config, Facts.of(config, data)), *CHANGES_A_RESULT), folder.path)
    return result

"""From checked settings to a finished run: claim the folder, open the data, start the ranks."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from localformer.config.identity import OWN_DATA, run_path
from localformer.config.schema import JobConfig, RunConfig
from localformer.runs.folder import RunFolder, check_same_data
from localformer.runs.logs import logging_to
from localformer.runs.metrics import format_scores
from localformer.runs.nodes import is_first_process
from localformer.training.stopping import StopFlag, Stopped, exit_after
from localformer.training.wandb_logger import WandbLogger

if TYPE_CHECKING:
    from localformer.training.ranks import Ranks

log = logging.getLogger(__name__)


def train(config: RunConfig, open_data: Callable[[], Any], task: str) -> None:
    """Train, resume, or say that the run is done.

    `open_data` is called once on each node, and returns something with a `summary()`. `task` names the
    `Task` class as "module:name", so that everything that can be refused without torch is refused first.
    """
    folder, settings, first = RunFolder(run_path(config)), asdict(config), is_first_process()
    with logging_to(is_main_rank=first):
        folder.check_owner(settings)
        if (result := folder.read_result()) is not None:
            # The same name may stand for other data: at another root, or in a folder that the user edits.
            if result["config"]["dataset"]["root"] != config.dataset.root or config.dataset.name in OWN_DATA:
                check_same_data(folder, result["data"], open_data().summary())
            log.info(f"{folder.path} is already done: {format_scores(result)}")
            return
    run_claimed(config, open_data, partial(_on_rank, config, task), config.train.devices)


def run_claimed(
    config: JobConfig, open_data: Callable[[], Any], work: Callable[..., None], devices: int | None
) -> None:
    """Hold the job's folder, and call `work(data, ranks, stop)` on every rank. A stop signal ends the process."""
    folder, first, stop = RunFolder(run_path(config)), is_first_process(), StopFlag()
    try:
        with folder.claim(asdict(config)) if first else nullcontext(), logging_to(folder.log, first):
            with stop.listening(patient=False):
                data = open_data()
                from localformer.training.launch import launch
            with stop.listening():
                launch(partial(work, data), devices, stop)
    except Stopped as stopped:
        exit_after(stopped)


def _on_rank(config: RunConfig, task: str, data: Any, ranks: "Ranks", stop: StopFlag) -> None:
    import torch

    from localformer.training.checkpoint import read_checkpoint
    from localformer.training.loop import Trainer

    folder = RunFolder(run_path(config))
    with logging_to(folder.log, ranks.is_main_rank):
        log.info(f"{config.model.name} on {config.flatten.name}, {config.dataset.name}, in {folder.path}")
        saved = read_checkpoint(folder.checkpoint) if folder.checkpoint.exists() else None
        torch.manual_seed(config.seed)
        trainer = Trainer(resolve_name(task)(config, data, ranks, saved), config, folder, ranks, saved)
        del saved
        with WandbLogger(config, folder, ranks.is_main_rank) as wandb:
            trainer.run(stop, wandb)

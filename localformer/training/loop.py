"""The training loop of every task."""

import logging
import time
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from localformer.config.schema import RunConfig
from localformer.errors import UserError
from localformer.runs.folder import RunFolder, check_same_data
from localformer.runs.provenance import software
from localformer.training.checkpoint import write_checkpoint
from localformer.training.learner import Learner
from localformer.training.optimizer import learning_rate
from localformer.training.plan import make_plan
from localformer.training.progress import Progress
from localformer.training.ranks import Ranks
from localformer.training.stopping import StopFlag, Stopped
from localformer.training.task import Task
from localformer.training.wandb_logger import WandbLogger

log = logging.getLogger(__name__)


class Trainer:
    """Trains `task` in `folder`, from `saved` if that is the folder's checkpoint."""

    def __init__(
        self, task: Task, config: RunConfig, folder: RunFolder, ranks: Ranks, saved: dict[str, Any] | None
    ) -> None:
        self.task, self.config, self.folder, self.ranks = task, config, folder, ranks
        self.plan = make_plan(config.train, config.seed, task.data["train"], task.repeats, ranks)
        self.learner = Learner(
            task.model, task.loss, self.plan.sampler, config.train, config.optimizer, ranks
        )
        self.step, self.began, self.software = 0, time.monotonic(), software()
        self.losses: list[float] = []  # since the last line of the log
        self.unread: list[Tensor] = []  # still on the device
        if saved is not None:
            check_same_data(folder, saved["data"], task.data)
            task.model.load_state_dict(saved["model"])
            self.learner.load_state_dict(saved)
            self.step, self.losses = saved["step"], saved["losses"]
            self.began -= saved["wall_seconds"]
            log.info(f"Resuming after step {self.step}")

    def run(self, stop: StopFlag, wandb: WandbLogger) -> None:
        plan, train, sampler = self.plan, self.config.train, self.plan.sampler
        progress = Progress(self.folder, self.ranks.is_main_rank, self.step, plan, wandb)
        index_batches = sampler.index_batches(self.step, plan.total)
        with closing(progress), closing(self.task.batches(index_batches)) as stream:
            batches = progress.timed(stream)
            if self.ranks.max(self.ranks.is_main_rank and progress.owes_scores(self.step)):
                progress.evaluated(self.step, self._evaluate())
            self.task.model.train()
            while self.step < plan.total:
                rate = learning_rate(self.step, plan.warmup, plan.total, self.config.optimizer)
                self.unread.append(self.learner.update(self.step, rate, batches))
                self.step += 1
                progress.bar.update()
                evaluating, signal = plan.evaluates(self.step), self.ranks.max(stop.number)
                if evaluating or self.step % train.log_every == 0:
                    self._read_losses()
                    progress.training(self.step, sum(self.losses) / len(self.losses), rate)
                    self.losses = []
                # The save comes before the evaluation, which can outlast a pre-emption's grace period.
                if evaluating or signal or self.step % train.checkpoint_every == 0:
                    self._save()
                if signal:
                    log.info(f"Stopped and saved after step {self.step}. Repeat the command to resume.")
                    raise Stopped(signal)
                if evaluating:
                    progress.evaluated(self.step, self._evaluate())
        if self.ranks.is_main_rank:
            self._write_result(progress.lines[-1])

    def _read_losses(self) -> None:
        """The only place where the host waits for a loss. All ranks see the same sums, so all stop together."""
        if not self.unread:
            return
        losses = (self.ranks.sum(torch.stack(self.unread)) / self.ranks.world).cpu()
        if bad := losses.isfinite().logical_not().nonzero().tolist():
            raise self._diverged(f"The loss is not finite at step {self.step - len(losses) + bad[0][0] + 1}")
        self.losses += losses.tolist()
        self.unread = []

    def _diverged(self, fact: str) -> UserError:
        kept = f" {self.folder.checkpoint} is from before that." * self.folder.checkpoint.exists()
        return UserError(
            f"{fact}.{kept} Lower optimizer.lr, set optimizer.clip_norm, or use train.precision=fp32."
        )

    def _evaluate(self) -> dict[str, Any]:
        model = self.task.model.eval()
        for buffer in model.buffers():  # batch statistics: every rank must score the model that is saved
            self.ranks.copy_from_main_rank(buffer)
        with torch.no_grad(), self.learner.precision.autocast():
            scores = self.task.evaluate()
        model.train()
        return scores

    def _save(self) -> None:
        self._read_losses()
        if not torch.stack([weight.isfinite().all() for weight in self.task.model.parameters()]).all():
            raise self._diverged(f"The weights are not finite after step {self.step}")
        if self.ranks.is_main_rank:
            state = {
                "model": self.task.model.state_dict(),
                **self.task.description,
                **self.learner.state_dict(),
            }
            position = {"step": self.step, "losses": self.losses}
            write_checkpoint(self.folder.checkpoint, {**state, **position, **self._record()})
        self.ranks.max(0)  # nobody leaves, and so gets the job requeued, before the file is whole

    def _record(self) -> dict[str, Any]:
        seconds = round(time.monotonic() - self.began, 1)
        return {"config": asdict(self.config), "data": self.task.data, "wall_seconds": seconds}

    def _write_result(self, scores: dict[str, Any]) -> None:
        parameters = sum(weight.numel() for weight in self.task.model.parameters())
        machine = {"hardware": self.ranks.hardware(), "precision": self.learner.precision.name}
        self.folder.write_result(
            {**scores, "parameters": parameters, **self._record(), **self.software, **machine}
        )
        log.info(f"Done: {self.folder.result}")

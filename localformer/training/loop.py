"""The training loop of every task."""

import logging
import shlex
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from localformer.config.schema import RunConfig
from localformer.errors import NotFinite, RunFailure, UserError
from localformer.families import PRESETS
from localformer.runs.folder import RunFolder
from localformer.runs.formats import may_choose_best
from localformer.runs.metrics import EMA, SCORES, Line, format_result
from localformer.runs.provenance import software
from localformer.runs.record import Facts, RunRecord
from localformer.runs.reuse import check_resume
from localformer.training.checkpoint import write_checkpoint
from localformer.training.divergence import collapse, highest, way_on
from localformer.training.freezing import batch_norms, freeze, set_training_mode
from localformer.training.learner import Learner
from localformer.training.memory import check_pass_fits
from localformer.training.optimizer import learning_rate
from localformer.training.other_weights import OtherWeights
from localformer.training.plan import make_plan
from localformer.training.progress import Progress
from localformer.training.ranks import Ranks
from localformer.training.stopping import StopFlag, Stopped
from localformer.training.task import Task
from localformer.training.wandb_logger import WandbLogger

log = logging.getLogger(__name__)
COMPILED_STEPS = 5000  # a run of this length wins back the minute or two that compiling takes


def compiles(config: RunConfig, steps: int, device: torch.device) -> bool:
    """Only our own models are known to compile, so any other has to ask for it."""
    if config.train.compile is not None:
        return config.train.compile
    return device.type == "cuda" and config.model.name in PRESETS and steps >= COMPILED_STEPS


class Trainer:
    """Trains `task` in `folder`, from `saved` if that is the folder's checkpoint."""

    def __init__(
        self, task: Task, config: RunConfig, folder: RunFolder, ranks: Ranks, saved: dict[str, Any] | None
    ) -> None:
        self.task, self.config, self.folder, self.ranks = task, config, folder, ranks
        self.plan = make_plan(config.train, config.seed, task.data["train"], task.repeats, ranks)
        freeze(task.model, config.train.freeze)
        self.learner = Learner(
            task.model,
            task.loss,
            self.plan.sampler,
            replace(config.train, compile=compiles(config, self.plan.total, ranks.device)),
            config.optimizer,
            ranks,
            task.about.new_layers,
        )
        self.largest_pass = max(map(len, self.plan.sampler.slices))
        check_pass_fits(task.model, self.largest_pass, self.learner.precision.name, ranks.device)
        facts = Facts.of(config, task.data)
        self.record = RunRecord(
            config, replace(facts, precision=self.learner.precision.name, norm_batches=[])
        )
        self.step, self.began, self.software = 0, time.monotonic(), software()
        self.losses: list[float] = []  # these two since the last line of the log
        self.grad_norms: list[float] = []
        self.unread: list[Tensor] = []  # each step's loss and norm, still on the device
        self.peak: Line | None = None  # the best evaluation so far
        if self.record.shortfall:
            log.warning(f"Warning: {self.record.shortfall} The result is marked as incomplete.")
        self.other_weights = OtherWeights(folder, task.about) if ranks.is_main_rank else None
        if saved is not None:
            self._resume(saved)
        if self.step < self.plan.total:
            self._note_norm_batch()

    def _resume(self, saved: dict[str, Any]) -> None:
        stored = check_resume(self.folder, saved, self.record)
        facts = self.record.facts.resumed_from(stored.facts)
        self.record = replace(self.record, facts=facts, first_format=stored.first_format)
        if saved["step"] >= self.plan.total and not self.folder.checkpoint.exists():
            raise UserError(
                f"continue_from has taken {saved['step']:,} steps already, and this run would end after "
                f"{self.plan.total:,}. Raise train.epochs and train.max_steps: they count from its start."
            )
        self.task.model.load_state_dict(saved["model"])
        self.learner.load_state_dict(saved)
        self.step, self.losses = saved["step"], saved["losses"]
        self.grad_norms, self.peak = saved.get("grad_norms", []), saved.get("peak")
        self.began -= saved["wall_seconds"]
        log.info(f"Resuming after step {self.step}")

    def _note_norm_batch(self) -> None:
        set_training_mode(self.task.model)
        if not (layers := [layer for layer in batch_norms(self.task.model) if layer.training]):
            return
        size = self.largest_pass * (self.ranks.world if isinstance(layers[0], torch.nn.SyncBatchNorm) else 1)
        before = self.record.facts.norm_batches or []
        if before and size != before[-1]:
            log.warning(
                f"Warning: batch norm took its statistics from {before[-1]} images, and now takes them "
                f"from {size}. That changes the result, which records both."
            )
        if before[-1:] != [size]:
            self.record = replace(self.record, facts=replace(self.record.facts, norm_batches=[*before, size]))

    def run(self, stop: StopFlag, wandb: WandbLogger, until: int | None = None) -> None:
        """Train to the end and write the result. With `until`, only train up to that step."""
        plan, train, sampler = self.plan, self.config.train, self.plan.sampler
        progress = Progress(self.folder, self.ranks.is_main_rank, self.step, plan, wandb)
        index_batches = sampler.index_batches(self.step, plan.total)
        with closing(progress), closing(self.task.batches(index_batches)) as stream:
            batches = progress.timed(stream)
            is_owed = progress.owes_scores(self.step) or (self.step == 0 and self.task.has_trained_head)
            if self.ranks.max(self.ranks.is_main_rank and is_owed):
                progress.evaluated(self.step, self.evaluate())
            if train.keep_checkpoints and self.step < plan.total and not self.folder.earlier_checkpoints():
                self._write(self.folder.earlier_checkpoint(self.step))
            set_training_mode(self.task.model)
            while self.step < min(until or plan.total, plan.total):
                rate = plan.rate_scale * learning_rate(
                    self.step, plan.warmup, plan.total, self.config.optimizer
                )
                self.unread.append(self.learner.update(self.step, rate, batches))
                self.step += 1
                progress.bar.update()
                evaluating, signal = plan.evaluates(self.step), self.ranks.max(stop.number)
                if evaluating or self.step % train.log_every == 0:
                    self._read_losses()
                    grad_norm = fmean(self.grad_norms) if self.grad_norms else None
                    progress.training(self.step, sum(self.losses) / len(self.losses), grad_norm, rate)
                    self.losses, self.grad_norms = [], []
                # The save comes before the evaluation, which can outlast a pre-emption's grace period.
                if evaluating or signal or self.step % train.checkpoint_every == 0 or self.step in plan.kept:
                    self.peak = highest(progress.lines, self.peak, self.record.score_key)
                    self.save()
                if signal:
                    log.info(f"Stopped and saved after step {self.step}. Repeat the command to resume.")
                    raise Stopped(signal)
                if evaluating:
                    progress.evaluated(self.step, self.evaluate())
        if self.ranks.is_main_rank and self.step == plan.total:
            self._finish(progress.lines)
            self._warn_if_worse(progress.lines[0], progress.lines[-1])

    def _read_losses(self) -> None:
        """The only place where the host waits for a loss. All ranks see the same sums, so all stop together."""
        if not self.unread:
            return
        losses, norms = (self.ranks.sum(torch.stack(self.unread)) / self.ranks.world).cpu().T
        self.losses += losses.tolist()
        self.grad_norms += norms[norms.isfinite()].tolist()  # under fp16, a step that overflows is skipped
        self.unread = []
        if bad := losses.isfinite().logical_not().nonzero().tolist():
            raise self._diverged(f"The loss is not finite at step {self.step - len(losses) + bad[0][0] + 1}.")

    def _diverged(self, fact: str, before: int | None = None) -> RunFailure:
        """With the command that goes on from a sound checkpoint, at the step `before` or earlier."""
        unlogged = list(enumerate(self.losses, start=self.step - len(self.losses) + 1))
        precision = self.learner.precision.name
        return RunFailure(f"{fact} {way_on(self.config, self.folder, unlogged, precision, before)}")

    def evaluate(self) -> dict[str, Any]:
        """The scores of the model and of its average. The weights that they make worth keeping are written."""
        model, averaged = self.task.model, self.learner.averaged
        scores = self._score(model, final=self.step == self.plan.total)
        set_training_mode(model)
        if averaged is not None:
            found = self._score(averaged, final=False)
            scores |= {EMA + key: found[key] for key in SCORES if key in found}
        if self.other_weights is not None:
            self.other_weights.keep(self.record, self.step, scores, model, averaged)
        return scores

    def _score(self, model: nn.Module, final: bool) -> dict[str, Any]:
        # Batch statistics differ between ranks, and every rank must score the model that is saved.
        for buffer in model.eval().buffers():
            self.ranks.copy_from_main_rank(buffer)
        try:
            with torch.no_grad(), self.learner.precision.autocast():
                return self.task.evaluate(model, final)
        except NotFinite as error:
            raise self._diverged(str(error)) from None

    def save(self) -> None:
        self._read_losses()
        if not torch.stack([weight.isfinite().all() for weight in self.task.model.parameters()]).all():
            raise self._diverged(f"The weights are not finite after step {self.step}.")
        if self.step in self.plan.kept:
            self._write(self.folder.earlier_checkpoint(self.step))
        self._write(self.folder.checkpoint, self.folder.previous_checkpoint)
        self.ranks.barrier()  # nobody leaves, and so gets the job requeued, before the file is whole

    def _write(self, path: Path, previous: Path | None = None) -> None:
        if not self.ranks.is_main_rank:
            return
        state = {"model": self.task.model.state_dict(), **self.task.about.description()}
        position = {"step": self.step, "losses": self.losses, "grad_norms": self.grad_norms}
        position |= {"peak": self.peak, "wall_seconds": self._seconds()}
        write_checkpoint(path, state | self.learner.state_dict() | position | self.record.content(), previous)

    def _seconds(self) -> float:
        return round(time.monotonic() - self.began, 1)

    def _finish(self, lines: list[Line]) -> None:
        """Write the result. A run that collapsed has one too, so that it is not trained again, and then fails."""
        scores, peak = lines[-1], highest(lines, self.peak, self.record.score_key)
        collapsed = collapse(peak, scores, self.record)
        details = {
            **scores,
            **({"collapse": collapsed} if collapsed else {}),
            "parameters": sum(weight.numel() for weight in self.task.model.parameters()),
            "architecture": self.task.about.description()["architecture"],
            "wall_seconds": self._seconds(),
            "hardware": self.ranks.hardware(),
            **self.software,
            **({"incomplete": self.record.shortfall} if self.record.shortfall else {}),
        }
        if self.other_weights and (best := self.other_weights.best):
            details["best"] = best
            if self._prefers_best():
                is_better = best[self.record.score_key] > scores[self.record.score_key]
                details["chosen"] = (self.folder.best if is_better else self.folder.checkpoint).name
            log.info(format_result(details))
        self.folder.write_result(replace(self.record, details=details))
        if collapsed and peak:
            failure = self._diverged(collapsed, before=peak["step"])
            if "chosen" not in details:
                raise failure
            log.warning(f"Warning: {failure}")  # its folder stands for sound weights
            return
        for path in (self.folder.previous_checkpoint, *self.folder.earlier_checkpoints()):
            path.unlink(missing_ok=True)
        log.info(f"Done: {self.folder.result}")

    def _prefers_best(self) -> bool:
        """Fine-tuning can end under its start. The paper's experiments always stand for their last epoch."""
        config = self.config
        return bool(config.init and config.experiment is None and may_choose_best(self.record.first_format))

    def _warn_if_worse(self, first: Line, last: Line) -> None:
        key, best = self.record.score_key, self.other_weights and self.other_weights.best
        if first["step"] > 0 or last[key] >= first[key] or self.folder.weights() == self.folder.best:
            return
        way = (
            f"For the better model, use {shlex.quote(f'checkpoint={self.folder.best}')}"
            if best and best[key] >= first[key]
            else "For the better model, train in another run_dir with train.keep_best=true, and use its best.pt"
        )
        log.warning(
            f"Warning: the run ended at {SCORES[key]} {last[key]:.2f}, under the {first[key]:.2f} that it started "
            f"with. A lower optimizer.lr may help. {way}"
        )

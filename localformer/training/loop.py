"""The training loop of every task."""

import logging
import math
import shlex
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from localformer.config.families import PRESETS
from localformer.config.schema import RunConfig
from localformer.config.sizes import image_shape
from localformer.data.images import Splits
from localformer.data.sampling import BatchIndices, seed_libraries
from localformer.data.trained_on import Data, for_training
from localformer.errors import NotFinite, RunFailure, UserError
from localformer.files import replacing
from localformer.provenance.order_digests import Orders, changed_orders, recording_orders
from localformer.provenance.software import software
from localformer.provenance.source import Snapshot
from localformer.runs.failures import OUT_OF_MEMORY
from localformer.runs.folder import RunFolder
from localformer.runs.formats import OWN_GROUPS, may_choose_best
from localformer.runs.metrics import EMA, SCORES, Line, format_result
from localformer.runs.record import Facts, RunRecord
from localformer.runs.reuse import check_resume
from localformer.training.agreement import refuse_differences
from localformer.training.compiling import CompileFailure, should_compile
from localformer.training.context import StopFlag, Stopped
from localformer.training.divergence import collapse, highest, near_chance_advice, rescue_advice
from localformer.training.extra_losses import ExtraLosses, Loss, Terms, mean_terms, read_terms
from localformer.training.learner import Learner, batch_norms, freeze, set_training_mode
from localformer.training.optimizer import learning_rate, treatments
from localformer.training.other_weights import OtherWeights
from localformer.training.plan import check_memory, check_mixing, make_plan
from localformer.training.progress import Progress, WandbLogger, costs
from localformer.training.ranks import Ranks
from localformer.weights.saved import Checkpoint, SavedModel, read_checkpoint, write_checkpoint

log = logging.getLogger(__name__)


class Task(ABC):
    """What the loop needs from a task."""

    has_trained_head = False  # if true, a new run is evaluated before its first step
    repeats = 1  # views of each image in a batch
    mixes = False  # whether the images of a micro-batch are mixed with each other

    def __init__(
        self,
        config: RunConfig,
        data: Data,
        ranks: Ranks,
        model: nn.Module,
        metadata: SavedModel,
        init: SavedModel | None,
        backbone: nn.Module | None = None,
    ) -> None:
        """`metadata` is what a checkpoint needs to rebuild `model`, and `init` is what a new run starts from.

        `backbone` is the model that the user chose, where that is only a part of `model`.
        """
        self.extra_losses = ExtraLosses(model if backbone is None else backbone)
        on_purpose = config.score_training_images
        before = init.trained_on.recovered(config.dataset.root, on_purpose) if init else metadata.trained_on
        trained_on, self.is_scored, self.summary = for_training(data, before, config)
        self.metadata = replace(metadata, weights={}, trained_on=trained_on)
        self.model, self.ranks = model.to(ranks.device), ranks
        self.workers = ranks.workers(config.train.workers)
        log.info(
            f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2f} M parameters; {self.summary['classes']} "
            f"classes, {len(data.train):,} training and {self.is_scored.sum():,} validation images"
        )

    @abstractmethod
    def batches(self, index_batches: Iterable[BatchIndices]) -> Generator[Any, None, None]:
        """One batch on the device for each of `index_batches`."""

    @abstractmethod
    def task_loss(self, model: nn.Module, batch: Any, per_image: bool) -> Tensor:
        """The mean over the batch, or [B]. `model` is the wrapped one: bypassing it would bypass DDP."""

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        return self.extra_losses.added_to(self.task_loss(model, batch, self.extra_losses.takes_losses))

    @abstractmethod
    def evaluate(self, model: nn.Module, final: bool) -> Line:
        """The scores of the task's model or of its EMA, over the whole validation set, with `num_images`.

        Every rank calls this. `final` says that these are the run's result, which also has `chance`: the score
        of the best constant answer.
        """

    @abstractmethod
    def evaluate_only(self, indices: np.ndarray) -> None:
        """From now on, score only these validation images. A rehearsal uses this to time the evaluation."""


# A Task subclass. Each one takes its own types of config and data.
TaskType = Callable[[Any, Any, Ranks, Checkpoint | None, Path], Task]


def train_on_rank(
    task_type: TaskType, data: Data, config: RunConfig, folder: RunFolder, ranks: Ranks, stop: StopFlag
) -> None:
    log.info(f"{config.model.full_name} on {config.flatten.name}, {config.dataset.name}, in {folder.path}")
    trainer = make_trainer(task_type, data, config, folder, ranks)
    with WandbLogger(config, folder, ranks.is_main_rank) as wandb:
        trainer.run(stop, wandb)


def make_trainer(
    task_type: TaskType,
    data: Data,
    config: RunConfig,
    folder: RunFolder,
    ranks: Ranks,
    model_from: Path | None = None,
) -> "Trainer":
    """Build a trainer that resumes from the folder's checkpoint, or else from `continue_from`, if either exists.

    A new run can take its model, and nothing else, from the checkpoint `model_from`.
    """
    ranks.barrier()  # the first node has checked last.pt, and may have replaced it
    start = folder.checkpoint if folder.checkpoint.exists() else config.continue_from
    saved = read_checkpoint(Path(start)) if start else None
    torch.manual_seed(config.seed)
    seed_libraries(np.random.default_rng(config.seed))
    with_model = saved or (read_checkpoint(model_from) if model_from else None)
    with recording_orders() as orders:
        task = task_type(config, data, ranks, with_model, folder.path)
        trainer = Trainer(task, config, folder, ranks, saved, orders)
    ranks.barrier()  # write nothing until every rank has passed its checks
    if ranks.is_main_rank:
        folder.begin(config)
        if trainer.other_weights and start and not folder.checkpoint.exists():
            trainer.other_weights.take_over_best(RunFolder(Path(start).parent), trainer.record)
        if isinstance(data, Splits) and data.digests_by_name:
            folder.write_image_digests(data.digests_by_name)
    return trainer


class Trainer:
    """Trains `task` in `folder`, from `saved` if that is the folder's checkpoint.

    `orders` holds the orders that the model used while it was built, and is still being recorded.
    """

    def __init__(
        self,
        task: Task,
        config: RunConfig,
        folder: RunFolder,
        ranks: Ranks,
        saved: Checkpoint | None,
        orders: Orders,
    ) -> None:
        self.task, self.config, self.folder, self.ranks = task, config, folder, ranks
        self.plan = make_plan(config.train, config.seed, task.summary["train"], task.repeats, ranks)
        if task.mixes:
            check_mixing(self.plan.sampler)
        freeze(task.model, config.train.freeze)
        self.learner = Learner(
            task.model,
            task.loss,
            self.plan.sampler,
            config.train,
            config.optimizer,
            ranks,
            task.metadata.new_layers,
            saved,
            is_ours=config.model.name in PRESETS and not config.model.ablation,
        )
        self.micro_batch_size = max(map(len, self.plan.sampler.slices))
        if not config.model.ablation:  # the estimate is for the model as it was built
            check_memory(task.model, self.micro_batch_size, self.learner.precision.name, ranks.device)
        # One forward pass records the orders that the model uses. Any error shows again at the first step.
        with suppress(Exception), torch.no_grad():
            task.model.eval()(torch.zeros(1, 3, *image_shape(config.dataset.image_size), device=ranks.device))
        facts = replace(
            Facts.of(config, task.summary),
            orders=dict(orders),
            precision=self.learner.precision.name,
            norm_batches=[],
            has_extra_losses=task.extra_losses.method is not None,
            rules=self._rules(),
        )
        self.record = RunRecord(config, facts)
        self.step, self.began, self.software = 0, time.monotonic(), software()
        self.losses: list[float] = []  # these three cover the steps since the last log line
        self.grad_norms: list[float] = []
        self.terms: list[dict[str, float]] = []
        self.unread: list[tuple[Tensor, Terms]] = []  # each step's loss, norm and terms, still on the device
        self.peak: Line | None = None  # the best evaluation so far
        self.is_compiled = False  # in the latest step
        self.compile_failure: CompileFailure | None = None
        if self.record.shortfall:
            log.warning(f"Warning: {self.record.shortfall} The result is marked as incomplete.")
        self.other_weights = OtherWeights(folder, task.metadata) if ranks.is_main_rank else None
        if saved is not None:
            self._resume(saved)
        if self.step < self.plan.total:
            self._note_norm_batch()
        if ranks.world > 1:
            self._check_ranks_agree()

    def _check_ranks_agree(self) -> None:
        """Compare the facts that are known only once the model is built. Every rank comes to the same verdict."""
        # A rank's own share of the batch may be one image larger than another's.
        has_norm = [1] if self.record.facts.norm_batches else []
        facts = replace(self.record.facts, norm_batches=has_norm, code=Snapshot().running(self.config).code)
        name = f"rank {self.ranks.rank} ({socket.gethostname()})"
        (first_name, first), *others = self.ranks.gather((name, RunRecord(self.config, facts)))
        for name, record in others:
            refuse_differences(first, record, first_name, name)

    def _rules(self) -> list[str]:
        """Where this run's settings train something else than they did up to format 6."""
        given = self.task.model, self.config.optimizer, self.task.metadata.new_layers
        differs = self.learner.asks_model and treatments(*given) != treatments(*given, asks_model=False)
        return [OWN_GROUPS] if differs else []

    def _resume(self, saved: Checkpoint) -> None:
        # The run may have read its curves on more grids than that of its first step.
        orders = (self.record.facts.orders or {}) | changed_orders(saved.get("orders") or {})
        stored = check_resume(self.folder, saved, self._with_orders(orders))
        facts = self.record.facts.resumed_from(stored.facts)
        self.record = replace(self.record, facts=facts, first_format=stored.first_format)
        if saved["step"] >= self.plan.total and not self.folder.checkpoint.exists():
            raise UserError(
                f"continue_from has taken {saved['step']:,} steps already, and this run would end after "
                f"{self.plan.total:,}. Raise train.epochs and train.max_steps: both include the steps already taken."
            )
        self.task.model.load_state_dict(saved["model"])
        self.learner.load_state_dict(saved)
        self.step, self.losses = saved["step"], saved["losses"]
        self.grad_norms, self.peak = saved.get("grad_norms", []), saved.get("peak")
        self.terms, self.is_compiled = saved.get("terms", []), saved.get("compiled", False)
        self.began -= saved["wall_seconds"]
        log.info(f"Resuming after step {self.step}")

    def _with_orders(self, orders: Orders) -> RunRecord:
        return replace(self.record, facts=replace(self.record.facts, orders=orders))

    def _note_orders(self, read: Orders) -> None:
        """Only its orders identify a user's curve, so the record gets those of every grid that any rank has met."""
        if self.config.imports:
            gathered = {key: order for each in self.ranks.gather(read) for key, order in each.items()}
            self.record = self._with_orders(gathered | (self.record.facts.orders or {}))

    def _note_norm_batch(self) -> None:
        set_training_mode(self.task.model)
        if not (layers := [layer for layer in batch_norms(self.task.model) if layer.training]):
            return
        size = self.micro_batch_size * (self.ranks.world if isinstance(layers[0], nn.SyncBatchNorm) else 1)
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
        with (
            closing(progress),
            closing(self.task.batches(index_batches)) as stream,
            recording_orders() as read,
        ):
            batches = progress.timed(stream)
            needs_scores = progress.lacks_scores(self.step) or (self.step == 0 and self.task.has_trained_head)
            # Only the main rank has read the metrics.
            if self.ranks.max(self.ranks.is_main_rank and needs_scores):
                progress.evaluated(self.step, self.evaluate())
                self.peak = highest(progress.lines, self.peak, self.record.score_key)
            has_start = self.folder.checkpoint.exists() and self.folder.earlier_checkpoints()
            if train.keep_checkpoints and self.step < plan.total and not has_start:
                self._keep_checkpoint()
            set_training_mode(self.task.model)
            if self.step < plan.total:
                batches = self._compile(batches, stop)
            while self.step < min(until or plan.total, plan.total):
                lr = plan.lr_scale * learning_rate(self.step, plan.warmup, plan.total, self.config.optimizer)
                self.unread.append(self.learner.update(self.step, lr, batches))
                self.step += 1
                progress.bar.update()
                evaluating, signal = plan.evaluates(self.step), self.ranks.max(stop.number)
                if evaluating or self.step % train.log_every == 0:
                    self._read_losses()
                    grad_norm = fmean(self.grad_norms) if self.grad_norms else None
                    loss = sum(self.losses) / len(self.losses)
                    progress.training(self.step, loss, mean_terms(self.terms), grad_norm, lr)
                    self.losses, self.grad_norms, self.terms = [], [], []
                # The save comes before the evaluation, which can outlast a pre-emption's grace period.
                if evaluating or signal or self.step % train.checkpoint_every == 0 or self.step in plan.kept:
                    self.peak = highest(progress.lines, self.peak, self.record.score_key)
                    self._note_orders(read)
                    self.save()
                if signal:
                    log.info(f"Stopped and saved after step {self.step}. Repeat the command to resume.")
                    raise Stopped(signal)
                if evaluating:
                    progress.evaluated(self.step, self.evaluate())
        self._note_orders(read)
        if self.ranks.is_main_rank and self.step == plan.total:
            self._finish(progress.lines)
            self._warn_if_worse(progress.lines[0], progress.lines[-1])

    def _compile(self, batches: Iterator[Any], stop: StopFlag) -> Iterator[Any]:
        """Compile the model, if this run should. Returns `batches`, including those used for compiling."""
        self.is_compiled = False
        if not should_compile(self.config, self.task.model, self.plan.total, self.ranks.device):
            return batches
        first = [next(batches) for _ in self.plan.sampler.slices]
        self.compile_failure = failure = self.learner.compile(first)
        if signal := self.ranks.max(stop.number):  # a signal also kills the compiler, which is not a failure
            log.info(f"Stopped while compiling, after step {self.step}. Repeat the command to resume.")
            raise Stopped(signal)
        if failure and failure.is_out_of_memory:
            if self.config.train.compile:
                raise RunFailure(failure.details)
            log.warning(
                f"Warning: the memory ran out in the first step, so this run tries it uncompiled. {OUT_OF_MEMORY}"
            )
        elif failure and self.config.train.compile:
            raise RunFailure(
                f"train.compile=true, but compiling failed. {failure.cause}\n"
                f"To train uncompiled, drop train.compile=true.\n{failure.details}"
            )
        elif failure:
            log.warning(f"Warning: compiling failed, so this run trains uncompiled. {failure.cause}")
        self.is_compiled = failure is None
        return chain(iter(first), batches)  # an iterator releases its list once it is used up

    def _read_losses(self) -> None:
        """The only place where the host waits for a loss. All ranks see the same sums, so all stop together."""
        if not self.unread:
            return
        totals, terms = zip(*self.unread, strict=True)
        losses, norms = (self.ranks.sum(torch.stack(totals)) / self.ranks.world).cpu().T
        if self.task.extra_losses.method:
            self.terms += read_terms(terms, self.ranks)
        self.losses += losses.tolist()
        self.grad_norms += norms[norms.isfinite()].tolist()  # under fp16, a step that overflows is skipped
        self.unread = []
        for step, loss in enumerate(losses.tolist(), start=self.step - len(losses) + 1):
            if not math.isfinite(loss):
                raise self._diverged(f"The loss is not finite at step {step}.")

    def _diverged(self, fact: str, before: int | None = None) -> RunFailure:
        """An error with the command that continues from a healthy checkpoint, at step `before` or earlier."""
        unlogged = list(enumerate(self.losses, start=self.step - len(self.losses) + 1))
        precision = self.learner.precision.name
        return RunFailure(f"{fact} {rescue_advice(self.config, self.folder, unlogged, precision, before)}")

    def evaluate(self) -> Line:
        """Score the model and its EMA, and update best.pt and ema.pt."""
        model, averaged = self.task.model, self.learner.averaged
        self.learner.seed_model(self.step)  # a user's model may draw in evaluation too
        scores = self._score(model, final=self.step == self.plan.total)
        set_training_mode(model)
        if averaged is not None:
            found = self._score(averaged, final=False)
            scores |= {EMA + key: found[key] for key in SCORES if key in found}
        if self.other_weights is not None:
            self.other_weights.keep(self.record, self.step, scores, model, averaged)
        return scores

    def _score(self, model: nn.Module, final: bool) -> Line:
        # Batch statistics differ between ranks, and every rank must score the model that is saved.
        for buffer in model.eval().buffers():
            self.ranks.copy_from_main_rank(buffer)
        try:
            with torch.no_grad(), self.learner.precision.for_scoring():
                return self.task.evaluate(model, final)
        except NotFinite as error:
            raise self._diverged(str(error)) from None

    def save(self) -> None:
        self._read_losses()
        if not torch.stack([weight.isfinite().all() for weight in self.task.model.parameters()]).all():
            raise self._diverged(f"The weights are not finite after step {self.step}.")
        if self.step in self.plan.kept:
            self._keep_checkpoint()
        self._write(replacing(self.folder.checkpoint, keep_as=self.folder.previous_checkpoint))
        self.ranks.barrier()  # a rank that exits gets the job requeued, so all wait until the file is complete

    def _keep_checkpoint(self) -> None:
        self._write(self.folder.removable.writing(self.folder.earlier_checkpoint(self.step)))

    def _write(self, writing: AbstractContextManager[Path]) -> None:
        if not self.ranks.is_main_rank:
            return
        state = {"model": self.task.model.state_dict(), **self.task.metadata.description()}
        unlogged = {"losses": self.losses, "grad_norms": self.grad_norms, "terms": self.terms}
        position = {"step": self.step, **unlogged, "peak": self.peak}
        position |= {"compiled": self.is_compiled, "wall_seconds": self._seconds()}
        write_checkpoint(writing, state | self.learner.state_dict() | position | self.record.content())

    def _seconds(self) -> float:
        return round(time.monotonic() - self.began, 1)

    def _finish(self, lines: list[Line]) -> None:
        """Write the result. A collapsed run gets one too, so that it is not retrained, and then fails or warns."""
        scores, peak = lines[-1], highest(lines, self.peak, self.record.score_key)
        collapsed = peak and collapse(peak, replace(self.record, details=scores))
        details = {
            **scores,
            **({"collapse": collapsed} if collapsed else {}),
            **costs(self.task.model, image_shape(self.config.dataset.image_size), lines),
            "architecture": self.task.metadata.description()["architecture"],
            "wall_seconds": self._seconds(),
            "hardware": self.ranks.hardware(),
            "compiled": self.is_compiled,
            **self.software,
            **({"incomplete": self.record.shortfall} if self.record.shortfall else {}),
        }
        if self.other_weights and (best := self.other_weights.best):
            details["best"] = best
            if self._prefers_best():
                is_better = best[self.record.score_key] > scores[self.record.score_key]
                details["chosen"] = (self.folder.best if is_better else self.folder.checkpoint).name
            log.info(format_result(details))
        self.folder.write_result(result := replace(self.record, details=details))
        if collapsed and peak:
            failure = self._diverged(collapsed, before=peak["step"])
            if "chosen" not in details:
                raise failure
            log.warning(f"Warning: {failure}")  # only a warning, since `load(RUN)` opens best.pt
            return
        if result.is_near_chance:
            log.warning(f"Warning: {near_chance_advice(result)}")
        self.folder.previous_checkpoint.unlink(missing_ok=True)
        self.folder.removable.remove(self.folder.earlier_checkpoints())
        log.info(f"Done: {self.folder.result}")

    def _prefers_best(self) -> bool:
        """Whether `load(RUN)` may open best.pt: fine-tuning can end below its start. Experiments use last.pt."""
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

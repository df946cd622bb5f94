"""One update of the weights, and the parameters that stay frozen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

import numpy as np
import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from localformer.config.schema import OptimizerConfig, TrainConfig
from localformer.data.sampling import Sampler, Stream, generator, seed_libraries
from localformer.errors import UserError
from localformer.models.registry import classifier_names
from localformer.training.compiling import CompileFailure, try_compiling
from localformer.training.cpu import unfusable_attention, unfused
from localformer.training.extra_losses import Loss, Terms
from localformer.training.optimizer import build_optimizer
from localformer.training.precision import UNRECORDED, Precision
from localformer.training.ranks import Ranks
from localformer.weights.saved import Checkpoint

Batch = TypeVar("Batch")  # a task's micro-batch


class _LossOfBatch(nn.Module, Generic[Batch]):
    """What DDP wraps. It holds the whole loss, so that DDP also sees the layers that only `extra_losses` uses."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Batch], Loss]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, called: nn.Module, batch: Batch) -> Loss:
        """`called` is the model or its compiled form."""
        return self.loss(called, batch)


class Learner(Generic[Batch]):
    """`saved` is the checkpoint that `load_state_dict` will get. `is_ours` says that every step uses every layer."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[nn.Module, Batch], Loss],
        sampler: Sampler,
        train: TrainConfig,
        optimizer: OptimizerConfig,
        ranks: Ranks,
        new_layers: Sequence[str] = (),
        saved: Checkpoint | None = None,
        is_ours: bool = True,
    ) -> None:
        self.model, self.ranks, self.seed = model, ranks, sampler.seed
        # DDP averages over ranks. These weights make that the mean over the global batch, however it is cut.
        self.weights = [len(part) * ranks.world / sampler.batch_size for part in sampler.slices]
        self.asks_model = saved is None or saved.get("groups_ask_model", False)
        self.optimizer = build_optimizer(model, optimizer, new_layers, self.asks_model)
        self.clip_norm, self.parameters = optimizer.clip_norm, list(model.parameters())
        earlier = None if saved is None else saved.get("precision") or UNRECORDED
        self.precision = Precision(train.precision, ranks.device, earlier)
        self.unfused_layers = unfusable_attention(model, self.precision)
        self.scaler, self.recomputes = self.precision.scaler(), train.activation_checkpointing
        self.loss: nn.Module = _LossOfBatch(model, loss)
        self.parallel = None
        if ranks.world > 1:
            self.loss = self.parallel = DistributedDataParallel(
                self.loss, gradient_as_bucket_view=True, find_unused_parameters=not is_ours
            )
        # After DDP, which gives every rank the main rank's weights.
        self.ema = None if train.ema is None else ModelEmaV3(model, train.ema)
        self.called: Callable[..., object] = model  # or its compiled form

    def compile(self, batches: Sequence[Batch]) -> CompileFailure | None:
        """Try to compile the model on one step's micro-batches. The weights and the buffers stay as they were.

        The trial exchanges no gradients, buffers or statistics, so no rank waits for one that has failed.
        """
        compiled = self.called

        def trial() -> None:
            nonlocal compiled
            compiled = torch.compile(self.model)
            for batch in batches:
                with nullcontext() if self.parallel is None else self.parallel.no_sync():
                    self._backward(compiled, batch, 1)

        for layer in self.model.modules():
            if isinstance(layer, nn.SyncBatchNorm):
                layer.eval()
        self._broadcast_buffers(False)
        with _restoring_buffers(self.model):
            failure = try_compiling(trial, self.ranks)
        self._broadcast_buffers(True)
        set_training_mode(self.model)
        self.optimizer.zero_grad()
        self.called = self.model if failure else compiled
        return failure

    def _broadcast_buffers(self, before_next_pass: bool) -> None:
        if self.parallel is not None:
            self.parallel.require_forward_param_sync = before_next_pass

    def _backward(self, model: Callable[..., object], batch: Batch, weight: float) -> Loss:
        with unfused(self.unfused_layers):  # also for the backward pass, which may recompute activations
            with self.precision.autocast():
                total, terms = self.loss(model, batch)
                total = total * weight
            # Recomputing a batch norm would add the batch to its statistics a second time.
            with _restoring_buffers(self.model) if self.recomputes else nullcontext():
                self.scaler.scale(total).backward()
        return Loss(total.detach(), {name: term.detach() * weight for name, term in terms.items()})

    def update(self, step: int, lr: float, batches: Iterator[Batch]) -> tuple[Tensor, Terms]:
        """Take one step. Returns this rank's loss with the gradient's norm before clipping, and the model's own terms.

        Nothing here makes the host wait for the device.
        """
        seeds = self.seed_model(step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        total, terms = torch.zeros((), device=self.ranks.device), Terms()
        for number, weight in enumerate(self.weights, start=1):
            batch, is_last = next(batches), number == len(self.weights)
            seed_libraries(seeds)  # only now, since making a batch in this process seeds them too
            with nullcontext() if is_last or self.parallel is None else self.parallel.no_sync():
                loss = self._backward(self.called, batch, weight)
            total += loss.total
            terms |= {name: terms.get(name, 0) + term for name, term in loss.terms.items()}
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None])
        if self.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip_norm, norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.ema is not None:
            self.ema.update(self.model)
        return torch.stack([total, norm.float()]), terms

    @property
    def averaged(self) -> nn.Module | None:
        return None if self.ema is None else self.ema.module

    def state_dict(self) -> dict[str, object]:
        optimizer, scaler = self.optimizer.state_dict(), self.scaler.state_dict()
        state = {"optimizer": optimizer, "scaler": scaler, "groups_ask_model": self.asks_model}
        return state if self.averaged is None else state | {"ema": self.averaged.state_dict()}

    def load_state_dict(self, state: Checkpoint) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.averaged is not None:  # the run that this one continues may have had no EMA
            self.averaged.load_state_dict(state.get("ema", state["model"]))
        if state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])

    def seed_model(self, step: int) -> np.random.Generator:
        """Seed whatever the model draws from the step, so that resuming needs no saved generator state."""
        seeds = generator(self.seed, Stream.MODEL, step, self.ranks.rank)
        torch.default_generator.manual_seed(seed := int(seeds.integers(2**63)))
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        seed_libraries(seeds)
        return seeds


@contextmanager
def _restoring_buffers(model: nn.Module) -> Iterator[None]:
    before = [buffer.clone() for buffer in model.buffers()]
    yield
    with torch.no_grad():
        for buffer, values in zip(model.buffers(), before, strict=True):
            buffer.copy_(values)


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern selects parameters by name, or all those of a layer. `backbone` is all but the head."""
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        chosen = [
            name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if pattern == "backbone" and not chosen and (heads := classifier_names(model)):
            chosen = [name for name in parameters if not name.startswith(tuple(f"{head}." for head in heads))]
        if not chosen:
            beginnings = ", ".join(dict.fromkeys(name.split(".")[0] for name in parameters))
            raise UserError(
                f"train.freeze: {pattern} selects no parameter. This model's parameter names begin with: {beginnings}."
            )
        for name in chosen:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError(
            f"train.freeze={list(patterns)} leaves nothing to train. For the head alone, use backbone."
        )


def set_training_mode(model: nn.Module) -> None:
    """Call `model.train()`, but keep frozen batch norms in eval mode so that their statistics stay fixed."""
    model.train()
    for layer in batch_norms(model):
        if layer.weight is not None and not layer.weight.requires_grad:
            layer.eval()


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]

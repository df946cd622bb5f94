"""One update of the weights, and the parameters that stay frozen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from localformer.config.schema import OptimizerConfig, TrainConfig
from localformer.data.sampling import Sampler, Stream, generator
from localformer.errors import UserError
from localformer.models.registry import classifier_names
from localformer.training.compiling import CompileFailure, try_compiling
from localformer.training.cpu import unfusable_attention, unfused
from localformer.training.extra_losses import Loss, Terms
from localformer.training.optimizer import build_optimizer
from localformer.training.precision import Precision
from localformer.training.ranks import Ranks
from localformer.weights.saved import Checkpoint


class Learner:
    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[nn.Module, Any], Loss],
        sampler: Sampler,
        train: TrainConfig,
        optimizer: OptimizerConfig,
        ranks: Ranks,
        new_layers: Sequence[str] = (),
        earlier_precision: str | None = None,
    ) -> None:
        self.model, self.loss, self.ranks, self.seed = model, loss, ranks, sampler.seed
        # DDP averages over ranks. These weights make that the mean over the global batch, however it is cut.
        self.weights = [len(part) * ranks.world / sampler.batch_size for part in sampler.slices]
        self.optimizer, self.clip_norm = build_optimizer(model, optimizer, new_layers), optimizer.clip_norm
        self.parameters = list(model.parameters())
        self.precision = Precision(train.precision, ranks.device, earlier_precision)
        self.unfused_layers = unfusable_attention(model, self.precision)
        self.scaler = self.precision.scaler()
        self.parallel = (
            DistributedDataParallel(model, gradient_as_bucket_view=True) if ranks.world > 1 else None
        )
        # After DDP, which gives every rank the main rank's weights.
        self.ema = None if train.ema is None else ModelEmaV3(model, train.ema)
        self.wrapped: Any = model if self.parallel is None else self.parallel

    def compile(self, batches: Sequence[Any]) -> CompileFailure | None:
        """Try to compile the model on one step's micro-batches. The weights and the buffers stay as they were."""
        compiled, buffers = None, [buffer.clone() for buffer in self.model.buffers()]

        def trial() -> None:
            nonlocal compiled
            compiled = torch.compile(self.wrapped)
            for batch in batches:
                # No gradients are exchanged, so no rank waits for one that has failed.
                with nullcontext() if self.parallel is None else self.parallel.no_sync():
                    self._backward(compiled, batch, 1)

        if (failure := try_compiling(trial, self.ranks)) is None:
            self.wrapped = compiled
        self.optimizer.zero_grad()
        for buffer, before in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        if self.parallel is not None:  # a no_sync forward pass clears this flag, unless the pass failed
            self.parallel.require_forward_param_sync = True
        return failure

    def _backward(self, model: Any, batch: Any, weight: float) -> Loss:
        with unfused(self.unfused_layers):  # also for the backward pass, which may recompute activations
            with self.precision.autocast():
                total, terms = self.loss(model, batch)
                total = total * weight
            self.scaler.scale(total).backward()
        return Loss(total.detach(), {name: term.detach() * weight for name, term in terms.items()})

    def update(self, step: int, lr: float, batches: Iterator[Any]) -> tuple[Tensor, Terms]:
        """Take one step. Returns this rank's loss with the gradient's norm before clipping, and the model's own terms.

        Nothing here makes the host wait for the device.
        """
        self._seed_model(step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        total, terms = torch.zeros((), device=self.ranks.device), Terms()
        for number, weight in enumerate(self.weights, start=1):
            batch, is_last = next(batches), number == len(self.weights)
            with nullcontext() if is_last or self.parallel is None else self.parallel.no_sync():
                loss = self._backward(self.wrapped, batch, weight)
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

    def state_dict(self) -> dict[str, Any]:
        state = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        return state if self.averaged is None else state | {"ema": self.averaged.state_dict()}

    def load_state_dict(self, state: Checkpoint) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.averaged is not None:  # the run that this one continues may have had no EMA
            self.averaged.load_state_dict(state.get("ema", state["model"]))
        if state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])

    def _seed_model(self, step: int) -> None:
        """Seed drop path and dropout from the step, so that resuming needs no saved generator state."""
        seed = int(generator(self.seed, Stream.MODEL, step, self.ranks.rank).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)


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

"""One update of the weights, with the optimizer, its schedule, and the parameters that stay frozen."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from timm.models import group_parameters
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from localformer.config.schema import GroupConfig, OptimizerConfig, TrainConfig
from localformer.data.sampling import Sampler, Stream, generator
from localformer.errors import UserError
from localformer.models.registry import classifier_names
from localformer.training.compiling import CompileFailure, try_compiling
from localformer.training.extra_losses import Loss, Terms
from localformer.training.ranks import Precision, Ranks
from localformer.weights.saved import Checkpoint

log = logging.getLogger(__name__)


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
    ) -> None:
        self.model, self.loss, self.ranks, self.seed = model, loss, ranks, sampler.seed
        # DDP averages over ranks. These weights make that the mean over the global batch, however it is cut.
        self.weights = [len(part) * ranks.world / sampler.batch_size for part in sampler.slices]
        self.optimizer, self.clip_norm = build_optimizer(model, optimizer, new_layers), optimizer.clip_norm
        self.parameters = list(model.parameters())
        self.precision = Precision(train.precision, ranks.device)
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
        if state["scaler"]:  # empty unless the run was in fp16, which "auto" decides on each machine
            self.scaler.load_state_dict(state["scaler"])

    def _seed_model(self, step: int) -> None:
        """Seed drop path and dropout from the step, so that resuming needs no saved generator state."""
        seed = int(generator(self.seed, Stream.MODEL, step, self.ranks.rank).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def learning_rate(step: int, warmup: int, total: int, config: OptimizerConfig) -> float:
    """The learning rate after `step` finished updates: a linear warm-up, then a cosine or linear decay."""
    if step < warmup:
        return config.warmup_lr + (config.lr - config.warmup_lr) * step / warmup
    progress = (step - warmup) / (total - warmup)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.decay == "cosine" else 1 - progress
    return config.min_lr + (config.lr - config.min_lr) * remaining


def _selects(group: GroupConfig, name: str, parameter: nn.Parameter) -> bool:
    few_dims = group.max_dims is not None and parameter.ndim <= group.max_dims
    return few_dims or any(fnmatchcase(name, pattern) for pattern in group.match)


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, new_layers: Sequence[str] = ()
) -> torch.optim.Optimizer:
    """Each parameter group has an `lr_scale`, by which the caller multiplies the scheduled learning rate.

    Layer decay protects pretrained layers, so it leaves `new_layers` at the full learning rate.
    """
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for key, group in config.groups.items():
        has_effect = group.lr_scale != 1 or group.weight_decay is not None
        if has_effect and not any(_selects(group, *entry) for entry in parameters.items()):
            beginnings = ", ".join(dict.fromkeys(name.split(".")[0] for name in parameters))
            raise UserError(
                f"optimizer.groups.{key} selects no parameter with match={group.match}. "
                f"Patterns cover whole names, as in 'head.*', and this model's names begin with: {beginnings}."
            )
    layer_scales = _layer_scales(model, config.layer_decay)
    alike: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in parameters.items():
        scale = 1.0 if name.split(".")[0] in new_layers else layer_scales.get(name, 1.0)
        decay = config.weight_decay
        for group in config.groups.values():
            if _selects(group, name, parameter):
                scale *= group.lr_scale
                decay = decay if group.weight_decay is None else group.weight_decay
        alike[scale, decay].append(parameter)
    groups = [
        {"params": members, "lr_scale": key[0], "weight_decay": key[1]} for key, members in alike.items()
    ]
    own: dict[str, Any] = (
        {"nesterov": config.momentum > 0} if config.name == "sgd" else {"betas": tuple(config.betas)}
    )
    optimizer = create_optimizer_v2(
        groups, config.name, config.lr, momentum=config.momentum, fused=True, **own
    )
    if config.name == "sgd" and config.momentum:
        # Fused SGD allocates these without clearing them, and fills them in its first step. Under fp16 that
        # step is often skipped. Starting from zeros gives the same first step.
        for parameter in parameters.values():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _layer_scales(model: Any, decay: float) -> dict[str, float]:
    """Each parameter's learning rate scale. The layers are those of timm's `group_matcher`, with the head last."""
    if decay == 1:
        return {}
    if not hasattr(model, "group_matcher"):
        log.warning(
            "This model has no group_matcher to name its layers, so optimizer.layer_decay has no effect."
        )
        return {}
    layers = group_parameters(model, model.group_matcher(coarse=False), reverse=True)
    return {name: decay ** (max(layers.values()) - layer) for name, layer in layers.items()}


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

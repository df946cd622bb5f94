"""One update of the weights: accumulation, mixed precision and the exchange of gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from localformer.config.schema import OptimizerConfig, TrainConfig
from localformer.data.sampling import Sampler, Stream, generator
from localformer.training.optimizer import build_optimizer
from localformer.training.precision import Precision
from localformer.training.ranks import Ranks


class Learner:
    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[nn.Module, Any], Tensor],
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
        wrapped = model if self.parallel is None else self.parallel
        self.wrapped: Any = torch.compile(wrapped) if train.compile else wrapped

    def update(self, step: int, rate: float, batches: Iterator[Any]) -> Tensor:
        """Take one step, and return this rank's loss and the gradient's norm before clipping.

        Nothing here makes the host wait for the device.
        """
        self._seed_model(step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        total = torch.zeros((), device=self.ranks.device)
        for number, weight in enumerate(self.weights, start=1):
            batch, more = next(batches), number < len(self.weights)
            with self.parallel.no_sync() if self.parallel is not None and more else nullcontext():
                with self.precision.autocast():
                    loss = self.loss(self.wrapped, batch) * weight
                self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None])
        if self.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip_norm, norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.ema is not None:
            self.ema.update(self.model)
        return torch.stack([total, norm.float()])

    @property
    def averaged(self) -> nn.Module | None:
        return None if self.ema is None else self.ema.module

    def state_dict(self) -> dict[str, Any]:
        state = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        return state if self.averaged is None else state | {"ema": self.averaged.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if self.averaged is not None:  # a run that is continued may have had no average
            self.averaged.load_state_dict(state.get("ema", state["model"]))
        if state["scaler"]:  # empty unless the run was in fp16, which "auto" decides on each machine
            self.scaler.load_state_dict(state["scaler"])

    def _seed_model(self, step: int) -> None:
        """Drop path and dropout draw from a seed of the step, so a resume has no generator to restore."""
        seed = int(generator(self.seed, Stream.MODEL, step, self.ranks.rank).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)

"""A run in steps: its batches, its length, its warm-up, its evaluations, and whether it fits in memory."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from localformer.config.checks import NOTHING_TO_MIX
from localformer.config.schema import TrainConfig
from localformer.data.sampling import Sampler
from localformer.errors import UserError
from localformer.machine import memory
from localformer.runs.failures import OUT_OF_MEMORY
from localformer.training.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepPlan:
    sampler: Sampler
    total: int
    warmup: int
    eval_every: int
    lr_scale: float  # multiplies the whole learning rate schedule
    kept: list[int]  # the steps whose checkpoints stay until the run has finished well

    def evaluates(self, step: int) -> bool:
        return step == self.total or (step > 0 and step % self.eval_every == 0)


def make_plan(train: TrainConfig, seed: int, size: int, repeats: int, ranks: Ranks) -> StepPlan:
    batch = min(train.batch_size, size)
    if batch < train.batch_size:
        log.info(f"There are {size} training images, so the batch is {size} and not {train.batch_size}.")
    if batch < ranks.world:
        raise UserError(f"A batch of {batch} cannot feed {ranks.world} processes. Lower train.devices.")
    sampler = Sampler(size, batch, train.micro_batch_size, seed, repeats, ranks.rank, ranks.world)
    epoch = sampler.steps_per_epoch
    total = train.total_steps(epoch)
    warmup = round(train.warmup_epochs * epoch) + train.warmup_steps
    lr_scale = 1.0
    if warmup > total // 2:
        log.info(f"The warm-up is cut from {warmup} steps to {total // 2}, half of this short run.")
        if train.keep_warmup_slope:
            lr_scale = total / 2 / warmup
            log.info(f"The learning rate peaks at {lr_scale:.1%} of optimizer.lr (train.keep_warmup_slope).")
        warmup = total // 2
    log.info(
        f"{total:,} steps ({epoch:,} an epoch) of {batch} images: "
        f"{ranks.world} x {ranks.device.type}, {len(sampler.slices)} micro-batch(es) a step"
    )
    return StepPlan(sampler, total, warmup, train.eval_every or epoch, lr_scale, train.kept_steps(total))


def check_mixing(sampler: Sampler) -> None:
    """Refuse a split of the batch that leaves mixup and CutMix nothing to mix. All ranks come to the same answer."""
    parts = [part for rank in range(sampler.world) for part in replace(sampler, rank=rank).slices]
    has_two_images = any(part[0] // sampler.repeats != part[-1] // sampler.repeats for part in parts)
    if min(map(len, parts)) == 1:
        raise UserError(
            f"A batch of {sampler.batch_size} is split into micro-batches of one image. {NOTHING_TO_MIX}"
        )
    if sampler.batch_size > sampler.repeats and not has_two_images:
        raise UserError(
            f"Each micro-batch holds only the augment.repeats views of one image. {NOTHING_TO_MIX}"
        )


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return memory()


def check_memory(model: Any, images: int, precision: str, device: torch.device) -> None:
    """Refuse a micro-batch that cannot fit in memory. The estimate is a lower bound, so one that fits always passes."""
    if not hasattr(model, "activations_per_image") or not all(p.requires_grad for p in model.parameters()):
        return
    needed = images * model.activations_per_image() * (4 if precision == "fp32" else 2)
    if needed > total_memory(device):
        raise UserError(
            f"A micro-batch of {images} image(s) of this size needs at least {needed / 2**30:,.0f} GiB, and the "
            f"{device.type} has {total_memory(device) / 2**30:,.0f}. {OUT_OF_MEMORY} Or lower dataset.image_size."
        )

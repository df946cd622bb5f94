"""A run in steps: its batches, its length, its warm-up and its evaluations."""

import logging
from dataclasses import dataclass

from localformer.config.schema import TrainConfig
from localformer.data.sampling import Sampler
from localformer.errors import UserError
from localformer.training.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepPlan:
    sampler: Sampler
    total: int
    warmup: int
    eval_every: int
    rate_scale: float  # on the whole schedule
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
    rate_scale = 1.0
    if warmup > total // 2:
        log.info(f"The warm-up is cut from {warmup} steps to {total // 2}, half of this short run.")
        if train.keep_warmup_slope:
            rate_scale = total / 2 / warmup
            log.info(f"So the rate peaks at {rate_scale:.1%} of optimizer.lr, by train.keep_warmup_slope.")
        warmup = total // 2
    log.info(
        f"{total:,} steps ({epoch:,} an epoch) of {batch} images: "
        f"{ranks.world} x {ranks.device.type}, {len(sampler.slices)} pass(es) a step"
    )
    return StepPlan(sampler, total, warmup, train.eval_every or epoch, rate_scale, train.kept_steps(total))

"""What a job will cost: its FLOPs, its hours and its checkpoints. Nothing is computed, and no image is read."""

import math
from collections.abc import Sequence
from operator import attrgetter
from statistics import median
from typing import Any, NamedTuple

from localformer.config.schema import RunConfig
from localformer.launch.findings import Measurement
from localformer.runs.record import RunRecord
from paper.data_sizes import counts
from paper.model_counter import ModelCounter

ASSUMED_FLOPS = 100e12  # a second
ASSUMED_IMAGES = 2500  # a second, at most: a small model waits for its data and for its kernels' launches
ASSUMPTION = (
    f"Assumed, not measured: one GPU sustains {ASSUMED_FLOPS / 1e12:.0f} TFLOP/s, a third of an A100's peak in bf16, "
    f"and at most {ASSUMED_IMAGES:,} images a second. `make doctor` measures your site, and the plan then uses that."
)
# How much longer than a ViT's each multiply-add takes. Swin moves its windows about, and its attention is not
# fused, so it trains only 1.5 times as fast as ViT-B.
SLOWNESS = {"swin_s3_t": 2.5}
LOADER_BOUND = 0.1  # a run that waits for data for this share of its time is as fast as its loader
ASSUMED = "assumed"
RECORDED = "our records"
FROM_RECORDS = (
    "These are hours of one CPU core, at the median speed of the most similar runs in our records. "
    "`make doctor` measures your machine, and the plan then uses that."
)


class Cost(NamedTuple):
    multiply_adds: int  # of one image's forward pass
    flops: float  # of training
    hours: float  # of one device, with the evaluations
    basis: str
    is_on_gpu: bool
    disk: float = 0  # bytes, once it has finished
    peak_disk: float = 0


def passes(activation_checkpointing: bool) -> int:
    """Training, in forward passes. The backward pass costs two, and checkpointing repeats the forward one."""
    return 3 + activation_checkpointing


class Estimator:
    """The doctor's `measurements` come first, then the speed of our `records`, and last the assumption."""

    def __init__(
        self, measurements: Sequence[Measurement], count: ModelCounter, records: Sequence[RunRecord] = ()
    ) -> None:
        self.measurements, self.count, self.records = measurements, count, records

    def training(self, config: RunConfig, step: int) -> Cost:
        """Of the steps after `step`."""
        images, train = counts(config.dataset), config.train
        batch = min(train.batch_size, images.train)
        total = train.total_steps(images.train // batch)
        steps = max(total - step, 0)
        evaluations = math.ceil(steps / (train.eval_every or images.train // batch))
        size, parameters = self.count(config, config.dataset.image_size, images.classes)
        checkpoint = 4 * parameters * ((3 if config.optimizer.name == "adamw" else 2) + bool(train.ema))
        others = 4 * parameters * (bool(train.ema) + train.keep_best)
        return self._cost(config, size, steps * batch, evaluations * images.val)._replace(
            disk=checkpoint + others, peak_disk=train.most_checkpoints(total) * checkpoint + others
        )

    def evaluation(self, config: Any, of: RunConfig) -> Cost:
        """`grid` is the same under every curve, and `sequence` is not."""
        size, _ = self.count(of, max(config.sizes), counts(of.dataset).classes)
        cells = len(config.sizes) * (1 + len(config.curves) * ("sequence" in config.resize))
        return self._cost(of, size, 0, cells * counts(of.dataset).val)

    def _cost(self, config: RunConfig, size: int, trained: int, scored: int) -> Cost:
        name, repeats = config.model.name, passes(config.train.activation_checkpointing)
        work = size * SLOWNESS.get(name, 1)
        # Stochastic depth rises evenly over the blocks, and our ViTs skip the branches that it drops.
        computed = 1 - (config.model.drop_path or 0) / 2 if name.startswith(("vit_", "localformer_")) else 1
        same = [each for each in self.measurements if (each.model, each.multiply_adds) == (name, size)]
        usable = same or [each for each in self.measurements if each.gpu and each.multiply_adds]
        if not usable and self.records:
            evaluation = self._recorded_seconds(config) * size
            training, loading, basis, is_on_gpu = repeats * evaluation, 0.0, RECORDED, False
        elif not usable:
            training, evaluation = 2 * repeats * computed * work / ASSUMED_FLOPS, 2 * work / ASSUMED_FLOPS
            loading, basis, is_on_gpu = 1 / ASSUMED_IMAGES, ASSUMED, True
        else:
            near = min(usable, key=lambda each: abs(math.log(size / each.multiply_adds)))
            scale = work / (near.multiply_adds * SLOWNESS.get(near.model, 1))
            computing = near.training * (1 if same else 1 - near.data_wait)
            training = computing * scale * repeats / passes(near.activation_checkpointing)
            evaluation, loading = near.evaluation * scale, 0 if same else _loading(usable, near)
            basis = f"measured on {near.gpu or 'a CPU'}" if same else f"scaled from {near.model}"
            is_on_gpu = bool(near.gpu)
        seconds = trained * max(training, loading) + scored * max(evaluation, loading)
        return Cost(size, 2.0 * repeats * computed * size * trained, seconds / 3600, basis, is_on_gpu)

    def _recorded_seconds(self, config: RunConfig) -> float:
        """For each multiply-add of one pass, in the records that are most like this run."""
        alike = self.records
        for key in map(attrgetter, ("task", "model.name", "dataset.image_size", "optimizer.name", "model")):
            alike = [each for each in alike if key(each.config) == key(config)] or alike
        return median(
            _seconds_per_image(each)
            / passes(each.training.train.activation_checkpointing)
            / self.count(each.training, each.training.dataset.image_size, (each.facts.data or {})["classes"])[
                0
            ]
            for each in alike
        )


def _seconds_per_image(record: RunRecord) -> float:
    """The logged speed leaves out the pauses of a run. An earlier record has only its wall time."""
    if speed := record.details.get("images_per_second"):
        return 1 / float(speed)
    return float(record.details["wall_seconds"] / (record.details["step"] * record.training.train.batch_size))


def _loading(measurements: Sequence[Measurement], near: Measurement) -> float:
    """The least seconds for an image. A run that did not wait for its loader shows only that it is no slower."""
    if near.data_wait >= LOADER_BOUND:
        return near.training
    return min(1 / ASSUMED_IMAGES, *(each.training for each in measurements))

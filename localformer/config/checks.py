"""Refusing impossible settings at once, before torch is loaded or a job is queued."""

import math
import re
from collections.abc import Collection
from operator import attrgetter

from localformer.config.identity import OWN_DATA
from localformer.config.schema import (
    AugmentConfig,
    ClassificationConfig,
    ExtrapolationConfig,
    JobConfig,
    PredictConfig,
    RunConfig,
    SegmentationConfig,
    TestConfig,
)
from localformer.config.site import minutes
from localformer.errors import UserError, suggest

# The closed range of each number. Upper limits lie far above real use and only catch slips.
RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**32 - 1),
    "model.patch_size": (1, 256),
    "model.drop_path": (0, 0.99),
    "dataset.image_size": (1, 4096),
    "dataset.eval_crop": (0.1, 1),
    "optimizer.lr": (1e-12, math.inf),
    "optimizer.warmup_lr": (0, math.inf),
    "optimizer.min_lr": (0, math.inf),
    "optimizer.weight_decay": (0, math.inf),
    "optimizer.momentum": (0, 0.9999),
    "optimizer.clip_norm": (1e-12, math.inf),
    "train.epochs": (1, 10**6),
    "train.max_steps": (1, 10**9),
    "train.warmup_epochs": (0, 10**6),
    "train.warmup_steps": (0, 10**9),
    "train.batch_size": (1, 2**20),
    "train.micro_batch_size": (1, 2**20),
    "train.devices": (1, 64),
    "train.workers": (0, 256),
    "train.checkpoint_every": (1, math.inf),
    "train.eval_every": (1, math.inf),
    "train.log_every": (1, math.inf),
}
AUGMENT_RANGES: dict[str, tuple[float, float]] = {
    "augment.padding": (0, 1024),
    "augment.erasing": (0, 1),
    "augment.mixup": (0, 100),
    "augment.cutmix": (0, 100),
    "augment.smoothing": (0, 0.99),
    "augment.repeats": (1, 64),
}
SEGMENTATION_RANGES: dict[str, tuple[float, float]] = {
    "dataset.num_classes": (2, 254),
    "dataset.ignore_index": (-1, 2**16 - 1),
    "augment.max_class_share": (0.01, 1),
    "head.channels": (1, 8192),
    "head.auxiliary_channels": (1, 8192),
    "head.auxiliary_weight": (0, 100),
}
SLURM_RANGES: dict[str, tuple[float, float]] = {
    "slurm.nodes": (1, 1024),
    "slurm.gpus": (0, 64),
    "slurm.cpus": (1, 4096),
    "slurm.memory_gb": (1, 10**5),
    "slurm.throttle": (1, 10**5),
}
CHOICES = {
    "model.pooling": ("avg", "token"),
    "model.tokens": ("patches", "runs"),
    "model.resize": ("grid", "sequence"),
    "optimizer.name": ("adamw", "sgd"),
    "optimizer.decay": ("cosine", "linear"),
    "train.precision": ("auto", "bf16", "fp16", "fp32"),
    "wandb.mode": ("disabled", "online", "offline"),
}


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(
            f"{key}={value} is not known.{suggest(value, choices)} Choose from {', '.join(choices)}."
        )


def check_ranges(config: object, ranges: dict[str, tuple[float, float]]) -> None:
    for key, (low, high) in ranges.items():
        value = attrgetter(key)(config)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UserError(f"{key}={value} is out of range. Give a number {limits}.")


def check(config: JobConfig) -> None:
    """Raise a `UserError` for the first setting, or combination of settings, that cannot work."""
    check_ranges(config, SLURM_RANGES)
    minutes(config.slurm.time)
    if isinstance(config, RunConfig):
        _check_run(config)
    elif isinstance(config, ExtrapolationConfig):
        _check_extrapolation(config)


def _check_extrapolation(config: ExtrapolationConfig) -> None:
    check_ranges(config, {"batch_size": (1, 2**16), "devices": (1, 64), "workers": (0, 256)})
    check_choice("precision", config.precision, CHOICES["train.precision"])
    require(
        config.sizes and all(1 <= size <= 4096 for size in config.sizes),
        f"sizes={config.sizes} needs image sides from 1 to 4096, such as sizes=[224,384].",
    )
    require(config.resize, "resize is empty. Give resize=[grid,sequence], or one of the two.")
    for method in config.resize:
        check_choice("resize", method, CHOICES["model.resize"])


def _check_run(config: RunConfig) -> None:
    check_ranges(config, RANGES)
    for key, choices in CHOICES.items():
        if (value := attrgetter(key)(config)) is not None:
            check_choice(key, value, choices)
    require(
        config.dataset.root or config.dataset.name not in OWN_DATA,
        f"dataset={config.dataset.name} needs dataset.root=FOLDER, the place of your images.",
    )
    _check_model(config)
    _check_training(config)
    for key, values in (("mean", config.dataset.mean), ("std", config.dataset.std)):
        require(len(values) == 3, f"dataset.{key} needs three numbers: red, green and blue.")
    require(min(config.dataset.std) > 0, "dataset.std needs numbers above 0.")
    if isinstance(config, ClassificationConfig):
        check_ranges(config, AUGMENT_RANGES)
        _check_augment(config.augment)
    elif isinstance(config, SegmentationConfig):
        _check_segmentation(config)


def check_prediction(config: PredictConfig) -> None:
    check_ranges(config, {"batch_size": (1, 2**16)})
    _check_test(config.test, 4096)


def _check_test(test: TestConfig, window: int) -> None:
    check_choice("test.mode", test.mode or "whole", ("whole", "slide"))
    require(
        test.stride is None or 1 <= test.stride <= window,
        f"test.stride={test.stride} is out of range. Give a number from 1 to the window's side, {window}.",
    )


def _check_segmentation(config: SegmentationConfig) -> None:
    dataset, ratio = config.dataset, config.augment.ratio
    require(dataset.num_classes is not None, "Give dataset.num_classes=N, not counting the ignored label.")
    check_ranges(config, SEGMENTATION_RANGES)
    _check_test(config.test, dataset.image_size)
    require(config.model.tokens == "patches", "model.tokens=runs is for classification at one size. Drop it.")
    require(
        not dataset.classes or len(dataset.classes) == len(set(dataset.classes)) == dataset.num_classes,
        f"dataset.classes needs {dataset.num_classes} different names, one for each of dataset.num_classes.",
    )
    require(
        len(dataset.scale) == 2 and all(8 <= side <= 16384 for side in dataset.scale),
        "dataset.scale needs the longer and the shorter side, each from 8 to 16384, such as [2048,512].",
    )
    require(
        len(ratio) == 2 and 0.1 <= ratio[0] <= ratio[1] <= 10,
        "augment.ratio needs the least and the greatest factor, from 0.1 to 10, such as [0.5,2].",
    )
    require(len(config.head.blocks) in (0, 4), "head.blocks needs four blocks, such as [2,5,8,11].")


def patch_in(name: str) -> int:
    """The 16 of vit_b16, or 1 for a model whose name has no patch."""
    return int(found[1]) if (found := re.search(r"_[a-z](\d+)$", name)) else 1


def _check_model(config: RunConfig) -> None:
    model, side = config.model, config.dataset.image_size
    patch = model.patch_size or patch_in(model.name)
    require(
        side % patch == 0,
        f"{model.name} cannot cut images of {side} pixels into patches of {patch}. "
        f"Set dataset.image_size to a multiple, such as {math.ceil(side / patch) * patch}.",
    )
    if not model.name.startswith(("vit_", "localformer_")):
        for key, default in (("aggregator", None), ("pooling", None), ("resize", "grid")):
            require(
                getattr(model, key) == default,
                f"model.{key} is for vit_* and localformer_*, not for {model.name}. Drop it.",
            )
        require(
            model.tokens == "patches" or model.name.startswith("mixer_"),
            f"model.tokens=runs is for vit_*, localformer_* and mixer_*, not for {model.name}. Drop it.",
        )
    has_aggregator = model.name.startswith("localformer_") if model.aggregator is None else model.aggregator
    require(
        has_aggregator or not model.pointwise,
        "model.pointwise is part of the token aggregator. Choose a localformer_* model, or drop it.",
    )


def _check_training(config: RunConfig) -> None:
    train, optimizer = config.train, config.optimizer
    require(train.epochs or train.max_steps, "The run has no end. Set train.epochs or train.max_steps.")
    require(
        train.batch_size >= (train.devices or 1),
        f"train.batch_size={train.batch_size} is the global batch, too small for "
        f"train.devices={train.devices}. Raise the first or lower the second.",
    )
    for key, rate in (("min_lr", optimizer.min_lr), ("warmup_lr", optimizer.warmup_lr)):
        require(
            rate <= optimizer.lr,
            f"optimizer.{key}={rate} is above optimizer.lr={optimizer.lr}. Lower optimizer.{key} too.",
        )
    require(
        len(optimizer.betas) == 2 and all(0 <= beta < 1 for beta in optimizer.betas),
        "optimizer.betas needs two numbers from 0 to below 1, such as [0.9,0.999].",
    )
    for name, group in optimizer.groups.items():
        require(
            group.lr_scale >= 0 and (group.weight_decay or 0) >= 0,
            f"optimizer.groups.{name} needs an lr_scale and a weight_decay of at least 0.",
        )


def _check_augment(augment: AugmentConfig) -> None:
    area = augment.crop_area
    require(
        area is None or (len(area) == 2 and 0 < area[0] <= area[1] <= 1),
        "augment.crop_area needs the least and the most of the area to keep, such as [0.08,1], or null.",
    )
    require(
        augment.rand_augment is None
        or re.fullmatch(r"rand(-(m|n|mmax|inc)\d+|-(mstd|p)\d+(\.\d+)?)*", augment.rand_augment),
        f"augment.rand_augment={augment.rand_augment} is not understood. Write it as rand-m9-mstd0.5-inc1.",
    )

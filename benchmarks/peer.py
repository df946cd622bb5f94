"""The peer: the same recipe from timm's parts, as its train.py puts them together, at their best settings."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from timm.data import FastCollateMixup, ImageDataset, create_loader
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from torch import Tensor, nn

from localformer.config.schema import ClassificationConfig
from localformer.training.precision import Precision


def peer_loader(
    config: ClassificationConfig,
    folder: Path,
    least: int,
    workers: int,
    device: torch.device,
    mixing: bool = True,
) -> Any:
    """In its uint8 prefetcher mode. A short list of files is repeated to `least`, so that no epoch ends early.

    timm decodes each repeat of an image anew, so leaving its repeat sampler out changes no cost.
    """
    dataset: Any = ImageDataset(str(folder))
    dataset.reader.samples *= math.ceil(least / len(dataset))
    augment, mixer = config.augment, None
    if mixing and (augment.mixup or augment.cutmix):
        classes = max(len(dataset.reader.class_to_idx), 2)
        mixer = FastCollateMixup(
            augment.mixup, augment.cutmix, label_smoothing=augment.smoothing, num_classes=classes
        )
    return create_loader(
        dataset,
        (3, config.dataset.image_size, config.dataset.image_size),
        config.train.batch_size,
        is_training=True,
        scale=augment.crop_area or (1, 1),  # type: ignore[arg-type]
        ratio=None if augment.crop_area else (1, 1),
        hflip=0.5 * augment.flip,
        color_jitter=0,
        auto_augment=augment.rand_augment,
        interpolation="bicubic",
        re_prob=augment.erasing,
        re_mode="pixel",
        collate_fn=mixer,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
        use_prefetcher=True,
        device=device,
    )


def endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


class PeerStep:
    def __init__(self, model: nn.Module, config: ClassificationConfig, device: torch.device) -> None:
        self.model, self.precision = model.train(), Precision(config.train.precision, device)
        self.optimizer = create_optimizer_v2(model, "adamw", 1e-4, config.optimizer.weight_decay, fused=True)
        self.scaler = self.precision.scaler()
        self.hard = nn.CrossEntropyLoss(label_smoothing=config.augment.smoothing)
        self.soft = SoftTargetCrossEntropy()

    def __call__(self, images: Tensor, targets: Tensor) -> None:
        with self.precision.autocast():
            loss = (self.soft if targets.ndim == 2 else self.hard)(self.model(images), targets)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

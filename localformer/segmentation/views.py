"""From a pair to a model's input: mmseg's augmentation for training, and the whole image otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass

import mmcv
import numpy as np
import torch
from mmcv.transforms import Compose, RandomResize
from mmseg.datasets.transforms import PhotoMetricDistortion, RandomCrop, RandomFlip
from PIL import Image
from torch import Tensor

from localformer.config.schema import SegmentationAugment
from localformer.data.masks import IGNORED
from localformer.data.preprocessing import Preprocessing
from localformer.data.sampling import seed_libraries


@dataclass(frozen=True)
class WholeView:
    """Resizes an image, keeping its shape, until it just fits `scale`: (longer side, shorter side)."""

    preprocessing: Preprocessing
    scale: Sequence[int]

    def __call__(self, image: Image.Image) -> Tensor:
        """float [3, h, w], ready for the model."""
        return self.preprocessing.normalize(self.pixels(np.array(image.convert("RGB"))))

    def pixels(self, image: np.ndarray) -> Tensor:
        return torch.from_numpy(mmcv.imrescale(image, tuple(self.scale))).permute(2, 0, 1)


class RandomCropView:
    """(image, labels) -> uint8 [4, S, S]: red, green, blue and the labels. A small image is padded, unlabelled."""

    def __init__(self, augment: SegmentationAugment, whole: WholeView) -> None:
        self.side = whole.preprocessing.image_size
        self.padding = [*(round(255 * channel) for channel in whole.preprocessing.mean), IGNORED]
        steps = [
            RandomResize(tuple(whole.scale), tuple(augment.ratio), keep_ratio=True),
            RandomCrop(self.side, augment.max_class_share, IGNORED),
            *[RandomFlip(0.5)] * augment.flip,
            # Written for BGR, and symmetric in red and blue.
            *[PhotoMetricDistortion()] * augment.photometric,
        ]
        self.steps = Compose(steps)

    def __call__(self, image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        seed_libraries(rng)
        view = self.steps({"img": image, "gt_seg_map": labels, "seg_fields": ["gt_seg_map"]})
        height, width = view["gt_seg_map"].shape
        padded = np.tile(np.array(self.padding, np.uint8)[:, None, None], (1, self.side, self.side))
        padded[:3, :height, :width], padded[3, :height, :width] = (
            view["img"].transpose(2, 0, 1),
            view["gt_seg_map"],
        )
        return padded

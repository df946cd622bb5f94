"""The augmentation that works on one picture at a time: random resized crop, flip and RandAugment."""

import numpy as np
from PIL import Image
from timm.data import RandomResizedCropAndInterpolation, rand_augment_transform

from localformer.config.schema import AugmentConfig
from localformer.data.preprocessing import Preprocessing
from localformer.data.sampling import seed_libraries


class RandomView:
    """Picture -> uint8 [S, S, 3], with the settings that timm's `create_transform` gives DeiT."""

    def __init__(self, augment: AugmentConfig, preprocessing: Preprocessing) -> None:
        side = preprocessing.image_size
        self.flip, self.centre = augment.flip, preprocessing.view
        self.crop = augment.crop_area and RandomResizedCropAndInterpolation(
            side, scale=tuple(augment.crop_area), interpolation="bicubic"
        )
        settings = {
            "img_mean": tuple(round(255 * channel) for channel in preprocessing.mean),
            "interpolation": Image.Resampling.BICUBIC,
        }
        self.distort = augment.rand_augment and rand_augment_transform(augment.rand_augment, settings)

    def __call__(self, picture: Image.Image, rng: np.random.Generator) -> np.ndarray:
        seed_libraries(rng)
        view = self.crop(picture) if self.crop else Image.fromarray(self.centre(picture))
        if self.flip and rng.random() < 0.5:
            view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(self.distort(view) if self.distort else view)

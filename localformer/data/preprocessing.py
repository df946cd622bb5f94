"""How an image becomes a model's input outside training. It is stored with the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from localformer.config.sizes import Size, image_shape
from localformer.data.decoding import ImageReader


@dataclass(frozen=True)
class Preprocessing:
    """Resize so that `image_size` is the share `crop` of the shorter side, cut out the centre, normalise."""

    image_size: Size
    crop: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    squash: bool = False  # resize both sides, giving up the aspect ratio
    round_down: bool = False  # the crop's corner, as `transformers` does
    pixel_range: Sequence[float] | None = None  # these two as in `ImageReader`
    upright: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        return image_shape(self.image_size)

    @property
    def crop_mode(self) -> str:
        """As timm names it."""
        return "squash" if self.squash else "center"

    @property
    def reader(self) -> ImageReader:
        return ImageReader(self.pixel_range, self.upright)

    def __call__(self, image: Image.Image) -> Tensor:
        """float [3, H, W], ready for the model, from an image as `Image.open` gives it."""
        return self.normalize(torch.from_numpy(self.view(self.reader.convert(image))).permute(2, 0, 1))

    def view(self, image: Image.Image) -> np.ndarray:
        """RGB -> uint8 [H, W, 3]. The rounding is torchvision's, and so timm's and DeiT's."""
        kept_height, kept_width = self.shape
        height, width = (int(side / self.crop + 1e-9) for side in self.shape)
        if not self.squash:  # the smallest size of the image's own shape that covers those
            if height * image.width >= width * image.height:
                width = height * image.width // image.height
            else:
                height = width * image.height // image.width
        resized = np.asarray(image.resize((width, height), Image.Resampling[self.interpolation.upper()]))
        top, left = round((height - kept_height) / 2), round((width - kept_width) / 2)
        if self.round_down:
            top, left = (height - kept_height) // 2, (width - kept_width) // 2
        return resized[top : top + kept_height, left : left + kept_width].copy()

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 [..., 3, H, W] -> float, on the same device."""
        width = pixels.shape[-1] if pixels.stride(-3) == 1 else 1
        mean, std = _on_device(tuple(self.mean), tuple(self.std), width, pixels.device)
        return pixels.float().sub_(mean).div_(std)


@lru_cache
def _on_device(mean: tuple[float, ...], std: tuple[float, ...], width: int, device: torch.device) -> Tensor:
    """Cached, because making a tensor on a GPU makes the host wait for it.

    They span a row of channels-last pixels, which a CPU can vectorise over, as it cannot over 3 channels.
    """
    return (
        (255 * torch.tensor([mean, std], device=device))
        .view(2, 1, 1, 3)
        .repeat(1, 1, width, 1)
        .permute(0, 3, 1, 2)
    )

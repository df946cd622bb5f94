"""How an image becomes a model's input outside training. It is stored with the weights."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor


@dataclass(frozen=True)
class Preprocessing:
    """Resize so that `image_size` is the share `crop` of the shorter side, cut out the centre, normalise."""

    image_size: int
    crop: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    squash: bool = False  # resize both sides, giving up the aspect ratio
    round_down: bool = False  # the crop's corner, as `transformers` does

    def __call__(self, image: Image.Image) -> Tensor:
        """float [3, S, S], ready for the model."""
        return self.normalize(torch.from_numpy(self.view(image.convert("RGB"))).permute(2, 0, 1))

    def view(self, image: Image.Image) -> np.ndarray:
        """uint8 [S, S, 3]. The rounding is torchvision's, and so timm's and DeiT's."""
        side, short = self.image_size, int(self.image_size / self.crop + 1e-9)
        width, height = (short if self.squash else int(short * n / min(image.size)) for n in image.size)
        resized = np.asarray(image.resize((width, height), Image.Resampling[self.interpolation.upper()]))
        top, left = round((height - side) / 2), round((width - side) / 2)
        if self.round_down:
            top, left = (height - side) // 2, (width - side) // 2
        return resized[top : top + side, left : left + side].copy()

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

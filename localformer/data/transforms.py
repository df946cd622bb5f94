"""How an image becomes a model's input: the preprocessing that is stored with the weights, and augmentation.

A random view is made in the loader's workers. The rest works on whole batches on the device, with parameters that
are drawn on the host, so nothing here waits for the GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import RandomResizedCropAndInterpolation
from timm.data.mixup import cutmix_bbox_and_lam
from torch import Tensor

from localformer.config.schema import AugmentConfig
from localformer.config.sizes import Size, image_shape
from localformer.data.decoding import ImageReader
from localformer.data.sampling import BatchIndices, Stream, generator, seed_libraries
from localformer.errors import HEADLESS_OPENCV, UserError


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

    def with_range(self, pixel_range: Sequence[float] | None) -> "Preprocessing":
        """With the `pixel_range` that a command gives, if it gives one."""
        return replace(self, pixel_range=pixel_range or self.pixel_range)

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

    The mean and std span a row of channels-last pixels. A CPU can vectorise over a row, but not over 3 channels.
    """
    pixel = 255 * torch.tensor([mean, std], device=device)
    return pixel.view(2, 1, 1, 3).repeat(1, 1, width, 1).permute(0, 3, 1, 2)


class RandomView:
    """uint8 [h, w, 3] -> uint8 [H, W, 3], distributed as timm's `create_transform` does it for DeiT."""

    def __init__(self, augment: AugmentConfig, preprocessing: Preprocessing) -> None:
        self.area, self.flip, self.preprocessing = augment.crop_area, augment.flip, preprocessing
        self.distort = None
        if augment.rand_augment:
            try:
                from localformer.data.rand_augment import rand_augment
            except ImportError as error:
                raise UserError(
                    f"RandAugment cannot import OpenCV ({error}). Run: {HEADLESS_OPENCV}"
                ) from error

            fill = tuple(round(255 * channel) for channel in preprocessing.mean)
            self.distort = rand_augment(augment.rand_augment, fill)

    def __call__(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        seed_libraries(rng)
        if self.area:
            image = torch.from_numpy(pixels).permute(2, 0, 1)
            aspect = self.preprocessing.shape[1] / self.preprocessing.shape[0]
            top, left, height, width = RandomResizedCropAndInterpolation.get_params(
                image, self.area, (aspect * 3 / 4, aspect * 4 / 3)
            )
            view = resize(pixels[top : top + height, left : left + width], self.preprocessing.image_size)
        else:
            view = self.preprocessing.view(Image.fromarray(pixels))
        if self.flip and rng.random() < 0.5:
            view = mirror(view)
        return self.distort(view) if self.distort else view


def resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Pillow's anti-aliased bicubic filter, by torch's kernel for channels-last uint8, which is vectorised."""
    image = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    return F.interpolate(image, image_shape(size), mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


def mirror(pixels: np.ndarray) -> np.ndarray:
    """Flip left to right, copying whole pixels. Reversing the axis would copy byte by byte, several times slower."""
    return np.ascontiguousarray(pixels).view("V3")[:, ::-1].copy().view(np.uint8)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    values = torch.from_numpy(array)
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def shift_and_flip(pixels: Tensor, index_batch: BatchIndices, padding: int, flip: bool) -> Tensor:
    """Pad with black, crop back at random, and mirror half of the images: uint8 [B, H, W, 3] -> the same."""
    count, height, width = pixels.shape[:3]
    chance = index_batch.uniform(Stream.SHIFT, 3)
    top, left = (chance[:, :2] * (2 * padding + 1)).astype(np.int64).T[..., None]
    steps = np.arange(width)
    columns = left + np.where(flip & (chance[:, 2:] < 0.5), steps[::-1], steps)
    rows = top + np.arange(height) + (height + 2 * padding) * np.arange(count)[:, None]
    offsets = to_device(np.hstack([rows * (width + 2 * padding), columns]), pixels.device)
    row, column = offsets.split([height, width], dim=1)
    padded = F.pad(pixels, (0, 0, padding, padding, padding, padding)).view(-1, 3)
    return padded.index_select(0, (row[:, :, None] + column[:, None, :]).flatten()).view(pixels.shape)


def erasing_boxes(index_batch: BatchIndices, image_size: Size, probability: float) -> np.ndarray:
    """int64 [B, 4] of (top, left, height, width), distributed as in timm. An image left whole has height 0."""
    chance = index_batch.uniform(Stream.ERASE, 23)
    shape = np.array(image_shape(image_size))
    area = shape.prod() * (0.02 + chance[:, 3:13] * (1 / 3 - 0.02))
    aspect = np.exp(math.log(0.3) * (1 - 2 * chance[:, 13:]))
    tries = np.rint(np.sqrt([area * aspect, area / aspect])).transpose(1, 2, 0)  # [B, 10, 2]
    fits = (tries[..., 0] < shape[0]) & (tries[..., 1] < shape[1])
    is_erased = fits.any(1) & (chance[:, 0] < probability)
    size = tries[np.arange(len(tries)), fits.argmax(1)] * is_erased[:, None]
    return np.concatenate([chance[:, 1:3] * (shape - size + 1), size], axis=1).astype(np.int64)


def erase(images: Tensor, index_batch: BatchIndices, probability: float) -> Tensor:
    """Fill a random box of some images with normal noise, in place: float [B, 3, H, W]."""
    rows, columns = images.shape[-2:]
    # One field of noise a step, shifted by each image's place in the global batch: cheaper than a field
    # for each image, and the same however the batch is sliced.
    seed = int(generator(index_batch.seed, Stream.ERASE, index_batch.step, 1).integers(2**63))
    source = torch.Generator(images.device).manual_seed(seed)
    field = torch.randn(3, 2 * rows, 2 * columns, generator=source, device=images.device)
    boxes = erasing_boxes(index_batch, (rows, columns), probability).tolist()
    for i, (top, left, height, width) in enumerate(boxes):
        if height:
            row, column = divmod((index_batch.first + i) % (rows * columns), columns)
            noise = field[:, row + top : row + top + height, column + left : column + left + width]
            images[i, :, top : top + height, left : left + width] = noise
    return images


def mix(images: Tensor, index_batch: BatchIndices, mixup: float, cutmix: float) -> tuple[Tensor, float]:
    """Mix each image with its partner in the reversed batch. Also returns the weight of its own label.

    One of mixup and CutMix is chosen for the whole micro-batch, as in DeiT. An odd batch's middle image is unmixed.
    """
    rng = generator(index_batch.seed, Stream.MIX, index_batch.step, index_batch.first)
    if cutmix and (not mixup or rng.random() < 0.5):
        seed_libraries(rng)
        (top, bottom, left, right), weight = cutmix_bbox_and_lam(images.shape, rng.beta(cutmix, cutmix))
        images[..., top:bottom, left:right] = images[..., top:bottom, left:right].flip(0)
        return images, float(weight)
    weight = float(rng.beta(mixup, mixup))
    # A CPU mixes a few pairs at a time, which stay in its cache. A GPU takes all at once.
    count, pairs = len(images), len(images) // 2
    size = max(pairs, 1) if images.is_cuda else 2
    for first in range(0, pairs, size):
        last = min(first + size, pairs)
        front, back = images[first:last], images[count - last : count - first]
        partners = front.flip(0)
        front.lerp_(back.flip(0), 1 - weight)
        back.lerp_(partners, 1 - weight)
    return images, weight

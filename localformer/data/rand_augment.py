"""timm's RandAugment on uint8 [H, W, 3] arrays, with OpenCV for the six operations that took most of its time.

timm still chooses every operation and draws every parameter, and computes the other nine.
"""

import math
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from PIL import Image
from timm.data import auto_augment, rand_augment_transform

Colour = tuple[int, ...]


def _warp(
    pixels: np.ndarray, a: float, b: float, c: float, d: float, e: float, f: float, fill: Colour
) -> np.ndarray:
    """Pillow's affine transform: the output at (x, y) is the input at (ax + by + c, dx + ey + f)."""
    # Pillow puts a pixel's centre at a half, and OpenCV at a whole number.
    matrix = np.array([[a, b, c + (a + b - 1) / 2], [d, e, f + (d + e - 1) / 2]])
    warp, inverse = partial(cv2.warpAffine, M=matrix, dsize=pixels.shape[1::-1]), cv2.WARP_INVERSE_MAP
    warped = warp(pixels, flags=cv2.INTER_CUBIC | inverse, borderMode=cv2.BORDER_REPLICATE)
    inside = warp(np.ones(pixels.shape[:2], np.uint8), flags=cv2.INTER_NEAREST | inverse)
    return cv2.copyTo(warped, inside, _filled(pixels, fill))


def _filled(like: np.ndarray, fill: Colour) -> np.ndarray:
    return np.repeat(np.tile(np.array(fill, np.uint8), (1, like.shape[1], 1)), len(like), axis=0)


def shear_x(pixels: np.ndarray, factor: float, fillcolor: Colour, **unused: object) -> np.ndarray:
    return _warp(pixels, 1, factor, 0, 0, 1, 0, fillcolor)


def shear_y(pixels: np.ndarray, factor: float, fillcolor: Colour, **unused: object) -> np.ndarray:
    return _warp(pixels, 1, 0, 0, factor, 1, 0, fillcolor)


def rotate(pixels: np.ndarray, degrees: float, fillcolor: Colour, **unused: object) -> np.ndarray:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = pixels.shape[1] / 2, pixels.shape[0] / 2
    return _warp(pixels, cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y, fillcolor)


def translate(axis: int, pixels: np.ndarray, share: float, fillcolor: Colour, **unused: object) -> np.ndarray:
    """Shift by whole pixels, and by the remaining fraction with the four taps of Pillow's cubic filter."""
    length = pixels.shape[axis]
    whole, t = divmod(share * length, 1)
    taps = np.array([-t + 2 * t**2 - t**3, 1 - 2 * t**2 + t**3, t + t**2 - t**3, t**3 - t**2], np.float32)
    if t >= 0.5:  # anchored on the nearest pixel, which decides whether the source lies inside
        whole += 1
    shift, anchor = int(whole), 1 + (t >= 0.5)
    kernel, point = (taps[None], (anchor, 0)) if axis == 1 else (taps[:, None], (0, anchor))
    # Pillow drops the fraction of a value where OpenCV rounds it.
    moved = cv2.filter2D(pixels, -1, kernel, anchor=point, delta=-0.499, borderType=cv2.BORDER_REPLICATE)
    out = _filled(pixels, fillcolor)
    first, last = max(-shift, 0), min(length - shift, length)
    if first < last:
        out.swapaxes(0, axis)[first:last] = moved.swapaxes(0, axis)[first + shift : last + shift]
    return out


def sharpness(pixels: np.ndarray, factor: float, **unused: object) -> np.ndarray:
    """As in Pillow: blend with a smoothed copy whose border is unchanged."""
    smooth = cv2.filter2D(pixels, -1, np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13)
    smooth[[0, -1]], smooth[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    return cv2.addWeighted(pixels, factor, smooth, 1 - factor, -0.499)


def _through_pillow(
    operation: Callable[..., Image.Image], pixels: np.ndarray, *level: object, **more: object
) -> np.ndarray:
    return np.asarray(operation(Image.fromarray(pixels), *level, **more))


FASTER: dict[Callable[..., Image.Image], Callable[..., np.ndarray]] = {
    auto_augment.shear_x: shear_x,
    auto_augment.shear_y: shear_y,
    auto_augment.rotate: rotate,
    auto_augment.translate_x_rel: partial(translate, 1),
    auto_augment.translate_y_rel: partial(translate, 0),
    auto_augment.sharpness: sharpness,
}


def rand_augment(notation: str, fill: Colour) -> auto_augment.RandAugment:
    """With the settings that timm's `create_transform` gives DeiT."""
    cv2.setNumThreads(0)  # each loader worker has one core, and OpenCV's pool does not survive a fork
    settings = {"img_mean": fill, "interpolation": Image.Resampling.BICUBIC}
    transform = rand_augment_transform(notation, settings)
    for operation in transform.ops:
        operation.aug_fn = FASTER.get(operation.aug_fn) or partial(_through_pillow, operation.aug_fn)
    return transform

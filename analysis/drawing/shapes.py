"""The toy images of Figure 4 and Table 3. The paper does not specify them, so these are our reading."""

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPES = ("circle", "square", "triangle")
SAMPLES = 8  # along each side of a pixel, for anti-aliasing


def toy_image(shape: str, large: bool, side: int) -> Tensor:
    """float64 [side, side] in [0, 1]: a filled, centred shape. A triangle's base equals its height."""
    extent = (0.6 if shape == "square" else 0.9) if large else 0.35
    axis = ((torch.arange(side * SAMPLES, dtype=torch.float64) + 0.5) / (side * SAMPLES) - 0.5) / (extent / 2)
    y, x = axis[:, None], axis[None, :]  # the shape's box is [-1, 1] in both
    inside = {
        "circle": x**2 + y**2 <= 1,
        "square": (x.abs() <= 1) & (y.abs() <= 1),
        "triangle": (y <= 1) & (2 * x.abs() <= y + 1),
    }[shape]
    return F.avg_pool2d(inside.double()[None], SAMPLES)[0]

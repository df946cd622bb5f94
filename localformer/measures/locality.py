"""How well an order keeps neighbours together.

An `order` is any permutation of a grid's raster indices, as a tensor, array or list. `size` is (H, W)
or (D, H, W).
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from localformer.curves.permutations import as_permutation, size_text
from localformer.errors import UserError

MAX_DILATION_CELLS = 512 * 512  # at worst it compares every pair


def _cells(order: Any, size: Sequence[int]) -> Tensor:
    """int64 [2 or 3, N]: the coordinates of each step."""
    if len(size) not in (2, 3):
        raise UserError(f"A grid's size is (H, W) or (D, H, W), not {tuple(size)}.")
    index = as_permutation(order, size).cpu()
    return torch.stack([index // math.prod(size[axis + 1 :]) % side for axis, side in enumerate(size)])


def degrid(order: Any, size: Sequence[int], radius: int = 2) -> Tensor:
    """float64 of `size`: each cell's mean distance to those within `radius` steps on the curve (Eq. 13).

    The grid's longest side counts as 1, and the window is cut off at the ends of the sequence.
    """
    if radius < 1:
        raise UserError(f"DeGrid needs a radius of at least 1, not {radius}.")
    cells = _cells(order, size)
    points = cells.double() / max(max(size) - 1, 1)
    total, count = points.new_zeros(2, points.shape[1])
    for lag in range(1, min(radius + 1, len(total))):
        distances = reduce(torch.hypot, points[:, lag:] - points[:, :-lag])
        for end in (slice(lag, None), slice(None, -lag)):
            total[end] += distances
            count[end] += 1
    return total.new_empty(tuple(size)).index_put_(tuple(cells), total / count.clamp(min=1))


def dilation(order: Any, size: Sequence[int]) -> float:
    """The largest squared distance between two cells, over their distance along the curve. Exact."""
    if math.prod(size) > MAX_DILATION_CELLS:
        raise UserError(
            f"Dilation takes up to {MAX_DILATION_CELLS:,} cells (512x512 or 64x64x64), not {size_text(size)}."
        )
    cells = _cells(order, size).numpy()
    count, diameter = cells.shape[1], sum((side - 1) ** 2 for side in size)
    if count == 1:
        return 0.0

    def farthest(lag: int) -> int:
        return int(reduce(np.add, ((axis[lag:] - axis[:-lag]) ** 2 for axis in cells)).max())

    # A good first guess lets the search skip most lags: one more step adds at most `stride` to any distance.
    best = max(farthest(lag) / lag for lag in np.geomspace(1, count - 1, 64).round().astype(int).tolist())
    stride, reach = math.sqrt(farthest(1)) + 1e-9, 0.0
    for lag in range(1, count):
        reach += stride
        if min(reach**2, diameter) > best * lag:
            squared = farthest(lag)
            best, reach = max(best, squared / lag), math.sqrt(squared)
    return best


def scale_robustness(order: Any, size: Sequence[int], finer: Any, finer_size: Sequence[int]) -> float:
    """The dilation on a grid over that on a finer one (Eqs. 11 and 12). At 1, scale makes no difference."""
    if math.prod(finer_size) < 2:
        raise UserError("Scale robustness needs a finer grid of at least two cells.")
    return dilation(order, size) / dilation(finer, finer_size)


def drift(order: Any, size: Sequence[int], new_order: Any, new_size: Sequence[int]) -> float:
    """How far a position moves, on average and in image sides, when a table is resized along the curve."""
    if len(size) != len(new_size):
        raise UserError(
            f"Drift needs two grids of as many dimensions, not {size_text(size)} and {size_text(new_size)}. "
            "Give an image a depth of 1."
        )
    old, new = (
        (_cells(indices, grid).double() + 0.5) / torch.tensor(tuple(grid))[:, None]
        for indices, grid in ((order, size), (new_order, new_size))
    )
    inherited = F.interpolate(old[None], size=new.shape[1], mode="linear")[0]
    return float((inherited - new).norm(dim=0).mean())

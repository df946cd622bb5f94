"""How well a visiting order keeps neighbours together.

An `order` is any permutation of a grid's raster indices, as a tensor, array or list. `size` is (H, W).
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from localformer.errors import UserError

MAX_DILATION_CELLS = 512 * 512  # at worst it compares every pair


def _cells(order: Any, size: Sequence[int]) -> Tensor:
    """int64 [2, N]: the row and column of each step."""
    (height, width), visit = (
        size,
        torch.as_tensor(order.copy() if isinstance(order, np.ndarray) else order).cpu(),
    )
    whole = min(height, width) > 0 and visit.shape == (height * width,) and not visit.is_floating_point()
    if not whole or not torch.equal(visit.long().sort().values, torch.arange(height * width)):
        raise UserError(
            f"An order of a {height}x{width} grid is a flat list of the integers 0 to {height * width - 1}, each once."
        )
    return torch.stack([visit.long() // width, visit.long() % width])


def degrid(order: Any, size: Sequence[int], radius: int = 2) -> Tensor:
    """float64 [H, W]: each cell's mean distance to those within `radius` steps of it on the curve (Eq. 13).

    The grid's longer side counts as 1, and the window is cut off at the ends of the sequence.
    """
    if radius < 1:
        raise UserError(f"DeGrid needs a radius of at least 1, not {radius}.")
    cells = _cells(order, size)
    points = cells.double() / max(max(size) - 1, 1)
    total, count = torch.zeros_like(points)
    for lag in range(1, min(radius + 1, len(total))):
        distances = torch.hypot(*(points[:, lag:] - points[:, :-lag]))
        for end in (slice(lag, None), slice(None, -lag)):
            total[end] += distances
            count[end] += 1
    return total.new_empty(tuple(size)).index_put_(tuple(cells), total / count.clamp(min=1))


def dilation(order: Any, size: Sequence[int]) -> float:
    """The largest squared distance between two cells, over their distance along the curve. Exact."""
    if math.prod(size) > MAX_DILATION_CELLS:
        raise UserError(
            f"Dilation takes up to {MAX_DILATION_CELLS:,} cells (512x512), not {size[0]}x{size[1]}."
        )
    row, column = _cells(order, size).numpy()
    count, diameter = len(row), (size[0] - 1) ** 2 + (size[1] - 1) ** 2
    if count == 1:
        return 0.0

    def farthest(lag: int) -> int:
        return int(((row[lag:] - row[:-lag]) ** 2 + (column[lag:] - column[:-lag]) ** 2).max())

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
    old, new = (
        (_cells(visit, grid).double() + 0.5) / torch.tensor(tuple(grid))[:, None]
        for visit, grid in ((order, size), (new_order, new_size))
    )
    inherited = F.interpolate(old[None], size=new.shape[1], mode="linear")[0]
    return float((inherited - new).norm(dim=0).mean())

"""Measures of curves (Section 3.2), of representations (Section 4.4) and of a model's cost.

An `order` is any permutation of a grid's raster indices, as a tensor, array or list. `size` is (H, W)
or (D, H, W).
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from localformer.curves.orders import Numbers, as_permutation, size_text
from localformer.errors import UserError

__all__ = ["Cka", "degrid", "dilation", "drift", "dtw_distance", "gram", "scale_robustness", "straightness"]

MAX_DILATION_CELLS = 512 * 512  # at worst it compares every pair


def _cells(order: Numbers, size: Sequence[int]) -> Tensor:
    """int64 [2 or 3, N]: the coordinates of each step."""
    if len(size) not in (2, 3):
        raise UserError(f"A grid's size is (H, W) or (D, H, W), not {tuple(size)}.")
    index = as_permutation(order, size).cpu()
    return torch.stack([index // math.prod(size[axis + 1 :]) % side for axis, side in enumerate(size)])


def degrid(order: Numbers, size: Sequence[int], radius: int = 2) -> Tensor:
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


def dilation(order: Numbers, size: Sequence[int]) -> float:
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


def straightness(order: Numbers, size: Sequence[int]) -> float:
    """The share of steps that repeat the step before, in direction and length. The first step does not count."""
    steps = _cells(order, size).diff()
    repeats = (steps[:, 1:] == steps[:, :-1]).all(0)
    return float(repeats.double().mean()) if len(repeats) else 1.0


def scale_robustness(order: Numbers, size: Sequence[int], finer: Numbers, finer_size: Sequence[int]) -> float:
    """The dilation on a grid over that on a finer one (Eqs. 11 and 12). At 1, scale makes no difference."""
    if math.prod(finer_size) < 2:
        raise UserError("Scale robustness needs a finer grid of at least two cells.")
    return dilation(order, size) / dilation(finer, finer_size)


def drift(order: Numbers, size: Sequence[int], new_order: Numbers, new_size: Sequence[int]) -> float:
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


MAX_PAIRS = 2**34  # two images of 362x362; the time grows with the product of the lengths


def dtw_distance(first: Numbers, second: Numbers) -> float:
    """The root of the summed squares along the best alignment of two sequences, with no window."""
    from dtaidistance import dtw  # imported late: training needs this module only for `multiply_adds`

    series = [torch.as_tensor(each, dtype=torch.float64).detach().cpu() for each in (first, second)]
    if any(each.ndim != 1 or not len(each) or not each.isfinite().all() for each in series):
        raise UserError("DTW needs two flat sequences of finite numbers. Flatten images along a curve first.")
    if len(series[0]) * len(series[1]) > MAX_PAIRS:
        raise UserError(
            f"DTW takes sequences whose lengths multiply to at most {MAX_PAIRS:,}. Shrink the images."
        )
    return float(dtw.distance_fast(*(each.numpy().copy() for each in series), use_pruning=False))


MIN_BATCH = 4
CHUNK = 2**13  # features at a time: their float64 copy stays in the cache


def gram(features: Tensor) -> Tensor:
    """[n, ...] -> float64 [n, n]: the Gram matrix, centred so that the sum of a product of two is their HSIC."""
    count = len(features)
    if count < MIN_BATCH:
        raise UserError(f"The unbiased estimator needs at least {MIN_BATCH} images in a batch, not {count}.")
    matrix = features.new_zeros((count, count), dtype=torch.float64)
    for part in features.detach().reshape(count, -1).split(CHUNK, dim=1):
        part = part.to(torch.float64, copy=True)
        part -= part[0].clone()  # changes no HSIC, and makes that of a constant layer exactly 0
        matrix.addmm_(part, part.T)
    means = matrix.fill_diagonal_(0).sum(0) / (count - 2)
    means -= means.sum() / (2 * (count - 1))
    return (matrix - means - means[:, None]).fill_diagonal_(0) / (count * (count - 3)) ** 0.5


class Cka:
    """Sums HSIC over batches, among any named layers. Every layer must have seen the same images."""

    def __init__(self) -> None:
        self.layers: list[str] = []
        self.hsic = torch.zeros((), dtype=torch.float64)

    def add(self, grams: Mapping[str, Tensor]) -> None:
        """One batch: each layer's `gram`."""
        self.layers = self.layers or list(grams)
        rows = torch.stack([grams[name].flatten().cpu() for name in self.layers])
        self.hsic = self.hsic + rows @ rows.T

    def matrix(self) -> Tensor:
        """float64 [layers, layers]."""
        own = self.hsic.diagonal()
        if flat := [name for name, value in zip(self.layers, own, strict=True) if not 0 < value < torch.inf]:
            raise UserError(
                f"CKA is undefined for {', '.join(flat[:5])}: the output is the same for every image, or not "
                "finite. Use images that differ, or choose other layers."
            )
        return self.hsic / torch.outer(own.sqrt(), own.sqrt())


@torch.no_grad()
def multiply_adds(model: nn.Module, shape: tuple[int, int]) -> int:
    """The multiply-adds for one image. On the "meta" device nothing is computed. The model is left in eval mode."""
    image = torch.zeros(1, 3, *shape, device=next(model.parameters()).device)
    # The counter knows every fused attention but the CPU's.
    unfused = sdpa_kernel(SDPBackend.MATH) if image.is_cpu else nullcontext()
    # The counter fails on a layer that is given a view of a weight, unless that weight is detached.
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    with unfused, FlopCounterMode(display=False) as counter:
        torch.func.functional_call(model.eval(), weights, image)
    return counter.get_total_flops() // 2

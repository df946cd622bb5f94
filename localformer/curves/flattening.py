"""Flattening a grid along a curve, and folding it back (Appendix B)."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from localformer.curves.orders import CURVES
from localformer.errors import UserError, suggest

MAX_CELLS = 2**28  # 16384 x 16384, whose indices alone take 2 GiB


def order(curve: str, height: int, width: int) -> Tensor:
    """The raster indices of a grid's cells in the order that `curve` visits them: int64 [height * width]."""
    return indices(curve, height, width, False, torch.device("cpu"))


def flatten(x: Tensor, curve: str) -> Tensor:
    """[..., H, W] -> [..., H * W], along the curve. `flatten(x, "zigzag")` equals `x.flatten(-2)`."""
    if x.ndim < 2:
        raise UserError(f"flatten needs a tensor of shape [..., H, W], not {list(x.shape)}.")
    return x.flatten(-2)[..., indices(curve, x.shape[-2], x.shape[-1], False, x.device)]


def fold(sequence: Tensor, size: Sequence[int], curve: str) -> Tensor:
    """[..., H * W] -> [..., H, W] for `size` (H, W): the inverse of `flatten`."""
    height, width = size
    if sequence.ndim < 1 or sequence.shape[-1] != height * width:
        raise UserError(
            f"Folding to {height}x{width} needs a last axis of {height * width}, "
            f"but the shape is {list(sequence.shape)}."
        )
    places = indices(curve, height, width, True, sequence.device)
    return sequence[..., places].unflatten(-1, (height, width))


def indices(curve: str, height: int, width: int, inverse: bool, device: torch.device) -> Tensor:
    """The visiting order on `device`, or with `inverse` each cell's place in it."""
    if torch.compiler.is_compiling():
        return _indices_operator(curve, height, width, inverse, device)
    return _cached_indices(curve, height, width, inverse, device).clone()


@torch.library.custom_op("localformer::indices", mutates_args=())
def _indices_operator(curve: str, height: int, width: int, inverse: bool, device: torch.device) -> Tensor:
    """As an operator, a curve's Python is opaque to `torch.compile`, even when the sizes are symbolic."""
    return _cached_indices(curve, height, width, inverse, device).clone()


@_indices_operator.register_fake
def _(curve: str, height: int, width: int, inverse: bool, device: torch.device) -> Tensor:
    return torch.empty(height * width, dtype=torch.int64, device=device)


@lru_cache(maxsize=64)
def _cached_indices(curve: str, height: int, width: int, inverse: bool, device: torch.device) -> Tensor:
    if curve not in CURVES:
        choices = ", ".join(CURVES)
        raise UserError(f"There is no curve {curve!r}.{suggest(str(curve), CURVES)} The curves: {choices}.")
    if min(height, width) < 1 or height * width > MAX_CELLS:
        raise UserError(f"A grid needs between 1 and {MAX_CELLS:,} cells, not {height}x{width}.")
    with torch.device("cpu"):
        visit = CURVES[curve](int(height), int(width))
        cells = torch.arange(height * width)
        if visit.shape != cells.shape or not torch.equal(visit.bincount(), torch.ones_like(cells)):
            raise UserError(f"The curve {curve!r} must visit each cell of a {height}x{width} grid once.")
        return (torch.empty_like(cells).scatter(0, visit, cells) if inverse else visit).to(device)

"""The built-in curves. Each maps a grid's sides to int64 [N]: its raster indices, in the curve's order.

Those that take `*size` serve both (height, width) and (depth, height, width). Trained weights depend on
these orders, so none of them may ever change.
"""

import hashlib
from math import prod

import torch
from torch import Tensor

from localformer.curves.blocks import Rule, trace
from localformer.curves.hilbert import hilbert_parts
from localformer.curves.hilbert3d import hilbert3d_parts
from localformer.curves.morton import morton_parts
from localformer.curves.peano import peano_parts
from localformer.curves.registry import CURVES, curve

__all__ = ["CURVES", "curve", "hilbert_rule"]


@curve
def zigzag(*size: int) -> Tensor:
    """Row by row, left to right: the paper's name for raster order (Eq. 4)."""
    return torch.arange(prod(size))


@curve
def hilbert(*size: int) -> Tensor:
    """Eq. 2, from the top left to the top right, extended to any grid as in Appendix E, and to any box."""
    if len(size) == 3 and 1 in size:  # a box one cell thick is an image
        size = size[: size.index(1)] + size[size.index(1) + 1 :]
    rule, axes = hilbert_rule(size)
    return trace(rule, size, axes)


def hilbert_rule(size: tuple[int, ...]) -> tuple[Rule, tuple[int, ...]]:
    """The rule for a grid, and the axes of its first block: an image's width first, or a box's longest side."""
    if len(size) == 2:
        return hilbert_parts, (1, 0)
    return hilbert3d_parts, tuple(sorted((2, 1, 0), key=lambda axis: -size[axis]))


@curve
def morton(*size: int) -> Tensor:
    """Z-order (Eq. 5): cells sorted by the interleaved bits of their coordinates."""
    return trace(morton_parts, size, range(len(size)))


@curve
def snake(*size: int) -> Tensor:
    """Row by row, with every second row read backwards, and in a box every second frame too."""
    cells = torch.arange(prod(size)).view(-1, *size[-2:])
    cells[:, 1::2] = cells[:, 1::2].flip(2)
    frames = cells.flatten(1)
    frames[1::2] = frames[1::2].flip(1)
    return frames.flatten()


@curve
def random(*size: int) -> Tensor:
    """A fixed shuffle: the control that has no locality.

    It comes from a standard hash, because no library promises to keep the stream of its random generator
    from one release to the next.
    """
    if size[:-2] == (1,):  # one frame has its image's order, as under every other curve
        size = size[1:]
    keys = hashlib.shake_128("x".join(map(str, size)).encode()).digest(8 * prod(size))
    return torch.frombuffer(bytearray(keys), dtype=torch.int64).argsort(stable=True)


@curve
def column(height: int, width: int) -> Tensor:
    """Column by column, top to bottom."""
    return (torch.arange(width)[:, None] + torch.arange(height) * width).flatten()


@curve
def spiral(height: int, width: int) -> Tensor:
    """Clockwise, from the top left inwards."""
    leg = torch.arange(min(2 * height - 1, 2 * width))  # right, down, left, up, and round again
    lengths = torch.where(leg % 2 == 0, width, height - 1) - leg // 2
    steps = torch.tensor([1, width, -1, -width])[leg % 4]
    return steps.repeat_interleave(lengths).cumsum(0) - 1


@curve
def diagonal(height: int, width: int) -> Tensor:
    """The cells by row + column, from the top left. Each such diagonal is read from its top end."""
    total = torch.arange(height + width - 1)
    top = (total - width + 1).clamp(min=0)
    lengths = total.clamp(max=height - 1) - top + 1
    # Along a diagonal the raster index is total + row * (width - 1), and the row grows with the place.
    first_place = lengths.cumsum(0) - lengths
    offsets = total + (top - first_place) * (width - 1)
    return offsets.repeat_interleave(lengths) + torch.arange(height * width) * (width - 1)


@curve
def peano(height: int, width: int) -> Tensor:
    """Peano's curve of 3x3 serpentines, from the top left downwards, extended to any grid in unit steps."""
    return trace(peano_parts, (height, width), (0, 1))

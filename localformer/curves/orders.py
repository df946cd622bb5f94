"""The curves. Each maps (height, width) to int64 [height * width]: raster indices in visiting order.

To add one, write such a function under `@curve`, and `name: NAME` in `conf/flatten/NAME.yaml`.
"""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

from localformer.curves.hilbert import hilbert_cells

Curve = Callable[[int, int], Tensor]
CURVES: dict[str, Curve] = {}


def curve(function: Curve) -> Curve:
    """Make a curve available under its function's name."""
    CURVES[function.__name__] = function
    return function


@curve
def zigzag(height: int, width: int) -> Tensor:
    """Row by row, left to right: the paper's name for raster order (Eq. 4)."""
    return torch.arange(height * width)


@curve
def hilbert(height: int, width: int) -> Tensor:
    """Eq. 2, from the top left to the top right, extended to any grid as in Appendix E."""
    column, row = hilbert_cells(width, height).unbind(1)
    return row * width + column


@curve
def morton(height: int, width: int) -> Tensor:
    """Z-order (Eq. 5): cells sorted by the interleaved bits of their row and column."""

    def spread_bits(length: int) -> Tensor:
        bit = torch.arange(length.bit_length())
        return ((torch.arange(length)[:, None] >> bit & 1) << 2 * bit).sum(1)

    return (2 * spread_bits(height)[:, None] + spread_bits(width)).flatten().argsort()


@curve
def snake(height: int, width: int) -> Tensor:
    """Row by row, with every second row read backwards."""
    cells = torch.arange(height * width).view(height, width)
    cells[1::2] = cells[1::2].flip(1)
    return cells.flatten()


@curve
def random(height: int, width: int) -> Tensor:
    """A fixed shuffle: the control that has no locality.

    Trained weights depend on it, so it comes from a standard hash: no library promises to keep the
    stream of its random generator from one release to the next.
    """
    keys = hashlib.shake_128(f"{height}x{width}".encode()).digest(8 * height * width)
    return torch.frombuffer(bytearray(keys), dtype=torch.int64).argsort(stable=True)

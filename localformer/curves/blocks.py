"""Curves that are defined by cutting a block into smaller blocks: Hilbert, Morton and Peano.

A block is its sides in its own frame, in which the curve enters at the cell (0, 0) or (0, 0, 0). A rule cuts
it into parts, listed in the curve's order, and is then applied to each part.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

SMALL = 512  # cells, up to which Python's lists are faster than tensors

Block = tuple[int, ...]
Strides = tuple[int, ...]  # how the raster index changes with a step along each of a block's axes


class Part(NamedTuple):
    block: Block  # its sides, in its own frame
    entry: tuple[int, ...]  # its first cell, in the parent's frame
    axes: tuple[int, ...]  # for each of its own axes, the parent's axis that it runs along
    signs: tuple[int, ...]  # and its direction along that axis: 1 or -1


Rule = Callable[[Block], Sequence[Part]]


def trace(rule: Rule, size: Sequence[int], axes: Sequence[int]) -> Tensor:
    """The order that a rule gives on a grid. The first block's own axes run along `axes` of the grid."""

    def placed(block: Block, strides: Strides) -> Iterator[tuple[Block, Strides, int]]:
        """Each part, with its own strides and the raster offset of its entry."""
        for part in rule(block):
            turned = tuple([sign * strides[axis] for axis, sign in zip(part.axes, part.signs, strict=True)])
            yield part.block, turned, sum(map(mul, part.entry, strides))

    @cache  # a large grid is made of only a few distinct blocks and directions
    def offsets(block: Block, strides: Strides) -> Tensor:
        """The raster index of each cell along the curve, less that of the first."""
        if max(block) == prod(block):  # a line
            return torch.arange(max(block)) * strides[block.index(max(block))]
        if prod(block) <= SMALL:
            return torch.tensor(listed(block, strides))
        return torch.cat([offsets(part, turned) + entry for part, turned, entry in placed(block, strides)])

    @cache
    def listed(block: Block, strides: Strides) -> list[int]:
        """As `offsets`, but as a list, for a small block."""
        if max(block) == prod(block):
            return [step * strides[block.index(max(block))] for step in range(max(block))]
        return [entry + x for part, turned, entry in placed(block, strides) for x in listed(part, turned)]

    order = offsets(tuple(size[axis] for axis in axes), tuple(prod(size[axis + 1 :]) for axis in axes))
    offsets.cache_clear()  # `offsets` refers to itself, so its tensors would wait for the garbage collector
    return order


def morton_parts(block: Block) -> list[Part]:
    """Eq. 5: cut by the highest bit that any coordinate has, and take the parts in raster order."""
    half = 1 << ((max(block) - 1).bit_length() - 1)
    axes, signs = tuple(range(len(block))), (1,) * len(block)
    return [
        Part(tuple(min(half, side - x) for side, x in zip(block, entry, strict=True)), entry, axes, signs)
        for entry in product(*(range(0, side, half) for side in block))
    ]


def peano_parts(block: Block) -> list[Part]:
    """A block is crossed from (0, 0) to the opposite corner, through 3x3 parts taken in a serpentine.

    Unit steps can do that unless both sides are even. Such a block has one such part, the last, where the curve
    may end anywhere.
    """
    if block == (2, 2):
        return [Part((2, 1), (0, 0), (0, 1), (1, 1)), Part((2, 1), (1, 1), (0, 1), (-1, 1))]
    # The short side of a long block stays whole, since its thirds would be thin strips.
    heights, widths = (_thirds(side) if side >= 3 and 2 * side > max(block) else [side] for side in block)
    rows, columns = (list(enumerate(zip(cut, accumulate(cut), strict=True))) for cut in (heights, widths))
    parts = []
    for j, (width, right) in columns:
        for i, (height, bottom) in rows[::-1] if j % 2 else rows:
            entry = (bottom - 1 if j % 2 else bottom - height, right - 1 if i % 2 else right - width)
            parts.append(Part((height, width), entry, (0, 1), ((-1) ** j, (-1) ** i)))
    return parts


def _thirds(side: int) -> list[int]:
    """Three lengths near a third, of which the first two are odd."""
    first = side // 3 | 1
    second = (side - first) // 2 | 1 if side % 2 == 0 else side - 2 * first
    return [first, second, side - first - second]

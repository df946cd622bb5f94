"""Curves that are defined by cutting a block into smaller blocks: Hilbert, Morton and Peano.

A block is its sides in its own frame, in which the curve enters at the cell (0, 0) or (0, 0, 0). A rule cuts
it into parts, listed in the curve's order, and is then applied to each part.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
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
        """The same for a small block."""
        if max(block) == prod(block):
            return [step * strides[block.index(max(block))] for step in range(max(block))]
        return [entry + x for part, turned, entry in placed(block, strides) for x in listed(part, turned)]

    order = offsets(tuple(size[axis] for axis in axes), tuple(prod(size[axis + 1 :]) for axis in axes))
    offsets.cache_clear()  # it refers to itself, so its tensors would wait for the garbage collector
    return order

"""The Hilbert curve on any rectangle (Eq. 2 and Appendix E).

A block is `length` cells along x and `depth` along y. Its path enters at (0, 0), and leaves at
(length - 1, 0) when unit steps can get there. A block is cut into quadrants, as near its middle as keeps
each of them crossable. On powers of two that is Eq. 2. On other sizes the cuts stay near the same places,
so curves of different sizes follow each other closely, which resizing along the curve relies on.
"""

from functools import cache
from itertools import accumulate, product

import torch
from torch import Tensor

Block = tuple[int, int]  # (length, depth)


def hilbert_cells(length: int, depth: int) -> Tensor:
    """The cells of a block in visiting order, as int64 [length * depth, 2] of (x, y)."""

    @cache  # a large grid is made of only a few distinct shapes
    def path(length: int, depth: int) -> Tensor:
        if length == 1 or depth == 1:
            return torch.cartesian_prod(torch.arange(length), torch.arange(depth))
        if left := _halves(length, depth):
            return torch.cat([path(left, depth), path(length - left, depth) + torch.tensor([left, 0])])
        first, second, third, last = _quadrants(length, depth)
        near = first[0]
        return torch.cat(
            [
                path(*first).flip(1),
                path(*second) + torch.tensor([0, near]),
                path(*third) + torch.tensor([second[0], near]),
                torch.tensor([length - 1, near - 1]) - path(*last).flip(1),
            ]
        )

    return path(length, depth)


def _crossable(length: int, depth: int) -> bool:
    """Whether unit steps can cover a block and end at (length - 1, 0).

    Steps alternate the colours of a chessboard, which rules out an odd length with an even depth.
    """
    return length % 2 == 0 or (depth % 2 == 1 and (length > 1 or depth == 1))


def _fits(block: Block, *parts: Block) -> bool:
    """Whether the parts' paths join up. A block that cannot be crossed lets its last part end anywhere."""
    return all(_crossable(*part) for part in (parts if _crossable(*block) else parts[:-1]))


def _near_middle(size: int) -> list[int]:
    middle = size // 2
    return [cut for cut in (middle, middle + 1, middle - 1, middle + 2) if 0 < cut < size]


def _halves(length: int, depth: int) -> int | None:
    """Where to cut a long block in two, since its quadrants would be thin strips."""
    if 2 * length <= 3 * depth:
        return None
    cuts = (x for x in _near_middle(length) if _fits((length, depth), (x, depth), (length - x, depth)))
    return min(cuts, key=lambda x: abs(2 * x - length), default=None)


def _quadrants(length: int, depth: int) -> list[Block]:
    """The four parts in visiting order, each in its own frame: the first and last are transposed.

    The near and the far pair are cut separately, so that each part can begin close to its quarter of the
    sequence. Very narrow blocks can only be cut at the far end.
    """

    def imbalance(parts: list[Block]) -> int:
        ends = accumulate(x * y for x, y in parts)
        return sum(abs(4 * end - k * length * depth) for k, end in enumerate(ends, start=1))

    across, down = _near_middle(length), [*_near_middle(depth), depth - 1]
    choices = (
        [(y, near_x), (far_x, depth - y), (length - far_x, depth - y), (y, length - near_x)]
        for near_x, far_x, y in product(across, across, down)
    )
    return min((parts for parts in choices if _fits((length, depth), *parts)), key=imbalance)

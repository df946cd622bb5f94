"""The Hilbert curve on any rectangle (Eq. 2 and Appendix E).

A block is `length` cells along x and `depth` along y. Its path enters at (0, 0), and leaves at
(length - 1, 0) when unit steps can get there. A block is cut into quadrants, as near its middle as keeps
each of them crossable. On powers of two that is Eq. 2. On other sizes the cuts stay near the same places,
so curves of different sizes follow each other closely, which resizing along the curve relies on.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, product
from math import prod

from localformer.curves.blocks import Block, Part


@lru_cache(maxsize=4096)
def hilbert_parts(block: Block) -> tuple[Part, ...]:
    """The parts of a block of (length, depth): two halves if it is long, and otherwise four quadrants."""
    length, depth = block
    straight, transposed = (0, 1), (1, 0)
    if left := _halves(length, depth):
        return (
            Part((left, depth), (0, 0), straight, (1, 1)),
            Part((length - left, depth), (left, 0), straight, (1, 1)),
        )
    first, second, third, last = _quadrants(length, depth)
    near = first[0]
    return (
        Part(first, (0, 0), transposed, (1, 1)),
        Part(second, (0, near), straight, (1, 1)),
        Part(third, (second[0], near), straight, (1, 1)),
        Part(last, (length - 1, near - 1), transposed, (-1, -1)),
    )


def crossable(block: Block) -> bool:
    """Whether unit steps can cover a block and end in the corner that lies along its first axis.

    Steps alternate the colours of a chessboard, which rules out an odd length with an even cross-section.
    """
    length, section = block[0], prod(block[1:])
    return length % 2 == 0 or (section % 2 == 1 and (length > 1 or section == 1))


def _fits(block: Block, *parts: Block) -> bool:
    """Whether the parts' paths join up. A block that cannot be crossed lets its last part end anywhere."""
    return all(crossable(part) for part in (parts if crossable(block) else parts[:-1]))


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
    """The four parts in the curve's order, each in its own frame: the first and last are transposed.

    The near and the far pair are cut separately, so that each part can begin close to its quarter of the
    sequence. Very narrow blocks can only be cut at the far end.
    """

    def imbalance(parts: list[Block]) -> int:
        ends = accumulate(x * y for x, y in parts)
        return sum(abs(4 * end - k * length * depth) for k, end in enumerate(ends, start=1))

    across, down = _near_middle(length), [*_near_middle(depth), depth - 1]
    choices: Iterator[list[Block]] = (
        [(y, near_x), (far_x, depth - y), (length - far_x, depth - y), (y, length - near_x)]
        for near_x, far_x, y in product(across, across, down)
    )
    return min((parts for parts in choices if _fits((length, depth), *parts)), key=imbalance)

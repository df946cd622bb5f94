"""The Hilbert curve on any rectangle (Eq. 2 and Appendix E), and on any box.

A block is `length` cells along x and `depth` along y. Its path enters at (0, 0), and leaves at
(length - 1, 0) when unit steps can get there. A block is cut into quadrants, as near its middle as keeps
each of them crossable. On powers of two that is Eq. 2. On other sizes the cuts stay near the same places,
so curves of different sizes follow each other closely, which resizing along the curve relies on.

In three dimensions:
A block's path enters at (0, 0, 0) and leaves at (length - 1, 0, 0), or anywhere if unit steps cannot get
there. Its long sides are cut near their middles, into two, four or eight boxes. A small search then finds a
route through the boxes that crosses each one along an edge. On a cube of side 2^n that is a Hilbert curve in
the usual sense: it finishes each octant before it starts the next, at every scale.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import accumulate, product
from math import prod

from .blocks import Block, Part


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


Cell = tuple[int, ...]
Box = tuple[range, ...]  # the cells that it covers on each axis of the block
Route = tuple[Part, ...]


@lru_cache(maxsize=16384)
def hilbert3d_parts(block: Block) -> Route:
    """The parts of a block of (length, depth, height), whose depth is at least its height."""
    length, depth, height = block
    if height == 1:
        return tuple(
            Part((*part.block, 1), (*part.entry, 0), (*part.axes, 2), (*part.signs, 1))
            for part in hilbert_parts((length, depth))
        )
    end = (length - 1, 0, 0) if crossable(block) else None
    return next(route for boxes in _cuttings(block) if (route := _route(boxes, end)))


def _cuttings(block: Block) -> Iterator[list[Box]]:
    """Ways to cut a block, from the best to the last resort."""
    length, depth, height = block
    long = [3 * side > 2 * max(block) for side in block]
    # The length is always cut, because the two ends of the path cannot lie in one box.
    for chosen in dict.fromkeys([(True, long[1], long[2]), (True, True, False), (True, False, False)]):
        choices = (_cuts(side) if cut else [(range(side),)] for side, cut in zip(block, chosen, strict=True))
        for pieces in sorted(product(*choices), key=_imbalance):
            yield list(product(*pieces))
    # Where the depth is at least 3 this always has a route: out along an even depth, across, and back.
    near, halves = max(2, depth // 4 * 2), (range(length // 2), range(length // 2, length))
    far = (range(length), range(near, depth), range(height))
    yield [*product(halves, [range(near)], [range(height)]), far]


def _cuts(side: int) -> list[tuple[range, ...]]:
    middle = side // 2
    return [(range(cut), range(cut, side)) for cut in (middle, middle + 1, middle - 1) if 0 < cut < side]


def _imbalance(pieces: tuple[tuple[range, ...], ...]) -> int:
    """The number of cells in the largest box."""
    return prod(max(map(len, axis)) for axis in pieces)


def _route(boxes: list[Box], end: Cell | None) -> Route | None:
    """The first route through all the boxes from (0, 0, 0) to `end`, or to anywhere if that is None."""
    box_at = {cell: box for box in boxes for cell in product(*((cells[0], cells[-1]) for cells in box))}

    @cache  # many beginnings lead to the same dead end
    def onward(entry: Cell, left: frozenset[Box]) -> Route | None:
        box = box_at[entry]
        rest = left - {box}
        if rest and end is not None and box_at[end] == box:
            return None
        for part, last in _crossings(box, entry):
            if not rest and (end is None or (last == end and crossable(part.block))):
                return (part,)
            if rest and crossable(part.block):
                for axis, step in product(range(3), (1, -1)):
                    beside = _moved(last, axis, step)
                    if box_at.get(beside) in rest and (route := onward(beside, rest)):
                        return (part, *route)
        return None

    return onward((0, 0, 0), frozenset(boxes))


@lru_cache(maxsize=1024)
def _crossings(box: Box, entry: Cell) -> list[tuple[Part, Cell]]:
    """The box as a part along each of its axes, the longest first, with the corner where that part ends."""
    sides = [len(cells) for cells in box]
    signs = [1 if x == cells[0] else -1 for x, cells in zip(entry, box, strict=True)]
    longest_first = sorted(range(3), key=lambda axis: -sides[axis])
    crossings = []
    for along in longest_first:
        axes = (along, *(axis for axis in longest_first if axis != along))
        part = Part(tuple(sides[axis] for axis in axes), entry, axes, tuple(signs[axis] for axis in axes))
        crossings.append((part, _moved(entry, along, signs[along] * (sides[along] - 1))))
    return crossings


def _moved(cell: Cell, axis: int, distance: int) -> Cell:
    return (*cell[:axis], cell[axis] + distance, *cell[axis + 1 :])

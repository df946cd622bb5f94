"""The Hilbert curve on any box, in unit steps.

A block's path enters at (0, 0, 0) and leaves at (length - 1, 0, 0), or anywhere if unit steps cannot get
there. Its long sides are cut near their middles, into two, four or eight boxes. A small search then finds a
route through the boxes that crosses each one along an edge. On a cube of side 2^n that is a Hilbert curve in
the usual sense: it finishes each octant before it starts the next, at every scale.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import product
from math import prod

from localformer.curves.blocks import Block, Part
from localformer.curves.hilbert import crossable, hilbert_parts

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

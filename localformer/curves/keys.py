"""The places of single cells on a Hilbert or Morton curve, without making the whole order.

The grid's sides are powers of two, so each cut of a block reads one bit from each coordinate that it halves.
Those bits and the block's frame decide which part holds the cell, and that part's frame. Tables hold this for
several cuts at once. They are made from the rules that `order` uses, so the two agree.
"""

from functools import cache, lru_cache
from itertools import permutations, product

import torch
from torch import Tensor

from localformer.curves.blocks import Block, Part, Rule
from localformer.curves.morton import morton_parts
from localformer.curves.orders import hilbert_rule

TABLE_BITS = 12  # read by one look-up: 6 of each coordinate in 2-D, and 4 in 3-D

Frame = tuple[tuple[int, ...], tuple[int, ...]]  # a block's axes and signs in the grid
Cut = tuple[
    Part, ...
]  # the parts of a block, with 0 or 1 as the entry on each axis, for the half that it is in


def places(curve: str, cells: list[Tensor], bits: list[int]) -> Tensor:
    """int64 [N]: each cell's place on the grid whose sides are 2^bits. `cells` has an integer [N] for each axis."""
    used = [axis for axis, count in enumerate(bits) if count > 0]
    if len(used) < 2:
        return cells[used[0] if used else 0].long()
    cells, bits = [cells[axis] for axis in used], [bits[axis] for axis in used]
    if curve == "hilbert" and len(bits) == 2 and bits[0] > bits[1]:
        return _tall_hilbert(cells[0].long(), cells[1].long(), *bits)
    return _looked_up(curve, [x.int() for x in cells] if max(bits) < 32 else cells, tuple(bits))


def _looked_up(curve: str, cells: list[Tensor], bits: tuple[int, ...]) -> Tensor:
    """Memory traffic sets the time here, so the work is in place and in int32."""
    levels = TABLE_BITS // len(bits)
    start, steps = _steps(curve, bits, cells[0].device)
    index = torch.full_like(cells[0], start << TABLE_BITS, dtype=torch.int32)
    digits, place = torch.empty_like(cells[0]), None
    for pair in (steps[i : i + 2] for i in range(0, len(steps), 2)):  # two parts' numbers fit in an int32
        numbers = None
        for shift, table, width in pair:
            for axis, x in enumerate(cells):
                x = torch.bitwise_right_shift(x, shift, out=digits) if shift else x
                if bits[axis] > shift + levels:
                    x = torch.bitwise_and(x, 2**levels - 1, out=digits)
                index.add_(x, alpha=1 << levels * axis)
            entry = table.index_select(0, index)
            torch.bitwise_and(entry, -1 << TABLE_BITS, out=index)  # the next frame
            numbers = _appended(numbers, entry.sub_(index), width)
        assert numbers is not None
        place = _appended(place, numbers.long(), sum(width for _, _, width in pair))
    assert place is not None
    return place


def _appended(high: Tensor | None, low: Tensor, width: int) -> Tensor:
    """The bits of `high`, then the `width` bits of `low`, which it overwrites."""
    return low if high is None else low.add_(high, alpha=2**width)


@lru_cache(maxsize=64)
def _steps(
    curve: str, bits: tuple[int, ...], device: torch.device
) -> tuple[int, list[tuple[int, Tensor, int]]]:
    """The first frame, and for each look-up its coordinates' shift, its table, and the bits of place it gives."""
    ndim, size = len(bits), tuple(2**count for count in bits)
    rule, axes = hilbert_rule(size) if curve == "hilbert" else (morton_parts, tuple(range(ndim)))
    cuts = _cuts(rule, tuple(size[axis] for axis in axes))[::-1]  # cuts[i] reads bit i
    steps, levels = [], TABLE_BITS // ndim
    for shift in reversed(range(0, len(cuts), levels)):
        group = tuple(cuts[shift : shift + levels])
        steps.append((shift, _table(group, ndim, device), sum(len(cut).bit_length() - 1 for cut in group)))
    return _frames(ndim)[axes, (1,) * ndim], steps


def _cuts(rule: Rule, block: Block) -> list[Cut]:
    """From the whole grid down to its cells. All the parts of a cut have one shape, so any one can stand for all."""
    cuts = []
    while max(block) > 1:
        half, parts = max(block) // 2, rule(block)
        cuts.append(
            tuple(part._replace(block=(), entry=tuple(x // half for x in part.entry)) for part in parts)
        )
        block = parts[0].block
    return cuts


@lru_cache(maxsize=64)
def _table(cuts: tuple[Cut, ...], ndim: int, device: torch.device) -> Tensor:
    """At (frame, the coordinates' bits): (the frame after these cuts, the part's number), each pair packed."""
    index = torch.arange(len(_frames(ndim)) << TABLE_BITS, device="cpu")
    frame, number = index >> TABLE_BITS, torch.zeros_like(index)
    for level, cut in reversed(list(enumerate(cuts))):
        halves = sum((index >> (TABLE_BITS // ndim * axis + level) & 1) << axis for axis in range(ndim))
        frame, digit = _one_cut(cut, ndim)[frame, halves].unbind(1)
        number = number * len(cut) + digit
    return (frame << TABLE_BITS | number).to(device, torch.int32)


@cache
def _one_cut(cut: Cut, ndim: int) -> Tensor:
    """[frames, 2^ndim, 2]: for one bit of each coordinate, the frame and the number of the part there."""
    frames = _frames(ndim)
    halved = [axis for axis in range(ndim) if any(part.entry[axis] for part in cut)]
    table = [[(0, 0)] * 2**ndim for _ in frames]
    for ((axes, signs), frame), (number, part) in product(frames.items(), enumerate(cut)):
        halves = sum((part.entry[own] ^ (signs[own] < 0)) << axes[own] for own in halved)
        new_axes = tuple(axes[own] for own in part.axes)
        new_signs = tuple(signs[own] * sign for own, sign in zip(part.axes, part.signs, strict=True))
        table[frame][halves] = frames[new_axes, new_signs], number
    return torch.tensor(table, device="cpu")


@cache
def _frames(ndim: int) -> dict[Frame, int]:
    every = product(permutations(range(ndim)), product((1, -1), repeat=ndim))
    return {frame: number for number, frame in enumerate(every)}


def _tall_hilbert(row: Tensor, column: Tensor, row_bits: int, column_bits: int) -> Tensor:
    """On a tall grid the quadrants differ in shape, so the tables cannot serve it directly.

    It is cut as a square would be, until a cell falls into an upper quadrant. That quadrant is a stack of
    squares, read downwards on the left and upwards on the right. So the row's next bits, which say which
    square, are taken out of the row and put into the place at that point.
    """
    extra = row_bits - column_bits
    powers = 2 ** torch.arange(1, column_bits + 1, device=row.device)
    low = torch.bucketize(
        2**column_bits - 1 - (row >> extra), powers, right=True
    )  # the bits of a square's side
    square = (row >> low) & (2**extra - 1)
    square = torch.where((column >> low) & 1 == 1, 2**extra - 1 - square, square)
    row = (row >> (low + extra) << low) | (row & ((1 << low) - 1))
    place = places("hilbert", [row, column], [column_bits] * 2)
    return ((place >> 2 * low << extra | square) << 2 * low) | (place & ((1 << 2 * low) - 1))

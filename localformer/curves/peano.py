"""The Peano curve on any rectangle.

A block is crossed from (0, 0) to the opposite corner, through 3x3 parts taken in a serpentine. Unit steps can
do that unless both sides are even. Such a block has one such part, the last, where the curve may end anywhere.
"""

from itertools import accumulate

from localformer.curves.blocks import Block, Part


def peano_parts(block: Block) -> list[Part]:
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

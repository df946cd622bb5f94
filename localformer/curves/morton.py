"""The Morton curve on any rectangle or box (Eq. 5)."""

from itertools import product

from localformer.curves.blocks import Block, Part


def morton_parts(block: Block) -> list[Part]:
    """Cut by the highest bit that any coordinate has, and take the parts in raster order."""
    half = 1 << ((max(block) - 1).bit_length() - 1)
    axes, signs = tuple(range(len(block))), (1,) * len(block)
    return [
        Part(tuple(min(half, side - x) for side, x in zip(block, entry, strict=True)), entry, axes, signs)
        for entry in product(*(range(0, side, half) for side in block))
    ]

"""Finding folders of images beside folders of masks, and telling which split each belongs to."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from localformer.data.formats.split_folders import (
    TRAIN_NAMES,
    VAL_NAMES,
    find_split,
    split_words,
    warn_of_unused,
)
from localformer.data.image_files import repeats_images, subfolders
from localformer.errors import UserError

MASK_NAMES = ("annotations", "masks")


class PairFolder(NamedTuple):
    images: Path
    masks: Path


def find_pair_folders(
    root: Path, hint: str, splits_in: Callable[[str], list[str]] = split_words
) -> tuple[list[PairFolder], list[PairFolder]]:
    """Those for training and those for validation. Where no folder names a split, all are for training."""
    by_split: dict[str | None, list[PairFolder]] = defaultdict(list)
    for folder in _walk(root, root):
        words = splits_in(str(folder.images.relative_to(root)))
        name = words[-1] if words else None
        by_split["train" if name in TRAIN_NAMES else name].append(folder)
    train, unnamed = by_split["train"], by_split[None]
    chosen = next((by_split[name] for name in VAL_NAMES if name in by_split), [])
    if not (train or chosen or unnamed):
        raise UserError(f"{root} has no folder images with a folder masks or annotations beside it. {hint}")
    if unnamed and (named := train or chosen):
        raise UserError(
            f"{named[0].images} is named as a split, and {unnamed[0].images} is not. Move each below a folder "
            "train or val, or rename the first so that all are one set."
        )
    warn_of_unused(root, {path for folder in (*train, *unnamed, *chosen) for path in folder})
    return train or unnamed, chosen


def _walk(folder: Path, root: Path) -> Iterator[PairFolder]:
    images, masks = find_split(folder, ("images",)), find_split(folder, MASK_NAMES)
    if images and masks:
        if splits := [each for names in (TRAIN_NAMES, VAL_NAMES) for each in _split(images, masks, names)]:
            yield from splits  # a whole dataset, so other folders here are no part of it
            return
        yield PairFolder(images, masks)
    for each in subfolders(folder):
        if each not in (images, masks) and not repeats_images(each, root):
            yield from _walk(each, root)


def _split(images: Path, masks: Path, names: Sequence[str]) -> list[PairFolder]:
    """As in ADE20K, where the splits lie within the two folders."""
    if (own_images := find_split(images, names)) is None:
        return []
    if (own_masks := find_split(masks, names)) is None:
        raise UserError(f"{own_images} has no masks. Put them in {masks / own_images.name}, or move it away.")
    return [PairFolder(own_images, own_masks)]

"""Segmentation data: images, each with a mask that labels its pixels."""

import hashlib
import logging
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from localformer.config.schema import SegmentationData
from localformer.data.datasets import existing_root, read_digits
from localformer.data.decoding import ImageReader, orientation
from localformer.data.folders import TRAIN_NAMES, VAL_NAMES, find_split, split_words, warn_of_unused
from localformer.data.images import Images, images_at, in_threads, repeats_images, short_digest, subfolders
from localformer.data.masks import IGNORED, Labelling, check_numbered, pair_with_masks
from localformer.data.selection import content_digests, fifth_of_pairs, held_out_by_content
from localformer.errors import UserError, first_few
from localformer.files import Json
from localformer.text import canonical

log = logging.getLogger(__name__)
MASK_NAMES = ("annotations", "masks")


class PairFolder(NamedTuple):
    images: Path
    masks: Path


def find_pair_folders(
    root: Path, hint: str, splits_in: Callable[[str], list[str]] = split_words
) -> tuple[list[PairFolder], list[PairFolder]]:
    """The training folders and the validation folders. If no folder names a split, all are for training."""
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


def whole_split_words(name: str) -> list[str]:
    """As `split_words`, but trainset and testset name no splits, so their pairs are pooled."""
    return [word for word in re.findall(r"[^\W\d_]+", canonical(name)) if word in TRAIN_NAMES + VAL_NAMES]


LAYOUT = "The layout is images/a.jpg with masks/a.png, in any subfolder. docs/segmentation.md has the others."


@dataclass(frozen=True)
class FilePairs:
    paths: np.ndarray  # bytes [N, 2]: of each image and its mask
    labelling: Labelling
    reader: ImageReader
    digests: np.ndarray | None = None  # int64 [N], of a user's own images

    @classmethod
    def of(
        cls, images: Sequence[Path], image_root: Path, masks: Path, labelling: Labelling, reader: ImageReader
    ) -> "FilePairs":
        pairs = zip(images, pair_with_masks(images, image_root, masks), strict=True)
        return cls(np.array([list(map(os.fsencode, pair)) for pair in pairs]), labelling, reader)

    def __len__(self) -> int:
        return len(self.paths)

    def select(self, chosen: np.ndarray) -> "FilePairs":
        digests = None if self.digests is None else self.digests[chosen]
        return replace(self, paths=self.paths[chosen], digests=digests)

    def name(self, index: int) -> str:
        return os.fsdecode(self.paths[index, 0])

    def content(self, index: int) -> bytes:
        return Path(self.name(index)).read_bytes()

    def pair(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """uint8 [H, W, 3] and [H, W]."""
        image, mask = (Path(os.fsdecode(path)) for path in self.paths[index])
        pixels, (labels, is_turned) = self.reader.read_pixels(image), self.labelling.read(mask)
        with Image.open(image) as opened:
            turn = None if is_turned else orientation(opened)
        if turn is not None and self._is_as_stored(labels, pixels, turn, image, mask):
            labels = np.array(Image.fromarray(labels).transpose(turn))
        if (size := pixels.shape[:2]) != labels.shape:
            raise UserError(
                f"{mask} is {labels.shape[1]}x{labels.shape[0]}, but {image} is {size[1]}x{size[0]}. "
                "Resize the mask to its image, by nearest neighbour."
            )
        return pixels, labels

    def _is_as_stored(
        self, labels: np.ndarray, pixels: np.ndarray, turn: Image.Transpose, image: Path, mask: Path
    ) -> bool:
        """Whether the mask of an EXIF-rotated image was drawn on its stored pixels, by a tool that ignores EXIF."""
        turned = Image.new("1", labels.shape[::-1]).transpose(turn).size[::-1]
        if turned != labels.shape or labels.shape != pixels.shape[:2]:  # the sizes tell
            return turned == pixels.shape[:2]
        if self.labelling.mask_orientation is None:
            raise UserError(
                f"{image} is turned by its EXIF orientation, and the size of {mask} fits it either way. Set "
                "dataset.mask_orientation=upright if masks were drawn on the photos as a viewer shows them, or "
                "stored if on the pixels as they are stored."
            )
        return self.labelling.mask_orientation == "stored"


@dataclass(frozen=True)
class ArrayPairs:
    pixels: np.ndarray  # uint8 [N, H, W, 3]
    labels: np.ndarray  # uint8 [N, H, W]

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, chosen: np.ndarray) -> "ArrayPairs":
        return ArrayPairs(self.pixels[chosen], self.labels[chosen])

    def name(self, index: int) -> str:
        return f"image {index}"

    def content(self, index: int) -> bytes:
        return self.pixels[index].tobytes()

    def pair(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.pixels[index].copy(), self.labels[index].copy()


Pairs = FilePairs | ArrayPairs


@dataclass(frozen=True)
class PairSplits:
    train: Pairs
    val: Pairs
    classes: int
    digests: dict[str, str]

    def summary(self) -> Json:
        return {"train": len(self.train), "val": len(self.val), "classes": self.classes, **self.digests}


def open_pairs(config: SegmentationData) -> PairSplits:
    assert config.num_classes is not None
    splits = read_held_out_pairs(config)
    digests, (train_pixels, val_pixels) = check_pairs(*splits)
    check_class_shares(train_pixels, val_pixels, Labelling.of(config))
    return PairSplits(*splits, config.num_classes, digests)


def read_held_out_pairs(config: SegmentationData) -> tuple[Pairs, Pairs]:
    """The pairs to train on and those to validate on, which under `holdout` are a part of the training split."""
    train, val = read_pair_splits(config)
    if not config.holdout:
        return train, val
    one_class = np.zeros(len(train), np.int64)
    held_out = held_out_by_content(content_digests(train), one_class, config.holdout, second_draw=True)
    return train.select(~held_out), train.select(held_out)


def open_validation_pairs(config: SegmentationData, as_in_training: bool) -> Pairs:
    """The validation split. If there is none: the held-out images if `as_in_training`, or else all images."""
    if config.name != "digit_scenes":
        train, val = _folders(config)
        if val or not as_in_training:
            return _read(val or train, config)
    return read_pair_splits(config)[1]


def read_pair_splits(config: SegmentationData) -> tuple[Pairs, Pairs]:
    if config.name == "digit_scenes":
        digits = read_digits()
        return digit_scenes(digits.train, 512), digit_scenes(digits.val, 33)
    train, val = _folders(config)
    if not train:
        raise UserError(f"{config.root} has only the validation images in {val[0].images}. {LAYOUT}")
    pairs = _read(train, config)
    if val:
        return pairs, _read(val, config)
    if len(pairs) < 3:
        raise UserError(f"{config.root} has {len(pairs)} image(s). Training and validating take at least 3.")
    if config.split == "name":
        held_out = fifth_of_pairs(list(map(pairs.name, range(len(pairs)))), str(config.root))
    else:
        held_out = held_out_by_content(content_digests(pairs), np.zeros(len(pairs), np.int64))
    log.info(f"{config.root} has no validation split, so {held_out.sum():,} of its images are held out.")
    return pairs.select(~held_out), pairs.select(held_out)


def _folders(config: SegmentationData) -> tuple[list[PairFolder], list[PairFolder]]:
    hint = LAYOUT
    if config.name == "ade20k":
        hint = (
            "To prepare ADE20K, download ADEChallengeData2016.zip from sceneparsing.csail.mit.edu, then run:\n"
            f"  python scripts/prepare_ade20k.py ADEChallengeData2016.zip {shlex.quote(str(config.root))}"
        )
    root = existing_root(config.name, config.root, hint, "model=localformer_nano dataset=digit_scenes")
    train, val = find_pair_folders(root, hint, whole_split_words if config.split == "name" else split_words)
    if config.name == "ade20k" and not val:  # a score on held-out images would pass for ADE20K's
        raise UserError(f"{root} has no folder images/validation. {hint}")
    return train, val


def _read(folders: Sequence[PairFolder], config: SegmentationData) -> FilePairs:
    labelling, reader = Labelling.of(config), ImageReader(config.pixel_range)
    parts = [FilePairs.of(images_at(images), images, masks, labelling, reader) for images, masks in folders]
    pairs = replace(parts[0], paths=np.concatenate([part.paths for part in parts]))
    return replace(pairs, digests=content_digests(pairs)) if config.name == "seg_folder" else pairs


class _Inspected(NamedTuple):
    labels: bytes  # these two are digests
    image: bytes
    pixels: np.ndarray  # of each label


def check_pairs(*sets: Pairs) -> tuple[dict[str, str], list[np.ndarray]]:
    """Read every image and mask now, not hours into a run.

    Returns digests of the labels, of the images and of the last set, and each set's pixels of each label:
    int64 [256].
    """

    def inspect(pairs: Pairs, index: int) -> _Inspected | UserError:
        try:
            labels = pairs.pair(index)[1]
        except UserError as error:
            return error
        hashes = hashlib.sha256(labels.tobytes()).digest(), hashlib.sha256(pairs.content(index)).digest()
        return _Inspected(*hashes, np.bincount(labels.ravel(), minlength=256))

    numbered = [pairs for pairs in sets if isinstance(pairs, FilePairs) and not pairs.labelling.mask_colors]
    check_numbered([Path(os.fsdecode(mask)) for pairs in numbered for mask in pairs.paths[:, 1]])
    outcomes = [list(in_threads(partial(inspect, pairs), len(pairs))) for pairs in sets]
    if faults := [each for part in outcomes for each in part if isinstance(each, UserError)]:
        raise UserError(first_few(faults, 5, "\n"))
    found = [[each for each in part if isinstance(each, _Inspected)] for part in outcomes]
    everything = [each for part in found for each in part]
    parts = {
        "digest": [each.labels for each in everything],
        "content": [each.image for each in everything],
        "scored": [each.labels + each.image for each in found[-1]],
    }
    digests = {name: short_digest(*hashes) for name, hashes in parts.items()}
    return digests, [np.sum([each.pixels for each in part], axis=0) for part in found]


def check_class_shares(train: np.ndarray, val: np.ndarray, labelling: Labelling) -> None:
    """Look for signs of misread masks, which would still give a score, often a perfect one."""
    values = np.array(labelling.names)
    ignored = (train + val)[IGNORED] / (train + val).sum()
    advice = (
        f"The mask value {labelling.ignore_index} is ignored. If it is a class, list each class's value, as in "
        "dataset.mask_values=[0,255] for two classes."
    )
    if labelling.mask_colors:
        advice = "Check dataset.mask_colors and dataset.ignore_colors."
    if np.count_nonzero((train + val)[: len(values)]) < 2:
        raise UserError(
            f"The masks hold fewer than two classes, and {ignored:.0%} of their pixels are ignored. {advice}"
        )
    if ignored > 0.5:
        log.warning(f"Warning: {ignored:.0%} of the masks' pixels are ignored. {advice}")
    for split, pixels in (("training", train), ("validation", val)):
        if absent := values[pixels[: len(values)] == 0].tolist():
            log.warning(
                f"Warning: no {split} mask has a pixel of the class value(s) {first_few(absent, 10, ', ')}."
            )


def digit_scenes(digits: Images, count: int) -> ArrayPairs:
    """Three digits at random heights in 32x48 pixels. Label 0 is background, and d + 1 the box of digit d."""
    rng = np.random.default_rng(count)
    pixels, labels = np.zeros((count, 32, 48, 3), np.uint8), np.zeros((count, 32, 48), np.uint8)
    for pair, left in np.ndindex(count, 3):
        index, top = rng.integers(len(digits)), rng.integers(17)
        box = pair, slice(top, top + 16), slice(16 * left, 16 * left + 16)
        pixels[box] = np.asarray(digits.image(int(index)).resize((16, 16), Image.Resampling.NEAREST))
        labels[box] = digits.labels[index] + 1
    return ArrayPairs(pixels, labels)

"""Segmentation data: images, each with a mask that labels its pixels."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from localformer.config.schema import SegmentationData
from localformer.data.datasets import existing_root, read_digits
from localformer.data.folders import TRAIN_NAMES, VAL_NAMES, find_split
from localformer.data.masks import Labelling, pair_with_masks
from localformer.data.image_files import images_at, read_image
from localformer.errors import UserError
from localformer.runs.provenance import cores

LAYOUT = "The layout is ROOT/images/training/a.jpg with ROOT/annotations/training/a.png, and the same for validation."


@dataclass(frozen=True)
class FilePairs:
    paths: np.ndarray  # bytes [N, 2]: of each image and its mask
    labelling: Labelling

    @classmethod
    def of(cls, images: Sequence[Path], image_root: Path, masks: Path, labelling: Labelling) -> "FilePairs":
        pairs = zip(images, pair_with_masks(images, image_root, masks), strict=True)
        return cls(np.array([list(map(os.fsencode, pair)) for pair in pairs]), labelling)

    def __len__(self) -> int:
        return len(self.paths)

    def pair(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """uint8 [H, W, 3] and [H, W]."""
        image, mask = (Path(os.fsdecode(path)) for path in self.paths[index])
        pixels, labels = np.array(read_image(image)), self.labelling.read(mask)
        if (size := pixels.shape[:2]) != labels.shape:
            raise UserError(
                f"{mask} is {labels.shape[1]}x{labels.shape[0]}, but {image} is {size[1]}x{size[0]}. "
                "Resize the mask to its image, by nearest neighbour."
            )
        return pixels, labels


@dataclass(frozen=True)
class ArrayPairs:
    pixels: np.ndarray  # uint8 [N, H, W, 3]
    labels: np.ndarray  # uint8 [N, H, W]

    def __len__(self) -> int:
        return len(self.labels)

    def pair(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.pixels[index].copy(), self.labels[index].copy()


Pairs = FilePairs | ArrayPairs


@dataclass(frozen=True)
class PairSplits:
    train: Pairs
    val: Pairs
    classes: int
    digest: str

    def summary(self) -> dict[str, Any]:
        return {
            "train": len(self.train),
            "val": len(self.val),
            "classes": self.classes,
            "digest": self.digest,
        }


def open_pairs(config: SegmentationData) -> PairSplits:
    assert config.num_classes is not None
    if config.name == "digit_scenes":
        digits = read_digits()
        splits: list[Pairs] = [digit_scenes(digits.train, 512), digit_scenes(digits.val, 33)]
    else:
        hint = LAYOUT
        if config.name == "ade20k":
            hint = (
                "To prepare ADE20K, download ADEChallengeData2016.zip from sceneparsing.csail.mit.edu, then run:\n"
                f"  python scripts/prepare_ade20k.py ADEChallengeData2016.zip {shlex.quote(str(config.root))}"
            )
        root = existing_root(config.name, config.root, hint, "model=localformer_nano dataset=digit_scenes")
        labelling = Labelling(config.num_classes, config.ignore_index, config.reduce_zero_label)
        splits = [_read_split(root, names, labelling, hint) for names in (TRAIN_NAMES, VAL_NAMES)]
    return PairSplits(splits[0], splits[1], config.num_classes, check_pairs(*splits))


def _read_split(root: Path, names: Sequence[str], labelling: Labelling, hint: str) -> FilePairs:
    folders = []
    for kinds in (("images",), ("annotations", "masks")):
        parent = find_split(root, kinds)
        if parent is None or (folder := find_split(parent, names)) is None:
            split = "training" if names == TRAIN_NAMES else "validation"
            raise UserError(f"{root} has no folder {kinds[0]}/{split}. {hint}")
        folders.append(folder)
    return FilePairs.of(images_at(folders[0]), folders[0], folders[1], labelling)


def check_pairs(*sets: Pairs) -> str:
    """Read every image and mask now, not hours into a run. Returns a digest of the labels."""

    def inspect(pairs: Pairs, index: int) -> bytes | UserError:
        try:
            return hashlib.sha256(pairs.pair(index)[1].tobytes()).digest()
        except UserError as error:
            return error

    with ThreadPoolExecutor(cores()) as pool:
        found = [
            each for pairs in sets for each in pool.map(inspect, [pairs] * len(pairs), range(len(pairs)))
        ]
    if faults := [str(each) for each in found if isinstance(each, UserError)]:
        raise UserError(
            "\n".join(faults[:5]) + f"\n... and {len(faults) - 5:,} more files." * (len(faults) > 5)
        )
    return hashlib.sha256(b"".join(each for each in found if isinstance(each, bytes))).hexdigest()[:16]


def digit_scenes(digits: Any, count: int) -> ArrayPairs:
    """Three digits at random heights in 32x48 pixels. Label 0 is the ground, and d + 1 the box of a d."""
    rng = np.random.default_rng(count)
    pixels, labels = np.zeros((count, 32, 48, 3), np.uint8), np.zeros((count, 32, 48), np.uint8)
    for pair, left in np.ndindex(count, 3):
        index, top = rng.integers(len(digits)), rng.integers(17)
        box = pair, slice(top, top + 16), slice(16 * left, 16 * left + 16)
        pixels[box] = digits.image(index).resize((16, 16), Image.Resampling.NEAREST)
        labels[box] = digits.labels[index] + 1
    return ArrayPairs(pixels, labels)

"""The labelled images on which features and classifiers are scored."""

import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor

from localformer.data.folders import imagenet_wnids
from localformer.data.images import images_at
from localformer.errors import require

# Building, land, road, plants, water.
AERIAL_COLOURS = ("#3C1098", "#8429F6", "#6EC1E4", "#FEDD3A", "#E2A929")


class Dataset(NamedTuple):
    name: str
    halves: tuple[list[Path], list[Path]]  # a probe that is fitted to one is scored on the other
    labels: Callable[[Path], np.ndarray]  # of an image: [H, W], with `classes` or more for "unlabelled"
    classes: int
    scales: tuple[float, ...]


def camvid(folder: Path, count: int) -> Dataset:
    first, second = (_sample(folder.glob(f"images/{split}/*"), count) for split in ("training", "validation"))
    require(
        first and second,
        f"{folder} needs images/training and images/validation, as docs/segmentation.md shows.",
    )

    def labels(path: Path) -> np.ndarray:
        return np.array(_mask(path, folder / "annotations" / path.parent.name))

    return Dataset("camvid", (first, second), labels, 11, (0.7, 1, 1.5, 2))


def aerial(folder: Path, count: int) -> Dataset:
    paths = _sample(folder.glob("*/images/*.jpg"), 2 * count)
    require(len(paths) > 1, f"{folder} needs folders such as `Tile 1`, each with images/ and masks/.")

    def labels(path: Path) -> np.ndarray:
        pixels = np.array(_mask(path, path.parents[1] / "masks").convert("RGB"))
        matches = [(pixels == ImageColor.getrgb(colour)).all(2) for colour in AERIAL_COLOURS]
        return np.select(matches, range(len(matches)), len(matches))

    return Dataset("aerial", (paths[::2], paths[1::2]), labels, len(AERIAL_COLOURS), (0.35, 0.5, 0.7, 1))


def imagenet(folder: Path, count: int) -> dict[Path, int]:
    """The drawn images, each with the label of the folder that it lies in."""
    labels = {wnid: label for label, wnid in enumerate(imagenet_wnids())}
    paths = _sample((path for path in images_at(folder) if path.parent.name in labels), count)
    require(bool(paths), f"{folder} has no images in folders named as ImageNet's classes, such as n01440764.")
    return {path: labels[path.parent.name] for path in paths}


def _sample(paths: Iterable[Path], count: int) -> list[Path]:
    """A fixed draw. A larger count extends a smaller one, so its measurements are kept."""
    shuffled = sorted(paths)
    random.Random(0).shuffle(shuffled)
    return shuffled[:count]


def _mask(image: Path, folder: Path) -> Image.Image:
    require((file := folder / f"{image.stem}.png").is_file(), f"{image} has no mask at {file}.")
    with Image.open(file) as mask:
        return mask.copy()

"""Labelled images, held as pixels or as file names.

Both kinds keep everything in arrays. Forked loader workers would slowly copy a Python list, because reading
an item writes to its reference count.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from localformer.data.image_files import read_image


@dataclass(frozen=True)
class ArrayImages:
    pixels: np.ndarray  # uint8 [N, H, W, 3]
    labels: np.ndarray  # int64 [N]

    def __len__(self) -> int:
        return len(self.labels)

    def image(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])


@dataclass(frozen=True)
class FileImages:
    folder: Path
    names: np.ndarray  # bytes [N]: paths below `folder`
    labels: np.ndarray  # int64 [N]

    @classmethod
    def unlabelled(cls, paths: Sequence[Path]) -> "FileImages":
        return cls(Path(), np.array([os.fsencode(path) for path in paths]), np.zeros(len(paths), np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        return self.folder / os.fsdecode(self.names[index])

    def image(self, index: int) -> Image.Image:
        return read_image(self.path(index))

    def select(self, chosen: np.ndarray | slice) -> "FileImages":
        return FileImages(self.folder, self.names[chosen], self.labels[chosen])


Images = ArrayImages | FileImages


def digest(*sets: Images) -> str:
    """Changes when images are added, removed, renamed or relabelled, but not when their folder moves."""
    total = hashlib.sha256()
    for images in sets:
        total.update(images.labels.tobytes())
        total.update((images.names if isinstance(images, FileImages) else images.pixels).tobytes())
    return total.hexdigest()[:16]


@dataclass(frozen=True)
class Splits:
    train: Images
    val: Images
    classes: list[str]

    def summary(self) -> dict[str, Any]:
        """What a run records of its data, to notice later that it is given other data."""
        sizes = {"train": len(self.train), "val": len(self.val), "classes": len(self.classes)}
        return {**sizes, "digest": digest(self.train, self.val)}

"""Labelled images, held as pixels or as file names.

Both kinds keep everything in arrays. Forked loader workers would slowly copy a Python list, because reading
an item writes to its reference count.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from localformer.data.decoding import ImageReader, UnreadableImage

DEFAULT_READER = ImageReader()


@dataclass(frozen=True)
class ArrayImages:
    pixels: np.ndarray  # uint8 [N, H, W, 3]
    labels: np.ndarray  # int64 [N]

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        return str(index)

    def image(self, index: int, reader: ImageReader = DEFAULT_READER) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    def select(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, pixels=self.pixels[chosen], labels=self.labels[chosen])


@dataclass(frozen=True)
class FileImages:
    """`names` are CLASS/FILE in every layout, so that the same images have one digest however they lie."""

    folder: Path
    names: np.ndarray  # bytes [N]
    labels: np.ndarray  # int64 [N]
    flat: bool = False  # the files lie in `folder` itself, and not in a folder for each class
    digests: np.ndarray | None = field(default=None, kw_only=True)  # int64 [N], of a user's own images

    @classmethod
    def unlabelled(cls, paths: Sequence[Path]) -> "FileImages":
        return cls(Path(), np.array([os.fsencode(path) for path in paths]), np.zeros(len(paths), np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def path(self, index: int) -> Path:
        return self.folder / (self.name(index).rpartition("/")[2] if self.flat else self.name(index))

    def content(self, index: int) -> bytes:
        try:
            return self._read_bytes(index)
        except OSError as error:
            raise UnreadableImage(f"Cannot read {self.path(index)}: {error.strerror}.") from error

    def _read_bytes(self, index: int) -> bytes:
        return self.path(index).read_bytes()

    def file_size(self, index: int) -> int:
        return self.path(index).stat().st_size

    def image(self, index: int, reader: ImageReader = DEFAULT_READER) -> Image.Image:
        return reader.read(self.path(index))

    def select(self, chosen: np.ndarray | slice) -> Self:
        digests = None if self.digests is None else self.digests[chosen]
        return replace(self, names=self.names[chosen], labels=self.labels[chosen], digests=digests)


Images = ArrayImages | FileImages
Labelled = tuple[FileImages, list[str]]  # images, and the classes that their labels index

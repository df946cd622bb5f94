"""Labelled images: finding their files, holding them, and the digests by which a run recognises them.

Pixels and file names are kept in arrays. Forked loader workers would slowly copy a Python list, because reading
an item writes to its reference count.
"""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from PIL import Image

from localformer.data.decoding import ImageReader, UnreadableImage
from localformer.errors import UserError, first_few
from localformer.files import Json
from localformer.machine import cores

log = logging.getLogger(__name__)
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".avif", ".tif", ".tiff", ".ppm", ".pgm", ".heic", ".heif"),
)
_DEBRIS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
RUN_FILES = {"config.yaml", "train.log"}  # a folder with both is a run's folder, and its plots are not data


def is_stray(name: str) -> bool:
    """Whether a name is hidden, or is clutter such as __MACOSX."""
    return name.startswith(".") or name.lower() in _DEBRIS


def is_image_name(name: str) -> bool:
    return name.rstrip().lower().endswith(SUFFIXES)


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """List `folder` without stray files. A broken link is an error, since it may have been a class."""
    try:
        found = [entry for entry in os.scandir(folder) if not is_stray(entry.name)]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    for entry in found:
        if not is_image_name(entry.name) and entry.is_symlink() and not Path(entry.path).exists():
            raise UserError(
                f"{entry.path} is a link to {Path(entry.path).readlink()}, which is missing or is a loop of "
                "links. Repair the link, or remove it."
            )
    return found


def image_names(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if is_image_name(entry.name)]


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links that is named like an image, and is reported as unreadable
        return False


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in entries(folder) if is_folder(entry))


def repeats_images(link: Path, root: Path) -> bool:
    """Whether `link` leads up to a folder above it, or to a folder in `root` that is listed in its own place."""
    if not link.is_symlink():
        return False
    target, root = link.resolve(), root.resolve()
    if root.is_relative_to(target) or link.parent.resolve().is_relative_to(target):
        return True
    return target.is_relative_to(root) and not any(map(is_stray, target.relative_to(root).parts))


def find_images(folder: Path, root: Path | None = None) -> list[str]:
    """The images at any depth below `folder`, as sorted paths relative to it. Links are followed.

    `root` is the folder of all classes, if `folder` is one of them.
    """
    return sorted(_walk(folder, "", root or folder, {folder.resolve()}))


def holds_images(folder: Path, root: Path) -> bool:
    """Stops at the first image, so it is quick on a large folder."""
    return any(_walk(folder, "", root, {folder.resolve()}))


def _walk(folder: Path, prefix: str, root: Path, above: set[Path]) -> Iterator[str]:
    found = entries(folder)
    if RUN_FILES.issubset(entry.name for entry in found):
        return
    for entry in found:
        if not is_folder(entry):
            if is_image_name(entry.name):
                yield prefix + entry.name
        elif repeats_images(path := Path(entry.path), root) or path.resolve() in above:
            log.warning(f"The link {path} leads back into the same images, so it is not followed.")
        else:
            yield from _walk(path, f"{prefix}{entry.name}/", root, above | {path.resolve()})


def images_at(path: Path) -> list[Path]:
    """The file `path`, or the images in the folder `path`."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    found = [path / name for name in find_images(path)] if path.is_dir() else [path]
    if not found:
        raise UserError(f"{path} holds no images ({' '.join(SUFFIXES)}).")
    return found


Item = TypeVar("Item")


def in_threads(work: Callable[[int], Item], count: int, chunk: int = 1) -> Iterator[Item]:
    """`work` of every index below `count`, in order. A thread takes `chunk` indices at a time."""
    parts = [range(count)[start : start + chunk] for start in range(0, count, chunk)]
    with ThreadPoolExecutor(cores()) as pool:
        yield from chain.from_iterable(pool.map(lambda part: list(map(work, part)), parts))


def unreadable(read: Callable[[int], object], count: int) -> Iterator[tuple[int, UserError]]:
    """Call `read` on every index below `count`, and yield those that fail, each with its error."""

    def fault(index: int) -> UserError | None:
        try:
            read(index)
        except UserError as error:
            return error
        return None

    return ((index, error) for index, error in enumerate(in_threads(fault, count, 64)) if error)


def refuse_unreadable(read: Callable[[int], object], count: int) -> None:
    if faults := [error for _, error in unreadable(read, count)]:
        raise UserError(f"{len(faults):,} image(s) cannot be used:\n  " + first_few(faults, 10, "\n  "))


def report_left_out(faults: Sequence[object], total: int) -> None:
    """Raise an error that lists the images left out, if any. Call it after writing all the other predictions."""
    if faults:
        raise UserError(
            f"{len(faults):,} of {total:,} images were left out:\n  " + first_few(faults, 1000, "\n  ")
        )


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

    def content(self, index: int) -> bytes:
        return self.pixels[index].tobytes()

    def array(self, index: int, reader: ImageReader = DEFAULT_READER) -> np.ndarray:
        return self.pixels[index].copy()

    def select(self, chosen: np.ndarray | slice) -> Self:
        return replace(self, pixels=self.pixels[chosen], labels=self.labels[chosen])


@dataclass(frozen=True)
class FileImages:
    """`names` are CLASS/FILE in every layout, so that the same images have one digest in any layout."""

    folder: Path
    names: np.ndarray  # bytes [N]
    labels: np.ndarray  # int64 [N]
    flat: bool = False  # the files lie in `folder` itself, and not in a folder for each class
    digests: np.ndarray | None = field(default=None, kw_only=True)  # int64 [N], of a user's own images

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

    def array(self, index: int, reader: ImageReader = DEFAULT_READER) -> np.ndarray:
        """uint8 [H, W, 3]."""
        return reader.read_pixels(self.path(index))

    def select(self, chosen: np.ndarray | slice) -> Self:
        digests = None if self.digests is None else self.digests[chosen]
        return replace(self, names=self.names[chosen], labels=self.labels[chosen], digests=digests)


Images = ArrayImages | FileImages
Labelled = tuple[FileImages, list[str]]  # images, and the classes that their labels index


# The content digest is computed at every start of a run, so a larger split is only sampled. A user's
# own images are also hashed whole.
READ_IN_FULL = 20_000
SIZED_IN_FULL = 200_000
SAMPLE = 2_000


@dataclass(frozen=True)
class Splits:
    train: Images
    val: Images
    classes: list[str]
    skipped: tuple[str, ...] = ()  # the paths below the root that `dataset.skip` took out
    unskipped: "Splits | None" = None  # the same splits with those images
    digests_by_name: dict[str, int] = field(default_factory=dict)  # of a user's images that may be held out

    def summary(self) -> Json:
        return dict(self._summary)

    @cached_property
    def _summary(self) -> Json:
        """What a run records of its data, to notice later that it is given other data.

        The counts and `digest` include the skipped images, so that a run can resume without them. `scored`
        stands for the validation images alone.
        """
        listed, contents = self.unskipped or self, [_contents(self.train), _contents(self.val)]
        return {
            "train": len(listed.train),
            "val": len(listed.val),
            "classes": len(self.classes),
            "digest": _listing_digest(listed.train, listed.val),
            "content": short_digest(*contents),
            "scored": short_digest(_listing_digest(self.val).encode(), contents[1]),
            **_whole_digest(self.train, self.val),
            **({"skipped": list(self.skipped)} if self.skipped else {}),
        }


def digests(images: Images) -> dict[str, str]:
    content = short_digest(_contents(images))
    return {"digest": _listing_digest(images), "content": content, **_whole_digest(images)}


def _whole_digest(*sets: Images) -> dict[str, str]:
    """A digest of every byte of a user's own images. The `content` digest only samples a large set."""
    digests = [
        each.digests.tobytes() for each in sets if isinstance(each, FileImages) and each.digests is not None
    ]
    return {"files": short_digest(*digests)} if digests else {}


def _listing_digest(*sets: Images) -> str:
    """Changes when images are added, removed, renamed or relabelled, but not when their folder moves."""
    total = hashlib.sha256()
    for images in sets:
        total.update(images.labels.tobytes())
        total.update((images.names if isinstance(images, FileImages) else images.pixels).tobytes())
    return total.hexdigest()[:16]


def short_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _contents(images: Images) -> bytes:
    """A digest that changes when a file is edited. Empty for arrays, whose pixels `_listing_digest` covers."""
    if not isinstance(images, FileImages):
        return b""
    count = len(images)
    step = 1 if count <= READ_IN_FULL else math.ceil(count / SAMPLE)
    indices = range(0, count, 1 if count <= SIZED_IN_FULL else step)
    chunks = [indices[start : start + 256] for start in range(0, len(indices), 256)]
    return b"".join(in_threads(lambda number: _hash_files(images, step, chunks[number]), len(chunks)))


def _hash_files(images: FileImages, step: int, indices: range) -> bytes:
    """A digest of the content of every `step`-th file, and of the sizes of the others."""
    total = hashlib.sha256()
    for index in indices:
        try:
            total.update(b"%d," % images.file_size(index) if index % step else images.content(index))
        except (OSError, UserError):  # the file is reported, with the fix, when it is decoded
            total.update(b"unreadable")
    return total.digest()

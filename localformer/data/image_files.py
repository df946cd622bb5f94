"""Finding the image files in a folder, and those among them that cannot be read."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from localformer.errors import UserError, first_few
from localformer.runs.provenance import cores

log = logging.getLogger(__name__)
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".avif", ".tif", ".tiff", ".ppm", ".pgm", ".heic", ".heif"),
)
_DEBRIS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
RUN_FILES = {"config.yaml", "train.log"}  # a folder with both is a run's, and its plots are no data


def is_stray(name: str) -> bool:
    """Whether a file or folder is one that people's tools leave behind."""
    return name.startswith(".") or name.lower() in _DEBRIS


def is_image_name(name: str) -> bool:
    return name.rstrip().lower().endswith(SUFFIXES)


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """Without stray files. A link that leads nowhere may have been a class, so it is refused."""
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
    """Stops at the first, so it is quick on a large folder."""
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


def unreadable(read: Callable[[int], object], count: int) -> Iterator[tuple[int, UserError]]:
    """Call `read` on every index below `count`, and yield those that fail, each with its error."""

    def faults(start: int) -> list[tuple[int, UserError]]:
        found = []
        for index in range(start, min(start + 64, count)):
            try:
                read(index)
            except UserError as error:
                found.append((index, error))
        return found

    with ThreadPoolExecutor(cores()) as pool:
        yield from chain.from_iterable(pool.map(faults, range(0, count, 64)))


def refuse_unreadable(read: Callable[[int], object], count: int) -> None:
    if faults := [error for _, error in unreadable(read, count)]:
        raise UserError(f"{len(faults):,} image(s) cannot be used:\n  " + first_few(faults, 10, "\n  "))


def report_left_out(faults: Sequence[object], total: int) -> None:
    """End a prediction that has written what it could, if some images were left out."""
    if faults:
        raise UserError(
            f"{len(faults):,} of {total:,} images were left out:\n  " + first_few(faults, 1000, "\n  ")
        )

"""Finding picture files, and reading one as a viewer shows it."""

import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from localformer.errors import UserError
from localformer.runs.provenance import cores

# Pillow cannot read HEIC. It is listed so that such photos are refused by name, not left out in silence.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".avif", ".tif", ".tiff", ".ppm", ".pgm", ".heic", ".heif"),
)
_DEBRIS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def is_stray(name: str) -> bool:
    """Whether a file or folder is one that people's tools leave behind."""
    return name.startswith(".") or name.lower() in _DEBRIS


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(e.path) for e in os.scandir(folder) if e.is_dir() and not is_stray(e.name))


def find_pictures(folder: Path) -> list[str]:
    """The pictures at any depth below `folder`, as sorted paths relative to it. Links are followed."""
    return sorted(_walk(os.fspath(folder), "", {folder.resolve()}))


def _walk(folder: str, prefix: str, above: set[Path]) -> Iterator[str]:
    try:
        entries = [entry for entry in os.scandir(folder) if not is_stray(entry.name)]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    for entry in entries:
        if entry.is_dir():
            if (real := Path(entry.path).resolve()) not in above:  # a link back up would never end
                yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.name.rstrip().lower().endswith(SUFFIXES):
            yield prefix + entry.name


def pictures_at(path: Path) -> list[Path]:
    """The file `path`, or the pictures in the folder `path`."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    found = [path / name for name in find_pictures(path)] if path.is_dir() else [path]
    if not found:
        raise UserError(f"{path} holds no pictures ({' '.join(SUFFIXES)}).")
    return found


def read_picture(path: Path) -> Image.Image:
    """The upright 8-bit RGB picture, with transparency over white. The content decides the format."""
    try:
        with Image.open(path) as picture:
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            return _to_rgb(picture)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Replace it with a whole JPEG or PNG, or remove it. "
            "`python scripts/check_folder.py FOLDER` lists every such file."
        ) from error


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        try:
            screen = ImageCms.createProfile("sRGB")
            return (
                ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB") or picture
            )
        except ImageCms.PyCMSError:  # viewers, too, ignore a profile that does not fit
            pass
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def unreadable(paths: Sequence[Path]) -> Iterator[str]:
    """Decode every file in full, and yield 'PATH: reason' for each one that fails."""

    def faults(start: int) -> list[str]:
        found = []
        for path in paths[start : start + 64]:
            try:
                read_picture(path)
            except UserError as error:
                found.append(f"{path}: {error.__cause__}")
        return found

    with ThreadPoolExecutor(cores()) as pool:
        yield from chain.from_iterable(pool.map(faults, range(0, len(paths), 64)))


def refuse_unreadable(paths: Sequence[Path]) -> None:
    if faults := list(unreadable(paths)):
        more = f"\n`python scripts/check_folder.py FOLDER` lists all {len(faults)}." * (len(faults) > 20)
        raise UserError(
            "Cannot read these pictures. Replace or remove them:\n  " + "\n  ".join(faults[:20]) + more
        )

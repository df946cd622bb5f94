"""Finding image files, and reading one as a viewer shows it."""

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


def find_images(folder: Path) -> list[str]:
    """The images at any depth below `folder`, as sorted paths relative to it. Links are followed."""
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


def images_at(path: Path) -> list[Path]:
    """The file `path`, or the images in the folder `path`."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    found = [path / name for name in find_images(path)] if path.is_dir() else [path]
    if not found:
        raise UserError(f"{path} holds no images ({' '.join(SUFFIXES)}).")
    return found


def read_image(path: Path) -> Image.Image:
    """The upright 8-bit RGB image, with transparency over white. The content decides the format."""
    try:
        with Image.open(path) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Replace it with a whole JPEG or PNG, or remove it. "
            "`python scripts/check_folder.py FOLDER` lists every such file."
        ) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            screen = ImageCms.createProfile("sRGB")
            return (
                ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
            )
        except ImageCms.PyCMSError:  # viewers, too, ignore a profile that does not fit
            pass
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def unreadable(paths: Sequence[Path]) -> Iterator[str]:
    """Decode every file in full, and yield 'PATH: reason' for each one that fails."""

    def faults(start: int) -> list[str]:
        found = []
        for path in paths[start : start + 64]:
            try:
                read_image(path)
            except UserError as error:
                found.append(f"{path}: {error.__cause__}")
        return found

    with ThreadPoolExecutor(cores()) as pool:
        yield from chain.from_iterable(pool.map(faults, range(0, len(paths), 64)))


def refuse_unreadable(paths: Sequence[Path]) -> None:
    if faults := list(unreadable(paths)):
        more = f"\n`python scripts/check_folder.py FOLDER` lists all {len(faults)}." * (len(faults) > 20)
        raise UserError(
            "Cannot read these images. Replace or remove them:\n  " + "\n  ".join(faults[:20]) + more
        )

"""Decoding images: every image is read upright, as 8-bit RGB, with transparent areas over white."""

import io
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin, TiffImagePlugin
from pillow_heif import register_heif_opener

from localformer.errors import UserError

register_heif_opener()
# Pillow's limit of 1 MiB also covers colour profiles, and a printer's profile is larger.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**25)

TURNS = {  # what makes an image of each EXIF orientation upright
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
JPEG_MARKER, END_OF_JPEG = re.compile(rb"\xff[^\x00\xd0-\xd7]"), b"\xff\xd9"  # restart markers do not count
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError)


class UnreadableImage(UserError):
    """A file that is missing or damaged, so that no setting would make it readable."""


@dataclass(frozen=True)
class ImageReader:
    pixel_range: Sequence[float] | None = None  # black and white, in images of more than 8 bits
    upright: bool = True  # whether the EXIF orientation is applied

    def read(self, path: Path, content: bytes | None = None) -> Image.Image:
        """The format is detected from the bytes, not the name. With `content`, `path` is used only in errors."""
        with _opened(path, content) as image:
            return self.convert(image, str(path))

    def read_pixels(self, path: Path, content: bytes | None = None) -> np.ndarray:
        """`np.array(self.read(path))`, which is uint8 [H, W, 3]. OpenCV gives an ordinary JPEG's array sooner."""
        with _opened(path, content) as image:
            is_ordinary = (image.format, image.mode) == ("JPEG", "RGB") and orientation(image) is None
            if is_ordinary and image.fp and (pixels := _whole_jpeg(image.fp)) is not None:
                return pixels
            return np.array(self.convert(image, str(path)))

    def convert(self, image: Image.Image, name: str = "The image") -> Image.Image:
        """Convert an image from `Image.open` to 8-bit RGB. Converting the result again changes nothing."""
        _check_planar(image, name)
        if (deep := _deep_colour(image)) is not None:
            values, turn = deep
            converted = self._to_8_bits(values, name)
        else:
            load(image)  # before the orientation is read, since Pillow turns a TIFF as it loads it
            turn, converted = orientation(image), image
            if image.mode.startswith(("I", "F")):
                is_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
                converted = self._to_8_bits(np.asarray(image, np.uint16 if is_16_bits else None), name)
            elif image.mode == "RGBA" and image.format == "TIFF":
                # The fourth band is often infrared, even where it is tagged as alpha.
                converted = image.convert("RGB")
        converted = _to_rgb(converted)
        if turn is not None and self.upright:
            converted = converted.transpose(turn)
            converted.info.clear()
        return converted

    def _to_8_bits(self, values: np.ndarray, name: str) -> Image.Image:
        """From [H, W], [H, W, 3], or [H, W, 4] with 16 bits of opacity last."""
        has_alpha = values.ndim == 3 and values.shape[2] == 4
        colours = values[..., :3] if has_alpha else values
        if not np.isfinite(colours).all():
            raise UnreadableImage(f"{name} holds values that are NaN or infinite.")
        if self.pixel_range is not None:
            black, white = self.pixel_range
            scaled = np.rint((colours.astype(np.float64) - black) * (255 / (white - black))).clip(0, 255)
        elif values.dtype == np.uint16 and not 0 < colours.max() < 4096:
            scaled = colours >> 8
        else:
            raise UserError(
                f"{name} holds {values.dtype} values from {colours.min():g} to {colours.max():g}, and does not "
                "say which is white. State the range of all your images, as in dataset.pixel_range=[0,4095], "
                "or pixel_range=[0,4095] when predicting."
            )
        if has_alpha:
            scaled = np.dstack([scaled, values[..., 3] >> 8])
        return Image.fromarray(scaled.astype(np.uint8))


@contextmanager
def _opened(path: Path, content: bytes | None) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path if content is None else io.BytesIO(content)) as image:
            yield image
    except UserError:
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"Cannot read {path}: it is no image of a known format.") from error
    except _DAMAGE as error:
        raise UnreadableImage(f"Cannot read {path}: {str(error).rstrip('.')}.") from error


def _whole_jpeg(file: IO[bytes]) -> np.ndarray | None:
    """The pixels by OpenCV, which has the same decoder as Pillow. None leaves the file, and its error, to Pillow.

    OpenCV passes over some damage that Pillow reports. So it gets a file only if the first marker in the compressed
    pixels is the one that ends the image. `Image.open` has read up to those pixels.
    """
    start = file.tell()
    file.seek(0)
    content = file.read()
    marker = JPEG_MARKER.search(content, start)
    if not (marker and marker[0] == END_OF_JPEG and (cv2 := _opencv())):
        return None
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    return None if pixels is None else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)


@cache
def _opencv() -> ModuleType | None:
    try:
        import cv2
    except ImportError:  # mmseg installs a build that needs libGL, and a classifier must still train
        return None
    # Loader workers are forked, and with threads of their own they would crowd each other out.
    cv2.setNumThreads(0)
    return cv2


def read_image(path: Path) -> Image.Image:
    return ImageReader().read(path)


def load(image: Image.Image) -> None:
    """Decode the pixels.

    Where Pillow knows the name of an uncompressed TIFF, it maps the file into memory. It does so by the upright
    size, which scrambles a turned image.
    """
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        image.load()
        return
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _check_planar(image: Image.Image, name: str) -> None:
    """Refuse the planar TIFFs that would be misread: 16-bit ones by OpenCV, those with an untagged band by Pillow."""
    if _tiff_tag(image, TiffImagePlugin.PLANAR_CONFIGURATION) != 2 or not image.mode.startswith("RGB"):
        return
    is_untagged = image.mode == "RGBA" and not any(_tiff_tag(image, TiffImagePlugin.EXTRASAMPLES)[:1])
    if is_untagged or 16 in _tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE):
        raise UnreadableImage(f"{name} stores its bands one after another. Save it with interleaved pixels.")


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, ())


def stored_size(path: Path) -> tuple[int, int] | None:
    """The size, without decoding. None for an unreadable image, whose error is reported when it is decoded."""
    try:
        with Image.open(path) as image:
            return image.size
    except _DAMAGE:
        return None


def orientation(image: Image.Image) -> Image.Transpose | None:
    """The EXIF orientation. Avoids Pillow's `exif_transpose`, which rewrites all other tags and fails on odd ones."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers, too, ignore broken metadata
        return None


def _deep_colour(image: Image.Image) -> tuple[np.ndarray, Image.Transpose | None] | None:
    """The pixels and orientation of a 16-bit colour image, of which Pillow would keep only the high bytes."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF"):
        return None
    if image.fp is None or not image.mode.startswith("RGB"):
        return None
    if not any(";16" in str(tile.args) for tile in image.tile):
        return None
    import cv2  # slow to import, and few images need it

    image.fp.seek(0)
    content = image.fp.read()
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise OSError("its pixels are damaged")
    with Image.open(io.BytesIO(content)) as copy:  # reading a PNG's metadata would load the original
        turn = orientation(copy) if image.format == "PNG" else None  # OpenCV has turned a TIFF
    values = values[..., [2, 1, 0, 3] if values.shape[2] == 4 and image.format == "PNG" else [2, 1, 0]]
    return values, turn


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
        except ImageCms.PyCMSError:  # viewers, too, ignore a profile that does not fit
            pass
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")

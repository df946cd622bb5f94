"""Mask files: finding each image's, and turning their values or colours into labels and back.

A colour is named `#RRGGBB`, or `transparent`.
"""

import colorsys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from localformer.config.schema import SegmentationData
from localformer.data.decoding import load, orientation
from localformer.data.images import images_at
from localformer.errors import UserError, first_few
from localformer.text import canonical

IGNORED = 255  # the label of a pixel that counts in no loss and no score


@dataclass(frozen=True)
class Labelling:
    """What a mask's values or colours mean. With `reduce_zero_label`, 0 is unlabelled and classes count from 1."""

    num_classes: int
    ignore_index: int
    reduce_zero_label: bool
    mask_values: Sequence[int] = ()  # each class's value, where they do not simply count up
    mask_orientation: str | None = None  # for masks of photos that EXIF turns: upright or stored
    mask_colors: Sequence[str] = ()  # each class's colour. With these, a mask's numbers mean nothing
    ignore_colors: Sequence[str] = ()

    @classmethod
    def of(cls, dataset: SegmentationData) -> "Labelling":
        return cls(**{field.name: getattr(dataset, field.name) for field in fields(cls)})

    @property
    def values(self) -> list[int]:
        first = int(self.reduce_zero_label)
        return list(self.mask_values or range(first, first + self.num_classes))

    @property
    def names(self) -> list[str]:
        """Each class's colour or value in the masks, as text."""
        return list(self.mask_colors or map(str, self.values))

    @property
    def palette(self) -> np.ndarray:
        """uint8 [classes, 4]: the masks' own colours as RGBA, or else the default palette."""
        ours = np.insert(PALETTE[: self.num_classes], 3, 255, axis=1)
        return np.array([rgba(color) for color in self.mask_colors], np.uint8) if self.mask_colors else ours

    def read(self, path: Path) -> tuple[np.ndarray, bool]:
        """uint8 [H, W] of classes from 0 or `IGNORED`, and whether the mask's own EXIF orientation turned it."""
        try:
            with Image.open(path) as opened:
                is_turned = orientation(opened) is not None  # Pillow turns a TIFF as it loads it, and forgets
                load(opened)
                kind, turn = opened.format, orientation(opened)
                mask = opened.copy() if turn is None else opened.transpose(turn)
        except UNREADABLE as error:
            raise UserError(f"Cannot read {path}: {error}. Replace it with a whole PNG.") from error
        if mask.mode == "F" or kind == "JPEG":
            raise UserError(
                f"{path} is a lossy or fractional mask ({kind}, {mask.mode}). Export it again as a PNG, with "
                "one number or one colour for each class."
            )
        if not self.mask_colors:
            return self._labels_by_value(mask, path), is_turned
        label_of = {color: label for label, color in enumerate(self.mask_colors)}
        label_of |= dict.fromkeys(self.ignore_colors, IGNORED)
        return labels_by_color(mask, label_of, path), is_turned

    def _labels_by_value(self, mask: Image.Image, path: Path) -> np.ndarray:
        if (values := np.asarray(mask)).ndim != 2:
            raise UserError(f"{path} is a colour mask. List each class's colour in dataset.mask_colors.")
        if mask.mode == "1" and 255 in self.mask_values:  # a viewer shows its ones as white
            values = values * 255
        labels = self._label_of_value()[values.astype(np.int64).clip(-1, 2**16)]
        if (wrong := labels < 0).any():
            own = self.values
            known = first_few(own, 12, ", ") if self.mask_values else f"{own[0]} to {own[-1]}"
            raise UserError(
                f"{path} has the label {int(values[wrong].max())}, but the classes are {known}, and "
                f"{self.ignore_index} is ignored. Correct the mask, or set dataset.num_classes, "
                "dataset.mask_values, dataset.ignore_index or dataset.reduce_zero_label."
            )
        return labels.astype(np.uint8)

    def _label_of_value(self) -> np.ndarray:
        """A lookup table for the values 0 to 65535, then any larger value, then -1. Unknown values map to -1."""
        table = np.full(2**16 + 2, -1, np.int16)
        table[self.values] = np.arange(self.num_classes)
        if self.ignore_index not in self.mask_values:
            table[self.ignore_index] = IGNORED
        if self.reduce_zero_label:
            table[0] = IGNORED
        return table

    def as_mask(self, labels: np.ndarray) -> Image.Image:
        """A palette image with the dataset's own values or colours, so that it reads as a true mask does."""
        mask, colors = Image.fromarray(np.array(self.values, np.uint8)[labels]), np.zeros((256, 4), np.uint8)
        colors[:, 3], colors[self.values] = 255, self.palette
        mask.putpalette(colors[:, :3].tobytes())
        if not colors[:, 3].all():
            mask.info["transparency"] = colors[:, 3].tobytes()
        return mask


def _palette() -> np.ndarray:
    """uint8 [256, 3]. Hues advance by the golden angle, so classes with near numbers differ most."""
    # Six, since hues come close again after 5, 8, 13 and 21 classes.
    shades = ((0.55, 0.95), (0.9, 0.55), (0.25, 0.95), (0.95, 0.95), (0.5, 0.6), (0.9, 0.35))
    colours = [colorsys.hsv_to_rgb((0.57 + 0.381966 * i) % 1, *shades[i % 6]) for i in range(IGNORED)]
    return np.rint(255 * np.array([*colours, (0, 0, 0)])).astype(np.uint8)


PALETTE = _palette()


def _key(path: Path, root: Path) -> str:
    return canonical(str(path.relative_to(root).with_suffix("")))


def pair_with_masks(images: Sequence[Path], image_root: Path, folder: Path) -> list[Path]:
    """Each image's mask: the file in `folder` with its name, whatever the ending or the letter case."""
    masks: dict[str, list[Path]] = defaultdict(list)
    for path in images_at(folder):
        masks[_key(path, folder.parent if folder.is_file() else folder)].append(path)
    refuse_twins(images, image_root)
    if lonely := [image for image in images if _key(image, image_root) not in masks]:
        raise UserError(
            f"There is no mask of the same name in {folder} for {first_few(lonely, 1, ' ')}. "
            f"Add {lonely[0].stem}.png there, or remove the image."
        )
    found = [masks[_key(image, image_root)] for image in images]
    if doubled := next((paths for paths in found if len(paths) > 1), None):
        raise UserError(f"Both {doubled[0]} and {doubled[1]} could be the mask. Remove one.")
    return [paths[0] for paths in found]


def refuse_twins(images: Sequence[Path], root: Path) -> None:
    seen: dict[str, Path] = {}
    for image in images:
        if (twin := seen.setdefault(_key(image, root), image)) != image:
            raise UserError(f"{twin} and {image} would share one mask. Rename or remove one.")


TRANSPARENT = "transparent"
MAX_CLASSES = 254
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def rgba(color: str) -> tuple[int, ...]:
    return (0, 0, 0, 0) if color == TRANSPARENT else (*ImageColor.getrgb(color), 255)


def _name(pixel: Sequence[int]) -> str:
    """Tools write masks half transparent, to lay them over the image. Only full transparency hides a colour."""
    return f"#{bytes(pixel[:3]).hex().upper()}" if pixel[3] else TRANSPARENT


def _pixel_counts(mask: Image.Image) -> dict[tuple[int, ...], int]:
    mask = mask.convert("RGBA")
    # Pillow's table has the size of the limit, so the small one is tried first.
    found: Any = mask.getcolors() or mask.getcolors(mask.width * mask.height)
    return {pixel: count for count, pixel in found}


def labels_by_color(mask: Image.Image, label_of: dict[str, int], path: Path) -> np.ndarray:
    """uint8 [H, W], whether the file holds its colours as RGB, as grey or in a palette."""
    if mask.mode.startswith("I"):
        raise UserError(f"{path} holds numbers of more than 8 bits, not colours. Drop dataset.mask_colors.")
    mask = mask.convert("RGBA")
    counts = _pixel_counts(mask)
    if unlisted := [f"{_name(p)} in {n:,} pixels" for p, n in counts.items() if _name(p) not in label_of]:
        raise UserError(
            f"{path} has the unlisted colour(s) {first_few(unlisted, 5, ', ')}. Add each to dataset.mask_colors "
            "or dataset.ignore_colors, or correct the mask."
        )
    codes = np.array(list(counts), np.uint8).view(np.uint32)[:, 0]  # a pixel's four bytes as one number
    labels, order = np.array([label_of[_name(pixel)] for pixel in counts], np.uint8), codes.argsort()
    return labels[order][np.searchsorted(codes[order], np.asarray(mask).view(np.uint32)[..., 0])]


def check_numbered(masks: Sequence[Path]) -> None:
    """Refuse masks that would be read as class numbers although their colours identify the classes."""
    if (cause := _why_not_numbered(masks)) is None:
        return
    pixels: Counter[str] = Counter()
    for path, mask in _opened(masks):
        for pixel, count in _pixel_counts(mask).items():
            pixels[_name(pixel)] += count
        if len(pixels) > MAX_CLASSES:
            raise UserError(
                f"{cause} With {path}, the masks hold more than {MAX_CLASSES} colours. Save them with one "
                "colour for each class, and without smoothed edges."
            )
    shares = ", ".join(f"{color} {count / pixels.total():.2%}" for color, count in pixels.most_common())
    raise UserError(
        f"{cause} The masks' pixels are {shares}. If each colour is a class, replace dataset.num_classes by\n"
        f"  'dataset.mask_colors=[{','.join(sorted(pixels))}]'\n"
        "and move those that are not scored to dataset.ignore_colors. Masks of class numbers are read from "
        "greyscale PNGs."
    )


def _why_not_numbered(masks: Sequence[Path]) -> str | None:
    """Why the masks are not class numbers, or None. Editors and PNG optimisers renumber each file's palette."""
    seen: dict[int, tuple[str, Path]] = {}
    for path, mask in _opened(masks, skipped_modes=("1", "L", "I", "I;16", "F")):
        if mask.mode != "P":
            return f"{path} is a colour mask."
        palette = bytes(mask.getpalette() or ())
        for number in np.flatnonzero(mask.histogram()).tolist():
            color = f"#{palette[3 * number : 3 * number + 3].hex().upper()}"
            if (first := seen.setdefault(number, (color, path)))[0] != color:
                return f"The palette's number {number} is {first[0]} in {first[1]}, but {color} in {path}."
    return None


def _opened(masks: Sequence[Path], skipped_modes: Sequence[str] = ()) -> Iterable[tuple[Path, Image.Image]]:
    """Open each mask. Damaged and lossy masks are skipped here, and refused when they are read."""
    for path in masks:
        with suppress(*UNREADABLE), Image.open(path) as mask:
            if mask.format != "JPEG" and mask.mode not in skipped_modes:
                mask.load()
                yield path, mask

"""Mask files: finding each image's, and turning their values into labels and back."""

import colorsys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from localformer.data.folders import canonical
from localformer.data.image_files import images_at
from localformer.errors import UserError

IGNORED = 255  # the label of a pixel that counts in no loss and no score


@dataclass(frozen=True)
class Labelling:
    """What a mask's values mean. With `reduce_zero_label`, 0 is unlabelled and the classes count from 1."""

    num_classes: int
    ignore_index: int
    reduce_zero_label: bool

    def read(self, path: Path) -> np.ndarray:
        """uint8 [H, W]: classes from 0, or `IGNORED`."""
        try:
            with Image.open(path) as mask:
                kind, mode, values = mask.format, mask.mode, np.asarray(ImageOps.exif_transpose(mask))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UserError(f"Cannot read {path}: {error}. Replace it with a whole PNG.") from error
        if values.ndim != 2 or mode == "F" or kind == "JPEG":
            raise UserError(
                f"{path} is a {'colour mask' if values.ndim != 2 else 'lossy or fractional mask'} ({kind}, {mode}). "
                "Save it as a greyscale or palette PNG whose values are the class numbers."
            )
        first = int(self.reduce_zero_label)
        labels = values.astype(np.int32) - first
        ignored = (labels + first == self.ignore_index) | (values < first)
        if (wrong := ~ignored & ((labels < 0) | (labels >= self.num_classes))).any():
            raise UserError(
                f"{path} has the label {int(values[wrong].max())}, but the classes are {first} to "
                f"{self.num_classes - 1 + first}, and {self.ignore_index} is ignored. Correct the mask, or set "
                "dataset.num_classes, dataset.ignore_index or dataset.reduce_zero_label."
            )
        return np.where(ignored, IGNORED, labels).astype(np.uint8)

    def as_mask(self, labels: np.ndarray) -> Image.Image:
        """A palette image that holds the dataset's own values, and that a viewer shows in colour."""
        mask = Image.fromarray(labels + np.uint8(self.reduce_zero_label))
        mask.putpalette(np.roll(PALETTE, int(self.reduce_zero_label), axis=0).tobytes())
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
            f"{lonely[0]} has no mask of its name in {folder}. Add {lonely[0].stem}.png there, or remove the image."
            + f" {len(lonely) - 1:,} more images lack theirs." * (len(lonely) > 1)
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

"""Datasets laid out as one folder for each class."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from localformer.config.lists import canonical
from localformer.data.formats.label_tables import read_tiny_imagenet_val
from localformer.data.formats.split_folders import (
    TRAIN_NAMES,
    VAL_NAMES,
    find_own_splits,
    find_split,
    holds_runs,
    warn_of_unused,
)
from localformer.data.image_files import find_images, image_names, repeats_images, subfolders
from localformer.data.images import FileImages, Labelled
from localformer.data.selection import relabel
from localformer.data.splits import Splits
from localformer.errors import UserError

log = logging.getLogger(__name__)


def read_classes(folder: Path, hint: str = "", skipped: Collection[Path] = ()) -> Labelled:
    """The images in `folder`/CLASS/, and their classes. `skipped` files are listed even if they are gone."""
    if (annotated := read_tiny_imagenet_val(folder, skipped)) is not None:
        return annotated
    found = _class_folders(folder, hint, skipped)
    paths, names = zip(*(found[key] for key in sorted(found)), strict=True)
    classes = [unicodedata.normalize("NFC", path.name).strip() for path in paths]
    labels = np.repeat(np.arange(len(names)), [len(each) for each in names])
    return FileImages(folder, np.concatenate(names), labels), classes


def _class_folders(folder: Path, hint: str, skipped: Collection[Path]) -> dict[str, tuple[Path, np.ndarray]]:
    found: dict[str, tuple[Path, np.ndarray]] = {}
    for path in subfolders(folder):
        if repeats_images(path, folder):
            log.warning(f"The link {path} leads back into the same images, so it is not a class.")
            continue
        names = find_images(path, folder)
        if gone := {str(file.relative_to(path)) for file in skipped if file.is_relative_to(path)}:
            names = sorted({*names, *gone})
        # Runs hold few images, and looking for them would list each of ImageNet's classes again.
        if not names or (len(names) < 20 and holds_runs(path)):
            log.warning(f"{path} holds no images, or holds runs, so it is not a class.")
        elif (key := canonical(path.name)) in found:
            raise UserError(f"{found[key][0]} and {path} seem to be one class. Merge them, or rename one.")
        else:
            found[key] = path, np.array([os.fsencode(f"{path.name}/{name}") for name in names])
    loose = image_names(folder)
    if not found:
        content = f"{len(loose):,} images but no class folders" if loose else "no images"
        raise UserError(f"{folder} holds {content}. Images belong in {folder}/CLASS/. {hint}".strip())
    if loose:
        log.warning(
            f"Left out, since they are in no class folder of {folder}: {len(loose)}, such as {loose[0]}"
        )
    return found


def read_split_folders(root: Path, hint: str, skipped: Collection[Path] = ()) -> Splits:
    """`root`/train/CLASS/ and `root`/val/CLASS/."""
    train, val = find_split(root, TRAIN_NAMES), find_split(root, VAL_NAMES)
    return Splits(*_read_splits(root, train, val, hint, skipped))


def _read_splits(
    root: Path, train: Path | None, val: Path | None, hint: str, skipped: Collection[Path]
) -> tuple[FileImages, FileImages, list[str]]:
    validation = read_classes(val, hint, skipped) if val else None  # first, since train/ takes long to list
    if train is None or validation is None:
        raise UserError(f"{root} has no {'val' if train else 'train'} folder. {hint}")
    images, classes = read_classes(train, hint, skipped)
    return images, relabel(*validation, classes), classes


def read_own_folder(
    root: Path, hint: str, skipped: Collection[Path] = ()
) -> tuple[FileImages, FileImages | None, list[str]]:
    """The images for training, those of the validation folder if there is one, and the classes."""
    train, val = find_own_splits(root)
    if val is not None:
        log.info(f"Training on {train}, and validating on {val}")
        warn_of_unused(root, [each for each in (train, val) if each])
        return _read_splits(root, train, val, hint, skipped)
    images, classes = read_classes(train or root, hint, skipped)
    if train is None:
        _refuse_hidden_splits(images)
    return images, None, classes


def _refuse_hidden_splits(images: FileImages) -> None:
    """Splits under names that we do not know look like classes that hold folders of the same names."""
    inner: dict[str, set[str]] = defaultdict(set)
    for name in map(os.fsdecode, images.names):
        outer, *folders, _ = name.split("/")
        inner[outer].update(map(canonical, folders[:1]))
    holders: dict[str, list[str]] = defaultdict(list)
    for outer, names in inner.items():
        for name in sorted(names):
            holders[name].append(outer)
    for name, outers in holders.items():
        # One folder in each class, as in Tiny ImageNet's CLASS/images/, only wraps the images.
        if len(outers) > 1 and any(len(inner[outer]) > 1 for outer in outers):
            root = images.folder
            raise UserError(
                f"{root / outers[0]} and {root / outers[1]} both hold a folder {name}, so they seem to be splits "
                f"and not classes. If so, name them train and val. If they are classes, move all classes into "
                f"{root}/train/."
            )

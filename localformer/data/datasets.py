"""The classification datasets by name, and what to do when one is missing."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from localformer.data.cifar import LAYOUTS, read_cifar
from localformer.data.folders import (
    TRAIN_NAMES,
    VAL_NAMES,
    canonical,
    find_split,
    read_classes,
    read_own_folder,
    read_split_folders,
)
from localformer.data.images import ArrayImages, FileImages, Images, Splits
from localformer.data.image_files import refuse_unreadable, subfolders
from localformer.errors import UserError

CHECKED_FIRST = 20_000  # a user's folder up to this size is decoded in full before training starts


def _how_to_prepare(name: str, root: Path) -> str:
    place = shlex.quote(str(root))
    if name == "imagenet":
        return (
            "To prepare ImageNet, download the three ILSVRC2012 archives (train, val and devkit_t12) from "
            f"image-net.org into a folder ARCHIVES, then run:\n  python scripts/prepare_imagenet.py ARCHIVES {place}"
        )
    if name in LAYOUTS:
        url = f"https://www.cs.toronto.edu/~kriz/cifar-{name.removeprefix('cifar')}-python.tar.gz"
        return f"To get it, run:\n  mkdir -p {place} && curl -L {url} | tar xz -C {place}"
    return "The layout is ROOT/train/CLASS/image.jpg and ROOT/val/CLASS/image.jpg."


def existing_root(name: str, root: str | None, hint: str, alternative: str) -> Path:
    if root is None:
        raise UserError(f"dataset={name} needs dataset.root=FOLDER. {hint}")
    if not Path(root).is_dir():
        raise UserError(
            f"Looked for dataset={name} in {root}, which is not a folder.\n{hint}\n"
            "If the data is elsewhere, set dataset.root, or set data_dir or LOCALFORMER_DATA for all datasets.\n"
            f"This needs no download: {alternative}"
        )
    return Path(root)


def open_dataset(name: str, root: str | None) -> Splits:
    if name == "digits":
        return read_digits()
    hint = _how_to_prepare(name, Path(root or "ROOT"))
    folder = existing_root(name, root, hint, "model=localformer_nano dataset=digits")
    if name in LAYOUTS:
        return read_cifar(name, folder, hint)
    splits = read_own_folder(folder, hint) if name == "folder" else read_split_folders(folder, hint)
    if len(splits.classes) < 2:
        raise UserError(
            f"{folder} has one class, {splits.classes[0]}. A classifier needs at least two. {hint}"
        )
    if name == "folder" and len(splits.train) + len(splits.val) <= CHECKED_FIRST:
        files = [images for images in (splits.train, splits.val) if isinstance(images, FileImages)]
        refuse_unreadable([images.path(i) for images in files for i in range(len(images))])
    return splits


def open_validation(
    name: str | None, root: str | None, classes: Sequence[str], wnids: Sequence[str]
) -> Images:
    """The validation images alone, labelled by a model's `classes`, or by its `wnids` if the folders are.

    Without a `name`, `root` holds val/CLASS/, or is itself such a folder.
    """
    if name not in ("digits", *LAYOUTS):
        hint = _how_to_prepare(name or "imagenet", Path(root or "ROOT"))
        folder = existing_root(name or "folder", root, hint, "a run on dataset=digits")
        val = find_split(folder, VAL_NAMES)
        if val is None and name != "folder" and find_split(folder, TRAIN_NAMES):
            raise UserError(f"{folder} has no val folder. {hint}")
        if val is not None or name != "folder":
            val = val or folder
            by_wnid = wnids and any(re.fullmatch(r"n\d{8}", canonical(each.name)) for each in subfolders(val))
            return read_classes(val, wnids if by_wnid else classes, hint)[0]
    splits = open_dataset(name or "folder", root)
    label_of = {canonical(each): label for label, each in enumerate(classes)}
    if unknown := [each for each in splits.classes if canonical(each) not in label_of]:
        raise UserError(
            f"dataset={name} has the class {unknown[0]}, which the model lacks. Choose its own data."
        )
    labels = np.array([label_of[canonical(each)] for each in splits.classes])
    return replace(splits.val, labels=labels[splits.val.labels])


def read_digits() -> Splits:
    """scikit-learn's 1,797 digits of 8x8 pixels (Alpaydin and Kaynak). Every fifth is for validation."""
    from sklearn.datasets import load_digits  # slow to import, and only this dataset needs it

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None].repeat(3, axis=-1)
    labels = digits.target.astype(np.int64)
    val = np.arange(len(labels)) % 5 == 0
    train = ArrayImages(pixels[~val], labels[~val])
    return Splits(train, ArrayImages(pixels[val], labels[val]), [str(digit) for digit in range(10)])

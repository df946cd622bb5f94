"""Datasets laid out as one folder for each class."""

import hashlib
import logging
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from localformer.data.images import FileImages, Splits
from localformer.data.image_files import SUFFIXES, find_images, is_stray, subfolders
from localformer.errors import UserError, suggest

log = logging.getLogger(__name__)

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test")  # the first that exists is used
HELD_OUT = 5  # without a validation folder, one image in this many is held out


def canonical(name: str) -> str:
    """One spelling for names that differ only in case, outer spaces, or how accents are encoded."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def find_split(root: Path, names: Sequence[str]) -> Path | None:
    folders = subfolders(root)
    for name in names:
        matches = [folder for folder in folders if canonical(folder.name) == name]
        if len(matches) > 1:
            raise UserError(f"Both {matches[0]} and {matches[1]} could be meant. Rename or merge one.")
        if matches:
            return matches[0]
    return None


def read_classes(
    folder: Path, classes: Sequence[str] | None = None, hint: str = ""
) -> tuple[FileImages, list[str]]:
    """The images in `folder`/CLASS/. Labels index `classes` if given, and never the folder's own listing."""
    found = _class_folders(folder, hint)
    if classes is None:
        classes = [unicodedata.normalize("NFC", found[key][0].name).strip() for key in sorted(found)]
    label_of = {canonical(name): label for label, name in enumerate(classes)}
    for key, (path, _) in found.items():
        if key not in label_of:
            raise UserError(
                f"{path} is a class that the model is not trained on.{suggest(key, label_of)} "
                "Rename or remove that folder."
            )
    keys = sorted(found, key=label_of.__getitem__)
    labels = np.repeat([label_of[key] for key in keys], [len(found[key][1]) for key in keys])
    return FileImages(folder, np.concatenate([found[key][1] for key in keys]), labels), list(classes)


def _class_folders(folder: Path, hint: str) -> dict[str, tuple[Path, np.ndarray]]:
    found: dict[str, tuple[Path, np.ndarray]] = {}
    for path in subfolders(folder):
        if not (names := find_images(path)):
            log.warning(f"{path} holds no images, so it is not a class.")
        elif (key := canonical(path.name)) in found:
            raise UserError(f"{found[key][0]} and {path} seem to be one class. Merge them, or rename one.")
        else:
            found[key] = path, np.array([os.fsencode(f"{path.name}/{name}") for name in names])
    loose = [e.name for e in os.scandir(folder) if e.name.lower().endswith(SUFFIXES) and not is_stray(e.name)]
    if not found:
        content = f"{len(loose):,} images but no class folders" if loose else "no images"
        raise UserError(f"{folder} holds {content}. Images belong in {folder}/CLASS/. {hint}".strip())
    if loose:
        log.warning(
            f"Left out, since they are in no class folder of {folder}: {len(loose)}, such as {loose[0]}"
        )
    return found


def read_split_folders(root: Path, hint: str) -> Splits:
    """`root`/train/CLASS/ and `root`/val/CLASS/."""
    train_folder, val_folder = find_split(root, TRAIN_NAMES), find_split(root, VAL_NAMES)
    if val_folder is not None and not subfolders(val_folder):
        read_classes(val_folder, hint=hint)  # refuses a flat folder before the long listing of train/
    if train_folder is None or val_folder is None:
        raise UserError(f"{root} has no {'val' if train_folder else 'train'} folder. {hint}")
    train, classes = read_classes(train_folder, hint=hint)
    return Splits(train, read_classes(val_folder, classes, hint)[0], classes)


def read_own_folder(root: Path, hint: str) -> Splits:
    """As `read_split_folders`, but images that have not been split get a part held out."""
    if val_folder := find_split(root, VAL_NAMES):
        log.info(f"Validating on {val_folder}")
        return read_split_folders(root, hint)
    images, classes = read_classes(find_split(root, TRAIN_NAMES) or root, hint=hint)
    held_out = np.zeros(len(images), bool)
    for label in range(len(classes)):
        # By a hash of the name: consecutive photos are often alike, and every seed must get the same split.
        members = sorted(
            np.flatnonzero(images.labels == label).tolist(),
            key=lambda i: hashlib.sha256(canonical(images.path(i).stem).encode(errors="replace")).digest(),
        )
        held_out[members[1::HELD_OUT]] = True
    if not held_out.any():
        raise UserError(
            f"{root} has one image a class, so none can be held out. Add more, or a val folder."
        )
    log.info(f"{root} has no val folder, so {held_out.sum()} of its {len(images)} images are held out.")
    return Splits(images.select(~held_out), images.select(held_out), classes)

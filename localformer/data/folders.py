"""Datasets that are folders of images: telling splits from classes, and labels from a table beside them."""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import dropwhile
from pathlib import Path

import numpy as np

from localformer.data.images import (
    RUN_FILES,
    FileImages,
    Labelled,
    Splits,
    entries,
    find_images,
    holds_images,
    image_names,
    repeats_images,
    subfolders,
)
from localformer.data.selection import relabel
from localformer.errors import UserError, first_few
from localformer.text import canonical, read_lines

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
    """Refuse classes that share subfolder names, since they are probably splits under names that we do not know."""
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


TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")  # the first that exists is used
_SPLIT_WORD = re.compile(f"({'|'.join(TRAIN_NAMES + VAL_NAMES)})(?:set|data|dataset|images|imgs)?")
LABEL_FILES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".xml")


def split_words(name: str) -> list[str]:
    """The split words in a name: seg_train and trainset give "train", but restraint gives none."""
    words = re.findall(r"[^\W\d_]+", canonical(name))
    return [found[1] for word in words if (found := _SPLIT_WORD.fullmatch(word))]


def find_split(root: Path, names: Sequence[str]) -> Path | None:
    """The folder in `root` that has the first of `names`."""
    return _first_named(subfolders(root), names, lambda name: [canonical(name)])


def _first_named(
    folders: Sequence[Path], names: Sequence[str], words_of: Callable[[str], list[str]] = split_words
) -> Path | None:
    """The folder with the first of `names` as a word of its name, as in seg_train."""
    for name in names:
        matches = [each for each in folders if name in words_of(each.name)]
        if len(matches) > 1:
            raise UserError(f"Both {matches[0]} and {matches[1]} could be meant. Rename or merge one.")
        if matches:
            return matches[0]
    return None


def find_own_splits(root: Path) -> tuple[Path | None, Path | None]:
    """The training and validation folders of a user's images. Both are None if `root` itself holds the classes.

    A split holds folders of classes. A folder that holds only images is a class, even if it is named train.
    """
    folders = [folder for folder in subfolders(root) if not repeats_images(folder, root)]
    nested = [folder for folder in folders if subfolders(folder)]
    named_train, named_val = find_split(root, TRAIN_NAMES), find_split(root, VAL_NAMES)
    train = named_train if named_train in nested else _first_named(nested, TRAIN_NAMES)
    val = _first_named([folder for folder in nested if folder != train], VAL_NAMES)
    if named_val in nested or (train and val is None):
        val = named_val  # one without classes is refused when it is read
    if train and val:
        return _unwrapped(train), _unwrapped(val)

    split = train or val
    if split is None:
        _refuse_flat_splits(root, folders)
        return None, None
    others = [each for each in folders if each != split and _is_data(each, root)]
    if not others:
        return train and _unwrapped(train), val and _unwrapped(val)
    if split in (named_train, named_val):
        raise UserError(
            f"{split} could be a split, or a class like {others[0]}. If it is a split, give it as dataset.root, "
            "or name the other split train or val. If it is a class, rename it."
        )
    return None, None


def _refuse_flat_splits(root: Path, folders: Sequence[Path]) -> None:
    """Folders such as train and test count as classes only if another class, and no label file, is beside them."""
    named = [each for each in folders if split_words(each.name) and _is_data(each, root)]
    if len({split_words(each.name)[-1] for each in named}) < 2:
        return
    files = sorted(entry.path for folder in (root, *named) for entry in entries(folder))
    table = next((file for file in files if file.lower().endswith(LABEL_FILES)), None)
    if table or not any(_is_data(each, root) for each in folders if each not in named):
        unread = f" Labels are not read from a file such as {table}." if table else ""
        raise UserError(
            f"{first_few(named, 4, ', ')} hold images but no class folders.{unread} If they are splits, put the "
            f"images of each in a folder for each class. If they are classes, move all classes into {root}/train/."
        )


def warn_of_unused(root: Path, used: Collection[Path]) -> None:
    """Name the folders of images that lie beside the `used` ones."""
    above = {parent for folder in used for parent in folder.parents}

    def unused(parent: Path) -> Iterator[Path]:
        for folder in subfolders(parent):
            if folder in used or repeats_images(folder, root):
                continue
            if folder in above:
                yield from unused(folder)
            elif _is_data(folder, root):
                yield folder

    if found := list(unused(root)):
        log.warning(
            f"Warning: the images in {first_few(found, 10, ', ')} are left out, since they are in neither the "
            "training nor the validation folders."
        )


def _is_data(folder: Path, root: Path) -> bool:
    return holds_images(folder, root) and not holds_runs(folder)


def holds_runs(folder: Path) -> bool:
    return any(RUN_FILES.issubset(files) for _, _, files in os.walk(folder))


def _unwrapped(split: Path) -> Path:
    """Unpacking seg_train.zip often gives seg_train/seg_train/."""
    inner = subfolders(split)
    is_wrapped = len(inner) == 1 and inner[0].name == split.name and subfolders(inner[0])
    return inner[0] if is_wrapped else split


def read_kaggle_val(folder: Path, table: Path, skipped: Collection[Path] = ()) -> Labelled:
    """A row is an image's name without its ending, then its boxes, each of which starts with the WNID."""
    # A spreadsheet may have saved it, with another separator, quotes, empty cells or another header.
    rows = [re.findall(r'[^\s,;"]+', line) for line in read_lines("labels", table)]
    rows = list(dropwhile(lambda row: len(row) < 2 or not is_wnid(row[1]), filter(None, rows)))
    if not rows or any(len(row) < 2 or not is_wnid(row[1]) for row in rows):
        raise UserError(f"{table} is not whole rows of ImageId and PredictionString. Download it again.")
    return _labelled(folder, table, [(row[0], row[1]) for row in rows], skipped)


def read_tiny_imagenet_val(val: Path, skipped: Collection[Path] = ()) -> Labelled | None:
    """None if `val` is not laid out as Tiny ImageNet's. A row is a file's name, its WNID and its box."""
    table, folder = val / "val_annotations.txt", val / "images"
    if not (table.is_file() and folder.is_dir() and image_names(folder)):
        return None
    rows = [line.split() for line in read_lines("labels", table)]
    return _labelled(folder, table, [(Path(row[0]).stem, row[1]) for row in rows if len(row) > 1], skipped)


def _labelled(
    folder: Path, table: Path, rows: Sequence[tuple[str, str]], skipped: Collection[Path]
) -> Labelled:
    """A row is a file's name, without its ending, and its class."""
    if len(classes := dict(rows)) < len(rows):
        repeated = Counter(name for name, _ in rows).most_common(1)[0][0]
        raise UserError(f"{table} has more than one row for {repeated}. Restore the table.")
    names = {*image_names(folder), *(path.name for path in skipped if path.parent == folder)}
    stems = {name: name.rpartition(".")[0] for name in names}
    if unlisted := sorted(name for name in names if stems[name] not in classes):
        raise UserError(
            f"{table} has no class for {first_few(unlisted, 3, ', ')} in {folder}. Restore the table."
        )
    if missing := sorted(classes.keys() - set(stems.values())):
        raise UserError(
            f"{folder} lacks {first_few(missing, 3, ', ')}, which {table} lists. Restore the images, or list "
            "their paths in a file and add dataset.skip=FILE."
        )
    members = sorted((classes[stems[name]], name) for name in names)
    own, labels = np.unique([wnid for wnid, _ in members], return_inverse=True)
    paths = np.array([os.fsencode(f"{wnid}/{name}") for wnid, name in members])
    return FileImages(folder, paths, labels, flat=True), own.tolist()


def is_wnid(name: str) -> bool:
    return bool(re.fullmatch(r"n\d{8}", canonical(name)))


def imagenet_wnids() -> list[str]:
    """The 1,000 WNIDs, in the order of ImageNet's labels."""
    from timm.data import ImageNetInfo  # slow to import, and a folder's listing does not need it

    return list(ImageNetInfo().label_names())


def imagenet100_wnids() -> list[str]:
    return read_lines("dataset", Path(__file__).with_name("imagenet100.txt"))

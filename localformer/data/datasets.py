"""The classification datasets by name, and what to do when one is missing."""

import logging
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from localformer.config.schema import ClassificationData, ValidationData
from localformer.data import imagenet
from localformer.data.cifar import LAYOUTS, download_if_missing, manual_download, read_cifar
from localformer.data.decoding import ImageReader
from localformer.data.folders import (
    TRAIN_NAMES,
    find_own_splits,
    find_split,
    imagenet100_wnids,
    imagenet_wnids,
    is_wnid,
    read_classes,
    read_own_folder,
    read_split_folders,
)
from localformer.data.imagenet import IMAGENETS
from localformer.data.images import ArrayImages, FileImages, Images, Splits, refuse_unreadable
from localformer.data.selection import (
    content_digests,
    digest_of,
    fifth_of_each_class,
    find_skipped,
    held_out_by_content,
    hold_out,
    in_label_order,
    keep_subset,
    of_classes,
    read_skipped,
    relabel,
    share_of_each_class,
    skip_images,
)
from localformer.errors import UserError, first_few
from localformer.text import canonical

log = logging.getLogger(__name__)
CHECKED_FIRST = 20_000  # images of each split of a user's folder that are decoded before training starts
INDEX_FOLDER = ".indexes"  # in the folder of runs, since the data is often read-only


def _how_to_prepare(name: str, root: Path) -> str:
    place = shlex.quote(str(root))
    if name in IMAGENETS:
        return (
            "To prepare ImageNet, download the three ILSVRC2012 archives (train, val and devkit_t12) from "
            f"image-net.org into a folder ARCHIVES, then run:\n  python scripts/prepare_imagenet.py ARCHIVES {place}\n"
            "A copy in Kaggle's layout or as WebDataset shards is read as it is (docs/cluster.md)."
        )
    if name in LAYOUTS:
        return manual_download(name, root)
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


def open_dataset(
    config: ClassificationData, runs_dir: str = "runs", earlier_digests: Mapping[str, int] | None = None
) -> Splits:
    """`earlier_digests` is the `digests_by_name` of the run that resumes."""
    skipped = read_skipped(config.skip, config.root)
    if config.name == "folder":
        splits = _read_own(config, skipped, config.split, earlier_digests or {})
    else:
        splits = _read(config.name, config.root, Path(runs_dir, INDEX_FOLDER), skipped)
    digests_by_name = splits.digests_by_name
    if config.subset_classes:
        splits = keep_subset(splits, config.subset_classes)
    if len(splits.classes) < 2:
        raise UserError(
            f"{config.root} gives one class, {splits.classes[0]}. A classifier needs at least two. "
            f"{_how_to_prepare('folder', Path())}"
        )
    if config.holdout:
        splits = hold_out(splits.train, _holdout(splits.train, config), splits.classes)
    if skipped:
        splits = skip_images(splits, skipped, Path(config.root or ""))
    if config.name == "folder":
        reader = ImageReader(config.pixel_range, config.upright)
        for images in (splits.train, splits.val):
            sample = images.select(slice(None, None, math.ceil(len(images) / CHECKED_FIRST)))
            refuse_unreadable(partial(sample.image, reader=reader), len(sample))
    return replace(splits, digests_by_name=digests_by_name)


def _holdout(images: Images, config: ClassificationData) -> np.ndarray:
    digests = getattr(images, "digests", None)  # a benchmark has none
    if digests is None or config.split == "name":
        return share_of_each_class(images.labels, config.holdout)
    return held_out_by_content(digests, images.labels, config.holdout, second_draw=True)


def _list_own(root: str | None, skipped: frozenset[Path]) -> tuple[FileImages, FileImages | None, list[str]]:
    hint = _how_to_prepare("folder", Path(root or "ROOT"))
    folder = existing_root("folder", root, hint, "model=localformer_nano dataset=digits")
    return read_own_folder(folder, hint, skipped)


def _read_own(
    config: ClassificationData | ValidationData,
    skipped: frozenset[Path],
    split: str | None,
    earlier_digests: Mapping[str, int],
) -> Splits:
    images, val, classes = _list_own(config.root, skipped)
    if config.subset_classes:  # before the split, or every held-out image might belong to a dropped class
        images = of_classes(images, classes, config.subset_classes)
    names = list(map(os.fsdecode, images.names))
    # A skipped file may now be damaged or gone. It must stay in the same split, or the run could not resume.
    of_skipped = {
        index: earlier_digests.get(names[index], digest_of(images.names[index]))
        for index in np.flatnonzero(find_skipped(images, skipped)).tolist()
    }
    digests = content_digests(images, of_skipped)
    images = replace(images, digests=digests)
    val = None if val is None else replace(val, digests=content_digests(val))
    _warn_of_conflicts([images] if val is None else [images, val])
    if val is None:
        by_name = split == "name"
        held_out = fifth_of_each_class(images) if by_name else held_out_by_content(digests, images.labels)
        splits = hold_out(images, held_out, classes)
        log.info(
            f"{config.root} has no val folder, so {held_out.sum():,} of {len(images):,} images are held out."
        )
    else:
        splits = Splits(images, val, classes)
    return replace(splits, digests_by_name=dict(zip(names, digests.tolist(), strict=True)))


def _warn_of_conflicts(sets: Sequence[FileImages]) -> None:
    """Name the files that are identical and lie under different classes. No model can get both right."""
    first: dict[int, tuple[FileImages, int]] = {}
    conflicts = []
    for images in sets:
        for index, digest in enumerate(np.asarray(images.digests).tolist()):
            others, other = first.setdefault(digest, (images, index))
            if others.labels[other] != images.labels[index]:
                conflicts.append(f"{others.path(other)} and {images.path(index)}")
    if conflicts:
        log.warning(
            f"Warning: {len(conflicts):,} pair(s) of identical files lie under different classes. Remove the wrong "
            "one of each:\n  " + first_few(conflicts, 10, "\n  ")
        )


def _read(name: str, root: str | None, index_dir: Path, skipped: frozenset[Path]) -> Splits:
    if name == "digits":
        return read_digits()
    download_if_missing(name, root)
    hint = _how_to_prepare(name, Path(root or "ROOT"))
    folder = existing_root(name, root, hint, "model=localformer_nano dataset=digits")
    if name in LAYOUTS:
        return read_cifar(name, folder, hint)
    if name not in IMAGENETS:
        return read_split_folders(folder, hint, skipped)
    val = imagenet.read_split(folder, "validation", index_dir, hint, skipped)
    train = val and imagenet.read_split(folder, "train", index_dir, hint, skipped)
    if not (train and val):
        raise UserError(f"{folder} has no {'train' if val else 'val'} folder. {hint}")
    splits = Splits(train[0], relabel(*val, train[1]), train[1])
    if name != "imagenet100":
        return splits
    if lacking := sorted(set(imagenet100_wnids()) - set(map(canonical, splits.classes))):
        raise UserError(
            f"{folder} lacks {first_few(lacking, 3, ', ')} of ImageNet-100's classes. Complete the copy."
        )
    return keep_subset(splits, imagenet100_wnids())


def open_validation(
    config: ValidationData, classes: Sequence[str], wnids: Sequence[str], runs_dir: str, split: str | None
) -> Images:
    """The validation images, labelled by a model's `classes`, or by its `wnids` if the data's classes are WNIDs.

    Without a name, the root holds a validation split in any layout, or is itself a folder of classes.
    `split` says how a `folder` without a validation split is held out. With None, all its images are taken.
    """
    name, index_dir = config.name, Path(runs_dir, INDEX_FOLDER)
    skipped = read_skipped(config.skip, config.root)
    found = None if name in ("digits", *LAYOUTS) else _validation_split(name, config.root, index_dir, skipped)
    if found is not None:
        images, own = found
    elif name == "folder" and split is None:
        images, _, own = _list_own(config.root, skipped)
    elif name == "folder":
        splits = _read_own(config, skipped, split, {})
        images, own = splits.val, splits.classes
    else:
        splits = _read(str(name), config.root, index_dir, skipped)
        images, own = splits.val, splits.classes
    knows_imagenet = all(map(is_wnid, wnids or classes))
    if found and knows_imagenet and all(each.isdecimal() and int(each) < 1000 for each in own):
        log.info("The classes' folders are read as ImageNet's class numbers from 0, as in ImageNetV2.")
        known = imagenet_wnids()
        own = [known[int(each)] for each in own]
    if name == "imagenet100":
        images = of_classes(images, own, imagenet100_wnids())
    if config.subset_classes:
        images = of_classes(images, own, config.subset_classes)
    named = set(map(canonical, own))
    by_wnid = len(named & set(map(canonical, wnids))) > len(named & set(map(canonical, classes)))
    images = relabel(images.select(~find_skipped(images, skipped)), own, wnids if by_wnid else classes)
    # A benchmark's own validation split lies below its root. Any other folder may hold anything.
    if type(images) is FileImages and images.digests is None:
        is_own = name in (None, "folder") or images.folder == Path(str(config.root))
        images = replace(images, digests=content_digests(images) if is_own else None)
    return in_label_order(images) if found else images


def _validation_split(
    name: str | None, root: str | None, index_dir: Path, skipped: frozenset[Path]
) -> tuple[Images, list[str]] | None:
    hint = _how_to_prepare(name or "imagenet", Path(root or "ROOT"))
    folder = existing_root(name or "folder", root, hint, "a run on dataset=digits")
    if imagenet.layout(folder) != "class folders" or name not in (None, "folder"):
        if found := imagenet.read_split(folder, "validation", index_dir, hint, skipped):
            return found
        train, val = find_split(folder, TRAIN_NAMES), None
    else:
        train, val = find_own_splits(imagenet.kaggle_images(folder) or folder)
    if val is None and name == "folder":
        return None
    if val is None and train is not None:
        raise UserError(f"{folder} has no val folder. {hint}")
    return read_classes(val or folder, hint, skipped)


def read_digits() -> Splits:
    """scikit-learn's 1,797 digits of 8x8 pixels (Alpaydin and Kaynak). Every fifth is for validation."""
    from sklearn.datasets import load_digits  # slow to import, and only this dataset needs it

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None].repeat(3, axis=-1)
    labels = digits.target.astype(np.int64)
    val = np.arange(len(labels)) % 5 == 0
    train = ArrayImages(pixels[~val], labels[~val])
    return Splits(train, ArrayImages(pixels[val], labels[val]), [str(digit) for digit in range(10)])

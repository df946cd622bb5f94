"""Choosing among labelled images: some of the classes, a held-out share, or all but the unreadable ones."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from localformer.data.images import ArrayImages, FileImages, Images, Splits, in_threads
from localformer.errors import UserError, first_few, suggest
from localformer.text import canonical, read_skip_lines

log = logging.getLogger(__name__)
Kind = TypeVar("Kind", ArrayImages, FileImages, Images)


def relabel(images: Kind, own: Sequence[str], classes: Sequence[str]) -> Kind:
    """From labels that index `own` to labels that index `classes`, matched by name."""
    labels_of = defaultdict(list)
    for label, name in enumerate(classes):
        labels_of[canonical(name)].append(label)
    matches = [labels_of.get(canonical(name), [-1]) for name in own]
    for label in np.unique(images.labels):
        if len(matches[label]) > 1:
            meant = " and ".join(f"output {each} ({classes[each]})" for each in matches[label])
            raise UserError(
                f"The class {own[label]} could be the model's {meant}. Name ImageNet's folders by their WNIDs, "
                "as in n02012849. For other classes, give each its own name in the model's config.json."
            )
    labels = np.array([each[0] for each in matches])[images.labels]
    if (labels < 0).any():
        first = int(labels.argmin())
        name = own[images.labels[first]]
        where = f"{images.path(first)} is of" if isinstance(images, FileImages) else "The dataset has"
        raise UserError(
            f"{where} the class {name}, which the model is not trained on.{suggest(name, labels_of)} "
            "Rename or remove that class, or list the classes to keep in dataset.subset=FILE."
        )
    return replace(images, labels=labels)


def in_label_order(images: Images) -> Images:
    return images.select(np.argsort(images.labels, kind="stable"))


def of_classes(images: Kind, own: Sequence[str], wanted: Sequence[str]) -> Kind:
    """The images of the `wanted` classes, with their labels unchanged."""
    keys = set(map(canonical, wanted))
    kept = images.select(np.array([canonical(name) in keys for name in own])[images.labels])
    if not len(kept):
        raise UserError(
            f"A split has no image of the classes of dataset.subset. It has {first_few(own, 5, ', ')}."
        )
    return kept


def keep_subset(splits: Splits, wanted: Sequence[str]) -> Splits:
    """The classes keep their order, whatever the order of `wanted`, and are numbered from 0."""
    known, keys = [canonical(name) for name in splits.classes], set(map(canonical, wanted))
    if unknown := sorted(keys - set(known)):
        raise UserError(
            f"dataset.subset lists {first_few(unknown, 5, ', ')}, which the data lacks."
            f"{suggest(unknown[0], known)} Write one class a line, such as {splits.classes[0]}."
        )
    classes = [name for name in splits.classes if canonical(name) in keys]
    train, val = (
        relabel(of_classes(images, splits.classes, classes), splits.classes, classes)
        for images in (splits.train, splits.val)
    )
    return Splits(train, val, classes)


def hold_out(images: Images, held_out: np.ndarray, classes: list[str]) -> Splits:
    """Validates on the `images` that `held_out` marks."""
    if not held_out.any():
        raise UserError(
            f"None of the {len(images):,} images is held out. Add more images, or raise dataset.holdout."
        )
    return Splits(images.select(~held_out), images.select(held_out), classes)


def read_skipped(file: str | None, root: str | None) -> frozenset[Path]:
    """The paths in `file`, as `root`/PATH. A line is absolute, or relative to `root` or the working directory."""
    if file is None:
        return frozenset()
    if root is None:
        raise UserError("dataset.skip lists image files, and this dataset has none. Drop dataset.skip.")
    paths = set()
    for line in map(Path, read_skip_lines(file, root)):
        if not line.is_absolute() and Path(root, *line.parts[:1]).exists():
            paths.add(root / line)
            continue
        # Folders in the data may be links to elsewhere, so links are followed only as far as the root.
        absolute = line.absolute()
        top = next((p for p in absolute.parents if os.path.realpath(p) == os.path.realpath(root)), None)
        if top is None:
            raise UserError(f"dataset.skip={file} lists {line}, which is not in {root}. Correct that line.")
        paths.add(root / absolute.relative_to(top))
    return frozenset(paths)


def find_skipped(images: Images, skipped: Collection[Path]) -> np.ndarray:
    """bool [N]: which images are listed in `skipped`."""
    found = np.zeros(len(images), bool)
    if skipped and not isinstance(images, ArrayImages):
        stems = {os.fsencode(path.stem) for path in skipped}  # a path for each of a million images is slow
        for index, name in enumerate(images.names):
            if name.rpartition(b"/")[2].rpartition(b".")[0] in stems:
                found[index] = images.path(index) in skipped
    return found


def skip_images(splits: Splits, skipped: Collection[Path], root: Path) -> Splits:
    """Replace each skipped training image by the next of its class, so that all other images keep their steps."""
    train, val = splits.train, splits.val
    bad_train, bad_val = find_skipped(train, skipped), find_skipped(val, skipped)
    places = np.arange(len(train))
    for index in np.flatnonzero(bad_train):
        good = np.flatnonzero((train.labels == train.labels[index]) & ~bad_train)
        if not len(good):
            raise UserError(
                f"dataset.skip leaves no training image of {splits.classes[train.labels[index]]}. Restore one."
            )
        places[index] = good[good.searchsorted(index) % len(good)]
    if bad_val.all():
        raise UserError("dataset.skip leaves no validation image. Remove a readable one from that list.")
    paths = {
        images.path(index)
        for images, bad in ((train, bad_train), (val, bad_val))
        if isinstance(images, FileImages)
        for index in np.flatnonzero(bad).tolist()
    }
    if unused := sorted(set(skipped) - paths):
        log.warning(
            f"Warning: dataset.skip lists what is not among this run's images: {first_few(unused, 3)}"
        )
    if gone := sorted(path for path in paths if path.parent.is_dir() and not path.exists()):
        log.warning(
            f"Warning: dataset.skip lists files that do not exist: {first_few(gone, 3)}. They count as images "
            "that were removed. If a line is mistyped, correct it."
        )
    log.info(f"Skipping {len(paths):,} image(s)")
    names = tuple(sorted(str(path.relative_to(root)) for path in paths))
    return Splits(train.select(places), val.select(~bad_val), splits.classes, names, splits)


HELD_OUT = 0.2  # the share, where there is no validation folder


class Files(Protocol):
    def __len__(self) -> int: ...

    def name(self, index: int) -> str: ...

    def content(self, index: int) -> bytes: ...


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def content_digests(files: Files, known: Mapping[int, int] | None = None) -> np.ndarray:
    """int64 [N], of each file's bytes. Files that carry their digests, or whose indices are `known`, are not read."""
    if (carried := getattr(files, "digests", None)) is not None:
        return carried

    def digest(index: int) -> int:
        if known and index in known:
            return known[index]
        try:
            return digest_of(files.content(index))
        except (OSError, UserError):  # the file is reported, with the fix, when it is decoded
            return digest_of(os.fsencode(files.name(index)))

    return np.fromiter(in_threads(digest, len(files), 256), np.int64)


def held_out_by_content(
    digests: np.ndarray, labels: np.ndarray, share: float = HELD_OUT, second_draw: bool = False
) -> np.ndarray:
    """bool [N]: the held-out images. Each image's own digest decides, so copies share a split and the split is stable.

    If a class would have no training image, or nothing would be held out, the image nearest the threshold moves.
    `second_draw` is for holding out more of what the first draw left.
    """
    draws = (digests >> 32 if second_draw else digests) % 2**32 / 2**32
    highest_of_class = np.zeros(labels.max() + 1)
    np.maximum.at(highest_of_class, labels, draws)
    can_be_spared = ~np.isin(draws, highest_of_class)
    if not can_be_spared.any():
        raise UserError(
            f"None of the {len(digests):,} images in dataset.root can be held out, since training needs one of "
            "each class and copies count as one. Add more images, or a val folder."
        )
    return can_be_spared & (draws <= max(share, draws[can_be_spared].min()))


# The next three splits never change, since stored scores rest on them. They are `dataset.holdout` of a published
# benchmark, and `dataset.split=name`. Each returns bool [N]: which images are held out.
def share_of_each_class(labels: np.ndarray, share: float) -> np.ndarray:
    held_out = np.zeros(len(labels), bool)
    shuffled = np.random.RandomState(0).permutation(len(labels))  # NumPy never changes this generator
    for members in np.split(shuffled[labels[shuffled].argsort(kind="stable")], np.bincount(labels).cumsum()):
        held_out[members[: min(round(share * len(members)), len(members) - 1)]] = True
    return held_out


def fifth_of_each_class(images: FileImages) -> np.ndarray:
    def name_hash(index: int) -> bytes:
        return hashlib.sha256(canonical(images.path(index).stem).encode(errors="replace")).digest()

    held_out = np.zeros(len(images), bool)
    for label in np.unique(images.labels):
        members = sorted(np.flatnonzero(images.labels == label).tolist(), key=name_hash)
        held_out[members[1::5]] = True
    return held_out


def fifth_of_pairs(images: Sequence[str], root: str) -> np.ndarray:
    names = (str(Path(image).relative_to(root).with_suffix("")) for image in images)
    hashes = [hashlib.sha256(os.fsencode(canonical(name))).hexdigest() for name in names]
    return np.argsort(hashes, kind="stable").argsort() < round(len(hashes) / 5)

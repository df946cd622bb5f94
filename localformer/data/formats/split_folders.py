"""Telling the folders of the splits from the folders of classes."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from localformer.config.lists import canonical
from localformer.data.image_files import RUN_FILES, entries, holds_images, repeats_images, subfolders
from localformer.errors import UserError, first_few

log = logging.getLogger(__name__)
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")  # the first that exists is used
_SPLIT_WORD = re.compile(f"({'|'.join(TRAIN_NAMES + VAL_NAMES)})(?:set|data|dataset|images|imgs)?")
LABEL_FILES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".xml")


def split_words(name: str) -> list[str]:
    """The splits that a name speaks of, as seg_train and trainset do, and restraint does not."""
    words = re.findall(r"[^\W\d_]+", canonical(name))
    return [found[1] for word in words if (found := _SPLIT_WORD.fullmatch(word))]


def find_split(root: Path, names: Sequence[str]) -> Path | None:
    """The folder in `root` that has the first of `names`."""
    folders = subfolders(root)
    for name in names:
        if found := _only([folder for folder in folders if canonical(folder.name) == name]):
            return found
    return None


def find_own_splits(root: Path) -> tuple[Path | None, Path | None]:
    """The training and validation folders of a user's images. Both are None if `root` itself holds the classes.

    A split holds folders of classes. A folder that holds only images is a class, even if it is named train.
    """
    folders = [folder for folder in subfolders(root) if not repeats_images(folder, root)]
    nested = [folder for folder in folders if subfolders(folder)]
    named_train, named_val = find_split(root, TRAIN_NAMES), find_split(root, VAL_NAMES)
    train = named_train if named_train in nested else _with_word(nested, TRAIN_NAMES)
    val = _with_word([folder for folder in nested if folder != train], VAL_NAMES)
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
    """Two splits' names are classes only beside some other class, and with no table of labels around."""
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


def _with_word(folders: Sequence[Path], names: Sequence[str]) -> Path | None:
    """The folder with the first of `names` as a word of its name, as in seg_train."""
    for name in names:
        if found := _only([each for each in folders if name in split_words(each.name)]):
            return found
    return None


def _only(matches: Sequence[Path]) -> Path | None:
    if len(matches) > 1:
        raise UserError(f"Both {matches[0]} and {matches[1]} could be meant. Rename or merge one.")
    return matches[0] if matches else None


def _unwrapped(split: Path) -> Path:
    """Unpacking seg_train.zip often gives seg_train/seg_train/."""
    inner = subfolders(split)
    is_wrapped = len(inner) == 1 and inner[0].name == split.name and subfolders(inner[0])
    return inner[0] if is_wrapped else split

"""The splits that stored scores rest on, and that therefore never change.

They are `dataset.holdout` of a published benchmark, and `dataset.split=name`, which runs on a user's own
data had up to format 3. Each returns bool [N]: which images are held out.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from localformer.config.lists import canonical
from localformer.data.formats.split_folders import TRAIN_NAMES, VAL_NAMES
from localformer.data.images import FileImages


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


def whole_split_words(name: str) -> list[str]:
    """As `split_words`, but trainset and testset name no splits, so their pairs are pooled."""
    return [word for word in re.findall(r"[^\W\d_]+", canonical(name)) if word in TRAIN_NAMES + VAL_NAMES]

"""Telling images apart by their content, and holding out a share of a user's images by it."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from localformer.errors import UserError
from localformer.runs.provenance import cores

HELD_OUT = 0.2  # the share, where there is no validation folder


class Files(Protocol):
    def __len__(self) -> int: ...

    def name(self, index: int) -> str: ...

    def content(self, index: int) -> bytes: ...


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def content_digests(files: Files, known: Mapping[int, int] | None = None) -> np.ndarray:
    """int64 [N], of each file's bytes. The files whose indices are in `known` are not read."""

    def digest(index: int) -> int:
        if known and index in known:
            return known[index]
        try:
            return digest_of(files.content(index))
        except (OSError, UserError):  # it is reported, with the way on, when it is decoded
            return digest_of(os.fsencode(files.name(index)))

    indices = range(len(files))
    chunks = [indices[start : start + 256] for start in indices[::256]]
    with ThreadPoolExecutor(cores()) as pool:
        parts = pool.map(lambda chunk: list(map(digest, chunk)), chunks)
        return np.array([each for part in parts for each in part], np.int64)


def held_out_by_content(
    digests: np.ndarray, labels: np.ndarray, share: float = HELD_OUT, second_draw: bool = False
) -> np.ndarray:
    """bool [N]. An image's own digest decides, so copies fall on one side and other images do not move it.

    Only where a class would have no training image, or no image would be held out, does the nearest change sides.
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

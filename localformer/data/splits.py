"""A dataset's training and validation images, and the digests by which a run recognises them."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from localformer.data.images import FileImages, Images
from localformer.errors import UserError
from localformer.runs.provenance import cores

# Every start of a run pays for the digest of the content, so a larger split is read less thoroughly.
READ_IN_FULL = 20_000
SIZED_IN_FULL = 200_000
SAMPLE = 2_000


@dataclass(frozen=True)
class Splits:
    train: Images
    val: Images
    classes: list[str]
    skipped: tuple[str, ...] = ()  # the paths below the root that `dataset.skip` took out
    unskipped: "Splits | None" = None  # the same splits with those images
    digests_by_name: dict[str, int] = field(default_factory=dict)  # of a user's images that may be held out

    def summary(self) -> dict[str, Any]:
        """What a run records of its data, to notice later that it is given other data.

        The counts and `digest` include the skipped images, so that a run can resume without them. `scored`
        stands for the validation images alone.
        """
        listed, contents = self.unskipped or self, [_contents(self.train), _contents(self.val)]
        return {
            "train": len(listed.train),
            "val": len(listed.val),
            "classes": len(self.classes),
            "digest": _listing_digest(listed.train, listed.val),
            "content": _digest(*contents),
            "scored": _digest(_listing_digest(self.val).encode(), contents[1]),
            **({"skipped": list(self.skipped)} if self.skipped else {}),
        }


def digests(images: Images) -> dict[str, str]:
    return {"digest": _listing_digest(images), "content": _digest(_contents(images))}


def _listing_digest(*sets: Images) -> str:
    """Changes when images are added, removed, renamed or relabelled, but not when their folder moves."""
    total = hashlib.sha256()
    for images in sets:
        total.update(images.labels.tobytes())
        total.update((images.names if isinstance(images, FileImages) else images.pixels).tobytes())
    return total.hexdigest()[:16]


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _contents(images: Images) -> bytes:
    """Changes when files are edited under their old names. The other digest has the pixels of arrays."""
    if not isinstance(images, FileImages):
        return b""
    count = len(images)
    step = 1 if count <= READ_IN_FULL else math.ceil(count / SAMPLE)
    indices = range(0, count, 1 if count <= SIZED_IN_FULL else step)
    chunks = [indices[start : start + 256] for start in range(0, len(indices), 256)]
    with ThreadPoolExecutor(cores()) as pool:
        return b"".join(pool.map(partial(_hash_files, images, step), chunks))


def _hash_files(images: FileImages, step: int, indices: range) -> bytes:
    """Of the content of each `step`-th file, and of the sizes of the others."""
    total = hashlib.sha256()
    for index in indices:
        try:
            total.update(b"%d," % images.file_size(index) if index % step else images.content(index))
        except (OSError, UserError):  # it is reported, with the way on, when it is decoded
            total.update(b"unreadable")
    return total.digest()

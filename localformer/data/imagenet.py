"""ImageNet in its common layouts. Every layout gives the same images, in the same order, with the same labels.

WebDataset shards are indexed once and read by offset, so any image can come next.
"""

import json
import logging
import multiprocessing
import os
import re
import tarfile
import uuid
import zipfile
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from localformer.data.decoding import ImageReader
from localformer.data.folders import (
    TRAIN_NAMES,
    VAL_NAMES,
    find_split,
    imagenet_wnids,
    read_classes,
    read_kaggle_val,
)
from localformer.data.images import DEFAULT_READER, FileImages, Labelled, entries, short_digest, subfolders
from localformer.errors import UserError
from localformer.files import replacing
from localformer.machine import cores

log = logging.getLogger(__name__)
IMAGENETS = ("imagenet", "imagenet100")  # the datasets that a copy of ImageNet holds
KAGGLE_FOLDERS = ("ILSVRC", "Data", "CLS-LOC")
KAGGLE_TABLE = "LOC_val_solution.csv"


def kaggle_images(root: Path) -> Path | None:
    """Kaggle's folder of train/ and val/, if `root` is the download or a folder on the way to it."""
    if root.name == KAGGLE_FOLDERS[-1]:
        return root
    below = (root.joinpath(*KAGGLE_FOLDERS[start:]) for start in range(len(KAGGLE_FOLDERS)))
    return next((folder for folder in below if folder.is_dir()), None)


def layout(root: Path) -> str:
    if has_shards(root):
        return "shards"
    images = kaggle_images(root)
    val = images and find_split(images, VAL_NAMES)
    return "Kaggle's layout" if val and not subfolders(val) else "class folders"


def read_split(
    root: Path, split: str, index_dir: Path, hint: str = "", skipped: Collection[Path] = ()
) -> Labelled | None:
    """`split` is train or validation. None if `root` does not have it."""
    found = layout(root)
    if found == "shards":
        return read_shards(root, split, index_dir) if has_shards(root, split) else None
    folder = find_split(kaggle_images(root) or root, TRAIN_NAMES if split == "train" else VAL_NAMES)
    if folder is None:
        return None
    if found == "class folders" or split == "train":
        return read_classes(folder, hint, skipped)
    above = folder.absolute().parents[: len(KAGGLE_FOLDERS) + 1]
    if table := next((each / KAGGLE_TABLE for each in above if (each / KAGGLE_TABLE).is_file()), None):
        return read_kaggle_val(folder, table, skipped)
    raise UserError(
        f"The classes of the images in {folder} are in {KAGGLE_TABLE}, which is not in {above[-1]}. Get it from "
        "Kaggle. If you cannot write there, put it in a folder of your own beside a link to ILSVRC, and give "
        "that folder as dataset.root."
    )


SHARD_NAME = re.compile(r"imagenet1k-(train|validation)-(\d+)\.(tar|tgz)(\..+)?", re.IGNORECASE)
INFO = "_info.json"  # timm's list of each split's shards
INDEX_VERSION = 2  # increase it when `_scan` gains a check, so that stored indexes are rebuilt
Index = Mapping[str, np.ndarray]  # keys: bytes [N]; labels: int64 [N], of all 1,000 classes; places


@dataclass(frozen=True, kw_only=True)
class TarImages(FileImages):
    tars: Sequence[str]  # files in `folder`
    places: np.ndarray  # int64 [N, 3]: each image's tar, offset and size

    def path(self, index: int) -> Path:
        """The image's path as if its tar were a folder. Errors and `dataset.skip` use this form."""
        return self.folder / self.tars[self.places[index, 0]] / f"{Path(self.name(index)).stem}.jpg"

    def _read_bytes(self, index: int) -> bytes:
        tar, offset, size = self.places[index].tolist()
        with (self.folder / self.tars[tar]).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def file_size(self, index: int) -> int:
        return int(self.places[index, 2])

    def image(self, index: int, reader: ImageReader = DEFAULT_READER) -> Image.Image:
        return reader.read(self.path(index), self.content(index))

    def array(self, index: int, reader: ImageReader = DEFAULT_READER) -> np.ndarray:
        return reader.read_pixels(self.path(index), self.content(index))

    def select(self, chosen: np.ndarray | slice) -> Self:
        return replace(super().select(chosen), places=self.places[chosen])


def has_shards(root: Path, split: str | None = None) -> bool:
    return root.is_dir() and bool(_numbered(root, split))


def read_shards(root: Path, split: str, index_dir: Path) -> Labelled:
    tars = _shards(root, split)
    states = [(os.path.realpath(tar), tar.stat().st_size, tar.stat().st_mtime_ns) for tar in tars]
    stored = index_dir / f"{split}-{short_digest(repr([INDEX_VERSION, states]).encode())}.npz"
    index = _load_index(stored) or _make_index(tars, stored)
    lengths = np.bincount(index["places"][:, 0]).tolist()
    _check_against_info(root, split, dict(zip(tars, lengths, strict=True)))
    return indexed_images(index, tars, imagenet_wnids())


def indexed_images(index: Index, tars: Sequence[Path], wnids: Sequence[str]) -> Labelled:
    """Named and sorted as in the folders that the official archives unpack to."""
    by_key = index["keys"].argsort()
    if (twice := index["keys"][by_key[1:]] == index["keys"][by_key[:-1]]).any():
        both = by_key[twice.argmax() :][:2]
        first, second = (tars[tar] for tar in index["places"][both, 0])
        key = os.fsdecode(index["keys"][both[0]])
        raise UserError(f"{first} and {second} hold the same image, {key}. Download them again.")
    folders = np.array([f"{wnid}/".encode() for wnid in wnids])
    names = np.strings.add(np.strings.add(folders[index["labels"]], index["keys"]), b".JPEG")
    order = names.argsort()
    names, places = names[order], index["places"][order]
    present, labels = np.unique(index["labels"][order], return_inverse=True)
    images = TarImages(tars[0].parent, names, labels, tars=[tar.name for tar in tars], places=places)
    return images, [wnids[label] for label in present]


def _numbered(root: Path, split: str | None) -> list[tuple[int, Path]]:
    matches = filter(None, (SHARD_NAME.fullmatch(entry.name) for entry in entries(root)))
    return sorted((int(match[2]), root / match[0]) for match in matches if split in (None, match[1].lower()))


def _shards(root: Path, split: str) -> list[Path]:
    numbered = _numbered(root, split)
    plain = [(number, path) for number, path in numbered if path.suffix.lower() == ".tar"]
    numbers = {number for number, _ in plain}
    if packed := [path for number, path in numbered if number not in numbers]:
        if packed[0].suffix.lower() in (".tgz", ".gz", ".bz2", ".xz", ".zst"):
            raise UserError(
                f"{packed[0]} is compressed, so it cannot be read by offset. Decompress the shards."
            )
        raise UserError(f"{packed[0]} has no finished .tar beside it. Finish the download.")
    if missing := sorted(set(range(max(len(plain), 1))) - numbers):
        raise UserError(f"{root} lacks the {split} shard number {missing[0]}. Download it.")
    return [path for _, path in plain]


def _check_against_info(root: Path, split: str, lengths: Mapping[Path, int]) -> None:
    """Check the shards against _info.json, since their numbering cannot show that the last ones are missing."""
    if not (info := root / INFO).exists():
        return
    try:
        about = json.loads(info.read_bytes())["splits"].get(split)
        listed = dict(zip(about["filenames"], about["shard_lengths"], strict=True)) if about else {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read {info} ({error!r}). Download it again, or remove it.") from error
    found = {tar.name.lower(): length for tar, length in lengths.items()}
    for name, length in listed.items():
        if (count := found.get(name.lower())) != length:
            fault = "is missing" if count is None else f"holds {count:,}"
            raise UserError(f"{info} lists {name} with {length:,} images, and it {fault}. Download it.")


def _load_index(stored: Path) -> Index | None:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(stored) as arrays:
        return dict(arrays)
    return None


def _make_index(tars: Sequence[Path], stored: Path) -> Index:
    log.info(f"Indexing {len(tars):,} shard(s), once, into {stored}")
    with ProcessPoolExecutor(min(cores(), len(tars)), multiprocessing.get_context("fork")) as pool:
        parts = list(pool.map(_scan, tars, range(len(tars))))
    index = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    own = stored.with_stem(uuid.uuid4().hex)  # the jobs of an array may all be writing it
    with replacing(own) as partial:
        np.savez(partial, allow_pickle=False, **index)
    own.replace(stored)
    return index


def _scan(tar: Path, number: int) -> Index:
    places, labels = dict[str, tuple[int, int, int]](), dict[str, int]()
    try:
        with tar.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                key, _, kind = member.name.rpartition("/")[2].rpartition(".")
                if key.startswith(".") or not member.isfile():
                    continue
                is_image, is_label = kind.lower() in ("jpg", "jpeg"), kind == "cls"
                if (is_image and key in places) or (is_label and key in labels):
                    raise UserError(
                        f"{tar} holds {member.name} and another file of that name. Every image needs a name of "
                        "its own, whatever its folder in the shard."
                    )
                if is_image:
                    places[key] = number, member.offset_data, member.size
                elif is_label:
                    labels[key] = int(os.pread(file.fileno(), min(member.size, 64), member.offset_data))
            # `tarfile` stops silently if the file is truncated between two members, or a header is damaged.
            if os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except UserError:
        raise
    except (tarfile.TarError, ValueError) as error:
        raise UserError(
            f"{tar} is cut, damaged or compressed ({error}). Download it again, or decompress it."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {tar}: {error.strerror}.") from error
    if not places or places.keys() != labels.keys() or not all(0 <= each < 1000 for each in labels.values()):
        raise UserError(f"{tar} must hold pairs of KEY.jpg and KEY.cls, with labels from 0 to 999.")
    return {
        "keys": np.array([os.fsencode(key) for key in places]),
        "labels": np.array([labels[key] for key in places], np.int64),
        "places": np.array(list(places.values()), np.int64),
    }

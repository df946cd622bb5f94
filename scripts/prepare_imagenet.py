"""Unpack the official ImageNet archives into class folders, or write ImageNet as WebDataset shards."""

import argparse
import io
import json
import math
import os
import shutil
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import numpy as np
from scipy.io import loadmat
from tqdm import tqdm

from localformer.data.datasets import INDEX_FOLDER
from localformer.data.folders import imagenet_wnids
from localformer.data.imagenet import INFO, TarImages, has_shards, read_split
from localformer.data.images import FileImages, Labelled, subfolders
from localformer.data.selection import relabel
from localformer.errors import UserError, reporting_errors
from localformer.files import replacing, write_text

ARCHIVES = {
    "train": "ILSVRC2012_img_train.tar",
    "val": "ILSVRC2012_img_val.tar",
    "devkit": "ILSVRC2012_devkit_t12.tar.gz",
}


def prepare_imagenet(archives: Path, root: Path) -> None:
    """Unpack each split whose archive is there. It can be interrupted and repeated, and deletes nothing."""
    train, val, devkit = _find_archives(archives)
    if val and devkit:
        _unpack_val(val, _val_classes(devkit), root / "val")
    if train:
        _unpack_train(train, root / "train")


def list_archives(archives: Path) -> dict[str, Labelled]:
    """The images of each split whose archive is there, to be read in place."""
    train, val, devkit = _find_archives(archives)
    splits = {}
    if val and devkit:
        classes = _val_classes(devkit)
        with _opened(val, "r:") as archive:
            members = [
                (_val_class(m.name, classes), m.name, m.offset_data, m.size) for m in archive if m.isfile()
            ]
            if len(members) != len(classes):
                raise EOFError(f"it holds {len(members)} of {len(classes)} images")
        splits["validation"] = _in_place(val, members)
    if train:
        members = []
        with _opened(train, "r:") as archive:
            for outer in tqdm(archive, "listing", 1000, disable=None):
                if outer.name.endswith(".tar") and outer.isfile():
                    with tarfile.open(fileobj=archive.extractfile(outer), mode="r:") as inner:
                        wnid, start = Path(outer.name).stem, outer.offset_data
                        members += [
                            (wnid, m.name, start + m.offset_data, m.size) for m in inner if m.isfile()
                        ]
        splits["train"] = _in_place(train, members)
    return splits


def _in_place(archive: Path, members: list[tuple[str, str, int, int]]) -> Labelled:
    """Each member is a class, a name, an offset and a size."""
    members = sorted(members)
    classes, labels = np.unique([wnid for wnid, *_ in members], return_inverse=True)
    names = np.array([os.fsencode(f"{wnid}/{Path(name).name}") for wnid, name, *_ in members])
    places = np.array([(0, offset, size) for *_, offset, size in members])
    return TarImages(archive.parent, names, labels, tars=[archive.name], places=places), classes.tolist()


def _val_class(name: str, classes: list[str]) -> str:
    return classes[int(Path(name).stem.rpartition("_")[2]) - 1]


def _find_archives(archives: Path) -> tuple[Path | None, Path | None, Path | None]:
    present = {path.name.lower(): path for path in archives.glob("*")}
    found = {part: present.get(name.lower()) for part, name in ARCHIVES.items()}
    train, val, devkit = found.values()
    if not (train or val) or (val and not devkit):
        missing = ", ".join(ARCHIVES[part] for part, path in found.items() if path is None)
        raise UserError(f"{archives} lacks {missing}. Download from image-net.org, and keep the names.")
    return train, val, devkit


@contextmanager
def _opened(archive: Path, mode: Literal["r", "r:"] = "r") -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(archive, mode) as opened:
            yield opened
    except (tarfile.TarError, EOFError, KeyError) as error:
        raise UserError(f"{archive} is damaged or incomplete ({error}). Download it again.") from error
    except OSError as error:
        raise UserError(f"Cannot unpack {archive}: {error}. Fix that, then repeat the command.") from error


def _files(archive: tarfile.TarFile) -> Iterator[tuple[str, IO[bytes]]]:
    """By bare name, so that no entry can point outside the target."""
    for member in archive:
        if member.isfile() and (content := archive.extractfile(member)):
            yield Path(member.name).name, content


def _val_classes(devkit: Path) -> list[str]:
    """The WNID of each validation image, in the order of their numbers."""
    with _opened(devkit) as archive:
        files = {name: content.read() for name, content in _files(archive)}
        synsets = loadmat(io.BytesIO(files["meta.mat"]), squeeze_me=True)["synsets"]
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return [wnids[int(label)] for label in files["ILSVRC2012_validation_ground_truth.txt"].split()]


def _unpack_val(path: Path, classes: list[str], target: Path) -> None:
    """Images that lie flat in `target`, as `tar x` leaves them, are moved into their classes."""
    with _opened(path) as archive:
        count = 0
        for name, content in tqdm(_files(archive), "val", len(classes), disable=None):
            place = target / _val_class(name, classes) / name
            count += 1
            if not place.exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                partial = place.with_name(f".{name}")
                partial.write_bytes(content.read())
                if (flat := target / name).exists():
                    partial = partial.replace(flat)
                partial.replace(place)
        if count != len(classes):
            raise EOFError(f"it holds {count} of {len(classes)} images")


def _unpack_train(path: Path, target: Path) -> None:
    """An archive of archives, one for each class. A class gets its name only once it is whole."""
    with _opened(path) as archive:
        for name, content in tqdm(_files(archive), "train", 1000, disable=None):
            place = target / name.removesuffix(".tar")
            if not name.endswith(".tar") or place.exists():
                continue
            partial = place.with_name(f".{place.name}")
            partial.mkdir(parents=True, exist_ok=True)
            with tarfile.open(fileobj=content) as images:
                for image, pixels in _files(images):
                    with (partial / image).open("wb") as file:
                        shutil.copyfileobj(pixels, file)
            partial.replace(place)


SHARDS = {"train": 1024, "validation": 64}
FEWEST_IMAGES = 200  # in a shard, so that a small copy gets few of them


def write_shards(splits: Mapping[str, Labelled], root: Path) -> None:
    """A split's shards appear in `root` only once all of them are whole. None is ever replaced."""
    wnids = imagenet_wnids()
    for images, classes in splits.values():
        if unknown := sorted(set(classes) - set(wnids)):
            raise UserError(
                f"Shards hold ImageNet's classes, such as {wnids[0]}, and {unknown[0]} is not one."
            )
        key, count = Counter(_key(images, index) for index in range(len(images))).most_common(1)[0]
        if count > 1:
            raise UserError(
                f"{count} images of {images.folder} are named {key}. A shard needs distinct names."
            )
    for split, (images, classes) in splits.items():
        if has_shards(root, split):
            print(f"{root} already has {split} shards, which are kept. Remove them to write new ones.")
        else:
            _write_split(relabel(images, classes, wnids), split, root)


def _key(images: FileImages, index: int) -> str:
    return Path(images.name(index)).stem.replace(".", "_")  # WebDataset ends a key at its first dot


def _write_split(images: FileImages, split: str, root: Path) -> None:
    count = min(SHARDS[split], math.ceil(len(images) / FEWEST_IMAGES))
    shuffled = np.random.default_rng(0).permutation(len(images))  # for programs that stream the shards
    digits = len(str(SHARDS[split]))
    tars = [root / f".{split}" / f"imagenet1k-{split}-{number:0{digits}}.tar" for number in range(count)]
    parts = np.array_split(shuffled, count)
    for tar, indices in zip(tqdm(tars, split, disable=None), parts, strict=True):
        with replacing(tar) as partial, tarfile.open(partial, "w") as archive:
            for index in indices.tolist():
                for kind, content in (
                    ("cls", b"%d" % images.labels[index]),
                    ("jpg", images.content(index)),
                ):
                    member = tarfile.TarInfo(f"{_key(images, index)}.{kind}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    info = json.loads((root / INFO).read_bytes()) if (root / INFO).exists() else {"splits": {}}
    info["splits"][split] = {
        "name": split,
        "filenames": [tar.name for tar in tars],
        "shard_lengths": [len(part) for part in parts],
        "num_samples": len(images),
    }
    write_text(root / INFO, json.dumps(info, indent=1))
    for tar in reversed(tars):  # while the first is missing, a reader refuses the others
        tar.replace(root / tar.name)
    if not any(tars[0].parent.iterdir()):
        tars[0].parent.rmdir()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "archives",
        type=Path,
        help=f"the folder with {', '.join(ARCHIVES.values())}; with --shards, also an unpacked copy",
    )
    parser.add_argument("root", type=Path, help="where the result goes, such as data/imagenet")
    parser.add_argument(
        "--shards", action="store_true", help="write about 1,100 tar files, not 1.3 million images"
    )
    given = parser.parse_args()
    with reporting_errors():
        if given.shards:
            found = {split: read_split(given.archives, split, Path("runs", INDEX_FOLDER)) for split in SHARDS}
            splits = {split: images for split, images in found.items() if images} or list_archives(
                given.archives
            )
            write_shards(splits, given.root)
            for split, (images, classes) in splits.items():
                print(f"{split}: {len(images):,} images of {len(classes)} classes")
            return
        prepare_imagenet(given.archives, given.root)
    for folder in (given.root / "train", given.root / "val"):
        print(f"{folder}: {len(subfolders(folder))} classes" if folder.exists() else f"{folder}: no archive")


if __name__ == "__main__":
    main()

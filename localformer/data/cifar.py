"""CIFAR-10 and CIFAR-100 in their official formats, downloaded once for all the jobs that want them."""

import logging
import os
import pickle
import shlex
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from localformer.data.images import ArrayImages, Splits, is_stray
from localformer.errors import UserError
from localformer.files import Json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layout:
    folders: tuple[str, str]  # of the Python version and of the binary version
    train: tuple[str, ...]
    test: str
    meta: tuple[str, str]  # the file of class names in each version
    prefix: str  # of the keys in the Python version
    label_bytes: int  # before each image in the binary version; the last is the label


LAYOUTS = {
    "cifar10": _Layout(
        folders=("cifar-10-batches-py", "cifar-10-batches-bin"),
        train=tuple(f"data_batch_{i}" for i in range(1, 6)),
        test="test_batch",
        meta=("batches.meta", "batches.meta.txt"),
        prefix="",
        label_bytes=1,
    ),
    "cifar100": _Layout(
        folders=("cifar-100-python", "cifar-100-binary"),
        train=("train",),
        test="test",
        meta=("meta", "fine_label_names.txt"),
        prefix="fine_",
        label_bytes=2,
    ),
}


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain values only, so that a tampered batch cannot run code."""

    OF_NUMPY = ("_reconstruct", "_frombuffer", "ndarray", "dtype")

    def find_class(self, module: str, name: str) -> object:
        arrays = module.split(".")[0] == "numpy" and name in self.OF_NUMPY
        if not arrays and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _unpickle(path: Path) -> Json:
    with path.open("rb") as file:
        content = _ArrayUnpickler(file, encoding="latin1").load()
    return {_text(key): value for key, value in content.items()}


def _text(word: str | bytes) -> str:
    return word.decode() if isinstance(word, bytes) else word


def read_cifar(name: str, root: Path, hint: str) -> Splits:
    """`root` is the folder that the official archive unpacks to, or the one above it."""
    layout = LAYOUTS[name]
    for folder in (root, *(root / unpacked for unpacked in layout.folders)):
        for binary in (False, True):
            if (folder / layout.meta[binary]).is_file():
                return _read(folder, layout, binary, hint)
    raise UserError(f"{root} holds neither {' nor '.join(layout.folders)}. {hint}")


def _read(folder: Path, layout: _Layout, binary: bool, hint: str) -> Splits:
    path = folder / layout.meta[binary]
    try:
        names = path.read_text().split() if binary else _unpickle(path)[f"{layout.prefix}label_names"]
        pixels, labels = [], []
        for batch in (*layout.train, layout.test):
            path = folder / (f"{batch}.bin" if binary else batch)
            if binary:
                records = np.fromfile(path, np.uint8).reshape(-1, layout.label_bytes + 3072)
                rows, marks = records[:, layout.label_bytes :], records[:, layout.label_bytes - 1]
            else:
                content = _unpickle(path)
                rows, marks = content["data"], content[f"{layout.prefix}labels"]
            if max(marks) >= len(names):
                raise ValueError("a label has no class name")
            pixels.append(rows.reshape(len(marks), 3, 32, 32).transpose(0, 2, 3, 1))
            labels.append(np.array(marks, np.int64))
    except (OSError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot read {path}: {error}. {hint}") from error
    train = ArrayImages(np.concatenate(pixels[:-1]), np.concatenate(labels[:-1]))
    return Splits(train, ArrayImages(pixels[-1], labels[-1]), [_text(name) for name in names])


TIMEOUT_SECONDS = 30  # a compute node's firewall often gives no answer at all


def manual_download(name: str, root: Path) -> str:
    url = f"https://www.cs.toronto.edu/~kriz/cifar-{name.removeprefix('cifar')}-python.tar.gz"
    place = shlex.quote(str(root))
    return f"To get it by hand, run:\n  mkdir -p {place} && curl -L {url} | tar xz -C {place}"


def download_if_missing(name: str | None, root: str | None) -> None:
    """Download CIFAR to `root`. Does nothing for other datasets, or if `root` holds anything but the archive."""
    if name not in LAYOUTS or root is None or not _is_missing(folder := Path(root)):
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("a") as lock:
            with suppress(OSError):  # on a file system without locks, each job downloads for itself
                os.lockf(lock.fileno(), os.F_LOCK, 0)
            if _is_missing(folder):
                _download(name, folder)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{folder} has no {name}, and it cannot be downloaded ({error}). {manual_download(name, folder)}\n"
            "If the data is elsewhere, set dataset.root or data_dir."
        ) from error


def _is_missing(folder: Path) -> bool:
    return not folder.is_file() and all(
        is_stray(each.name) or each.name.endswith(".tar.gz") for each in folder.glob("*")
    )


def _download(name: str, folder: Path) -> None:
    from torchvision.datasets import CIFAR10, CIFAR100, utils

    source = CIFAR10 if name == "cifar10" else CIFAR100
    log.warning(f"Downloading {source.url} to {folder}")
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:  # hides a partial download
            archives = folder if (folder / source.filename).exists() else scratch
            if archives is folder and not utils.check_integrity(folder / source.filename, source.tgz_md5):
                raise RuntimeError(f"its {source.filename} is damaged")
            utils.download_and_extract_archive(source.url, archives, scratch, source.filename, source.tgz_md5)
            if _is_missing(folder):
                Path(scratch, source.base_folder).rename(folder / source.base_folder)
    finally:
        socket.setdefaulttimeout(before)

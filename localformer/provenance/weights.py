"""What weights say about themselves, read without torch and without running any code from them."""

import hashlib
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

from localformer.config.identity import is_public
from localformer.files import Json


class _WithoutTensors(pickle.Unpickler):
    """An unpickler that imports nothing and turns each tensor into None."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if name == "OrderedDict" else lambda *_: None

    def persistent_load(self, key: object) -> None:
        return None


def read_description(checkpoint: Path) -> Json:
    """A checkpoint's plain values. Empty if it is damaged, which is reported when its weights are read."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return dict(_WithoutTensors(archive.open(name)).load())
    except Exception:  # a damaged pickle raises many kinds
        return {}


WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pth")


def weights_digest(source: str) -> str | None:
    """A digest of the weights, computed without torch or the network. None if they are not on disk."""
    total = hashlib.sha256()
    try:
        if is_public(source):
            if not (files := _public_files(source)):
                return None
            for path in files:
                with path.open("rb") as file:
                    total.update(hashlib.file_digest(file, "sha256").digest())
        else:
            with zipfile.ZipFile(source) as archive:  # its table has a checksum of each tensor
                tensors = [entry for entry in archive.infolist() if "/data/" in entry.filename]
                total.update(repr([(entry.CRC, entry.file_size) for entry in tensors]).encode())
    except (OSError, zipfile.BadZipFile):
        return None
    return total.hexdigest()[:16]


def _public_files(source: str) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    kind, _, name = source.partition(":")
    place = name.removeprefix("local-dir:").removeprefix("hf-hub:")
    folder = Path(place).expanduser()
    if not folder.is_dir():
        repo = f"timm/{name}" if kind == "timm" and place == name else place
        try:
            cached = [try_to_load_from_cache(repo, file) for file in ("model.safetensors", "config.json")]
        except ValueError:  # not the name of a repository
            return []
        if not (paths := [Path(path) for path in cached if isinstance(path, str)]):
            return []
        folder = paths[0].parent
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)), [])

"""Noticing that a run's data, or the weights that it started from, have changed under the same name."""

import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from localformer.errors import UserError

WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pth")


def check_same_data(folder: Path, stored: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    """`stored` and `found` are summaries of the data. Format 1 has no `content` in them."""
    ignored = {"skipped"}
    if stored.get("skipped", []) != found.get("skipped", []):
        ignored.add("content")  # it leaves out the skipped files, which may be gone
    if all(stored[key] == found[key] for key in stored.keys() & found.keys() - ignored):
        return
    raise UserError(
        f"{folder} was trained on other data than dataset.root now holds:\n"
        f"  there: {dict(stored)}\n  here:  {dict(found)}\n"
        "Restore the data, or choose another run_dir. If you removed an unreadable image from a classifier's "
        "data, list its path in a file and add dataset.skip=FILE."
    )


def check_same_init(folder: Path, stored: str | None, init: str | None, local_only: bool = False) -> None:
    """Weights that are gone cannot be compared, and are no error: a resumed run does not need them."""
    if stored is None or init is None or (local_only and init.startswith(("hf:", "timm:"))):
        return
    if weights_digest(init) not in (None, stored):
        raise UserError(
            f"{folder} started from other weights than init={init} now holds. "
            "Restore them, or move that folder away or choose another run_dir to train from the new ones."
        )


def weights_digest(source: str) -> str | None:
    """Of the weights on disk, without torch and without the network. None if they are not there."""
    total = hashlib.sha256()
    try:
        if source.startswith(("hf:", "timm:")):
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

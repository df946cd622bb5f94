"""Writing a file so that it is either whole or as it was, and telling which release can read it."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from localformer.errors import UserError

FORMAT_VERSION = 1  # of config.yaml, last.pt and result.json


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to write, and move it to `path` once all of it is on the disk."""
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier version of it is intact. "
            "Free some space or choose another place, then repeat the command."
        ) from error


def check_writable(path: Path) -> None:
    """So that a place that cannot be written is refused before the work, not after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def check_version(content: Any, path: Path) -> None:
    if not isinstance(content, Mapping) or not isinstance(content.get("format_version"), int):
        raise UserError(f"{path} was not written by Localformer: it has no format_version.")
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade localformer."
        )

"""Writing a file so that it is either whole or as it was."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from localformer.errors import UserError


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield a place to write, and move it to `path` once all of it is on the disk.

    The file that it replaces is moved to `keep_as`, if that is given.
    """
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            if keep_as is not None and path.exists():
                path.replace(keep_as)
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


def resolved(path: Path) -> Path:
    """Absolute and without links. `Path.resolve` reports a loop of links differently in each Python."""
    real = Path(os.path.realpath(path))
    try:
        real.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise UserError(
                f"{path} is a loop of links. Remove the link that points back to itself."
            ) from error
    return real

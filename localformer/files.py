"""Safe output: every write is atomic, and a command overwrites only the files that it wrote itself.

For each output, a file or a folder, a hidden record holds a digest of every file that the command wrote there. A
file that is not in the record, or whose digest has changed, belongs to the user.
"""

import errno
import hashlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from localformer.errors import UserError, first_few, require

Json = dict[str, Any]  # a JSON or YAML mapping, from one of our files or from a model hub


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, and move that file to `path` once it is completely on disk.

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
            "Free some space or choose another path, then repeat the command."
        ) from error


def check_writable(path: Path) -> None:
    """Refuse an unwritable path before the work starts."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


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


REPORT_ENDINGS = (".md", ".tex", ".csv", ".png", ".pdf", ".npz")  # of tables and figures


class Written(NamedTuple):
    """A line of the record."""

    name: str  # relative to the record's folder, so that the output can be moved
    size: int
    modified: int
    sha256: str


class Output:
    """Tracks the files that a command wrote. Paths must have the same prefix as the claimed path."""

    def __init__(self, record: Path, command: str, overwrite: bool, option: str = "overwrite=true") -> None:
        self.record, self.command, self.overwrite, self.option = record, command, overwrite, option
        self.written: dict[Path, list[Written]] = defaultdict(list)
        for line in _read(record):
            self.written[record.parent / line.name].append(line)

    def owns(self, path: Path) -> bool:
        """Whether the file exists and is unchanged since the command wrote it."""
        if path not in self.written or not path.is_file():
            return False
        status = path.stat()
        lines = [line for line in self.written[path] if line.size == status.st_size]
        # A matching mtime saves hashing a large folder again. A copy has a new mtime, so its digest is compared.
        if any(line.modified == status.st_mtime_ns for line in lines):
            return True
        digest = _sha256(path) if lines else None
        same = [line._replace(modified=status.st_mtime_ns) for line in lines if line.sha256 == digest]
        self.written[path] += same  # so that this process reads it only once
        return bool(same)

    def is_users(self, path: Path) -> bool:
        return os.path.lexists(path) and not self.owns(path)

    def edited(self) -> list[Path]:
        """The files that the command wrote, and that have changed since."""
        return [path for path in self.written if self.is_users(path)]

    def check(self, paths: Iterable[Path]) -> None:
        """Call this before the work, with the files that it will write."""
        if not self.overwrite and (users := [path for path in paths if self.is_users(path)]):
            raise UserError(
                f"{first_few(users, 3, ', ')} is not from {self.command}, or was changed since. "
                f"Move it away, choose another output path, or add {self.option}."
            )

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Like `replacing`. The file is recorded before it appears, so a kill never leaves it unrecorded."""
        self.check([path])
        with replacing(path) as partial:
            if path.parent != self.record.parent:
                self.record.touch()  # else a kill would leave a subfolder with no record
            yield partial
            self.note(path, partial)

    def note(self, path: Path, content: Path) -> None:
        """Record the digest of the file `content` under the name `path`."""
        status, name = content.stat(), path.relative_to(self.record.parent).as_posix()
        line = Written(name, status.st_size, status.st_mtime_ns, _sha256(content))
        with self.record.open("a", encoding="utf-8") as record:
            record.write(f"\n{json.dumps(line._asdict())}")  # the line before may have been cut short
            record.flush()
            os.fsync(record.fileno())
        self.written[path].append(line)

    def write_text(self, path: Path, text: str) -> None:
        with self.writing(path) as partial:
            partial.write_text(text, encoding="utf-8")

    def remove(self, paths: Iterable[Path]) -> None:
        """Only the command's own files are ever deleted, even under `overwrite`."""
        for path in filter(self.owns, paths):
            path.unlink()
            for folder in path.relative_to(self.record.parent).parents[:-1]:
                with suppress(OSError):  # the folder is not empty
                    (self.record.parent / folder).rmdir()

    def clear(self) -> None:
        """Remove the earlier output, so that none of it is mistaken for new output."""
        self.remove(self.written)


def claim_file(path: Path, command: str, overwrite: bool = False) -> Output:
    """Refuse a file that is the user's, or cannot be written. `command` is a name such as localformer-predict."""
    require(not path.is_dir(), f"{path} is a folder, and {command} writes a file there. Name a file.")
    check_writable(path)
    output = Output(path.with_name(f".{path.name}.{command}"), command, overwrite)
    output.check([path])
    return output


def claim_folder(path: Path, command: str, overwrite: bool = False) -> Output:
    """Refuse a non-empty folder that the command did not write. Users may add files to one that it did write."""
    require(not path.is_file(), f"{path} is a file, and {command} writes a folder there. Name a folder.")
    record = path / f".{command}"
    check_writable(record if path.is_dir() else path)
    held = next(path.glob("[!.]*"), None)  # hidden files, such as .DS_Store, are never overwritten
    if held and not (overwrite or record.exists()):
        raise UserError(
            f"{path} holds files that are not from {command}, such as {held}. "
            "Choose a new or empty folder, or add overwrite=true."
        )
    return Output(record, command, overwrite)


@contextmanager
def claim_report(
    stem: Path,
    command: str,
    overwrite: bool,
    endings: Iterable[str] = REPORT_ENDINGS,
    option: str = "--overwrite",
) -> Iterator[None]:
    """Refuse to overwrite the user's files at `stem` + each ending, then record those that the block writes."""
    check_writable(stem)
    output = Output(stem.with_name(f".{stem.name}.{command}"), command, overwrite, option)
    output.check(paths := [stem.with_name(stem.name + ending) for ending in endings])
    before = {path: path.stat().st_mtime_ns for path in paths if path.exists()}
    try:
        yield
    finally:
        for path in filter(Path.exists, paths):
            # The same content again adds no line, so a record that is kept in git does not change.
            if before.get(path) != path.stat().st_mtime_ns and not output.owns(path):
                output.note(path, path)


def _read(record: Path) -> Iterator[Written]:
    """The record's lines, except damaged ones and those whose path leads out of the folder."""
    try:
        lines = record.read_bytes().splitlines() if record.exists() else []
    except OSError as error:
        raise UserError(f"Cannot read {record}: {error.strerror}. Choose another output path.") from error
    for text in lines:
        with suppress(ValueError, TypeError):
            line = Written(**json.loads(text))
            if not Path(line.name).is_absolute() and ".." not in Path(line.name).parts:
                yield line


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""A run's folder: what it holds, whose it is, and who may write to it."""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from localformer.config.identity import differences
from localformer.errors import UserError
from localformer.files import write_text
from localformer.runs.versions import FORMAT_VERSION, check_version


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.log = path / "train.log"
        self.metrics = path / "metrics.jsonl"
        self.plot = path / "curves.png"
        self.checkpoint = path / "last.pt"
        self.result = path / "result.json"  # written last: only this file says that the run is done
        self.failure = path / "failure.txt"
        self.submission = path / "slurm.json"  # which SLURM job was last given this run
        self.wandb_id = path / "wandb_id.txt"
        self._lock = path / ".lock"

    def read_result(self) -> dict[str, Any] | None:
        return self._read(self.result)

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_text(self.result, json.dumps({"format_version": FORMAT_VERSION, **result}, indent=1) + "\n")

    def check_owner(self, settings: Mapping[str, Any]) -> None:
        """Refuse a folder that holds another experiment's work, or files that are not a run's."""
        stored = self._read(self.config)
        if not (self.checkpoint.exists() or self.result.exists()):
            return  # at most an attempt that failed before its first save
        if stored is None:
            raise UserError(
                f"{self.path} holds weights or results but no config.yaml. Choose another run_dir."
            )
        if changed := differences(stored, settings):
            raise UserError(
                f"{self.path} holds another experiment:\n  " + "\n  ".join(changed) + "\n"
                f"Choose another run_dir. To go on from these weights, also add init={self.checkpoint}"
            )

    @contextmanager
    def claim(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Be the only writer for the length of the block, and leave a note if it fails."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a")
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Set run_dir or runs_dir."
            ) from error
        with lock:
            # A POSIX lock ends with its process, even on SIGKILL, is not inherited by forked loader
            # workers, and holds across the nodes of a shared file system.
            if not _lockf(lock.fileno(), os.F_TLOCK):
                raise UserError(f"{self.path} is being trained by another process. Wait for it, or stop it.")
            self.check_owner(settings)
            self.failure.unlink(missing_ok=True)
            stored = {"format_version": FORMAT_VERSION, **settings}
            write_text(self.config, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))
            try:
                yield
            except Exception as error:
                with suppress(OSError):  # a full disk must not hide the first error
                    self.failure.write_text(f"{error}\n", encoding="utf-8")
                    with self.log.open("a", encoding="utf-8") as log:
                        log.write(f"Failed: {error}\n")
                raise

    def is_claimed(self) -> bool:
        """Whether another process is training here now."""
        if not self._lock.exists():
            return False
        with self._lock.open() as lock:
            return not _lockf(lock.fileno(), os.F_TEST)

    def _read(self, path: Path) -> dict[str, Any] | None:
        if not path.is_file():
            return None
        parse = json.loads if path.suffix == ".json" else yaml.safe_load
        try:
            content: dict[str, Any] = parse(path.read_bytes())
        except (ValueError, yaml.YAMLError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it, or choose another run_dir.") from error
        check_version(content, path)
        return content


def check_same_data(folder: RunFolder, stored: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    if stored != found:
        raise UserError(
            f"{folder.path} was trained on other data than dataset.root now holds:\n"
            f"  there: {stored}\n  here:  {found}\nRestore the data, or choose another run_dir."
        )


def _lockf(descriptor: int, command: int) -> bool:
    try:
        os.lockf(descriptor, command, 0)
    except OSError as error:
        # Any other error is a file system without locks, such as Lustre mounted without `flock`.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True

"""A run's folder: what it holds, and who may write to it."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

import yaml

from localformer.config.identity import scoring_settings
from localformer.config.schema import JobConfig
from localformer.errors import RunFailure, UserError
from localformer.files import Json, Output, write_text
from localformer.provenance.software import commit
from localformer.provenance.source import IMPORTS, Code, Snapshot, Source, digest_of_code
from localformer.provenance.versions import Change, Version, changes
from localformer.provenance.weights import read_description
from localformer.runs.failures import RankNotes, explain, is_refusal
from localformer.runs.formats import FORMAT_VERSION, is_stored, lists_its_files, read_stored
from localformer.runs.record import RunRecord

IS_CLAIMED = "{} is being trained by another process. Wait for it, or stop it."
# What a run or an evaluation writes besides the files that are attributes of `RunFolder`.
OTHER_FILES = (
    *("result-whole.json", "result-slide*.json", f"source-{'[0-9a-f]' * 12}.zip", "wandb"),
    *("per_class.csv", "confusion.png", "per_image.csv", "comparisons.csv"),
    *("extrapolation.csv", "extrapolation.png", "extrapolation.pdf"),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.command = path / "command.txt"
        self.imports = path / "imports"  # copies of the user's files
        self.code = path / "code.json"
        self.harmless = path / "harmless.json"
        self.cells = path / "cells.json"  # the finished part of an evaluation
        self.image_digests = path / "image_digests.json"  # recorded before any image was damaged
        self.log = path / "train.log"
        self.metrics = path / "metrics.jsonl"
        self.plot = path / "curves.png"
        self.checkpoint = path / "last.pt"
        self.previous_checkpoint = path / "previous.pt"  # the save before last.pt, until the run is finished
        self.damaged_checkpoint = path / "damaged.pt"
        self.best = path / "best.pt"
        self.ema = path / "ema.pt"
        self.result = path / "result.json"  # a run is finished when this exists. It is written last
        self.failure = path / "failure.txt"
        self.rank_notes = RankNotes(path)
        self.submission = path / "slurm.json"  # which SLURM job was last given this run
        self.wandb_id = path / "wandb_id.txt"
        self._lock = path / ".lock"
        self._claimed_code: Code | None = None

    def read_record(self) -> RunRecord | None:
        """The run's settings and code, from config.yaml. Where that is missing, from the result."""
        fix = "Restore it, or delete it: last.pt holds the same settings."
        if (content := read_stored(self.config, fix)) is None:
            return self.read_result()
        record = RunRecord.read(content | {"code": self.read_code()}, self.config, fix)
        return replace(
            record, is_finished=self.result.exists(), harmless=self.read_harmless(), folder=self.path
        )

    def read_result(self, scored_as: JobConfig | None = None) -> RunRecord | None:
        """With `scored_as`, the result that was scored as those settings ask, which may have been set aside."""
        result = _read_result(self.result)
        if result and scored_as and result.scoring != scoring_settings(scored_as):
            result = _read_result(self._set_aside(scored_as))
        return result and replace(result, harmless=self.read_harmless(), folder=self.path)

    def write_result(self, result: RunRecord) -> None:
        if (earlier := self.read_result()) and earlier.scoring != result.scoring:
            write_text(self._set_aside(earlier.config), self.result.read_text(encoding="utf-8"))
        if code := (about := self._about_code()).get("files"):
            history = {key: about[key] for key in ("began", "resumed_with") if key in about}
            details = dict(result.details) | {"code_digest": digest_of_code(code)} | history
            result = replace(result, facts=replace(result.facts, code=code), details=details)
        write_text(self.result, json.dumps(result.content(), indent=1) + "\n")

    def write_image_digests(self, digests: dict[str, int]) -> None:
        write_text(self.image_digests, json.dumps({"format_version": FORMAT_VERSION, "files": digests}))

    def read_code(self) -> Code | None:
        """The digests of the code that the run began with. None before format 4."""
        return self._about_code().get("files")

    def read_version(self) -> Version | None:
        code = self.read_code()
        return Version(code, self.path, self.read_harmless()) if code else None

    def _about_code(self) -> Json:
        return read_stored(self.code, "Restore it. Without it, the run's code is not checked.") or {}

    def read_harmless(self) -> list[Change]:
        return [Change(*each) for declaration in self._declarations() for each in declaration["changes"]]

    def declare_harmless(self, changes: list[Change], about: Json) -> None:
        _write_json(self.harmless, {"declarations": [*self._declarations(), about | {"changes": changes}]})

    def _declarations(self) -> list[Json]:
        stored = read_stored(self.harmless, "Delete it, and declare the changes again.")
        return stored.get("declarations", []) if stored else []

    def weights(self) -> Path:
        """The checkpoint that `load(RUN)` opens: last.pt, unless the run's result has chosen best.pt."""
        with suppress(UserError):  # a damaged result must not keep the weights from being read
            if (result := _read_result(self.result)) and result.details.get("chosen") == self.best.name:
                return self.best
        return self.checkpoint

    def earlier_checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step}.pt"

    def earlier_checkpoints(self) -> list[Path]:
        """The step-N.pt files, which the run keeps until it finishes without collapsing."""
        return [path for path in self.path.glob("step-*.pt") if self.has_written(path)]

    @property
    def removable(self) -> Output:
        """The record of the files that the run may delete. It deletes no others."""
        return Output(self.path / ".localformer-run", "this run", overwrite=True)

    def has_written(self, checkpoint: Path) -> bool:
        if self.removable.owns(checkpoint):
            return True
        return not lists_its_files(read_description(checkpoint).get("format_version"))

    def own_files(self) -> set[Path]:
        """What the run has written here, as opposed to the user."""
        named = {path for path in vars(self).values() if isinstance(path, Path)} - {self.path, self.imports}
        others = [path for pattern in OTHER_FILES for path in self.path.glob(pattern)]
        recorded = [(removable := self.removable).record, *filter(removable.owns, removable.written)]
        found = named.union(others, recorded, self.rank_notes.paths(), self.earlier_checkpoints())
        return set(filter(Path.exists, found))

    def _set_aside(self, config: JobConfig) -> Path:
        return self.path / f"result-{'-'.join(map(str, scoring_settings(config).values())) or 'whole'}.json"

    def foreign_file(self) -> Path | None:
        """One of the folder's files, if the folder is not that of a run."""
        file = next(self.path.glob("[!.]*"), None)
        # Any of our commands leaves the lock and the log.
        if file is None or (self._lock.exists() and self.log.exists()):
            return None
        has_record = is_stored(self.config) or is_stored(self.result) or self.submission.exists()
        return None if has_record or "format_version" in read_description(self.checkpoint) else file

    def mark_as_ours(self) -> None:
        """After this, a run may start here although the folder holds the user's files."""
        for path in (self._lock, self.log):
            path.touch()

    def has_work(self) -> bool:
        return any(map(Path.exists, (self.checkpoint, self.previous_checkpoint, self.result, self.cells)))

    @contextmanager
    def claim(self, code: Code | None = None) -> Iterator[None]:
        """Lock the folder for the block. `code` is the code as it was when the command started.

        A failure leaves a note. A command that is refused before `begin` leaves the folder as it was, except
        under SLURM, where the note is the only way for the reason to reach the user.
        """
        try:
            created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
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
                raise UserError(IS_CLAIMED.format(self.path))
            self.rank_notes.clear()
            self._claimed_code = code
            lock.truncate(0)
            try:
                yield
            except Exception as error:
                cause = self.rank_notes.earliest() or error
                with suppress(OSError, UserError):  # a full disk must not hide the first error
                    self.rank_notes.clear()
                    has_begun = self._lock.stat().st_size > 0
                    if has_begun or not is_refusal(cause) or self.submission.exists():
                        self.note_failure(explain(cause))
                    elif created:
                        self._remove(created)
                if cause is not error:
                    raise cause from None
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise RunFailure(
                        f"Cannot write to {self.path}: {error.strerror}. Free some space, then repeat the command."
                    ) from error
                raise

    def describe(self, config: JobConfig, source: Source) -> None:
        """Write config.yaml and code.json. A run that has begun keeps its first format and its original code."""
        stored = self.read_record() if self.has_work() else None
        first_format = stored.first_format if stored else FORMAT_VERSION
        formats = {"format_version": FORMAT_VERSION, "first_format": first_format}
        write_text(self.config, yaml.safe_dump(formats | asdict(config), sort_keys=False, allow_unicode=True))
        if not self.has_work():
            began = datetime.now(UTC).isoformat()
            about = {"digest": digest_of_code(source.code), "commit": commit(), "began": began}
            _write_json(self.code, about | {"files": source.code})

    def begin(self, config: JobConfig) -> None:
        """Mark the start of the work, after all checks. Any rank's process may call this, within a `claim`."""
        snapshot = Snapshot()
        source = snapshot.source(config, self.read_code()) if self.has_work() else snapshot.running(config)
        if self._claimed_code and (edited := changes(self._claimed_code, snapshot.source(config).code)):
            raise UserError(
                f"{', '.join(each.file for each in edited)} changed while this command was starting, so it is "
                "not known which code it runs. Repeat the command."
            )
        if not self.has_work():
            self._start_anew(source)
        self.describe(config, source)
        if config.command:
            write_text(self.command, f"{config.command}\n")
        digest, about = digest_of_code(source.code), self._about_code()
        # The digests differ only if a change was declared harmless.
        if about.get("digest", digest) != digest and not self.result.exists():
            _write_json(self.code, about | {"resumed_with": sorted({digest, *about.get("resumed_with", ())})})
        if not (archive := self.path / f"source-{digest}.zip").exists():
            self._write_removable(archive, source.zipped())
        self.failure.unlink(missing_ok=True)
        if self._lock.exists():
            os.truncate(self._lock, 1)  # the mark that `claim` reads. Opening the file would release the lock

    def _start_anew(self, source: Source) -> None:
        """Remove the files of an earlier attempt that saved no checkpoint, and copy the user's modules."""
        self.removable.clear()
        for name, text in source.files.items():
            if name.startswith(IMPORTS):
                self._write_removable(self.path / name, text)

    def _write_removable(self, path: Path, content: bytes) -> None:
        with self.removable.writing(path) as partial:
            partial.write_bytes(content)

    def note_failure(self, cause: str) -> None:
        self.failure.write_text(f"{cause}\n", encoding="utf-8", errors="backslashreplace")
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"Failed: {cause}\n")

    def read_failure(self) -> str | None:
        if self.failure.exists():
            return self.failure.read_text(encoding="utf-8", errors="replace").strip() or "The disk was full."
        note = self.rank_notes.earliest()
        return None if note is None else str(note)

    def _remove(self, created: list[Path]) -> None:
        for path in (self.log, self._lock):
            path.unlink(missing_ok=True)
        for folder in created:
            folder.rmdir()

    def is_claimed(self) -> bool:
        """Whether another process is training here now."""
        if not self._lock.exists():
            return False
        with self._lock.open() as lock:
            return not _lockf(lock.fileno(), os.F_TEST)


def weights_file(source: str | Path) -> Path:
    """The checkpoint that a user means by a file, or by a run's folder."""
    path = Path(source).expanduser()
    return RunFolder(path).weights() if path.is_dir() else path


def _write_json(path: Path, content: Json) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def _read_result(path: Path) -> RunRecord | None:
    fix = "Delete it and repeat the command, which scores the checkpoint again."
    content = read_stored(path, fix)
    return None if content is None else RunRecord.read(content, path, fix, is_result=True)


def _lockf(descriptor: int, command: int) -> bool:
    try:
        os.lockf(descriptor, command, 0)
    except OSError as error:
        # Any other error is a file system without locks, such as Lustre mounted without `flock`.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True

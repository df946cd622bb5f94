"""Versions of the code: whether two differ, in which functions and classes, and the changes declared harmless."""

import ast
import shlex
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from localformer.errors import first_few
from localformer.provenance.reach import TOP_LEVEL, bound_name
from localformer.provenance.source import IMPORTS, Code, Source, digest_of_code, file_and_part
from localformer.provenance.syntax import meaning
from localformer.user_modules import parse


class Change(NamedTuple):
    """The digests of one file, or of a part of one, in two versions of the code. None: that version lacks it."""

    file: str
    there: str | None
    here: str | None


@dataclass(frozen=True)
class Version:
    code: Code
    source: Source | Path | None = None  # today's files, or the folder of the run that kept them
    harmless: Sequence[Change] = ()  # as declared in that folder

    @classmethod
    def of(cls, source: Source) -> "Version":
        return cls(source.code, source)

    @cached_property
    def digest(self) -> str:
        return digest_of_code(self.code)

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        """The source files by name. Empty if the run's source archive is missing or damaged."""
        if not isinstance(self.source, Path):
            return self.source.files if self.source else {}
        try:
            with zipfile.ZipFile(self.source / f"source-{self.digest}.zip") as archive:
                return {name: archive.read(name) for name in archive.namelist()}
        except (OSError, zipfile.BadZipFile):
            return {}


@dataclass(frozen=True)
class OtherCode:
    """Two versions that are not the same code. As text it says what differs, as in `ideas.py: local2`."""

    there: Version
    here: Version
    keys: list[str]  # of `Code`

    def __str__(self) -> str:
        parts: dict[str, list[str]] = defaultdict(list)
        for file, part in map(file_and_part, self.keys):
            parts[file.removeprefix(IMPORTS)] += [part] if part else self._changed_in(file)
        shown = (first_few(list(dict.fromkeys(names)), 6, ", ") for names in parts.values())
        return first_few(
            [f"{file}: {names}" if names else file for file, names in zip(parts, shown, strict=True)], 8
        )

    def _changed_in(self, file: str) -> list[str]:
        if file not in self.there.files or file not in self.here.files:
            return []
        there, here = (_definitions(version.files[file], file) for version in (self.there, self.here))
        return [name for name in there | here if there.get(name) != here.get(name)]


@lru_cache(maxsize=256)
def _definitions(text: bytes, file: str) -> dict[str, str]:
    """The meaning of each function, class and variable at the top of a file, by its name."""
    found: dict[str, str] = defaultdict(str)
    for statement in parse(text, file).body:
        unnamed = "its imports" if isinstance(statement, ast.Import | ast.ImportFrom) else TOP_LEVEL
        found[bound_name(statement) or unnamed] += meaning(statement)
    return {name: text for name, text in found.items() if text}


def changes(
    there: Code, here: Code, harmless: Sequence[Change] = (), shared_only: bool = False
) -> list[Change]:
    """The changed files. `shared_only` ignores files that only one side has, as with runs of different models."""
    files = there.keys() & here.keys() if shared_only else there.keys() | here.keys()
    found = (Change(file, there.get(file) or None, here.get(file) or None) for file in sorted(files))
    return [
        each
        for each in found
        if each.there != each.here and each.here not in equivalents(each.file, each.there, harmless)
    ]


def other_code(there: Version | None, here: Version | None, shared_only: bool = False) -> OtherCode | None:
    """How two versions differ. None if they are the same, or if either is unknown."""
    if (
        there
        and here
        and (found := changes(there.code, here.code, [*there.harmless, *here.harmless], shared_only))
    ):
        return OtherCode(there, here, [each.file for each in found])
    return None


def equivalents(file: str, digest: str | None, harmless: Sequence[Change]) -> set[str | None]:
    """The digests of a file that harmless changes lead to, in either direction."""
    found, pairs = {digest}, [{each.there, each.here} for each in harmless if each.file == file]
    for _ in pairs:
        reached = (found - {None}) | {digest}  # two files are not alike because either may be left out
        found = found.union(*(pair for pair in pairs if pair & reached))
    return found


def accept_command(versions: Iterable[Version], imports: Sequence[str] = ()) -> str:
    """The command that declares these versions equivalent, for their own runs only. `imports` are the current ones."""
    versions, here = list(versions), Path.cwd()
    folders = [each.source for each in versions if isinstance(each.source, Path)]
    runs = [str(path.relative_to(here) if path.is_relative_to(here) else path) for path in folders]
    words = dict.fromkeys([*runs, *(each.digest for each in versions)])
    return shlex.join(["localformer-accept", *words, *(["--imports", *imports] if imports else [])])

"""How two versions of the code differ, and which differences their user has declared harmless."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from localformer.errors import first_few
from localformer.runs.source import Code, version


class Change(NamedTuple):
    """Of one file, between two digests. None stands for a version that lacks the file."""

    file: str
    there: str | None
    here: str | None


class OtherCode(NamedTuple):
    """Two versions that are not the same code."""

    there: str
    here: str
    files: list[str]


def changes(
    there: Code, here: Code, harmless: Sequence[Change] = (), shared_only: bool = False
) -> list[Change]:
    """With `shared_only`, a file that only one has is no change. Runs of different models have such files."""
    files = there.keys() & here.keys() if shared_only else there.keys() | here.keys()
    found = (Change(file, there.get(file), here.get(file)) for file in sorted(files))
    return [
        each
        for each in found
        if each.there != each.here and each.here not in equivalents(each.file, each.there, harmless)
    ]


def other_code(
    there: Code | None, here: Code | None, harmless: Sequence[Change] = (), shared_only: bool = False
) -> OtherCode | None:
    """Code that is not known differs from nothing."""
    if not (there and here and (found := changes(there, here, harmless, shared_only))):
        return None
    return OtherCode(version(there), version(here), [each.file for each in found])


def equivalents(file: str, digest: str | None, harmless: Sequence[Change]) -> set[str | None]:
    """The digests of a file that harmless changes lead to, in either direction."""
    found, pairs = {digest}, [{each.there, each.here} for each in harmless if each.file == file]
    for _ in pairs:
        reached = (found - {None}) | {digest}  # two files are not alike because either may be left out
        found = found.union(*(pair for pair in pairs if pair & reached))
    return found


def ways_on(found: Iterable[OtherCode], runs: Path | str, imports: Sequence[str] = ()) -> str:
    """The files that differ, and what to do about them. `runs` holds the runs, and `imports` are today's."""
    found = list(found)
    files = sorted({file for each in found for file in each.files})
    versions = dict.fromkeys(digest for each in found for digest in (each.there, each.here))
    command = ["localformer-accept", str(runs), *versions, *(["--imports", *imports] if imports else [])]
    return (
        f"These files differ: {first_few(files, 20, ', ')}.\n"
        "Either train anew, in another run_dir, runs_dir or RUNS. Or, if the change cannot affect a result, "
        f"declare it harmless for the whole folder:\n  {shlex.join(command)}"
    )

"""`localformer-accept`: declaring that versions of the code give the same results."""

import argparse
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path

from localformer.errors import UserError, reporting_errors, require
from localformer.runs.folder import RunFolder
from localformer.runs.record import RunRecord
from localformer.runs.reuse import run_folders
from localformer.runs.source import Change, Code, Snapshot, changes, commit, equivalents, version


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Declare a change of the code harmless, for every run in a folder. The runs record that.",
        epilog="A command that meets a run of other code prints this one, with the versions.",
    )
    parser.add_argument("runs", type=Path, help="a folder of runs, searched to any depth")
    parser.add_argument("versions", nargs="+", help="two or more digests: of runs in it, or of today's code")
    parser.add_argument("--imports", nargs="+", default=[], help="today's modules, if the runs name others")
    parser.add_argument("--reason", default="", help="it is recorded with the declaration")
    given = parser.parse_args()
    with reporting_errors():
        runs = _runs_with_code(given.runs.expanduser())
        harmless = _changes_between(given.versions, _known_versions(runs, given.imports))
        about = {
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "commit": commit(),
            "versions": given.versions,
            "reason": given.reason,
        }
        count = 0
        for folder, record in runs:
            if own := [each for each in harmless if _concerns(each, record, harmless)]:
                folder.declare_harmless(own, about)
                count += 1
        files = ", ".join(dict.fromkeys(each.file for each in harmless))
        print(f"Declared harmless for {count} run(s) in {given.runs}: the changes to {files}.")


def _runs_with_code(root: Path) -> list[tuple[RunFolder, RunRecord]]:
    runs = []
    for folder in run_folders(root):
        with suppress(UserError):  # a damaged run is reported by the commands that read it
            if (record := folder.read_record()) and record.facts.code:
                runs.append((folder, record))
    require(runs, f"No run in {root} has recorded its code. Give the folder of your runs, such as runs.")
    return runs


def _known_versions(runs: list[tuple[RunFolder, RunRecord]], imports: list[str]) -> dict[str, Code]:
    snapshot, found = Snapshot(), []
    for _, record in runs:
        found.append(record.facts.code or {})
        for names in (record.config.imports, imports):
            with suppress(UserError):  # the run's modules may be gone
                found.append(snapshot.source(replace(record.config, imports=names)).code)
    return {version(code): code for code in found}


def _changes_between(versions: list[str], known: dict[str, Code]) -> list[Change]:
    for each in versions:
        require(
            each in known,
            f"{each} is not the code of a run in that folder, and not today's. If the code has changed again, "
            "repeat the command that printed this one.",
        )
    found = [
        each for first, second in combinations(versions, 2) for each in changes(known[first], known[second])
    ]
    require(found, "Give at least two different versions.")
    return list(dict.fromkeys(found))


def _concerns(change: Change, record: RunRecord, harmless: list[Change]) -> bool:
    own = (record.facts.code or {}).get(change.file)
    is_new = change.here not in equivalents(change.file, change.there, record.harmless)
    return is_new and own in equivalents(change.file, change.there, [*record.harmless, *harmless])


if __name__ == "__main__":
    main()

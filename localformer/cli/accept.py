"""`localformer-accept`: declaring that versions of the code give the same results."""

import argparse
import re
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from localformer.errors import UserError, reporting_errors, require
from localformer.provenance.software import commit
from localformer.provenance.source import Code, Snapshot, digest_of_code
from localformer.provenance.versions import Change, changes, equivalents
from localformer.runs.finding import run_folders
from localformer.runs.folder import RunFolder
from localformer.runs.record import RunRecord


class Known(NamedTuple):
    code: Code
    job: tuple[str, str]  # the task and the model, which decide what counts as the run's code


def main() -> None:
    parser = argparse.ArgumentParser(
        usage="%(prog)s RUN [RUN ...] DIGEST DIGEST [DIGEST ...] [options]",
        description="Declare a change of the code harmless for some runs. Tables mark the scores it affects.",
        epilog="When a run's code differs from today's, the error prints this command with its arguments.",
    )
    parser.add_argument(
        "words",
        nargs="+",
        metavar="RUN or DIGEST",
        help="runs, or folders of runs; then the digests of two or more versions: theirs, or today's",
    )
    parser.add_argument("--imports", nargs="+", default=[], help="today's modules, if the runs name others")
    parser.add_argument("--reason", default="", help="why the change is harmless; stored with the runs")
    given = parser.parse_args()
    versions = [word for word in given.words if re.fullmatch("[0-9a-f]+", word) and not Path(word).is_dir()]
    with reporting_errors():
        runs = _runs_with_code([Path(word).expanduser() for word in given.words if word not in versions])
        harmless = _changes_between(versions, _known_versions(runs, given.imports))
        date = datetime.now(UTC).isoformat(timespec="seconds")
        about = {"date": date, "commit": commit(), "versions": versions, "reason": given.reason}
        count = 0
        for folder, record in runs:
            if own := [each for each in harmless if _concerns(each, record, harmless)]:
                folder.declare_harmless(own, about)
                count += 1
        files = ", ".join(dict.fromkeys(each.file for each in harmless))
        print(f"Declared harmless for {count} run(s): the changes to {files}.")


def _runs_with_code(roots: list[Path]) -> list[tuple[RunFolder, RunRecord]]:
    require(roots, "Give the runs, or their folder, before the digests.")
    runs = {}
    for root in roots:
        require(root.is_dir(), f"{root} is neither a folder nor the digest of a version.")
        for folder in run_folders(root):
            with suppress(UserError):  # a damaged run is reported by the commands that read it
                if (record := folder.read_record()) and record.facts.code:
                    runs[folder.path.resolve()] = folder, record
    require(runs, f"No run in {roots[0]} has recorded its code. Give the folder of your runs, such as runs.")
    return list(runs.values())


def _known_versions(runs: list[tuple[RunFolder, RunRecord]], imports: list[str]) -> dict[str, Known]:
    snapshot, found = Snapshot(), []
    for _, record in runs:
        job = record.config.task, getattr(record.config.model, "full_name", "")
        found.append(Known(record.facts.code or {}, job))
        for names in (record.config.imports, imports):
            with suppress(UserError):  # the run's modules may be gone
                today = snapshot.source(replace(record.config, imports=names), record.facts.code)
                found.append(Known(today.code, job))
    return {digest_of_code(each.code): each for each in found}


def _changes_between(versions: list[str], known: dict[str, Known]) -> list[Change]:
    for each in versions:
        require(
            each in known,
            f"{each} is not the code of a run that you named, and not today's. If the code has changed again, "
            "repeat the command that suggested localformer-accept, to get the new digests.",
        )
    found = [
        change
        for first, second in combinations(map(known.__getitem__, versions), 2)
        # If a file affects only one of the two models, its absence from the other is not a change.
        for change in changes(first.code, second.code, shared_only=first.job != second.job)
    ]
    require(found, "Give at least two different versions.")
    return list(dict.fromkeys(found))


def _concerns(change: Change, record: RunRecord, harmless: list[Change]) -> bool:
    own = (record.facts.code or {}).get(change.file) or None
    is_new = change.here not in equivalents(change.file, change.there, record.harmless)
    return is_new and own in equivalents(change.file, change.there, [*record.harmless, *harmless])


if __name__ == "__main__":
    main()

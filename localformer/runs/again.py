"""Moving an earlier run aside when `again=true` trains it anew."""

from itertools import count
from pathlib import Path

from localformer.errors import UserError, require
from localformer.runs.folder import IS_CLAIMED, RunFolder
from localformer.runs.formats import is_stored

KEPT = "-earlier"  # the suffix, before a number, of a run that was moved aside


def set_aside(folder: RunFolder, reason: str) -> None:
    """Move the run to the next free name beside its own. Any other files in its folder stay where they are."""
    require(not folder.is_claimed(), IS_CLAIMED.format(folder.path))
    names = (folder.path.with_name(f"{folder.path.name}{KEPT}{number}") for number in count(1))
    target = next(path for path in names if not path.exists())
    own = folder.own_files() | _evaluations(folder)
    try:
        files = (path for path in folder.path.rglob("*") if not path.is_dir())
        if all(own.intersection([path, *path.parents]) for path in files):
            folder.path.rename(target)
        else:
            # The result goes first. If this is interrupted, what is left then counts as unfinished, and is moved again.
            for path in sorted(own, key=lambda path: (path != folder.result, path.suffix != ".pt")):
                (moved := target / path.relative_to(folder.path)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(moved)
            folder.mark_as_ours()
    except OSError as error:
        raise UserError(
            f"Cannot move {folder.path} aside: {error.strerror}. Choose another run_dir."
        ) from error
    print(f"The earlier run is kept as {target}. {reason}", flush=True)


def _evaluations(run: RunFolder) -> set[Path]:
    """The evaluations inside the run, which belong to its weights."""
    inner = (path.parent for path in run.path.glob("*/config.yaml") if is_stored(path))
    records = {path: record for path in inner if (record := RunFolder(path).read_record())}
    return {path for path, each in records.items() if each.source("checkpoint").parent.name == run.path.name}

"""Moving an earlier run aside when `again=true` trains it anew."""

import glob
from itertools import count
from pathlib import Path

from localformer.errors import UserError, require
from localformer.runs.folder import RunFolder
from localformer.runs.formats import is_stored

KEPT = "-earlier"  # the suffix, before a number, of a run that was moved aside
# What a run or an evaluation writes besides the files that `RunFolder` names.
OTHER_FILES = (
    *(
        ".lock",
        ".rank-*",
        ".localformer-run",
        "damaged.pt",
        "result-whole.json",
        "result-slide*.json",
        "wandb",
    ),
    *("per_class.csv", "confusion.png", "per_image.csv", "comparisons.csv"),
    *("extrapolation.csv", "extrapolation.png", "extrapolation.pdf", f"source-{'[0-9a-f]' * 12}.zip"),
)


def set_aside(folder: RunFolder, reason: str) -> None:
    """Move the run to the next free name beside its own. Any other files in its folder stay where they are."""
    require(
        not folder.is_claimed(),
        f"{folder.path} is being trained by another process. Wait for it, or stop it.",
    )
    names = (folder.path.with_name(f"{folder.path.name}{KEPT}{number}") for number in count(1))
    target, own = next(path for path in names if not path.exists()), _own_files(folder)
    try:
        if all(
            own.intersection([path, *path.parents]) for path in folder.path.rglob("*") if not path.is_dir()
        ):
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


def _own_files(folder: RunFolder) -> set[Path]:
    """With the evaluations inside the run, which belong to its weights."""
    named = {path for path in vars(folder).values() if isinstance(path, Path)} - {folder.path, folder.imports}
    patterns = {path for pattern in OTHER_FILES for path in folder.path.glob(pattern)}
    recorded = set(filter((removable := folder.removable).owns, removable.written))
    inner = (RunFolder(path.parent) for path in folder.path.glob("*/config.yaml") if is_stored(path))
    evaluations = {each.path for each in inner if _scores(each, folder)}
    return {
        path for path in {*named, *patterns, *recorded, *folder.earlier_checkpoints()} if path.exists()
    } | evaluations


def _scores(evaluation: RunFolder, run: RunFolder) -> bool:
    record = evaluation.read_record()
    return record is not None and Path(getattr(record.config, "checkpoint", "")).parent.name == run.path.name


def with_earlier_runs(path: Path) -> list[Path]:
    """The folder `path`, and then its earlier runs that were moved aside."""
    return [path, *sorted(path.parent.glob(f"{glob.escape(path.name)}{KEPT}[0-9]*"))]

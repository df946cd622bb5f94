"""Where an earlier run is kept when `again=true` trains it anew."""

import glob
from itertools import count
from pathlib import Path

from localformer.errors import UserError, require
from localformer.runs.folder import RunFolder

KEPT = "-earlier"  # the suffix, before a number, of a run that was moved aside


def set_aside(folder: RunFolder) -> Path:
    """Move the run to the next free name beside its own, and return that."""
    require(
        not folder.is_claimed(),
        f"{folder.path} is being trained by another process. Wait for it, or stop it.",
    )
    names = (folder.path.with_name(f"{folder.path.name}{KEPT}{number}") for number in count(1))
    try:
        return folder.path.rename(next(path for path in names if not path.exists()))
    except OSError as error:
        raise UserError(
            f"Cannot move {folder.path} aside: {error.strerror}. Choose another run_dir."
        ) from error


def with_earlier_runs(path: Path) -> list[Path]:
    """The folder `path`, and then its earlier runs that were moved aside."""
    return [path, *sorted(path.parent.glob(f"{glob.escape(path.name)}{KEPT}[0-9]*"))]

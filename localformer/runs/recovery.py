"""Going back to the save before a damaged checkpoint."""

import logging
import zipfile
from pathlib import Path

from localformer.errors import RunFailure
from localformer.runs.folder import RunFolder

log = logging.getLogger(__name__)


def whole_checkpoint(folder: RunFolder) -> Path | None:
    """The checkpoint to resume from: last.pt, or previous.pt if last.pt is damaged. None in a new run."""
    last, previous = folder.checkpoint, folder.previous_checkpoint
    if not (last.exists() or previous.exists()):
        return None
    if (fault := damage(last) if last.exists() else "it is missing") is None:
        return last
    if not previous.exists() or damage(previous):
        raise RunFailure(
            f"{last} is damaged ({fault}), and there is no whole {previous.name}. "
            f"Restore it from a backup, or delete {folder.path} to start again."
        )
    log.warning(f"{last} is damaged ({fault}). The run goes back to {previous.name}, the save before it.")
    return previous


def recover_checkpoint(folder: RunFolder) -> None:
    """Replace a damaged or missing last.pt with previous.pt."""
    if whole_checkpoint(folder) == folder.previous_checkpoint:
        if folder.checkpoint.exists():
            folder.checkpoint.replace(folder.damaged_checkpoint)
        folder.previous_checkpoint.replace(folder.checkpoint)


def damage(path: Path) -> str | None:
    """What is wrong with the file, or None if it is whole."""
    try:
        with zipfile.ZipFile(path) as archive:
            bad = archive.testzip()
    except Exception as error:  # a flipped bit in the zip's own tables raises many kinds
        return f"{error}"
    return None if bad is None else f"the checksum of {bad} is wrong"

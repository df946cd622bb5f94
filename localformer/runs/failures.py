"""Why a job failed: the text of an error, and the notes that its ranks leave."""

import sys
import time
import traceback
from pathlib import Path

from localformer.errors import RunFailure, UserError

OUT_OF_MEMORY = "Halve train.micro_batch_size, or set train.activation_checkpointing=true."


def explain(error: BaseException) -> str:
    """The error as text, with the cause in the first line. An unexpected error keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or "out of memory" in cause or "can't allocate memory" in cause:
        cause += f"\nThe memory is full. {OUT_OF_MEMORY}"
    elif "shared memory" in cause or "/torch_" in cause:
        cause += "\nThe loader's workers need more room in /dev/shm. Enlarge it, or lower train.workers."
    return f"{cause}\n{''.join(traceback.format_exception(error)).rstrip()}"


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, UserError) and not isinstance(error, RunFailure)


def explain_kill(name: str) -> str:
    """For a process that a signal ended. The kernel sends SIGKILL when the memory is full."""
    advice = " Unless a user did it, memory ran out: ask for more, or lower train.workers."
    return f"was killed by {name}.{advice if name == 'SIGKILL' else ''}"


class RankNotes:
    """The errors of the ranks, as files in the run's folder, so that the first node can read those of other nodes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def note_error(self, rank: int, error: Exception) -> None:
        kind = "refusal" if is_refusal(error) else "failure"
        self._write(f"{time.time_ns():020}-{rank}.{kind}", f"Rank {rank} failed: {explain(error)}")

    def note_death(self, rank: int, cause: str) -> None:
        """Note a rank's death. The note sorts first, since it explains the other ranks' earlier connection errors."""
        self._write(f"{0:020}-{rank}.failure", f"Rank {rank} {cause}")

    def earliest(self) -> UserError | None:
        for path in self.paths():
            if text := path.read_text(encoding="utf-8", errors="replace"):
                return UserError(text) if path.suffix == ".refusal" else RunFailure(text)
        return None

    def clear(self) -> None:
        for path in self.paths():
            path.unlink(missing_ok=True)

    def paths(self) -> list[Path]:
        return sorted(self.folder.glob(".rank-*"))

    def _write(self, name: str, text: str) -> None:
        try:
            (self.folder / f".rank-{name}").write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError:  # on a full disk, the console still gets the cause
            print(text, file=sys.stderr, flush=True)

"""The weights that a run keeps beside last.pt."""

from pathlib import Path

from torch import nn

from localformer.files import Json
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import EMA, Line
from localformer.runs.record import RunRecord
from localformer.weights.saved import SavedModel, read_checkpoint, write_checkpoint


class OtherWeights:
    """The averaged weights in ema.pt, and the best weights in best.pt.

    Each file loads wherever last.pt does and holds its own scores, but cannot resume a run. Only the main rank
    has one of these.
    """

    def __init__(self, folder: RunFolder, metadata: SavedModel) -> None:
        self.folder, self.metadata = folder, metadata
        # Read the best score from best.pt itself: a run that was killed after writing it resumes from an earlier step.
        is_resumed = folder.checkpoint.exists() and folder.has_written(folder.best)
        self.best: Line | None = read_checkpoint(folder.best)["scores"] if is_resumed else None

    def take_over_best(self, source: RunFolder, record: RunRecord) -> None:
        """With `continue_from`, start from the source run's best.pt, which may hold a fitted linear probe."""
        if record.training.train.keep_best and source.has_written(source.best):
            content = read_checkpoint(source.best)
            self.best = content["scores"]
            write_checkpoint(self.folder.removable.writing(self.folder.best), {**content, **record.content()})

    def keep(
        self, record: RunRecord, step: int, scores: Line, model: nn.Module, averaged: nn.Module | None
    ) -> None:
        """Update ema.pt and best.pt after an evaluation. `scores` covers both the model and its EMA."""
        if self.folder.result.exists():  # a finished run that is scored in another way
            return
        shared = {"step": step, "num_images": scores["num_images"]}
        if averaged is not None:
            own = {key.removeprefix(EMA): value for key, value in scores.items() if key.startswith(EMA)}
            self._write(self.folder.ema, record, averaged, shared | own)
        key = record.score_key
        if record.training.train.keep_best and (self.best is None or scores[key] > self.best[key]):
            self.best = shared | {key: scores[key], "chosen_on": "validation"}
            self._write(self.folder.best, record, model, self.best)

    def _write(self, path: Path, record: RunRecord, model: nn.Module, scores: Json) -> None:
        state = {"model": model.state_dict(), "scores": scores, **self.metadata.description()}
        write_checkpoint(self.folder.removable.writing(path), state | record.content())

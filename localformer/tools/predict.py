"""`localformer-predict`, for both tasks. An image that cannot be read is reported after all the others are done."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from tqdm import tqdm

from localformer.config.schema import PredictConfig
from localformer.data.images import report_left_out
from localformer.data.loader import in_workers
from localformer.data.sampling import BatchIndices, evaluation_batches
from localformer.errors import UserError
from localformer.tools.labels import Labeller
from localformer.training.ranks import Ranks
from localformer.weights.rebuilding import open_weights


class Predictor(Protocol):
    """What differs between the tasks. Its constructor refuses an output that it may not write."""

    paths: Sequence[Path]
    batch_size: int

    def read(self, path: Path) -> np.ndarray:
        """uint8 [H, W, 3]. It is called in a loader's worker."""

    def add(self, images: dict[int, np.ndarray]) -> None:
        """Predict for a batch, whose keys are indices of `paths`."""

    def finish(self) -> None: ...


def predict(config: PredictConfig, paths: Sequence[Path]) -> None:
    saved, ranks = open_weights(config.checkpoint), Ranks.alone()
    predictor: Predictor
    if saved.task == "segmentation":
        from localformer.tools.masks import MaskWriter  # only this task imports mmseg

        predictor = MaskWriter(config, saved, paths, ranks.device)
    else:
        predictor = Labeller(config, saved, paths, ranks.device)
    index_batches = evaluation_batches(len(predictor.paths), predictor.batch_size)
    faults: list[str] = []
    stream = in_workers(partial(_read, predictor), index_batches, ranks.workers(), ranks.device)
    with closing(stream):
        for _, (images, errors) in tqdm(stream, total=len(index_batches), unit="batch", disable=None):
            faults += errors
            if images:
                predictor.add(images)
    predictor.finish()
    report_left_out(faults, len(predictor.paths))


def _read(predictor: Predictor, index_batch: BatchIndices) -> tuple[dict[int, np.ndarray], list[str]]:
    """The pixels of the images that could be read, by index, and an error for each of the others."""
    images, errors = {}, []
    for index in index_batch.indices.tolist():
        try:
            images[index] = predictor.read(predictor.paths[index])
        except UserError as error:
            errors.append(str(error))
    return images, errors

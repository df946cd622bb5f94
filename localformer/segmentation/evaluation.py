"""Scoring masks by mmseg's IoU. Counts are whole numbers, so any number of ranks gives the same score."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from mmseg.evaluation import IoUMetric
from tabulate import tabulate
from torch import Tensor

from localformer.config.schema import EvaluationConfig, SegmentationData
from localformer.config.sizes import shortfall
from localformer.data.loader import in_workers
from localformer.data.masks import IGNORED
from localformer.data.pairs import Pairs, check_pairs, open_validation_pairs
from localformer.data.sampling import BatchIndices, evaluation_batches
from localformer.errors import UserError, require
from localformer.files import Json
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import format_scores
from localformer.segmentation.model import Segmenter, WholeView, rebuild_segmenter
from localformer.text import write_csv
from localformer.training.context import StopFlag, Stopped
from localformer.training.precision import Precision
from localformer.training.ranks import Ranks
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)


def areas(guess: Tensor, truth: Tensor, classes: int) -> Tensor:
    """int64 [4, classes]: the pixels in the intersection, the union, the guess and the truth."""
    # In parts, because mmseg counts in float32.
    parts = zip(guess.flatten().split(2**22), truth.flatten().split(2**22), strict=True)
    counts = [torch.stack(IoUMetric.intersect_and_union(*part, classes, IGNORED)).long() for part in parts]
    return torch.stack(counts).sum(0)


@contextmanager
def _without_kernel_search() -> Iterator[None]:
    """cuDNN would search again for every image size."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@torch.no_grad()
def count_areas(
    model: Segmenter, view: WholeView, pairs: Pairs, ranks: Ranks, workers: int, stop: StopFlag | None = None
) -> Tensor:
    """Sum `areas` over all images, each at its own size. With `stop`, a signal makes all ranks raise `Stopped`."""

    def prepare(index_batch: BatchIndices) -> tuple[Tensor, Tensor]:
        image, labels = pairs.pair(index_batch.indices[0])
        return view.pixels(image), torch.from_numpy(labels)

    total = torch.zeros(4, model.num_classes, dtype=torch.int64)
    index_batches = evaluation_batches(len(pairs), 1, ranks.rank, ranks.world)
    stream = in_workers(prepare, index_batches, workers, ranks.device)
    with _without_kernel_search(), closing(stream):
        for _, (pixels, truth) in stream:
            if stop is not None and stop.number:
                break
            guess = model.labels(view.preprocessing.normalize(pixels.to(ranks.device)), truth.shape)
            total += areas(guess, truth.to(ranks.device), model.num_classes)
    if stop is not None and (signal := ranks.max(stop.number)):
        raise Stopped(signal)
    return ranks.sum(total)


def report(total: Tensor, classes: Sequence[str], images: int, table: Path | None) -> tuple[Json, str]:
    """The scores, and the per-class table as text. `table` is where it goes as CSV.

    As in mmseg, a class that is in no true mask and no prediction is left out of the mean.
    """
    *_, true_pixels = total
    if not true_pixels.any():
        raise UserError("Every validation pixel is ignored. Check dataset.ignore_index and the masks.")
    found = IoUMetric.total_area_to_metrics(*total.double())
    ious, accuracies = map(_percent, found["IoU"]), map(_percent, found["Acc"])
    rows = list(zip(classes, ious, accuracies, true_pixels.tolist(), strict=True))
    if table is not None:
        write_csv(table, ("class", "iou", "accuracy", "pixels"), rows)
    scores = {
        "miou": 100 * float(np.nanmean(found["IoU"])),
        "pixel_accuracy": 100 * float(found["aAcc"]),
        "num_images": images,
        "num_pixels": int(true_pixels.sum()),
        "class_iou": {name: iou for name, iou, *_ in rows},
    }
    headers = ("class", "IoU", "accuracy", "pixels")
    return scores, tabulate(
        rows, headers, "plain", floatfmt=".2f", intfmt=",", missingval="-", disable_numparse=[0]
    )


def _percent(share: float) -> float | None:
    return None if math.isnan(share) else round(100 * float(share), 4)


class SegmenterScoring:
    """A segmentation model's part of `evaluate.py`, which calls these methods in order."""

    def __init__(self, config: EvaluationConfig, saved: SavedModel) -> None:
        asked, own = config.dataset, SegmentationData(**saved.dataset)
        require(
            not (config.sizes or config.curves or asked.subset_classes or asked.skip),
            f"{saved.source} is a segmentation model. Drop sizes, flatten, dataset.subset and dataset.skip.",
        )
        require(
            asked.name in (None, own.name),
            f"{saved.source} was trained on dataset={own.name}. For other images, give only dataset.root=FOLDER.",
        )
        # Naming the run's dataset says that `dataset.root` is where its images have moved.
        self.is_own_data = asked.name is not None or asked.root in (None, own.root)
        name = own.name if self.is_own_data else "seg_folder"
        # Masks are read as in the checkpoint's own run.
        self.dataset = replace(
            own, name=name, root=asked.root or own.root, pixel_range=asked.pixel_range or own.pixel_range
        )
        self.config = config

    def open_images(self, saved: SavedModel) -> Pairs:
        return open_validation_pairs(self.dataset, self.is_own_data and not self.config.score_training_images)

    def digests(self, pairs: Pairs) -> dict[str, str]:
        return check_pairs(pairs)[0]

    def prepare(self, saved: SavedModel, folder: RunFolder, data: Json) -> None:
        self.model = rebuild_segmenter(saved, test=self.config.test, windows=self.config.model)
        self.main_file, self.began = folder.result, time.monotonic()

    def shortfall(self, pairs: Pairs) -> str | None:
        return shortfall(self.dataset, {"val": len(pairs)})

    def score(self, pairs: Pairs, ranks: Ranks, precision: Precision, stop: StopFlag) -> None:
        model, workers = self.model.to(ranks.device), ranks.workers(self.config.workers)
        with precision.autocast():
            self.total = count_areas(model, model.preprocess, pairs, ranks, workers, stop)

    def report(self, pairs: Pairs) -> Json:
        """Write the table of classes, and return the details of the result."""
        table = self.main_file.with_name("per_class.csv")
        scores, text = report(self.total, self.model.classes, len(pairs), table)
        log.info(f"{text}\n{format_scores(scores)}")
        seconds = round(time.monotonic() - self.began, 1)
        return {"cells": [scores], "test_mode": self.model.test_cfg.mode, "wall_seconds": seconds}

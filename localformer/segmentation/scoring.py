"""`localformer-eval` for a segmentation model."""

import logging
import time
from dataclasses import replace
from typing import Any

from localformer.config.schema import ExtrapolationConfig, SegmentationData
from localformer.config.sizes import shortfall
from localformer.data.formats.pairs import Pairs, check_pairs, open_validation_pairs
from localformer.data.trained_on import log_note
from localformer.errors import require
from localformer.runs.folder import RunFolder
from localformer.runs.metrics import format_scores
from localformer.runs.provenance import software
from localformer.runs.record import Facts, RunRecord
from localformer.segmentation.evaluation import count_areas, report
from localformer.segmentation.model import rebuild_segmenter
from localformer.training.precision import Precision
from localformer.training.ranks import Ranks
from localformer.training.stopping import StopFlag
from localformer.weights.saved import SavedModel
from localformer.weights.sources import read_saved

log = logging.getLogger(__name__)
Opened = tuple[Pairs, dict[str, Any]]  # the images, and what tells these images and weights from any others


def open_evaluation(config: ExtrapolationConfig, saved: SavedModel) -> Opened:
    asked, own = config.dataset, saved.dataset
    require(
        not (config.sizes or config.curves or asked.subset_classes or asked.skip),
        f"{saved.source} is a segmentation model. Drop sizes, flatten, dataset.subset and dataset.skip.",
    )
    require(
        asked.name in (None, own["name"]),
        f"{saved.source} was trained on dataset={own['name']}. For other images, give only dataset.root=FOLDER.",
    )
    on_purpose = config.score_training_images
    trained_on = saved.trained_on.recovered(asked.root, on_purpose)
    as_in_training = _is_own_data(config, saved) and not on_purpose
    pairs = open_validation_pairs(_dataset(config, saved), as_in_training)
    is_scored, counts = trained_on.to_score(pairs, on_purpose)
    pairs = pairs.select(is_scored)
    return pairs, {"val": len(pairs), **check_pairs(pairs)[0], "weights": saved.digest(), **counts}


def _is_own_data(config: ExtrapolationConfig, saved: SavedModel) -> bool:
    """Naming the run's dataset says that `dataset.root` is where its images have moved."""
    return config.dataset.name is not None or config.dataset.root in (None, saved.dataset["root"])


def _dataset(config: ExtrapolationConfig, saved: SavedModel) -> SegmentationData:
    """Masks are read as in the checkpoint's own run."""
    asked, own = config.dataset, SegmentationData(**saved.dataset)
    name = own.name if _is_own_data(config, saved) else "seg_folder"
    return replace(
        own, name=name, root=asked.root or own.root, pixel_range=asked.pixel_range or own.pixel_range
    )


def evaluate_on_rank(
    config: ExtrapolationConfig, folder: RunFolder, opened: Opened, ranks: Ranks, stop: StopFlag
) -> None:
    (pairs, data), saved, began = opened, read_saved(config.checkpoint), time.monotonic()
    facts = Facts(data, precision=(precision := Precision(config.precision, ranks.device)).name)
    if earlier := folder.read_result():
        require(
            not earlier.facts.differences(Facts(data)),
            f"{folder.path} holds the scores of other weights or images. Choose another run_dir.",
        )
    if lacking := shortfall(_dataset(config, saved), data):
        log.warning(f"Warning: {lacking} The result is marked as incomplete.")
    model: Any = rebuild_segmenter(saved, test=config.test, windows=config.model).to(ranks.device)
    if ranks.is_main_rank:
        folder.begin(config)
    with precision.autocast():
        total = count_areas(model, model.preprocess, pairs, ranks, ranks.workers(config.workers), stop)
    if not ranks.is_main_rank:
        return
    scores, text = report(total, saved.classes, len(pairs), folder.path / "per_class.csv")
    details = {
        "cells": [scores],
        "test_mode": model.test_cfg.mode,
        "wall_seconds": round(time.monotonic() - began, 1),
        "hardware": ranks.hardware(),
        **software(),
        **({"incomplete": lacking} if lacking else {}),
    }
    folder.write_result(RunRecord(config, facts, details=details))
    log.info(f"{text}\n{format_scores(scores)}")
    log_note(data)
    log.info(f"Done: {folder.result}")

"""Labelling images with a trained classifier, and saving their features."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from localformer.classification.features import logits_and_features
from localformer.config.schema import PredictConfig
from localformer.data.image_files import report_left_out
from localformer.data.preprocessing import Preprocessing
from localformer.data.sampling import BatchIndices, evaluation_batches
from localformer.data.workers import in_workers
from localformer.errors import UserError, not_finite, require
from localformer.outputs import claim_file
from localformer.text import write_csv
from localformer.training.ranks import Ranks
from localformer.weights.rebuilding import rebuild_classifier
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)
COMMAND = "localformer-predict"


@torch.no_grad()
def predict_labels(saved: SavedModel, paths: Sequence[Path], config: PredictConfig) -> None:
    """Write a row for each readable image to the CSV file `out`, and the same rows to `features`."""
    table, array = _output_paths(saved, config)
    outputs = {path: claim_file(path, COMMAND, config.overwrite) for path in (table, array) if path}
    ranks = Ranks.alone()
    model: Any = rebuild_classifier(saved, config.flatten, config.model, config.image_size).to(ranks.device)
    preprocessing = replace(model.preprocess, pixel_range=config.pixel_range or model.preprocess.pixel_range)
    index_batches = evaluation_batches(len(paths), config.batch_size)
    top_k = min(config.top_k, len(saved.classes))
    rows, features, faults = list[list[Any]](), list[Tensor](), list[str]()
    with closing(
        in_workers(partial(_read, paths, preprocessing), index_batches, ranks.workers(), ranks.device)
    ) as stream:
        for _, (names, pixels, errors) in tqdm(stream, total=len(index_batches), unit="batch", disable=None):
            faults += errors
            if not names:
                continue
            images = preprocessing.normalize(pixels.to(ranks.device).permute(0, 3, 1, 2))
            if config.features:
                logits, found = logits_and_features(model, images)
                features.append(found.cpu())
            else:
                logits = model(images)
            if not logits.amax(1).isfinite().all():
                raise not_finite(saved.source)
            best = logits.topk(top_k)  # before the sigmoid, which rounds large logits to one value
            scores = _scores(logits, saved.problem_type).gather(1, best.indices)
            for name, labels, chances in zip(names, best.indices.tolist(), scores.tolist(), strict=True):
                guesses = [(saved.classes[i], round(p, 6)) for i, p in zip(labels, chances, strict=True)]
                rows.append([name, *(cell for guess in guesses for cell in guess)])
    if rows:
        if array:
            outputs[array].clear()  # or a kill would leave the old features beside the new rows
        with outputs[table].writing(table) as unfinished:
            write_csv(unfinished, _columns(top_k, saved.problem_type), rows)
        log.info(f"Wrote {len(rows):,} rows to {table}")
    if features and array:
        with outputs[array].writing(array) as unfinished, unfinished.open("wb") as file:
            np.save(file, torch.cat(features).numpy())
        log.info(f"Wrote their features to {array}, in the same order")
    report_left_out(faults, len(paths))


def _scores(logits: Tensor, problem_type: str | None) -> Tensor:
    """As the image classification pipeline of `transformers` gives them."""
    if problem_type == "regression":
        return logits
    if problem_type == "multi_label_classification" or logits.shape[1] == 1:
        return logits.sigmoid()
    return logits.softmax(1)


def _columns(top_k: int, problem_type: str | None) -> list[str]:
    score = "value" if problem_type == "regression" else "probability"
    endings = ["" if k == 1 else f"_{k}" for k in range(1, top_k + 1)]
    return ["path", *(column + end for end in endings for column in ("label", score))]


def _output_paths(saved: SavedModel, config: PredictConfig) -> tuple[Path, Path | None]:
    """The CSV file and the features. Without `out` it lies beside them, since it says which row is which image."""
    require(
        saved.classes or config.features,
        f"{saved.source} has no classification head. Give features=FILE.npy, or train a head with init=.",
    )
    array = Path(config.features) if config.features else None
    require(array is None or array.suffix.lower() == ".npy", f"Set features=FILE.npy, not {array}.")
    table = Path(config.out) if config.out else Path(str(array)).with_suffix(".csv")
    require(
        table.suffix.lower() == ".csv",
        f"A classifier's predictions go to a CSV file, not to {table}. Set out=FILE.csv",
    )
    return table, array


def _read(
    paths: Sequence[Path], preprocessing: Preprocessing, index_batch: BatchIndices
) -> tuple[list[str], Tensor, list[str]]:
    """The paths that could be read, their pixels as uint8 [B, H, W, 3], and an error for each of the others."""
    names, views, errors = [], [], []
    for path in (paths[index] for index in index_batch.indices):
        try:
            views.append(preprocessing.view(preprocessing.reader.read(path)))
            names.append(str(path))
        except UserError as error:
            errors.append(str(error))
    return names, torch.from_numpy(np.array(views, np.uint8)), errors

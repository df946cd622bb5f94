"""Labelling images with a trained classifier, and saving their features."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from localformer.classification.evaluation import logits_and_features
from localformer.config.schema import PredictConfig
from localformer.data.transforms import Preprocessing
from localformer.errors import not_finite, require
from localformer.files import claim_file
from localformer.text import write_csv
from localformer.weights.rebuilding import rebuild_classifier
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)
COMMAND = "localformer-predict"


class Labeller:
    """Writes a row for each image to the CSV file `out`, and the same rows to `features`."""

    def __init__(
        self, config: PredictConfig, saved: SavedModel, paths: Sequence[Path], device: torch.device
    ) -> None:
        require(
            not (config.masks or config.test.mode or config.test.stride),
            f"masks and test.* are for segmentation, and {saved.source} is a classifier. Drop them.",
        )
        self.saved, self.paths, self.device, self.batch_size = saved, paths, device, config.batch_size
        self.table, self.array = _output_paths(saved, config)
        self.outputs = {
            path: claim_file(path, COMMAND, config.overwrite) for path in (self.table, self.array) if path
        }
        self.model = rebuild_classifier(saved, config.flatten, config.model, config.image_size).to(device)
        self.preprocessing = cast(Preprocessing, self.model.preprocess).with_range(config.pixel_range)
        self.top_k = min(config.top_k, len(saved.classes))
        self.rows: list[list[str | float]] = []
        self.features: list[Tensor] = []

    def read(self, path: Path) -> np.ndarray:
        return self.preprocessing.view(self.preprocessing.reader.read(path))

    @torch.no_grad()
    def add(self, images: dict[int, np.ndarray]) -> None:
        pixels = torch.from_numpy(np.stack(list(images.values()))).to(self.device)
        batch = self.preprocessing.normalize(pixels.permute(0, 3, 1, 2))
        if self.array:
            logits, features = logits_and_features(self.model, batch)
            self.features.append(features.cpu())
        else:
            logits = self.model(batch)
        if not logits.amax(1).isfinite().all():
            raise not_finite(self.saved.source)
        best = logits.topk(self.top_k).indices  # before the sigmoid, which rounds large logits to one value
        scores = _scores(logits, self.saved.problem_type).gather(1, best)
        for index, labels, values in zip(images, best.tolist(), scores.tolist(), strict=True):
            self.rows.append([str(self.paths[index])])
            for label, value in zip(labels, values, strict=True):
                self.rows[-1] += [self.saved.classes[label], round(value, 6)]

    def finish(self) -> None:
        if not self.rows:
            return
        if self.array:
            self.outputs[self.array].clear()  # or a kill would leave the old features beside the new rows
        with self.outputs[self.table].writing(self.table) as partial:
            write_csv(partial, _columns(self.top_k, self.saved.problem_type), self.rows)
        log.info(f"Wrote {len(self.rows):,} rows to {self.table}")
        if self.array:
            with self.outputs[self.array].writing(self.array) as partial, partial.open("wb") as file:
                np.save(file, torch.cat(self.features).numpy())
            log.info(f"Wrote their features to {self.array}, in the same order")


def _scores(logits: Tensor, problem_type: str | None) -> Tensor:
    """Turn logits into scores, as the image classification pipeline of `transformers` does."""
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
    """The CSV and feature paths. Without `out`, the CSV goes beside the features, since it names each row's image."""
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

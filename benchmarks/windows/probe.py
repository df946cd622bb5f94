"""What features are good for: the score of a linear probe on labelled pixels, and the time that they took."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks.timing import precision, timed
from benchmarks.windows.arms import FULL, Arm, extractor_for
from benchmarks.windows.datasets import Dataset
from benchmarks.windows.records import Records, Row
from localformer.data.decoding import read_image

SCORED, FITTED = 8192, 2048  # pixels of each image
Pixels = tuple[np.ndarray, np.ndarray]  # features [n, C] and labels [n]


def compare_scores(
    records: Records, source: str, dataset: Dataset, arms: Sequence[Arm], device: torch.device
) -> Iterator[Row]:
    """A row for each image, arm and scale. Full attention skips the largest scale, and the others the smallest."""
    points = [
        (arm, scale) for arm in arms for scale in (dataset.scales[:-1] if arm == FULL else dataset.scales[1:])
    ]
    paths = [*dataset.halves[0], *dataset.halves[1]]

    @cache
    def drawn(path: Path) -> tuple[Tensor, np.ndarray]:
        return draw_pixels(dataset.labels(path), dataset.classes)

    def name(path: Path) -> str:
        return "-".join(path.parts[-3:])

    def extract(arm: Arm, scale: float, path: Path) -> tuple[Tensor, float]:
        extractor = extractor_for(arm, source, device)
        with precision(device):
            maps, seconds = timed(partial(extractor, extractor.pixels(read_image(path), scale)), device)
        return features_at(maps.float().cpu(), drawn(path)[0]).half(), seconds

    def measure(arm: Arm, scale: float, path: Path) -> Row:
        features, seconds = extract(arm, scale, path)
        records.keep(f"{name(path)}-{arm}-{scale}", features)
        return {"seconds": seconds}

    def pixels(arm: Arm, scale: float, path: Path) -> Pixels:
        features = records.kept(f"{name(path)}-{arm}-{scale}", lambda: extract(arm, scale, path)[0])
        return features.float().numpy(), drawn(path)[1]

    rows = {}
    for number, path in enumerate(paths):
        for arm, scale in points[::-1] if number % 2 else points:
            about = {"part": dataset.name, "image": name(path), "arm": str(arm), "scale": scale}
            rows[arm, scale, path] = records.row(partial(measure, arm, scale, path), **about)
    for arm, scale in points:
        for scored, fitted in (dataset.halves, dataset.halves[::-1]):
            probe = fit_probe([pixels(arm, scale, path) for path in fitted])
            for path in scored:
                yield rows[arm, scale, path] | overlaps(probe, pixels(arm, scale, path), dataset.classes)


def draw_pixels(labels: np.ndarray, classes: int) -> tuple[Tensor, np.ndarray]:
    """The (x, y) of labelled pixels, from -1 to 1, and their labels. The draw is fixed."""
    height, width = labels.shape
    places = np.random.default_rng(0).integers(labels.size, size=SCORED)
    rows, columns = np.divmod(places[labels.flat[places] < classes], width)
    centres = np.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], axis=1)
    return torch.from_numpy(centres).float(), labels[rows, columns]


def features_at(maps: Tensor, centres: Tensor) -> Tensor:
    """[C, h, w] and [n, 2] -> [n, C], as if the maps were enlarged bilinearly to the image."""
    return F.grid_sample(maps[None], centres[None, None], padding_mode="border", align_corners=False)[
        0, :, 0
    ].T


def fit_probe(images: Sequence[Pixels]) -> LogisticRegression:
    features, labels = (
        np.concatenate([each[:FITTED] for each in part]) for part in zip(*images, strict=True)
    )
    return LogisticRegression(C=0.01, max_iter=1000).fit(features, labels)


def overlaps(probe: LogisticRegression, image: Pixels, classes: int) -> Row:
    """For each class, the pixels that both the probe and the labels give it, and those that either does."""
    features, labels = image
    predicted = probe.predict(features) if len(labels) else labels
    ours, theirs = (each[:, None] == np.arange(classes) for each in (predicted, labels))
    counts = {"both": (ours & theirs).sum(0), "either": (ours | theirs).sum(0)}
    return {key: " ".join(map(str, each)) for key, each in counts.items()}

"""The files that scoring a classifier leaves: results by class and by image, paired comparisons, and plots."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from localformer.classification.evaluation import TOP, scores
from localformer.files import Json
from localformer.intervals import paired_difference
from localformer.plotting import curve_colour, figure, wrapped
from localformer.text import write_csv

MAX_PLOTTED = 50  # classes
COLUMNS = ("class", "images", "correct", "accuracy", "precision", "most_confused_with")
COMPARISON_COLUMNS = ("cell", "minus", "top1", "low95", "high95", "num_images")


def write_per_class(folder: Path, classes: Sequence[str], labels: np.ndarray, guesses: np.ndarray) -> None:
    """Write per_class.csv and confusion.png. A class's accuracy is its recall."""
    is_wrong = labels != guesses
    images, guessed, correct = (
        np.bincount(values, minlength=len(classes)).tolist()
        for values in (labels, guesses, labels[~is_wrong])
    )
    mistakes = Counter(zip(labels[is_wrong].tolist(), guesses[is_wrong].tolist(), strict=True))
    confused = {label: classes[guess] for (label, guess), _ in reversed(mistakes.most_common())}
    accuracy, precision = map(_percent, correct, images), map(_percent, correct, guessed)
    most_confused = map(confused.get, range(len(classes)))
    rows = zip(classes, images, correct, accuracy, precision, most_confused, strict=True)
    write_csv(folder / "per_class.csv", COLUMNS, rows)
    if len(shown := np.union1d(labels, guesses)) <= MAX_PLOTTED:
        counts = np.zeros((len(shown), len(shown)), np.int64)
        np.add.at(counts, (np.searchsorted(shown, labels), np.searchsorted(shown, guesses)), 1)
        _plot_confusion(folder / "confusion.png", [classes[i] for i in shown], counts)


def _percent(part: int, whole: int) -> float | None:
    return round(100 * part / whole, 4) if whole else None


def _plot_confusion(path: Path, classes: Sequence[str], counts: np.ndarray) -> None:
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
    names, side = [wrapped(name, 20, lines=1) for name in classes], 2.4 + 0.17 * len(classes)
    with figure(path, size=(side + 0.8, side)) as page:
        axes = page.subplots()
        heat = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="predicted class", ylabel="true class", title=f"{counts.sum():,} validation images")
        if len(classes) <= 20:
            for row, column in np.argwhere(counts):
                colour = "white" if shares[row, column] > 60 else "black"
                style = {"ha": "center", "va": "center", "size": 6, "color": colour, "in_layout": False}
                axes.text(column, row, counts[row, column], None, **style)
        page.colorbar(heat, label="share of the true class (%)", shrink=0.8)


class Cell(NamedTuple):
    size: int | str  # a side, or HxW for a model that was trained on rectangles
    resize: str
    flatten: str
    trained_along: str = ""  # the model's own curve, if its weights depend on it and `flatten` is another

    @property
    def order(self) -> str:
        return f"{self.flatten} (trained along {self.trained_along})" if self.trained_along else self.flatten

    def __str__(self) -> str:
        return f"{self.size} {self.resize} {self.order}"


Places = Mapping[Cell, list[int]]  # in each cell, the index of each image's label among the guesses, from 0


def score_rows(finished: Places) -> list[Json]:
    keys = Cell._fields if any(cell.trained_along for cell in finished) else ("size", "resize", "flatten")
    return [
        {key: getattr(cell, key) for key in keys} | scores(torch.tensor(finished[cell]))
        for cell in sorted(finished)
    ]


def write_per_image(folder: Path, finished: Places, names: Sequence[str], is_plain: bool) -> None:
    cells = sorted(finished)
    ranks = [[place + 1 if place < TOP else "" for place in finished[cell]] for cell in cells]
    columns = ["rank"] if is_plain else map(str, cells)
    write_csv(folder / "per_image.csv", ["image", *columns], zip(names, *ranks, strict=True))


def write_comparison(folder: Path, finished: Places, source: str) -> None:
    cells, rows = sorted(finished), score_rows(finished)
    write_csv(folder / "extrapolation.csv", list(rows[0]), [list(row.values()) for row in rows])
    hits = {cell: [100 * (place == 0) for place in finished[cell]] for cell in cells}
    comparisons = []
    for earlier, later in combinations(cells, 2):
        if earlier.size == later.size or (earlier.resize, earlier.flatten) == (later.resize, later.flatten):
            difference = paired_difference(hits[later], hits[earlier])
            comparisons.append((str(later), str(earlier), *(x and round(x, 4) for x in difference)))
    write_csv(folder / "comparisons.csv", COMPARISON_COLUMNS, comparisons)
    if len(cells) > 1:
        _plot(folder / "extrapolation", finished, source if ":" in source else Path(source).parent.name)


def _plot(path: Path, finished: Places, source: str) -> None:
    cells, rows = sorted(finished), score_rows(finished)
    lines: dict[tuple[str, str], dict[int, float]] = {}
    for cell, row in zip(cells, rows, strict=True):
        # `grid` is the same under every curve, unless the weights belong to one.
        is_along = cell.resize == "sequence" or cell.trained_along
        line = (f"{cell.resize}, {cell.order}", curve_colour(cell.flatten)) if is_along else ("grid", "black")
        lines.setdefault(line, {})[row["size"]] = row["top1"]
    with figure(path, size=(4.4, 3)) as page:
        axes = page.subplots()
        for (label, colour), points in lines.items():
            style = "s--" if label.startswith("grid") else "o-"
            axes.plot(list(points), list(points.values()), style, color=colour, label=label, ms=4)
        axes.set(xlabel="image side (pixels)", ylabel=f"top-1 on {rows[0]['num_images']:,} images (%)")
        axes.set(title=f"{source}, untuned", xticks=sorted({row["size"] for row in rows}))
        axes.legend(title="position table resized by")

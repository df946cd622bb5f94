"""Scoring a classifier, also at sizes that it was not trained on (Table 6). Each score is saved as it finishes."""

import json
import logging
import time
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import cast

import numpy as np
import torch

from localformer.classification.evaluation import classify, scores
from localformer.classification.reports import (
    Cell,
    score_rows,
    write_comparison,
    write_per_class,
    write_per_image,
)
from localformer.config.schema import EvaluationConfig, TestConfig, ValidationData
from localformer.config.sizes import shortfall, size_label
from localformer.curves.names import in_turn
from localformer.curves.orders import check_curve
from localformer.data.cifar import LAYOUTS
from localformer.data.datasets import open_validation
from localformer.data.folders import is_wnid
from localformer.data.imagenet import IMAGENETS
from localformer.data.images import Images, digests
from localformer.data.loader import BatchLoader
from localformer.data.transforms import Preprocessing
from localformer.errors import RunFailure, check_choice, require
from localformer.files import Json, write_text
from localformer.runs.folder import RunFolder
from localformer.runs.formats import FORMAT_VERSION, read_stored
from localformer.runs.metrics import format_scores
from localformer.runs.record import Facts
from localformer.runs.reuse import refuse_other_scores
from localformer.training.context import StopFlag
from localformer.training.precision import Precision
from localformer.training.ranks import Ranks
from localformer.weights.architecture import Architecture
from localformer.weights.rebuilding import check_size, crop_at, rearranged, rebuild_classifier
from localformer.weights.saved import SavedModel

log = logging.getLogger(__name__)
ROOTS = dict.fromkeys(IMAGENETS, "imagenet") | {"cifar10_folder": "cifar10-jpeg"}
ROOTS |= {name: name for name in LAYOUTS}
Entry = Json  # of cells.json: a cell, its crop, and each image's `Outcomes`


class ClassifierScoring:
    """A classifier's part of `evaluate.py`, which calls these methods in order."""

    def __init__(self, config: EvaluationConfig, saved: SavedModel) -> None:
        _check_settings(config, saved)
        self.config, self.dataset = config, _validation_data(config, saved)
        self.wanted = _wanted_cells(config, saved)

    def open_images(self, saved: SavedModel) -> Images:
        split = None if self.config.score_training_images else saved.dataset.get("split") or "content"
        return open_validation(self.dataset, saved.classes, saved.wnids, self.config.runs_dir, split)

    def digests(self, images: Images) -> dict[str, str]:
        return digests(images)

    def prepare(self, saved: SavedModel, folder: RunFolder, data: Json) -> None:
        self.saved, self.folder, self.data = saved, folder, data
        self.finished, self.seconds = _read_cells(folder, data)
        for cell, entry in self.finished.items():
            crop = entry.get("crop", saved.preprocessing.crop)
            require(
                cell.size not in self.config.sizes or crop == crop_at(saved, int(cell.size)),
                f"{folder.path} holds scores at {cell.size} pixels with a crop of {crop}, and that size is now "
                "scored uncropped. Choose another run_dir.",
            )
        # With one cell there is nothing to compare.
        cells = {*self.wanted, *self.finished}
        self.is_plain = not (self.config.sizes or self.config.other_order) and len(cells) == 1
        self.main_file = folder.result if self.is_plain else folder.path / "extrapolation.csv"

    def shortfall(self, images: Images) -> str | None:
        """Images whose classes are WNIDs are taken for ImageNet's, unless the settings name a dataset."""
        is_imagenet = self.dataset.name is None and is_wnid(images.name(0).partition("/")[0])
        return shortfall(replace(self.dataset, name="imagenet") if is_imagenet else self.dataset, self.data)

    def score(self, images: Images, ranks: Ranks, precision: Precision, stop: StopFlag) -> None:
        saved, config, finished = self.saved, self.config, self.finished
        for cell in self.wanted:
            if cell not in finished:
                began = time.monotonic()
                twins = (
                    entry for other, entry in finished.items() if _same_model(cell, other, saved, config)
                )
                with precision.autocast():
                    entry = next(twins, None) or _score(saved, cell, images, config, ranks, stop)
                finished[cell] = entry | {"cell": cell._asdict()}
                self.seconds = round(self.seconds + time.monotonic() - began, 1)
                if ranks.is_main_rank:
                    kept = {"data": self.data, "wall_seconds": self.seconds, "cells": list(finished.values())}
                    write_text(self.folder.cells, json.dumps({"format_version": FORMAT_VERSION, **kept}))
            found = format_scores(scores(torch.tensor(finished[cell]["places"])))
            found += f" of {size_label(cell.size) if isinstance(cell.size, int) else cell.size} pixels"
            log.info(found if self.is_plain else f"{self._label(cell)}: {found}")

    def report(self, images: Images) -> Json:
        """Write the tables, and return the details of the result."""
        saved, path, finished = self.saved, self.folder.path, self.finished
        if detailed := [cell for cell in self.wanted if "guesses" in finished[cell]]:  # format 1 kept none
            write_per_class(path, saved.classes, images.labels, np.array(finished[detailed[0]]["guesses"]))
            if not self.is_plain:
                log.info(f"per_class.csv is for {self._label(detailed[0])}")
        places = {cell: entry["places"] for cell, entry in finished.items()}
        write_per_image(path, places, [images.name(i) for i in range(len(images))], self.is_plain)
        if not self.is_plain:
            write_comparison(path, places, saved.source)
        return {
            "cells": score_rows(places),
            "preprocessing": asdict(saved.preprocessing),
            "wall_seconds": self.seconds,
        }

    def _label(self, cell: Cell) -> str:
        return str(cell) if self.config.sizes else cell.order


def _check_settings(config: EvaluationConfig, saved: SavedModel) -> None:
    require(saved.classes, f"{saved.source} has no classification head to score. Train one with init=.")
    require(
        saved.problem_type != "regression",
        f"{saved.source} has problem_type=regression, and so no accuracy. Use localformer-predict.",
    )
    require(
        len(saved.classes) > 1,
        f"{saved.source} has one output (num_labels=1), so its top-1 is always 100. Use localformer-predict.",
    )
    require(
        config.test == TestConfig(),
        f"test.* is for segmentation, and {saved.source} is a classifier. Drop it.",
    )
    for size in config.sizes:
        require(
            isinstance(_own_size(saved), int), f"{saved.source} was trained on rectangles. Leave sizes out."
        )
        check_size(saved, size)
    for curve in config.curves:
        for each in in_turn(curve):
            check_curve(each)
        _architecture(saved, curve, config).skeleton  # noqa: B018  (raises if it takes only one curve)
    require(
        config.curves or saved.changed_orders or not config.other_order,
        "other_order=true needs an order to score along. Add flatten=CURVE.",
    )


def _along(saved: SavedModel, curve: str, config: EvaluationConfig) -> SavedModel:
    """With `other_order`, the weights as if they had been trained along `curve`."""
    able = saved.architecture.abilities
    if config.other_order and able.curve and able.depends_on_order:
        return replace(saved, architecture=saved.architecture.changed(flatten=curve))
    return saved


def _architecture(saved: SavedModel, curve: str, config: EvaluationConfig) -> Architecture:
    """The architecture of the model that is scored along `curve`."""
    return rearranged(_along(saved, curve, config), curve, config.model)


def _validation_data(config: EvaluationConfig, saved: SavedModel) -> ValidationData:
    """The validation data. Settings that are not given come from the checkpoint's own run."""
    name, root, own = config.dataset.name, config.dataset.root, saved.dataset
    if name is not None:
        check_choice("dataset", name, [*ROOTS, "digits", "folder"])
    if root is None:
        name = name or own.get("name", "imagenet")
        usual = str(Path(config.data_dir, ROOTS[name])) if name in ROOTS else None
        root = own["root"] if name == own.get("name") else usual
    elif name is None and own.get("root") == root:
        name = own["name"]
    subset = config.dataset.subset_classes or own.get("subset_classes", [])
    return replace(config.dataset, name=name, root=root, subset_classes=subset)


def _own_size(saved: SavedModel) -> int | str:
    height, width = saved.preprocessing.shape
    return height if height == width else size_label((height, width))


def _wanted_cells(config: EvaluationConfig, saved: SavedModel) -> list[Cell]:
    along = config.curves or [rearranged(saved, None, config.model).curve]
    own, able = saved.architecture.curve, saved.architecture.abilities
    # A user's model may know only one way to resize.
    methods = [each for each in config.resize if each in able.resize_methods] or config.resize
    sizes, methods = (config.sizes, methods) if config.sizes else ([_own_size(saved)], methods[:1])
    own = f"an earlier {own}" if saved.changed_orders else own
    cells = (
        Cell(size, method, curve, own if curve != own and able.depends_on_order else "")
        for size, method, curve in product(sizes, methods, along)
    )
    return list(dict.fromkeys(cells))


def _read_cells(folder: RunFolder, data: Json) -> tuple[dict[Cell, Entry], float]:
    """The finished cells, and the seconds that they took."""
    fix = "Delete it and repeat the command, which scores every cell again."
    if (kept := read_stored(folder.cells, fix)) is None:
        return {}, 0
    try:
        facts, seconds = Facts(dict(kept["data"])), float(kept["wall_seconds"])
        finished = {Cell(**entry["cell"]): entry for entry in kept["cells"]}
        if any(len(entry["places"]) != kept["data"]["val"] for entry in finished.values()):
            raise ValueError("a cell lacks images")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RunFailure(f"{folder.cells} is damaged ({error!r}). {fix}") from error
    refuse_other_scores(folder, facts, data)
    return finished, seconds


def _same_model(first: Cell, second: Cell, saved: SavedModel, config: EvaluationConfig) -> bool:
    """At the trained size nothing is resized, and `grid` ignores the curve. Such cells are scored once."""
    if first.size != second.size:
        return False
    is_other_curve = first.flatten != second.flatten
    if is_other_curve and _architecture(saved, first.flatten, config).abilities.depends_on_order:
        return False
    return not _is_resized(first, saved) or first.resize == second.resize == "grid"


def _is_resized(cell: Cell, saved: SavedModel) -> bool:
    return cell.size != _own_size(saved) or bool(saved.architecture.arguments.get("dynamic_img_size"))


def _score(
    saved: SavedModel, cell: Cell, images: Images, config: EvaluationConfig, ranks: Ranks, stop: StopFlag
) -> Json:
    resizes = _is_resized(cell, saved) and saved.architecture.abilities.resize_methods
    size, method = (cell.size, cell.resize) if isinstance(cell.size, int) and resizes else (None, None)
    saved = _along(saved, cell.flatten, config)
    model = rebuild_classifier(saved, cell.flatten, config.model, size, method).to(ranks.device)
    preprocessing = cast(Preprocessing, model.preprocess).with_range(config.dataset.pixel_range)
    loader = BatchLoader(images, preprocessing, ranks.device, ranks.workers(config.workers))
    places, guesses = classify(model, loader, config.batch_size, ranks, saved.source, stop)
    return {"places": places.tolist(), "guesses": guesses.tolist(), "crop": preprocessing.crop}

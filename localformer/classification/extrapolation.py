"""Scoring a classifier, also at sizes that it was not trained on (Table 6). Each finished cell is kept."""

import json
import logging
import time
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from localformer import curves
from localformer.classification.evaluation import classify, scores
from localformer.classification.extrapolation_report import (
    Cell,
    score_rows,
    write_comparison,
    write_per_image,
)
from localformer.classification.per_class import write_per_class
from localformer.config.schema import ExtrapolationConfig, TestConfig, ValidationData
from localformer.config.sizes import shortfall, size_label
from localformer.data.datasets import open_validation
from localformer.data.formats.cifar import LAYOUTS
from localformer.data.formats.imagenet import IMAGENETS
from localformer.data.formats.wnids import is_wnid
from localformer.data.images import Images
from localformer.data.loader import BatchLoader
from localformer.data.splits import digests
from localformer.data.trained_on import log_note
from localformer.errors import RunFailure, check_choice, require
from localformer.files import write_text
from localformer.runs.folder import RunFolder
from localformer.runs.formats import FORMAT_VERSION, read_stored
from localformer.runs.metrics import format_scores
from localformer.runs.provenance import software
from localformer.runs.record import Facts, Kind, RunRecord
from localformer.training.precision import Precision
from localformer.training.ranks import Ranks
from localformer.training.stopping import StopFlag
from localformer.weights.rebuilding import check_size, crop_at, rearranged, rebuild_classifier
from localformer.weights.saved import SavedModel
from localformer.weights.sources import read_saved

log = logging.getLogger(__name__)
ROOTS = (
    dict.fromkeys(IMAGENETS, "imagenet")
    | {"cifar10_folder": "cifar10-jpeg"}
    | {name: name for name in LAYOUTS}
)
Opened = tuple[Images, dict[str, Any]]  # the images, and what tells these images and weights from any others


def open_evaluation(config: ExtrapolationConfig, saved: SavedModel) -> Opened:
    """Check everything that can be checked before the first image is scored."""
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
        curves.order(curve, 1, 1)
        rearranged(saved, curve, config.model)
    on_purpose = config.score_training_images
    trained_on = saved.trained_on.recovered(config.dataset.root, on_purpose)
    split = None if on_purpose else saved.dataset.get("split") or "content"
    images = open_validation(
        _validation_data(config, saved), saved.classes, saved.wnids, config.runs_dir, split
    )
    is_scored, counts = trained_on.to_score(images, on_purpose)
    images = images.select(is_scored)
    return images, {"val": len(images), **digests(images), "weights": saved.digest(), **counts}


def _validation_data(config: ExtrapolationConfig, saved: SavedModel) -> ValidationData:
    """What the settings leave open is as in the checkpoint's own run."""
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


def _shortfall(config: ExtrapolationConfig, saved: SavedModel, images: Images) -> str | None:
    """Images whose classes are WNIDs are taken for ImageNet's, unless the settings name a dataset."""
    dataset = _validation_data(config, saved)
    if dataset.name is None and is_wnid(images.name(0).partition("/")[0]):
        dataset = replace(dataset, name="imagenet")
    return shortfall(dataset, {"val": len(images)})


def _own_size(saved: SavedModel) -> int | str:
    height, width = saved.preprocessing.shape
    return height if height == width else size_label((height, width))


def _wanted_cells(config: ExtrapolationConfig, saved: SavedModel) -> list[Cell]:
    along = config.curves or [rearranged(saved, None, config.model).curve]
    sizes, methods = (
        (config.sizes, config.resize) if config.sizes else ([_own_size(saved)], config.resize[:1])
    )
    return list(dict.fromkeys(Cell(*each) for each in product(sizes, methods, along)))


def evaluate_on_rank(
    config: ExtrapolationConfig, folder: RunFolder, opened: Opened, ranks: Ranks, stop: StopFlag
) -> None:
    (images, data), saved = opened, read_saved(config.checkpoint)
    store, precision = folder.cells, Precision(config.precision, ranks.device)
    kept, wanted = _read_cells(store, data), _wanted_cells(config, saved)
    for entry in kept["cells"]:
        size, crop = entry["cell"]["size"], entry.get("crop", saved.preprocessing.crop)
        require(
            size not in config.sizes or crop == crop_at(saved, size),
            f"{folder.path} holds scores at {size} pixels with a crop of {crop}, and that size is now scored "
            "uncropped. Choose another run_dir.",
        )
    if lacking := _shortfall(config, saved, images):
        log.warning(f"Warning: {lacking} The result is marked as incomplete.")
    ranks.barrier()  # all ranks have read the file before the main rank writes to it
    if ranks.is_main_rank:
        folder.begin(config)
    finished = {Cell(**entry["cell"]): entry for entry in kept["cells"]}
    is_plain = not config.sizes and len({*wanted, *finished}) == 1  # there is nothing to compare
    for cell in wanted:
        if cell not in finished:
            began = time.monotonic()
            twins = (entry for other, entry in finished.items() if _same_model(cell, other, saved, config))
            with precision.autocast():
                entry = next(twins, None) or _score(saved, cell, images, config, ranks, stop)
            finished[cell] = entry | {"cell": cell._asdict()}
            kept["cells"].append(finished[cell])
            kept["wall_seconds"] = round(kept["wall_seconds"] + time.monotonic() - began, 1)
            if ranks.is_main_rank:
                write_text(store, json.dumps(kept))
        found = format_scores(scores(torch.tensor(finished[cell]["places"])))
        log.info(found if is_plain else f"{cell if config.sizes else cell.flatten}: {found}")
    if not ranks.is_main_rank:
        return
    log_note(data)
    if detailed := [cell for cell in wanted if "guesses" in finished[cell]]:  # early cells have none
        write_per_class(folder.path, saved.classes, images.labels, np.array(finished[detailed[0]]["guesses"]))
        if not is_plain:
            log.info(f"per_class.csv is for {detailed[0] if config.sizes else detailed[0].flatten}")
    places = {cell: entry["places"] for cell, entry in finished.items()}
    write_per_image(folder.path, places, [images.name(i) for i in range(len(images))], is_plain)
    if not is_plain:
        write_comparison(folder.path, places, saved.source)
    details = {
        "cells": score_rows(places),
        "preprocessing": asdict(saved.preprocessing),
        "wall_seconds": kept["wall_seconds"],
        "hardware": ranks.hardware(),
        **software(),
        **({"incomplete": lacking} if lacking else {}),
    }
    folder.write_result(RunRecord(config, Facts(data, precision=precision.name), details=details))
    log.info(f"Done: {folder.result if is_plain else folder.path / 'extrapolation.csv'}")


def _read_cells(store: Path, data: dict[str, Any]) -> dict[str, Any]:
    fix = "Delete it and repeat the command, which scores every cell again."
    kept = read_stored(store, fix) or {"data": data, "wall_seconds": 0, "cells": []}
    try:
        changed = {each.kind for each in Facts(kept["data"]).differences(Facts(data))}
        if not changed and any(
            len(entry["places"]) != data["val"] or not Cell(**entry["cell"]) for entry in kept["cells"]
        ):
            raise ValueError("a cell lacks images")
        seconds = float(kept["wall_seconds"])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RunFailure(f"{store} is damaged ({error!r}). {fix}") from error
    other = "weights" if Kind.WEIGHTS in changed else "images"
    require(not changed, f"{store.parent} holds the scores of other {other}. Choose another run_dir.")
    return {"format_version": FORMAT_VERSION, "data": data, "wall_seconds": seconds, "cells": kept["cells"]}


def _same_model(first: Cell, second: Cell, saved: SavedModel, config: ExtrapolationConfig) -> bool:
    """At the trained size nothing is resized, and `grid` ignores the curve. Such cells are scored once."""
    if first.size != second.size:
        return False
    if (
        first.flatten != second.flatten
        and rearranged(saved, first.flatten, config.model).abilities.depends_on_order
    ):
        return False
    return not _is_resized(first, saved) or first.resize == second.resize == "grid"


def _is_resized(cell: Cell, saved: SavedModel) -> bool:
    return cell.size != _own_size(saved) or bool(saved.architecture.arguments.get("dynamic_img_size"))


def _score(
    saved: SavedModel, cell: Cell, images: Images, config: ExtrapolationConfig, ranks: Ranks, stop: StopFlag
) -> dict[str, Any]:
    resizes = (
        _is_resized(cell, saved)
        and isinstance(cell.size, int)
        and saved.architecture.abilities.resize_methods
    )
    size, method = (int(cell.size), cell.resize) if resizes else (None, None)
    model: Any = rebuild_classifier(saved, cell.flatten, config.model, size, method).to(ranks.device)
    preprocessing = replace(
        model.preprocess, pixel_range=config.dataset.pixel_range or model.preprocess.pixel_range
    )
    loader = BatchLoader(images, preprocessing, ranks.device, ranks.workers(config.workers))
    places, guesses = classify(model, loader, config.batch_size, ranks, saved.source, stop)
    return {"places": places.tolist(), "guesses": guesses.tolist(), "crop": preprocessing.crop}

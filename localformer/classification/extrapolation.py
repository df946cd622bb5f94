"""Scoring a ViT at sizes that it was not trained on (Table 6). Each finished cell is kept."""

import hashlib
import json
import logging
import time
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from localformer import curves
from localformer.classification.evaluation import label_places, scores
from localformer.classification.extrapolation_report import Cell, write_report
from localformer.config.checks import check_choice, require
from localformer.config.identity import run_path
from localformer.config.schema import ExtrapolationConfig
from localformer.data.cifar import LAYOUTS
from localformer.data.datasets import open_validation
from localformer.data.images import FileImages, Images, digest
from localformer.data.loader import BatchLoader
from localformer.files import write_text
from localformer.runs.folder import RunFolder
from localformer.runs.logs import logging_to
from localformer.runs.metrics import format_scores
from localformer.runs.provenance import software
from localformer.runs.versions import FORMAT_VERSION, check_version
from localformer.training.job import run_claimed
from localformer.training.precision import Precision
from localformer.training.ranks import Ranks
from localformer.training.stopping import StopFlag, Stopped
from localformer.weights.rebuilding import check_curve, rebuild_classifier
from localformer.weights.saved import SavedModel
from localformer.weights.sources import read_saved

log = logging.getLogger(__name__)
ROOTS = {"imagenet": "imagenet", "cifar10_folder": "cifar10-jpeg"} | {name: name for name in LAYOUTS}


def extrapolate(config: ExtrapolationConfig) -> None:
    run_claimed(config, partial(_open, config), partial(_on_rank, config), config.devices)


def _open(config: ExtrapolationConfig) -> tuple[Images, dict[str, Any]]:
    """Check everything. Returns the images, and what tells these images and weights from any others."""
    saved = read_saved(config.checkpoint)
    architecture = saved.architecture
    require(
        saved.task == "classification" and architecture.is_vit and saved.classes,
        f"{saved.source} is not a ViT or Localformer with a classification head, so it cannot be scored here.",
    )
    patch = architecture.arguments["patch_size"]
    for size in config.sizes:
        nearest = max(round(size / patch), 1) * patch
        require(
            size == nearest, f"sizes: {size} is no multiple of the model's patch, {patch}. Try {nearest}."
        )
        require(
            size == architecture.arguments["img_size"] or architecture.arguments.get("tokens") != "runs",
            f"{saved.source} has tokens=runs, which works only at the size that it was trained on.",
        )
    for curve in config.curves:
        curves.order(curve, 1, 1)
        check_curve(saved, curve)
    name, root = config.dataset.name, config.dataset.root
    if name is not None:
        check_choice("dataset", name, [*ROOTS, "digits", "folder"])
    if root is None:
        name = name or saved.dataset.get("name", "imagenet")
        usual = str(Path(config.data_dir, ROOTS[name])) if name in ROOTS else None
        root = saved.dataset["root"] if name == saved.dataset.get("name") else usual
    elif name is None and saved.dataset.get("root") == root:
        name = saved.dataset["name"]
    images = open_validation(name, root, saved.classes, saved.wnids)
    weights = hashlib.sha256()
    for key in sorted(saved.weights):
        weights.update(saved.weights[key].numpy().tobytes())
    return images, {"val": len(images), "digest": digest(images), "weights": weights.hexdigest()[:16]}


def _on_rank(
    config: ExtrapolationConfig, opened: tuple[Images, dict[str, Any]], ranks: Ranks, stop: StopFlag
) -> None:
    (images, data), folder, saved = opened, RunFolder(run_path(config)), read_saved(config.checkpoint)
    store, precision = folder.path / "cells.json", Precision(config.precision, ranks.device)
    kept = _read_cells(store, data)
    ranks.max(0)  # all ranks have read the file before the leader writes to it
    finished = {Cell(**entry["cell"]): entry["places"] for entry in kept["cells"]}
    wanted = product(config.sizes, config.resize, config.curves or [saved.architecture.curve])
    with logging_to(folder.log, ranks.is_main_rank):
        for cell in dict.fromkeys(Cell(*each) for each in wanted):
            if cell not in finished:
                began = time.monotonic()
                twins = (places for other, places in finished.items() if _same_model(cell, other, saved))
                with precision.autocast():
                    finished[cell] = next(twins, None) or _score(saved, cell, images, config, ranks, stop)
                kept["cells"].append({"cell": cell._asdict(), "places": finished[cell]})
                kept["wall_seconds"] = round(kept["wall_seconds"] + time.monotonic() - began, 1)
                if ranks.is_main_rank:
                    write_text(store, json.dumps(kept))
            log.info(f"{cell}: {format_scores(scores(torch.tensor(finished[cell])))}")
        if ranks.is_main_rank:
            names = [
                str(images.path(i).relative_to(images.folder)) if isinstance(images, FileImages) else str(i)
                for i in range(len(images))
            ]
            rows = write_report(folder.path, finished, names, saved.source)
            machine = {
                "hardware": ranks.hardware(),
                "precision": precision.name,
                "wall_seconds": kept["wall_seconds"],
            }
            record = {"config": asdict(config), "data": data, "preprocessing": asdict(saved.preprocessing)}
            folder.write_result({"cells": rows, **record, **software(), **machine})
            log.info(f"Done: {folder.path / 'extrapolation.csv'}")


def _read_cells(store: Path, data: dict[str, Any]) -> dict[str, Any]:
    if not store.exists():
        return {"format_version": FORMAT_VERSION, "data": data, "wall_seconds": 0, "cells": []}
    kept: dict[str, Any] = json.loads(store.read_bytes())
    check_version(kept, store)
    other = "weights" if kept["data"]["weights"] != data["weights"] else "images"
    require(
        kept["data"] == data, f"{store.parent} holds the scores of other {other}. Choose another run_dir."
    )
    return kept


def _same_model(first: Cell, second: Cell, saved: SavedModel) -> bool:
    """At the trained size nothing is resized, and `grid` ignores the curve. Such cells are scored once."""
    untouched = first.size == saved.architecture.arguments["img_size"]
    return first.size == second.size and (untouched or first.resize == second.resize == "grid")


def _score(
    saved: SavedModel, cell: Cell, images: Images, config: ExtrapolationConfig, ranks: Ranks, stop: StopFlag
) -> list[int]:
    model: Any = rebuild_classifier(saved, cell.flatten, resize=cell.resize, dynamic_img_size=False)
    if cell.size != saved.architecture.arguments["img_size"]:
        model.set_input_size(cell.size)
    model.to(ranks.device)

    def forward(batch: Tensor) -> Tensor:
        if stop.number:
            raise Stopped(stop.number)
        return model(batch)

    preprocessing = replace(saved.preprocessing, image_size=cell.size)
    loader = BatchLoader(images, preprocessing, ranks.device, ranks.workers(config.workers))
    return label_places(forward, loader, config.batch_size, ranks).tolist()

"""Classification, as the training loop sees it."""

import logging
import math
from collections.abc import Generator, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from localformer.classification.evaluation import classify, scores
from localformer.classification.features import PROBE_IMAGES, fit_head
from localformer.classification.per_class import warn_if_near_chance, write_per_class
from localformer.config.schema import ClassificationConfig
from localformer.config.sizes import image_shape, size_label
from localformer.data.loader import Batch, BatchLoader
from localformer.data.preprocessing import Preprocessing
from localformer.data.sampling import BatchIndices
from localformer.data.splits import Splits
from localformer.data.trained_on import for_training, log_note
from localformer.errors import UserError
from localformer.families import PRESETS
from localformer.training.ranks import Ranks
from localformer.weights.saved import SavedModel
from localformer.weights.transfer import (
    choose_architecture,
    keeps_head,
    normalization,
    pinned,
    read_init,
    transfer,
)

log = logging.getLogger(__name__)


class Classification:
    def __init__(
        self,
        config: ClassificationConfig,
        data: Splits,
        ranks: Ranks,
        saved: dict[str, Any] | None,
        folder: Path,
    ) -> None:
        source = None
        if saved is None:
            source = read_init(config.init, config.model, config.dataset.image_size)
            model, about = first_model(config, data.classes, source)
            if source is not None:
                inherited = source.trained_on.recovered(config.dataset.root, config.score_training_images)
                about = replace(about, trained_on=inherited)
        else:  # `init` is not read again: it may be gone by now
            about = SavedModel.from_checkpoint(saved, str(folder))
            model = about.architecture.build()
        if config.train.activation_checkpointing:
            _checkpoint_activations(model, config.model.name)
        trained_on, is_scored, self.data = for_training(data, about.trained_on, config.score_training_images)
        data = replace(data, val=data.val.select(is_scored))
        self.model, self.about = model.to(ranks.device), replace(about, weights={}, trained_on=trained_on)
        self.ranks, self.eval_batch = ranks, config.train.micro_batch_size
        self.classes, self.folder = data.classes, folder
        self.repeats, self.smoothing = config.augment.repeats, config.augment.smoothing
        log.info(
            f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2f} M parameters; {len(data.classes)} "
            f"classes, {len(data.train):,} training and {len(data.val):,} validation images"
        )
        workers = ranks.workers(config.train.workers)
        self.train = BatchLoader(
            data.train, about.preprocessing, ranks.device, workers, config.augment, reused=True
        )
        self.val = BatchLoader(data.val, about.preprocessing, ranks.device, workers, reused=True)
        self.has_trained_head = source is not None and keeps_head(source, data.classes)
        if source is not None and config.train.fit_head and not self.has_trained_head:
            sample = data.train.select(slice(None, None, math.ceil(len(data.train) / PROBE_IMAGES)))
            loader = BatchLoader(sample, about.preprocessing, ranks.device, workers)
            self.has_trained_head = fit_head(
                self.model, loader, min(self.eval_batch, config.train.batch_size), ranks
            )

    def batches(self, index_batches: Iterable[BatchIndices]) -> Generator[Batch, None, None]:
        return self.train.batches(index_batches)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return mixed_cross_entropy(model(batch.images), batch, self.smoothing)

    def evaluate(self, model: nn.Module, final: bool) -> dict[str, Any]:
        places, guesses = classify(model, self.val, self.eval_batch, self.ranks, self.folder)
        found = scores(places)
        if final and self.ranks.is_main_rank:
            write_per_class(self.folder, self.classes, self.val.images.labels, guesses.numpy())
            warn_if_near_chance(found["top1"], self.val.images.labels)
            log_note(self.data)
        return found

    def evaluate_only(self, indices: np.ndarray) -> None:
        self.val = self.val.select(indices)


def _checkpoint_activations(model: Any, name: str) -> None:
    try:
        model.set_grad_checkpointing()
    except (AttributeError, AssertionError) as error:  # timm's models assert that they cannot
        raise UserError(
            f"{name} cannot checkpoint its activations. Drop train.activation_checkpointing."
        ) from error


@torch.no_grad()
def _check_image_size(model: Any, name: str, shape: tuple[int, int]) -> None:
    """A model that also fails at its usual size has a fault of its own, which shows at the first step."""

    def fault(size: tuple[int, int]) -> Exception | None:
        try:
            model(torch.zeros(1, 3, *size))
        except Exception as error:  # a layer's own, or an assertion of timm's
            return error
        return None

    usual = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))[1:]
    model.eval()
    if (error := fault(shape)) and not fault(usual):
        raise UserError(
            f"{name} cannot take images of {size_label(shape)} ({error}). It takes {size_label(usual)}, so "
            "change dataset.image_size."
        )
    model.train()


def mixed_cross_entropy(logits: Tensor, batch: Batch, smoothing: float) -> Tensor:
    own = F.cross_entropy(logits, batch.labels, label_smoothing=smoothing)
    if batch.weight == 1:
        return own
    partner = F.cross_entropy(logits, batch.labels.flip(0), label_smoothing=smoothing)
    return batch.weight * own + (1 - batch.weight) * partner


def first_model(
    config: ClassificationConfig, classes: list[str], source: SavedModel | None
) -> tuple[nn.Module, SavedModel]:
    """The model before its first step, and its description. `source` is what `init` names."""
    dataset = config.dataset
    if source is not None and source.task != "classification":
        raise UserError(f"init={config.init} is a {source.task} model. Give a classifier or public weights.")
    architecture = choose_architecture(
        config.model, config.flatten.name, dataset.image_size, len(classes), source
    )
    model = architecture.build()
    if (
        config.model.name not in PRESETS or "img_size" in config.model.extra
    ):  # our models' sizes are checked early
        _check_image_size(model, config.model.name, image_shape(dataset.image_size))
    preprocessing = Preprocessing(
        dataset.image_size,
        dataset.eval_crop,
        **normalization(dataset, source),
        pixel_range=dataset.pixel_range,
        upright=dataset.upright,
    )
    new_layers = []
    if source is not None:
        new_layers = transfer(source, model, architecture, classes)
        theirs = source.preprocessing
        preprocessing = replace(
            preprocessing,
            interpolation=theirs.interpolation,
            squash=theirs.squash,
            round_down=theirs.round_down,
        )
    architecture = pinned(architecture, model)
    return model, SavedModel(
        "", "classification", architecture, preprocessing, classes, {}, new_layers=new_layers
    )

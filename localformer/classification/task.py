"""Classification, as the training loop sees it."""

import logging
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from localformer.classification.evaluation import label_places, scores
from localformer.config.schema import ClassificationConfig
from localformer.data.images import Splits
from localformer.data.loader import Batch, BatchLoader
from localformer.data.preprocessing import Preprocessing
from localformer.data.sampling import BatchIndices
from localformer.errors import UserError
from localformer.training.ranks import Ranks
from localformer.weights.saved import SavedModel
from localformer.weights.sources import read_saved
from localformer.weights.transfer import choose_architecture, pinned, transfer

log = logging.getLogger(__name__)


class Classification:
    def __init__(
        self, config: ClassificationConfig, data: Splits, ranks: Ranks, saved: dict[str, Any] | None
    ) -> None:
        if saved is None:
            model, about = first_model(config, data.classes)
        else:  # `init` is not read again: it may be gone by now
            about = SavedModel.from_checkpoint(saved, "the checkpoint")
            model = about.architecture.build()
        if config.train.activation_checkpointing:
            model.set_grad_checkpointing()  # type: ignore[operator]
        self.model, self.description = model.to(ranks.device), about.description()
        self.data, self.ranks, self.eval_batch = data.summary(), ranks, config.train.micro_batch_size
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

    def batches(self, index_batches: Iterable[BatchIndices]) -> Generator[Batch, None, None]:
        return self.train.batches(index_batches)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return mixed_cross_entropy(model(batch.images), batch, self.smoothing)

    def evaluate(self) -> dict[str, Any]:
        return scores(label_places(self.model, self.val, self.eval_batch, self.ranks))


def mixed_cross_entropy(logits: Tensor, batch: Batch, smoothing: float) -> Tensor:
    own = F.cross_entropy(logits, batch.labels, label_smoothing=smoothing)
    if batch.weight == 1:
        return own
    partner = F.cross_entropy(logits, batch.labels.flip(0), label_smoothing=smoothing)
    return batch.weight * own + (1 - batch.weight) * partner


def first_model(config: ClassificationConfig, classes: list[str]) -> tuple[nn.Module, SavedModel]:
    """The model before its first step, and its description."""
    dataset, source = config.dataset, read_saved(config.init) if config.init else None
    if source is not None and source.task != "classification":
        raise UserError(f"init={config.init} is a {source.task} model. Give a classifier or public weights.")
    architecture = choose_architecture(
        config.model, config.flatten.name, dataset.image_size, len(classes), source
    )
    model = architecture.build()
    preprocessing = Preprocessing(
        dataset.image_size, dataset.eval_crop, tuple(dataset.mean), tuple(dataset.std)
    )
    if source is not None:
        transfer(source, model, architecture, classes)
        preprocessing = replace(source.preprocessing, image_size=dataset.image_size, crop=dataset.eval_crop)
    return model, SavedModel("", "classification", pinned(architecture, model), preprocessing, classes, {})

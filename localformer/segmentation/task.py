"""Segmentation, as the training loop sees it."""

import logging
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmseg.utils import get_classes
from torch import Tensor, nn

from localformer.config.schema import SegmentationConfig
from localformer.data.formats.masks import Labelling
from localformer.data.formats.pairs import PairSplits
from localformer.data.sampling import BatchIndices, Sampler, Stream, generator
from localformer.data.trained_on import for_training, log_note
from localformer.data.workers import ahead_on_device, in_workers
from localformer.errors import UserError
from localformer.segmentation.evaluation import count_areas, report
from localformer.segmentation.model import first_model, rebuild_segmenter
from localformer.segmentation.views import RandomCropView, WholeView
from localformer.training.ranks import Ranks
from localformer.weights.saved import SavedModel
from localformer.weights.transfer import keeps_head, read_init

log = logging.getLogger(__name__)


class Segmentation:
    repeats = 1

    def __init__(
        self,
        config: SegmentationConfig,
        data: PairSplits,
        ranks: Ranks,
        saved: dict[str, Any] | None,
        folder: Path,
    ) -> None:
        _check_batch(config, len(data.train), ranks)
        self.has_trained_head = False
        if saved is None:
            source = read_init(config.init, config.model, config.dataset.image_size)
            model, about = first_model(config, class_names(config), source)
            self.has_trained_head = bool(source and source.segmenter and keeps_head(source, about.classes))
            if source is not None:
                inherited = source.trained_on.recovered(config.dataset.root, config.score_training_images)
                about = replace(about, trained_on=inherited)
        else:
            about = SavedModel.from_checkpoint(saved, str(folder))
            about = replace(about, segmenter=about.segmenter | {"test": asdict(config.test)})
            model = rebuild_segmenter(about)
        model.backbone.vit.set_grad_checkpointing(config.train.activation_checkpointing)
        if ranks.world > 1 and ranks.device.type == "cuda":  # it exists for CUDA alone
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model.source = str(folder)
        self.model: Any = model.to(ranks.device)
        trained_on, is_scored, self.data = for_training(data, about.trained_on, config.score_training_images)
        data = replace(data, val=data.val.select(is_scored))
        self.about, self.classes = replace(about, weights={}, trained_on=trained_on), about.classes
        self.pairs, self.ranks = data, ranks
        self.whole = WholeView(about.preprocessing, config.dataset.scale)
        self.random_view = RandomCropView(config.augment, self.whole)
        self.workers, self.table = ranks.workers(config.train.workers), folder / "per_class.csv"
        log.info(
            f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2f} M parameters; {data.classes} "
            f"classes, {len(data.train):,} training and {len(data.val):,} validation images"
        )

    def batches(self, index_batches: Iterable[BatchIndices]) -> Generator[tuple[Tensor, Tensor], None, None]:
        device = self.ranks.device
        with closing(in_workers(self._views, index_batches, self.workers, device)) as stream:
            for _, views in ahead_on_device(stream, device):
                yield self.whole.preprocessing.normalize(views[:, :3]), views[:, 3].long()

    def _views(self, index_batch: BatchIndices) -> Tensor:
        views = [
            self.random_view(
                *self.pairs.train.pair(index),
                generator(index_batch.seed, Stream.VIEW, index_batch.step, place),
            )
            for place, index in enumerate(index_batch.indices, index_batch.first)
        ]
        return torch.from_numpy(np.stack(views))

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return model(*batch, mode="loss")

    def evaluate(self, model: Any, final: bool) -> dict[str, Any]:
        total = count_areas(model, self.whole, self.pairs.val, self.ranks, self.workers)
        is_shown = self.ranks.is_main_rank and model is self.model
        scores, text = report(total, self.classes, len(self.pairs.val), self.table if is_shown else None)
        if is_shown:
            log.info(text)
            log_note(self.data)
        return scores

    def evaluate_only(self, indices: np.ndarray) -> None:
        self.pairs = replace(self.pairs, val=self.pairs.val.select(indices))


def class_names(config: SegmentationConfig) -> list[str]:
    dataset = config.dataset
    assert dataset.num_classes is not None
    if dataset.name == "ade20k" and dataset.num_classes == 150:
        return dataset.classes or [name.strip() for name in get_classes("ade20k")]
    return dataset.classes or Labelling.of(dataset).names


def _check_batch(config: SegmentationConfig, images: int, ranks: Ranks) -> None:
    """Batch norm needs two images in a pass, and the synchronised kind needs as many passes on every rank."""
    batch, micro = min(config.train.batch_size, images), config.train.micro_batch_size
    passes = (
        [
            Sampler(images, batch, micro, 0, 1, rank, ranks.world).slices
            for rank in range(min(ranks.world, batch))
        ]
        if batch >= ranks.world
        else []
    )
    if (
        not passes
        or min(len(part) for slices in passes for part in slices) < 2
        or len(set(map(len, passes))) > 1
    ):
        raise UserError(
            f"A batch of {batch} over {ranks.world} process(es), at most {micro} in a pass, does not give each the "
            "same number of passes with at least 2 images, as batch norm needs. Change train.batch_size, "
            "train.micro_batch_size or train.devices."
        )

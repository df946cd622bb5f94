"""Segmentation, as the training loop sees it."""

import logging
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from mmseg.utils import get_classes
from torch import Tensor, nn

from localformer.config.schema import SegmentationConfig
from localformer.data.loader import ahead_on_device, decode_if_small, in_workers
from localformer.data.masks import Labelling
from localformer.data.pairs import PairSplits
from localformer.data.sampling import BatchIndices, Sampler, Stream, generator
from localformer.data.trained_on import log_note
from localformer.errors import UserError
from localformer.runs.chance import constant_miou
from localformer.runs.metrics import Line
from localformer.segmentation.evaluation import count_areas, report
from localformer.segmentation.model import (
    RandomCropView,
    Segmenter,
    WholeView,
    first_model,
    rebuild_segmenter,
)
from localformer.training.loop import Task
from localformer.training.ranks import Ranks
from localformer.weights.saved import Checkpoint, SavedModel
from localformer.weights.transfer import keeps_head, read_init

log = logging.getLogger(__name__)


class Segmentation(Task):
    def __init__(
        self,
        config: SegmentationConfig,
        data: PairSplits,
        ranks: Ranks,
        saved: Checkpoint | None,
        folder: Path,
    ) -> None:
        _check_batch(config, len(data.train), ranks)
        if saved is None:
            init = read_init(config.init, config.model, config.dataset.image_size)
            model, metadata = first_model(config, class_names(config), init)
        else:
            init, metadata = None, SavedModel.from_checkpoint(saved, str(folder))
            metadata = replace(metadata, segmenter=metadata.segmenter | {"test": asdict(config.test)})
            model = rebuild_segmenter(metadata)
        model.backbone.vit.set_grad_checkpointing(config.train.activation_checkpointing)
        if ranks.world > 1 and ranks.device.type == "cuda":  # SyncBatchNorm works only on CUDA
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model.source = str(folder)
        super().__init__(config, data, ranks, model, metadata, init, model.backbone.vit)
        self.has_trained_head = bool(init and init.segmenter and keeps_head(init, metadata.classes))
        self.pairs = replace(data, val=data.val.select(self.is_scored))
        self.classes, self.table = metadata.classes, folder / "per_class.csv"
        self.whole = WholeView(metadata.preprocessing, config.dataset.scale)
        self.random_view = RandomCropView(config.augment, self.whole)
        self.decoded = decode_if_small(len(data.train), data.train.pair)

    def batches(self, index_batches: Iterable[BatchIndices]) -> Generator[tuple[Tensor, Tensor], None, None]:
        device = self.ranks.device
        with closing(in_workers(self._views, index_batches, self.workers, device)) as stream:
            for _, views in ahead_on_device(stream, device):
                yield self.whole.preprocessing.normalize(views[:, :3]), views[:, 3].long()

    def _views(self, index_batch: BatchIndices) -> Tensor:
        views = []
        for place, index in enumerate(index_batch.indices, index_batch.first):
            image, labels = self.decoded[index] if self.decoded else self.pairs.train.pair(index)
            rng = generator(index_batch.seed, Stream.VIEW, index_batch.step, place)
            views.append(self.random_view(image, labels, rng))
        return torch.from_numpy(np.stack(views))

    def task_loss(self, model: nn.Module, batch: tuple[Tensor, Tensor], per_image: bool) -> Tensor:
        return model(*batch, mode="image_losses" if per_image else "loss")

    def evaluate(self, model: nn.Module, final: bool) -> Line:
        total = count_areas(cast(Segmenter, model), self.whole, self.pairs.val, self.ranks, self.workers)
        is_shown = self.ranks.is_main_rank and model is self.model
        scores, text = report(total, self.classes, len(self.pairs.val), self.table if is_shown else None)
        if is_shown:
            log.info(text)
            log_note(self.summary)
        if final:
            *_, true_pixels = total
            scores["chance"] = constant_miou(true_pixels.tolist())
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
    """Batch norm needs two images per micro-batch, and SyncBN needs the same number of micro-batches on every rank."""
    batch, micro = min(config.train.batch_size, images), config.train.micro_batch_size
    if batch >= ranks.world:
        sampler = Sampler(images, batch, micro, seed=0, repeats=1, rank=0, world=ranks.world)
        shares = [replace(sampler, rank=rank).slices for rank in range(ranks.world)]
        if all(len(share) == len(shares[0]) and min(map(len, share)) >= 2 for share in shares):
            return
    raise UserError(
        f"A batch of {batch} over {ranks.world} process(es), at most {micro} at a time, does not give each the "
        "same number of micro-batches with at least 2 images, as batch norm needs. Change train.batch_size, "
        "train.micro_batch_size or train.devices."
    )

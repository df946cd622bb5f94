"""Classification as the training loop sees it, and `train.fit_head`, which starts a head as a linear probe."""

import logging
import math
import warnings
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from torch import Tensor, nn

from localformer.classification.evaluation import classify, logits_and_features, scores
from localformer.classification.reports import write_per_class
from localformer.config.families import PRESETS
from localformer.config.options import check_whole_patches
from localformer.config.schema import ClassificationConfig
from localformer.config.sizes import image_shape, size_label
from localformer.curves.orders import of_seed
from localformer.data.images import Splits
from localformer.data.loader import Batch, BatchLoader
from localformer.data.sampling import BatchIndices, evaluation_batches
from localformer.data.trained_on import log_note
from localformer.data.transforms import Preprocessing
from localformer.errors import UserError
from localformer.models.registry import classifier_names
from localformer.runs.chance import constant_top1
from localformer.runs.metrics import Line
from localformer.training.loop import Task
from localformer.training.ranks import Ranks
from localformer.weights.saved import Checkpoint, SavedModel
from localformer.weights.transfer import (
    as_loaded,
    choose_architecture,
    keeps_head,
    normalization,
    pinned,
    read_init,
    transfer,
)

log = logging.getLogger(__name__)


class Classification(Task):
    def __init__(
        self, config: ClassificationConfig, data: Splits, ranks: Ranks, saved: Checkpoint | None, folder: Path
    ) -> None:
        if saved is None:
            init = read_init(config.init, config.model, config.dataset.image_size)
            model, metadata = first_model(config, data.classes, init)
        else:  # `init` is not read again: it may be gone by now
            init, metadata = None, SavedModel.from_checkpoint(saved, str(folder))
            model = metadata.architecture.build()
        if config.train.activation_checkpointing:
            _checkpoint_activations(model, config.model.name)
        super().__init__(config, data, ranks, model, metadata, init)
        self.classes, self.folder, self.eval_batch = data.classes, folder, config.train.micro_batch_size
        self.repeats, self.smoothing = config.augment.repeats, config.augment.smoothing
        self.mixes = bool(config.augment.mixup or config.augment.cutmix)
        loader = partial(
            BatchLoader, preprocessing=metadata.preprocessing, device=ranks.device, workers=self.workers
        )
        self.train = loader(data.train, augment=config.augment, reused=True)
        self.val = loader(data.val.select(self.is_scored), reused=True)
        self.has_trained_head = init is not None and keeps_head(init, data.classes)
        if init is not None and config.train.fit_head and not self.has_trained_head:
            sample = data.train.select(slice(None, None, math.ceil(len(data.train) / PROBE_IMAGES)))
            batch_size = min(self.eval_batch, config.train.batch_size)
            self.has_trained_head = fit_head(self.model, loader(sample), batch_size, ranks)

    def batches(self, index_batches: Iterable[BatchIndices]) -> Generator[Batch, None, None]:
        return self.train.batches(index_batches)

    def task_loss(self, model: nn.Module, batch: Batch, per_image: bool) -> Tensor:
        reduction = "none" if per_image else "mean"
        return mixed_cross_entropy(model(batch.images), batch, self.smoothing, reduction)

    def evaluate(self, model: nn.Module, final: bool) -> Line:
        places, guesses = classify(model, self.val, self.eval_batch, self.ranks, self.folder)
        found = scores(places)
        if final and self.ranks.is_main_rank:
            write_per_class(self.folder, self.classes, self.val.images.labels, guesses.numpy())
            log_note(self.summary)
        if final:
            found["chance"] = constant_top1(np.bincount(self.val.images.labels).tolist())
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
    """Refuse an image size that the model cannot take. A model that also fails at its default size fails at step 1."""

    def fault(size: tuple[int, int]) -> Exception | None:
        try:
            model(torch.zeros(1, 3, *size))
        except Exception as error:  # a layer's own, or an assertion of timm's
            return error
        return None

    embedding = getattr(model, "patch_embed", None)
    if isinstance(embedding, PatchEmbed) and not embedding.dynamic_img_pad:
        check_whole_patches(name, shape, embedding.patch_size)
    usual = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))[1:]
    model.eval()
    if (error := fault(shape)) and not fault(usual):
        raise UserError(
            f"{name} cannot take images of {size_label(shape)} ({error}). It takes {size_label(usual)}, so "
            "change dataset.image_size."
        )
    model.train()


def mixed_cross_entropy(logits: Tensor, batch: Batch, smoothing: float, reduction: str = "mean") -> Tensor:
    own = F.cross_entropy(logits, batch.labels, label_smoothing=smoothing, reduction=reduction)
    if batch.weight == 1:
        return own
    partner = F.cross_entropy(logits, batch.labels.flip(0), label_smoothing=smoothing, reduction=reduction)
    return batch.weight * own + (1 - batch.weight) * partner


def first_model(
    config: ClassificationConfig, classes: list[str], source: SavedModel | None
) -> tuple[nn.Module, SavedModel]:
    """The model before its first step, and its description. `source` is what `init` names."""
    dataset = config.dataset
    if source is not None and source.task != "classification":
        raise UserError(f"init={config.init} is a {source.task} model. Give a classifier or public weights.")
    curve = of_seed(config.flatten.name, config.seed)
    architecture = choose_architecture(
        config.model, curve, dataset.image_size, len(classes), source, config.seed
    )
    loaded = as_loaded(architecture, source)
    model = loaded.build()
    # Our models' sizes are checked early.
    if config.model.name not in PRESETS or "img_size" in config.model.extra:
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
        new_layers = transfer(source, model, loaded, classes)
        resizing = {key: vars(source.preprocessing)[key] for key in ("interpolation", "squash", "round_down")}
        preprocessing = replace(preprocessing, **resizing)
    architecture = pinned(architecture, model)
    if not loaded.ablation:
        model = architecture.ablate(model)
    architecture.check_rebuilds(model)
    metadata = SavedModel("", "classification", architecture, preprocessing, classes, {})
    return model, replace(metadata, new_layers=new_layers)


PROBE_IMAGES = 10_000  # the most that a head is fitted to


@torch.no_grad()
def fit_head(model: nn.Module, loader: BatchLoader, batch_size: int, ranks: Ranks) -> bool:
    """Make the head a logistic regression on the features of `loader`'s images. False if it is not one layer."""
    heads = [model.get_submodule(name) for name in classifier_names(model)]
    if len(heads) != 1 or not isinstance(head := heads[0], nn.Linear) or head.bias is None:
        log.warning("This model's head is not one linear layer, so train.fit_head has no effect.")
        return False
    log.info(f"Fitting the head to the frozen features of {len(loader.images):,} training images.")
    model.eval()
    features = torch.zeros(len(loader.images), head.in_features, device=ranks.device)
    index_batches = evaluation_batches(len(features), batch_size, ranks.rank, ranks.world)
    with closing(loader.batches(index_batches)) as batches:
        for index_batch, batch in zip(index_batches, batches, strict=True):
            features[index_batch.indices] = logits_and_features(model, batch.images)[1]
    features = ranks.sum(features)
    if ranks.is_main_rank:  # DDP then copies the head to the others
        weight, bias = fit_probe(features.cpu().numpy(), loader.images.labels, head.out_features)
        head.weight.copy_(torch.from_numpy(weight))
        head.bias.copy_(torch.from_numpy(bias))
    return True


FOLDS = 5
ENOUGH_HELD_OUT = 2000  # images; a large set needs fewer than all its folds
INVERSE_PENALTIES = np.logspace(-3, 2, 11)  # scikit-learn's C, for features of unit variance
WITHOUT_FOLDS = 0.1  # the C for one image of each class


def fit_probe(features: np.ndarray, labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """[N, C] and [N] -> a linear layer's weight [classes, C] and bias [classes]."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import, and few runs need it
    from sklearn.linear_model import LogisticRegression

    centre = features.mean(0)
    scale = (features - centre).std() or 1.0
    features = (features - centre) / scale
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # training goes on from here
        probe = LogisticRegression(C=_cross_validated(features, labels), max_iter=300).fit(features, labels)
    weight, bias = np.zeros((classes, features.shape[1])), np.zeros(classes)
    # For two classes there is one row: the second class's logit minus the first's.
    rows = probe.classes_[1:] if len(probe.classes_) == 2 else probe.classes_
    weight[rows], bias[rows] = probe.coef_ / scale, probe.intercept_
    return weight, bias - weight @ centre


def _cross_validated(features: np.ndarray, labels: np.ndarray) -> float:
    """Weakens the penalty until the held-out loss rises. Accuracy would not see overconfidence."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    if not (folds := _folds(labels)):
        return WITHOUT_FOLDS
    probes = [LogisticRegression(max_iter=300, warm_start=True) for _ in folds]
    losses: list[float] = []
    for inverse_penalty in INVERSE_PENALTIES:
        loss = 0.0
        for probe, held in zip(probes, folds, strict=True):
            probe.set_params(C=inverse_penalty).fit(features[~held], labels[~held])
            guesses = probe.predict_proba(features[held])
            loss += log_loss(labels[held], guesses, labels=probe.classes_, normalize=False)
        if losses and loss > losses[-1]:
            break
        losses.append(loss)
    return float(INVERSE_PENALTIES[len(losses) - 1])


def _folds(labels: np.ndarray) -> list[np.ndarray]:
    """Masks of held-out images. The only image of a class is never held out, so every fold trains on every class."""
    by_class = np.argsort(labels, kind="stable")
    shared = by_class[np.bincount(labels)[labels[by_class]] > 1]
    folds: list[np.ndarray] = []
    for first in range(min(FOLDS, len(shared))):
        if np.sum(folds) < ENOUGH_HELD_OUT:
            folds.append(np.isin(np.arange(len(labels)), shared[first::FOLDS]))
    return folds

"""Scoring a classifier. Every image counts once, however many ranks share the work."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor, nn

from localformer.data.loader import BatchLoader
from localformer.data.sampling import evaluation_batches
from localformer.errors import UserError, not_finite
from localformer.models.registry import classifier_names
from localformer.runs.metrics import Line
from localformer.training.context import StopFlag, Stopped
from localformer.training.ranks import Ranks

TOP = 5
# Marks NaN logits. It is checked after the loop, to avoid a GPU sync in each batch.
NOT_FINITE = -1


class Outcomes(NamedTuple):
    places: Tensor  # int64 [N]: each label's index among the guesses. `TOP` stands for any later one
    guesses: Tensor  # int64 [N]: the first guess


@torch.no_grad()
def classify(
    model: Callable[[Tensor], Tensor],
    loader: BatchLoader,
    batch_size: int,
    ranks: Ranks,
    source: object,
    stop: StopFlag | None = None,
) -> Outcomes:
    """`source` names the model in an error.

    With `stop`, a signal ends the work. All ranks then raise `Stopped` together, so that none is left waiting.
    """
    found = torch.zeros(2, len(loader.images), dtype=torch.int64, device=ranks.device)
    index_batches = evaluation_batches(len(loader.images), batch_size, ranks.rank, ranks.world)
    with closing(loader.batches(index_batches)) as batches:
        for index_batch, batch in zip(index_batches, batches, strict=True):
            if stop is not None and stop.number:
                break
            logits = model(batch.images)
            best = logits.topk(min(TOP, logits.shape[1])).indices
            hits = best == batch.labels[:, None]
            places = torch.where(hits.any(1), hits.int().argmax(1), TOP)
            places = places.where(logits.amax(1).isfinite(), NOT_FINITE)
            found[:, index_batch.indices[0] : index_batch.indices[-1] + 1] = torch.stack([places, best[:, 0]])
    if stop is not None and (signal := ranks.max(stop.number)):
        raise Stopped(signal)
    outcomes = Outcomes(*ranks.sum(found).cpu())
    if (outcomes.places == NOT_FINITE).any():
        raise not_finite(source)
    return outcomes


def scores(places: Tensor) -> Line:
    top1, top5 = (100 * int((places < k).sum()) / len(places) for k in (1, TOP))
    return {"top1": top1, "top5": top5, "num_images": len(places)}


def logits_and_features(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """[B, classes] and [B, C]. A model without a head gives its features as both."""
    if not (names := classifier_names(model)):
        raise UserError("This model does not say where its head is. Give it a method get_classifier().")
    seen: list[Tensor] = []
    with model.get_submodule(names[0]).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits = model(images)
    return logits, (seen[0] if seen else logits).flatten(1)

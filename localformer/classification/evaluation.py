"""Scoring a classifier. Every image counts once, however many ranks share the work."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localformer.data.loader import BatchLoader
from localformer.data.sampling import evaluation_batches
from localformer.errors import not_finite
from localformer.training.ranks import Ranks
from localformer.training.stopping import StopFlag, Stopped

TOP = 5
NOT_FINITE = -1  # in place of a place, so that the host waits only once


class Outcomes(NamedTuple):
    places: Tensor  # int64 [N]: where each label stands among the guesses, from 0. `TOP` is any later place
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


def scores(places: Tensor) -> dict[str, Any]:
    top1, top5 = (100 * int((places < k).sum()) / len(places) for k in (1, TOP))
    return {"top1": top1, "top5": top5, "num_images": len(places)}

"""Scoring a classifier. Every image counts once, however many ranks share the work."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from localformer.data.loader import BatchLoader
from localformer.data.sampling import evaluation_batches
from localformer.training.ranks import Ranks

TOP = 5


@torch.no_grad()
def label_places(
    model: Callable[[Tensor], Tensor], loader: BatchLoader, batch_size: int, ranks: Ranks
) -> Tensor:
    """int64 [N]: where each image's label stands among the model's guesses, from 0. `TOP` is any later place."""
    places = torch.zeros(len(loader.images), dtype=torch.int64, device=ranks.device)
    index_batches = evaluation_batches(len(places), batch_size, ranks.rank, ranks.world)
    with closing(loader.batches(index_batches)) as batches:
        for index_batch, batch in zip(index_batches, batches, strict=True):
            logits = model(batch.images)
            hits = logits.topk(min(TOP, logits.shape[1])).indices == batch.labels[:, None]
            places[index_batch.indices[0] : index_batch.indices[-1] + 1] = torch.where(
                hits.any(1), hits.int().argmax(1), TOP
            )
    return ranks.sum(places).cpu()


def scores(places: Tensor) -> dict[str, Any]:
    top1, top5 = (100 * int((places < k).sum()) / len(places) for k in (1, TOP))
    return {"top1": top1, "top5": top5, "num_images": len(places)}

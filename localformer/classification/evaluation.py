"""Scoring a classifier. Every image counts once, however many ranks share the work."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from localformer.data.feed import Feed
from localformer.data.sampling import evaluation_draws
from localformer.training.ranks import Ranks

TOP = 5


@torch.no_grad()
def label_places(model: Callable[[Tensor], Tensor], feed: Feed, batch_size: int, ranks: Ranks) -> Tensor:
    """int64 [N]: where each image's label stands among the model's guesses, from 0. `TOP` is any later place."""
    places = torch.zeros(len(feed.images), dtype=torch.int64, device=ranks.device)
    draws = evaluation_draws(len(places), batch_size, ranks.rank, ranks.world)
    with closing(feed.batches(draws)) as batches:
        for draw, batch in zip(draws, batches, strict=True):
            logits = model(batch.images)
            hits = logits.topk(min(TOP, logits.shape[1])).indices == batch.labels[:, None]
            places[draw.indices[0] : draw.indices[-1] + 1] = torch.where(
                hits.any(1), hits.int().argmax(1), TOP
            )
    return ranks.sum(places).cpu()


def scores(places: Tensor) -> dict[str, Any]:
    top1, top5 = (100 * int((places < k).sum()) / len(places) for k in (1, TOP))
    return {"top1": top1, "top5": top5, "num_images": len(places)}

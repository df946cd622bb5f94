"""Holding an export to the model that it was made from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localformer.errors import UserError

TOLERANCE = 1e-4
BATCH_SIZES = (1, 3)


@torch.no_grad()
def largest_difference(exported: Callable[[Tensor], Tensor], model: Any) -> float:
    """Between the outputs of the two on random images. One past the tolerance is an error."""
    gaps = []
    for batch in BATCH_SIZES:
        images = torch.randn(
            batch, 3, *model.preprocess.shape, generator=torch.Generator().manual_seed(batch)
        )
        ours, theirs = model(images), exported(images)
        gaps.append((ours - theirs).abs().max() if ours.shape == theirs.shape else torch.tensor(torch.inf))
    if not (gap := float(torch.stack(gaps).max())) <= TOLERANCE:
        raise UserError(
            f"The export's outputs differ from the model's by {gap:.2g}, and the limit is {TOLERANCE}. "
            "Nothing was written. Try the other format, or use the checkpoint with localformer.load."
        )
    return gap

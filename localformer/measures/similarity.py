"""Cosine similarity among tokens (Figure 1) and among positions (Figure 10)."""

import torch.nn.functional as F
from torch import Tensor


def cosine_similarities(tokens: Tensor) -> Tensor:
    """[..., N, C] -> [..., N, N]."""
    unit = F.normalize(tokens.float(), dim=-1)
    return unit @ unit.mT

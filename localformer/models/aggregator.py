"""The token aggregator (Section 3.3), and other readings of its short description."""

from typing import Any

import torch
from torch import Tensor, nn

from localformer.models.neighbours import Grid, neighbour_conv


class TokenAggregator(nn.Module):
    """A depthwise convolution over 3 neighbours in the sequence, then LayerNorm: [B, N, C] -> [B, N, C].

    Args:
        pointwise: adds the second half of a depthwise separable convolution.
        residual: adds the result to the input, with a gain that starts at zero. So a pretrained ViT keeps
            its function.
        identity_start: the convolution starts by passing each token through unchanged.
        taps, kernel, curve: choose the convolution, as in `neighbours.py`.
    """

    def __init__(
        self,
        width: int,
        pointwise: bool = False,
        residual: bool = False,
        identity_start: bool = False,
        taps: str = "sequence",
        kernel: int = 3,
        curve: str = "hilbert",
    ) -> None:
        super().__init__()
        depthwise: Any = neighbour_conv(width, taps, kernel, curve)
        self.depthwise = depthwise
        self.pointwise = nn.Linear(width, width) if pointwise else nn.Identity()
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.residual = residual
        if residual:
            nn.init.zeros_(self.norm.weight)
        if identity_start:
            with torch.no_grad():
                depthwise.weight.zero_()[:, 0, *depthwise.centre] = 1
                depthwise.bias.zero_()

    def forward(self, tokens: Tensor, grid: Grid | None = None) -> Tensor:
        mixed = self.norm(self.pointwise(self.depthwise(tokens, grid)))
        return tokens + mixed if self.residual else mixed


def aggregate_before_block(prefix: int, block: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook for a block that has an aggregator. The `prefix` class and register tokens pass by."""
    tokens, *others = inputs
    return torch.cat([tokens[:, :prefix], block.aggregator(tokens[:, prefix:])], dim=1), *others

"""A curve and a model of one's own. docs/own-ideas.md shows how to sweep and compare them."""

from typing import Any

import torch
from timm.models import build_model_with_cfg, register_model
from torch import Tensor, nn

import localformer


@localformer.curve
def outwards(height: int, width: int) -> Tensor:
    """From the centre of the grid to its corners. A curve gives the raster index of each step."""
    rows, columns = torch.arange(height) - (height - 1) / 2, torch.arange(width) - (width - 1) / 2
    return (rows[:, None] ** 2 + columns**2).flatten().argsort(stable=True)


class ScanClassifier(nn.Module):
    """A GRU reads the patches along a curve, and its last state is classified. So the order matters."""

    def __init__(
        self, num_classes: int, flatten: str = "zigzag", img_size: int = 32, width: int = 64
    ) -> None:
        super().__init__()
        self.curve = flatten  # tells the commands that this model reads an order
        patch = max(img_size // 8, 2)
        self.embed = nn.Conv2d(3, width, patch, stride=patch)
        self.scan = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = localformer.flatten(self.embed(images), self.curve).mT  # [B, N, C]
        _, last_state = self.scan(tokens)
        return self.head(last_state[0])


default_cfgs: dict[str, Any] = {"scan_gru": {}}  # timm looks for this name


@register_model
def scan_gru(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """timm's builder also loads the weights of an export."""
    return build_model_with_cfg(
        ScanClassifier, "scan_gru", pretrained, kwargs_filter=("in_chans",), **arguments
    )

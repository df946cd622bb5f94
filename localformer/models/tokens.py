"""What a token is: a square patch, or a run of pixels along the curve (a second reading of the paper)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from timm.layers import PatchEmbed
from torch import Tensor

from localformer import curves
from localformer.errors import UserError


class RunEmbed(PatchEmbed):
    """Flattens the pixels along the curve and embeds each run of p * p: [B, 3, H, W] -> [B, N, C].

    It stands in for `PatchEmbed`: run k is returned in the raster place of the curve's k-th cell, so reading
    the tokens along the curve gives the runs in order. The kernel is stored as a patch kernel and read in
    Morton order. On power-of-two sizes Morton runs then equal patches, with the very same weights.
    """

    def __init__(self, curve: str, **patch_embed: Any) -> None:
        super().__init__(**patch_embed)
        if not self.strict_img_size:
            raise UserError("tokens='runs' works at one image size. Drop dynamic_img_size, or use patches.")
        self.curve = curve

    def forward(self, x: Tensor) -> Tensor:
        if tuple(x.shape[-2:]) != self.img_size:
            raise UserError(f"This model reads runs from images of size {self.img_size}, not {x.shape[-2:]}.")
        kernel = curves.flatten(self.proj.weight, "morton")
        runs = F.conv1d(curves.flatten(x, self.curve), kernel, self.proj.bias, stride=kernel.shape[-1])
        return self.norm(curves.fold(runs, self.grid_size, self.curve).flatten(2).mT)

    def set_input_size(self, img_size: Any = None, patch_size: Any = None) -> None:
        raise UserError("A model with tokens=runs works only at the size that it was trained on.")


def embedding_layer(tokens: str, curve: str) -> Callable[..., PatchEmbed]:
    if tokens not in ("patches", "runs"):
        raise UserError(f"tokens must be patches or runs, not {tokens!r}.")
    return partial(RunEmbed, curve) if tokens == "runs" else PatchEmbed

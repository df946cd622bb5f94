"""Stochastic depth that computes a residual branch only for the images that keep it, as DINOv2 does."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.layers import DropPath
from timm.models.vision_transformer import Block
from torch import Tensor, nn


class SkippingBlock(Block):
    """timm's block, with the same weights and the same function in evaluation."""

    def forward(self, x: Tensor, attn_mask: Any = None, is_causal: bool = False) -> Tensor:
        is_for_each_image = isinstance(attn_mask, Tensor) and attn_mask.ndim == 4 and len(attn_mask) > 1
        if not self.training or is_for_each_image:
            return super().forward(x, attn_mask, is_causal)

        def attend(tokens: Tensor) -> Tensor:
            return self.ls1(self.attn(self.norm1(tokens), attn_mask=attn_mask, is_causal=is_causal))

        def transform(tokens: Tensor) -> Tensor:
            return self.ls2(self.mlp(self.norm2(tokens)))

        x = add_branch(x, attend, self.drop_path1, [self.norm1, self.attn, self.ls1])
        return add_branch(x, transform, self.drop_path2, [self.norm2, self.mlp, self.ls2])


def add_branch(
    x: Tensor, branch: Callable[[Tensor], Tensor], drop_path: nn.Module, layers: Sequence[nn.Module]
) -> Tensor:
    """`x + drop_path(branch(x))` in distribution, for each image of x [B, N, C]. `layers` are those of `branch`.

    On average B * keep images keep the branch. It is computed for that number rounded up, so its shape is the same at
    every step, and the host reads nothing from the device. Each of those images then keeps it with the probability
    that makes up for the rounding.
    """
    if type(drop_path) is not DropPath or not (drop_path.training and drop_path.scale_by_keep):
        return x + drop_path(branch(x))
    keep = 1 - drop_path.drop_prob
    count = math.ceil(len(x) * keep - 1e-9)  # the product may lie a rounding error above a whole number
    if count in (0, len(x)) or _has_hooks([drop_path]):
        return x + drop_path(branch(x))
    chosen = torch.rand(len(x), device=x.device).argsort()[:count]
    scale = (torch.rand(count, 1, 1, device=x.device) < len(x) * keep / count) / keep
    # A hook expects all the images of the batch. The result is the same either way.
    kept = branch(x).index_select(0, chosen) if _has_hooks(layers) else branch(x.index_select(0, chosen))
    return x.index_add(0, chosen, (kept * scale).to(x.dtype))


def _has_hooks(layers: Sequence[nn.Module]) -> bool:
    return any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks
        for layer in layers
        for each in layer.modules()
    )

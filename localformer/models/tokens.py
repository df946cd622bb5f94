"""Layers that make tokens (patches, or runs of pixels: a second reading of the paper) and follow their order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from torch import Tensor, nn

from localformer import curves
from localformer.curves.flattening import indices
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
    return partial(RunEmbed, curve) if tokens == "runs" else PatchEmbed


def along_curve(tokens: str, curve: str) -> Callable[..., PatchEmbed]:
    """As `embedding_layer`, for models with no position table: the layer itself emits tokens in curve order."""

    def make(**arguments: Any) -> PatchEmbed:
        layer = embedding_layer(tokens, curve)(**arguments)
        curves.order(curve, 1, 1)  # refuses an unknown curve now, not at the first batch
        layer.register_forward_hook(partial(_reorder, curve))
        return layer

    return make


def _reorder(curve: str, layer: PatchEmbed, inputs: Any, tokens: Tensor) -> Tensor:
    """[B, N, C] or [B, H, W, C], from raster order to curve order."""
    grid = tokens if tokens.ndim == 4 else tokens.unflatten(1, layer.grid_size)
    order = indices(curve, grid.shape[1], grid.shape[2], False, tokens.device)
    return grid.flatten(1, 2).index_select(1, order).view(tokens.shape)


def in_raster_order(tokens: Tensor, places: Tensor, prefix: int = 0) -> Tensor:
    """[B, prefix + N, C] or [B, C, H, W], from curve order to raster order. `places` is the inverse order."""
    if tokens.ndim == 4:
        return tokens.flatten(2).index_select(2, places).view_as(tokens)
    if tokens.shape[1] != prefix + places.shape[0]:  # patch dropout keeps a random few, in no order
        return tokens
    return tokens.index_select(1, torch.cat([torch.arange(prefix, device=places.device), prefix + places]))


def intermediates_in_raster_order(output: Any, places: Tensor, prefix: int = 0) -> Any:
    """Any form of what timm's `forward_intermediates` gives. Only its final tokens begin with the prefix."""
    if isinstance(output, dict):
        output["image_intermediates"] = intermediates_in_raster_order(output["image_intermediates"], places)
        if "image_features" in output:
            output["image_features"] = in_raster_order(output["image_features"], places, prefix)
        return output
    if isinstance(output, tuple):
        final, layers = output
        return in_raster_order(final, places, prefix), intermediates_in_raster_order(layers, places)
    if isinstance(output[0], tuple):
        return [(in_raster_order(patches, places), prefix_tokens) for patches, prefix_tokens in output]
    return [in_raster_order(patches, places) for patches in output]


def only_pools(model: nn.Module, family: type[nn.Module]) -> bool:
    """Whether nothing but the family's own pooling gets the tokens, so that `forward` need not reorder them.

    That saves a copy, and sums the tokens in the order in which stored runs were trained. A subclass, or a
    method that was set on the model, may look at their order.
    """
    is_patched = "forward_features" in model.__dict__ or "forward_head" in model.__dict__
    return type(model) is family and not is_patched and bool(getattr(model, "global_pool", "avg"))

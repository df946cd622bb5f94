"""Windows in a ViT of timm, or of ours.

timm's blocks pass `attn_mask` on to their attention, so the grid travels in that argument. Nothing is remembered
between calls, and so checkpoints, threads and `torch.compile` all see the grid of their own images.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from timm.layers import PatchEmbed
from timm.models import checkpoint
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from localformer.errors import UserError
from localformer.windows.layer import MASKED, Change, Grid, Tokens, Vit, WindowedLayer

Method = Callable[..., Tensor]


@dataclass(frozen=True)
class OnGrid:
    """What a ViT gives its blocks as `attn_mask`."""

    grid: Grid
    # timm's ViT checkpoints no block that has a mask, so the block does that itself.
    is_checkpointed: bool = False


Mask = Tensor | OnGrid | None


def on_grid(vit: Any, images: Tensor, attn_mask: Mask) -> Tensor | OnGrid:
    """The `attn_mask` that carries the grid. A real mask is passed on unchanged, and the attention refuses it."""
    if attn_mask is not None:
        return attn_mask
    grid = vit.patch_embed.dynamic_feat_size((images.shape[-2], images.shape[-1]))
    return OnGrid(grid, isinstance(vit, VisionTransformer) and vit.grad_checkpointing)


def timm_vit(module: Any) -> Vit | None:
    embedding = getattr(module, "patch_embed", None)
    if not (hasattr(embedding, "dynamic_feat_size") and hasattr(module, "num_prefix_tokens")):
        return None
    layers = getattr(module, "blocks", module).modules()
    attending = [each for each in layers if hasattr(each, "fused_attn") and _takes_a_mask(type(each).forward)]
    curve = getattr(module, "token_curve", getattr(module, "curve", "zigzag"))
    tokens = Tokens(curve, module.num_prefix_tokens, 0)
    return Vit(attending, tokens, partial(_install, module), partial(_pass_grid, module))


def _takes_a_mask(method: Method) -> bool:
    return "attn_mask" in inspect.signature(method).parameters


def _install(vit: Any, change: Change, layer: Any, windowed: WindowedLayer) -> None:
    forward = partial(_attend, layer.forward, windowed, vit.patch_embed, layer.fused_attn)
    change.set(layer, fused_attn=True, forward=forward)


def _pass_grid(vit: nn.Module, change: Change) -> None:
    for block in vit.blocks if isinstance(vit, VisionTransformer) else ():
        change.set(block, forward=partial(_through_block, block.forward))
    if not getattr(vit, "window", None):  # one of ours that was built with windows passes its grid itself
        for name in ("forward_features", "forward_intermediates"):
            if hasattr(vit, name) and _takes_a_mask(getattr(type(vit), name)):
                change.set(vit, **{name: partial(_with_grid, vit, getattr(vit, name))})


def _with_grid(
    vit: nn.Module, method: Method, x: Tensor, *args: object, attn_mask: Mask = None, **kwargs: object
) -> object:
    return method(x, *args, attn_mask=on_grid(vit, x, attn_mask), **kwargs)


def _through_block(forward: Method, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    if isinstance(mask := kwargs.get("attn_mask"), OnGrid) and mask.is_checkpointed:
        return checkpoint(partial(forward, *args, **kwargs), x)
    return forward(x, *args, **kwargs)


def _attend(
    forward: Method,
    windowed: WindowedLayer,
    embedding: PatchEmbed,
    is_fused: bool,
    *args: object,
    attn_mask: Mask = None,
    **kwargs: object,
) -> Tensor:
    if isinstance(attn_mask, Tensor):
        windowed.refuse(MASKED)
    if attn_mask is None and not getattr(embedding, "strict_img_size", False):
        raise UserError(
            f"A block of {windowed.name} was called without the grid of its image, and this model takes any size. "
            "Call the model, forward_features or forward_intermediates, or build it for one image size."
        )
    mask = _Mask(windowed, embedding.grid_size if attn_mask is None else attn_mask.grid)
    with nullcontext() if is_fused else sdpa_kernel(SDPBackend.MATH):  # timm's TIMM_FUSED_ATTN
        return forward(*args, attn_mask=mask, **kwargs)


class _Mask:
    """A fake mask that intercepts `scaled_dot_product_attention` through `__torch_function__`, and applies windows."""

    def __init__(self, windowed: WindowedLayer, grid: Grid) -> None:
        self.windowed, self.grid = windowed, grid

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: tuple[Tensor, ...] = (), kwargs: Any = None
    ) -> Tensor:
        if function is not F.scaled_dot_product_attention:
            raise UserError(
                f"This model {MASKED}, so it cannot take windows. Call localformer.windows.disable."
            )
        mask = kwargs["attn_mask"]
        return mask.windowed(mask.grid, *args, **{**kwargs, "attn_mask": None})

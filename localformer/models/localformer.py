"""The Localformer (Section 3.3): a ViT that reads its tokens along a curve and aggregates neighbours."""

from functools import partial
from typing import Any, cast

import torch
from timm.layers import LayerNorm
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from localformer import curves
from localformer.curves.flattening import indices
from localformer.errors import UserError
from localformer.models.positions import RESIZE_METHODS, resize_positions
from localformer.models.tokens import NeighbourConv, embedding_layer, fold_maps


class TokenAggregator(nn.Module):
    """A depthwise convolution over 3 neighbours in the sequence, then LayerNorm: [B, N, C] -> [B, N, C].

    `pointwise` adds the second half of a depthwise separable convolution. `residual` adds the result to the
    input with a gain that starts at zero, so that a pretrained ViT keeps its function.
    """

    def __init__(self, width: int, pointwise: bool = False, residual: bool = False) -> None:
        super().__init__()
        self.depthwise = NeighbourConv(width)
        self.pointwise = nn.Linear(width, width) if pointwise else nn.Identity()
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.residual = residual
        if residual:
            nn.init.zeros_(self.norm.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        mixed = self.norm(self.pointwise(self.depthwise(tokens)))
        return tokens + mixed if self.residual else mixed


class Localformer(VisionTransformer):
    """timm's ViT with the paper's two additions, each a switch. With neither, it is timm's ViT.

    Args:
        flatten: the curve along which tokens are read (Hilbert token sampling).
        aggregator: whether a `TokenAggregator` follows; `pointwise` and `residual` are its options.
        tokens: "patches", or "runs" of pixels along the curve.
        resize: how `set_input_size` resizes the position table, "grid" or "sequence".
        antialias: whether "grid" resizing is timm's (True) or that of `transformers`.
        norm_eps: LayerNorm's epsilon, for public weights that were trained with another.
        **vit: the arguments of timm's `VisionTransformer`, such as `global_pool`.
    """

    def __init__(
        self,
        flatten: str = "hilbert",
        aggregator: bool = True,
        pointwise: bool = False,
        residual: bool = False,
        tokens: str = "patches",
        resize: str = "grid",
        antialias: bool = True,
        norm_eps: float = 1e-6,
        **vit: Any,
    ) -> None:
        if resize not in RESIZE_METHODS:
            raise UserError(f"resize must be one of {', '.join(RESIZE_METHODS)}, not {resize!r}.")
        if vit.get("pos_embed", "learn") != "learn":
            raise UserError("A Localformer needs its position table. Drop pos_embed.")
        vit.setdefault("norm_layer", partial(LayerNorm, eps=norm_eps))
        super().__init__(embed_layer=embedding_layer(tokens, flatten), **vit)
        self.curve, self.resize, self.antialias = flatten, resize, antialias
        # Made last, so that a ViT and a Localformer of one seed start with the same shared weights.
        self.aggregator = TokenAggregator(self.embed_dim, pointwise, residual) if aggregator else None
        self.visit: Tensor
        self.register_buffer("visit", curves.order(flatten, *self.patch_embed.grid_size), persistent=False)

    def _pos_embed(self, x: Tensor) -> Tensor:
        """Patch embeddings in raster order -> [B, prefix + N, C] in curve order, positions added."""
        table, visit = cast(Tensor, self.pos_embed), self.visit
        if self.dynamic_img_size:  # x is [B, H, W, C], of any size
            grid = x.shape[1], x.shape[2]
            table = resize_positions(
                table, self.patch_embed.grid_size, grid, "grid", self.curve, self.antialias
            )
            x, visit = x.flatten(1, 2), indices(self.curve, *grid, False, x.device)
        tokens = (x + table[:, -len(visit) :]).index_select(1, visit)  # Hilbert token sampling
        if self.aggregator is not None:
            tokens = self.aggregator(tokens)
        if learnt := tuple(token for token in (self.cls_token, self.reg_token) if token is not None):
            prefix = torch.cat(learnt, dim=1) + (0 if self.no_embed_class else table[:, : -len(visit)])
            tokens = torch.cat([prefix.expand(len(x), -1, -1), tokens], dim=1)
        return self.pos_drop(tokens)

    def forward_intermediates(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """As in timm. "NCHW" maps are folded back along the curve; "NLC" tokens stay in curve order."""
        output = super().forward_intermediates(x, *args, **kwargs)
        return output if "NLC" in (*args, kwargs.get("output_fmt")) else fold_maps(output, self.curve)

    def set_input_size(self, img_size: Any = None, patch_size: Any = None) -> None:
        """As in timm, but the position table is resized by this model's `resize` method."""
        table, old_grid = self.pos_embed, self.patch_embed.grid_size
        super().set_input_size(img_size, patch_size)
        grid = self.patch_embed.grid_size
        if table is not None and self.pos_embed is not None:
            self.pos_embed.data = resize_positions(
                table.data, old_grid, grid, self.resize, self.curve, self.antialias
            )
        self.visit = curves.order(self.curve, *grid).to(self.visit.device)

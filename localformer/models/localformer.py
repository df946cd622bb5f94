"""The Localformer (Section 3.3): a ViT that reads its tokens along a curve and aggregates neighbours."""

from functools import partial
from typing import Any, cast

import torch
from timm.layers import LayerNorm
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from localformer import curves
from localformer.config.families.localformer import PRESETS, VitOptions
from localformer.config.options import declared
from localformer.curves.flattening import indices
from localformer.curves.names import in_turn
from localformer.errors import UserError
from localformer.models.layers import (
    Grid,
    embedding_layer,
    in_raster_order,
    intermediates_in_raster_order,
    neighbour_conv,
    only_pools,
    resize_positions,
    sincos_positions,
)
from localformer.models.registry import register
from localformer.models.stochastic_depth import SkippingBlock
from localformer.windows.attention import Windows
from localformer.windows.in_timm import on_grid
from localformer.windows.switch import build_in


class TokenAggregator(nn.Module):
    """A depthwise convolution over 3 neighbours in the sequence, then LayerNorm: [B, N, C] -> [B, N, C].

    A residual aggregator multiplies its output by a gain that starts at zero, so a pretrained ViT keeps its function.
    """

    def __init__(self, width: int, curve: str, options: VitOptions) -> None:
        super().__init__()
        depthwise: Any = neighbour_conv(width, curve, options)
        self.depthwise = depthwise
        self.pointwise = nn.Linear(width, width) if options.pointwise else nn.Identity()
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.residual = options.residual
        if options.residual:
            nn.init.zeros_(self.norm.weight)
        if options.identity_start:
            with torch.no_grad():
                depthwise.weight.zero_()[:, 0, *depthwise.centre] = 1
                depthwise.bias.zero_()

    def forward(self, tokens: Tensor, grid: Grid | None = None) -> Tensor:
        # A CPU's autocast would leave the norm in bf16, and with it the sum that runs through all the blocks.
        mixed = self.norm(self.pointwise(self.depthwise(tokens, grid)).to(tokens.dtype))
        return tokens + mixed if self.residual else mixed


def aggregate_before_block(prefix: int, block: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A forward pre-hook for a block that has an aggregator. The `prefix` class and register tokens skip it."""
    tokens, *others = inputs
    return torch.cat([tokens[:, :prefix], block.aggregator(tokens[:, prefix:])], dim=1), *others


class Localformer(VisionTransformer):
    """timm's ViT with the paper's two additions, each a switch. With neither, it is timm's ViT.

    The blocks, and any `attn_mask`, see the tokens in curve order. The model returns them in raster order.

    Args:
        flatten: the curve along which tokens are read (Hilbert token sampling). With windows it may be
            several, as in "hilbert+hilbert_transposed". The blocks take them in turn, and the tokens and the
            aggregator follow the first.
        **arguments: those of `VitOptions`, such as `aggregator` and `window`, and the arguments of
            timm's `VisionTransformer`, such as `global_pool`.
    """

    takes_vit_weights = True  # this and the properties below answer `abilities`

    def __init__(self, flatten: str = "hilbert", **arguments: object) -> None:
        options, vit = VitOptions.take(arguments)
        for name in ("patch_drop_rate", "block_fn", "attn_layer"):
            if options.window and vit.get(name):
                raise UserError(f"A model with windows cannot take {name}. Drop it, or drop window.")
        if vit.get("pos_embed", "learn") != "learn":
            raise UserError("A Localformer needs its position table. Drop pos_embed.")
        vit.setdefault("norm_layer", partial(LayerNorm, eps=options.norm_eps))
        vit.setdefault("block_fn", SkippingBlock)
        first = in_turn(flatten)[0] if options.window else flatten
        super().__init__(embed_layer=embedding_layer(options.tokens, first), **vit)
        self.token_curve = first
        self.curve, self.window, self.keys = flatten, options.window, options.keys
        self.pool_size = options.pool  # timm's `pool` is the method that pools the tokens for the head
        self.tokens, self.resize, self.antialias = options.tokens, options.resize, options.antialias
        if options.sincos_start:
            table = sincos_positions(self.patch_embed, self.embed_dim)
            cast(Tensor, self.pos_embed).data[0, -len(table) :, : table.shape[1]] = table
        # Made last, so that a ViT and a Localformer of one seed start with the same shared weights.
        self.aggregator = TokenAggregator(self.embed_dim, first, options) if options.aggregator else None
        if options.every_block:
            for block in list(self.blocks)[1:]:
                block.aggregator = TokenAggregator(self.embed_dim, first, options)
                block.register_forward_pre_hook(partial(aggregate_before_block, self.num_prefix_tokens))
        self.token_order: Tensor
        order = curves.order(first, *self.patch_embed.grid_size)
        self.register_buffer("token_order", order, persistent=False)
        if options.window:
            build_in(self, Windows(flatten, options.window, options.pool, options.keys))

    @property
    def depends_on_order(self) -> bool:
        """Attention ignores the order of its tokens, and position embeddings are stored in raster order.

        So a plain ViT is the same function under every curve. A subclass may add layers that do see the
        order, so it counts as order-dependent unless it overrides this property.
        """
        is_plain = self.aggregator is None and self.tokens == "patches" and self.window is None
        return not is_plain or type(self) is not Localformer

    @property
    def resize_methods(self) -> tuple[str, ...]:
        return declared(VitOptions)["resize"].choices if self.tokens == "patches" else ()

    @property
    def gives_feature_maps(self) -> bool:
        return self.tokens == "patches"

    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        """The layers for `optimizer.layer_decay`. The aggregator lies between the stem and the first block."""
        layers: dict[str, object] = super().group_matcher(coarse)
        return layers | {"stem": f"{layers['stem']}|^aggregator"}

    def activations_per_image(self) -> int:
        """At least this many numbers of one image are kept for the backward pass."""
        block: Any = self.blocks[0]
        per_block = self.patch_embed.num_patches * (8 * self.embed_dim + 2 * block.mlp.fc1.out_features)
        return per_block if self.grad_checkpointing else per_block * len(self.blocks)

    def _pos_embed(self, x: Tensor) -> Tensor:
        """Patch embeddings in raster order -> [B, prefix + N, C] in curve order, positions added."""
        order, grid = self.token_order, self.patch_embed.grid_size
        table: Tensor | None = self.pos_embed
        if table is None:  # an ablation has dropped it, as timm allows
            table = x.new_zeros(1, self.num_prefix_tokens + order.shape[0], x.shape[-1], dtype=torch.float32)
        if self.dynamic_img_size:  # x is [B, H, W, C], of any size
            old_grid, grid = grid, (x.shape[1], x.shape[2])
            table = resize_positions(table, old_grid, grid, "grid", self.curve, self.antialias)
            x, order = x.flatten(1, 2), indices(self.token_curve, *grid, False, x.device)
        tokens = (x + table[:, -order.shape[0] :]).index_select(1, order)  # Hilbert token sampling
        if self.aggregator is not None:
            tokens = self.aggregator(tokens, grid)
        if learnt := tuple(token for token in (self.cls_token, self.reg_token) if token is not None):
            prefix = torch.cat(learnt, dim=1) + (0 if self.no_embed_class else table[:, : -order.shape[0]])
            tokens = torch.cat([prefix.expand(x.shape[0], -1, -1), tokens], dim=1)
        return self.pos_drop(tokens)

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        if only_pools(self, Localformer):
            return self.forward_head(super().forward_features(x, self._mask(x, attn_mask), is_causal))
        return super().forward(x, attn_mask, is_causal)

    def forward_features(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        """[B, 3, H, W] -> [B, prefix + N, C], with the patches in raster order, as in timm."""
        tokens = super().forward_features(x, self._mask(x, attn_mask), is_causal)
        return in_raster_order(tokens, self._inverse_order(x), self.num_prefix_tokens)

    def forward_intermediates(
        self, x: Tensor, *args: Any, attn_mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        output = super().forward_intermediates(x, *args, **kwargs | {"attn_mask": self._mask(x, attn_mask)})
        return intermediates_in_raster_order(output, self._inverse_order(x), self.num_prefix_tokens)

    def _mask(self, images: Tensor, attn_mask: Tensor | None) -> Any:
        """Blocks with windows need the grid of the images, and get it in place of a mask."""
        return on_grid(self, images, attn_mask) if self.window else attn_mask

    def _inverse_order(self, images: Tensor) -> Tensor:
        """Each patch's index along the curve."""
        if not self.dynamic_img_size:  # from the buffer, so that an export needs no operator of ours
            return self.token_order.argsort()
        height, width = self.patch_embed.dynamic_feat_size((images.shape[-2], images.shape[-1]))
        return indices(self.token_curve, height, width, True, images.device)

    def set_input_size(self, img_size: Grid | None = None, patch_size: Grid | None = None) -> None:
        """As in timm, but the position table is resized by this model's `resize` method."""
        table, old_grid = self.pos_embed, self.patch_embed.grid_size
        super().set_input_size(img_size, patch_size)
        grid = self.patch_embed.grid_size
        if table is not None and self.pos_embed is not None:
            resized = resize_positions(table.data, old_grid, grid, self.resize, self.curve, self.antialias)
            self.pos_embed.data = resized
        self.token_order = curves.order(self.token_curve, *grid).to(self.token_order.device)


register(Localformer, PRESETS)

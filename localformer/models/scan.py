"""A state-space model that scans an image's patches along curves."""

import torch
from timm.layers import PatchEmbed, trunc_normal_
from timm.models import checkpoint
from torch import Tensor, nn

from localformer.config.families.scan import PRESETS, ScanOptions
from localformer.config.options import declared
from localformer.curves.names import in_turn, shortest
from localformer.errors import UserError
from localformer.models.layers import PoolingClassifier, chosen_layers, resize_positions
from localformer.models.registry import register
from localformer.models.scan_block import ScanBlock


def block_curves(flatten: str, depth: int) -> list[str]:
    """The blocks take the curves in turn. Each curve is read forwards, and at its next turn backwards."""
    names = in_turn(flatten)
    if len(names) > depth:
        raise UserError(f"{flatten} is {len(names)} curves, and the model has {depth} blocks. Give fewer.")
    both_ways = [*names, *(f"{name}_reversed" for name in names)]
    return [both_ways[index % len(both_ways)] for index in range(depth)]


def merged_curves(flatten: str) -> list[str]:
    """Every curve, forwards and backwards. A direction that is named twice is scanned once."""
    names = in_turn(flatten)
    return list(dict.fromkeys(map(shortest, [*names, *(f"{name}_reversed" for name in names)])))


class Scan(PoolingClassifier):
    """Patches with a position table, a stack of `ScanBlock`, and the mean of the tokens.

    Its methods and its other arguments mean what they do in timm's ViT.

    Args:
        flatten: a curve, or several for the blocks to take in turn, as in "zigzag+column".
            With `merge_curves`, every block takes all of them.
        **arguments: those of `ScanOptions`, and `num_heads`, `state_size` and `mlp_ratio` of `ScanBlock`.
    """

    # `abilities` reads these attributes.
    resize_methods = declared(ScanOptions)["resize"].choices
    gives_feature_maps = has_position_table = antialias = True

    def __init__(
        self,
        flatten: str = "zigzag",
        *,
        img_size: int | tuple[int, int],
        patch_size: int,
        embed_dim: int,
        depth: int,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        final_norm: bool = True,
        dynamic_img_size: bool = False,
        **arguments: object,
    ) -> None:
        super().__init__(embed_dim, global_pool, drop_rate)
        options, block = ScanOptions.take(arguments)
        self.curve, self.resize, self.dynamic_img_size = flatten, options.resize, dynamic_img_size
        self.embed_dim, self.depends_on_order = embed_dim, options.scan
        self.patch_embed = PatchEmbed(
            img_size, patch_size, in_chans, embed_dim, output_fmt="NHWC", strict_img_size=not dynamic_img_size
        )
        table = torch.empty(1, self.patch_embed.num_patches, embed_dim)
        self.pos_embed = nn.Parameter(trunc_normal_(table, std=0.02))
        rates = torch.linspace(0, drop_path_rate, depth, device="cpu").tolist()
        block |= {name: getattr(options, name) for name in ("grid_conv", "scan", "kernel", "by_direction")}
        curves = [merged_curves(flatten)] * depth if options.merge_curves else block_curves(flatten, depth)
        self.blocks = nn.Sequential()
        for curve, rate in zip(curves, rates, strict=True):
            self.blocks.append(ScanBlock(embed_dim, curve, drop_path=rate, **block))
        self.feature_info = [
            {"module": f"blocks.{index}", "num_chs": embed_dim, "reduction": self.patch_embed.feat_ratio()}
            for index in range(depth)
        ]
        self.norm = nn.LayerNorm(embed_dim, eps=1e-6) if final_norm else nn.Identity()
        self.reset_classifier(num_classes)

    def no_weight_decay(self) -> set[str]:
        return {"pos_embed"}

    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        return {
            "stem": r"^pos_embed|^patch_embed",
            "blocks": [(r"^blocks\.(\d+)", None), (r"^norm", (99999,))],
        }

    def set_input_size(self, img_size: int | tuple[int, int]) -> None:
        old_grid = self.patch_embed.grid_size
        self.patch_embed.set_input_size(img_size)
        grid = self.patch_embed.grid_size
        self.pos_embed.data = resize_positions(self.pos_embed.data, old_grid, grid, self.resize, self.curve)

    def _embed(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, C, h, w], with positions added."""
        cells = self.patch_embed(images)
        grid = cells.shape[1], cells.shape[2]
        table = resize_positions(self.pos_embed, self.patch_embed.grid_size, grid, "grid", self.curve)
        return (cells + table.unflatten(1, grid)).permute(0, 3, 1, 2)

    def _through(self, block: nn.Module, maps: Tensor) -> Tensor:
        if not self.grad_checkpointing:
            return block(maps)
        if isinstance(block, ScanBlock):  # a user may have replaced it
            block.fit_chunks(maps)
        return checkpoint(block, maps)

    def _tokens(self, maps: Tensor) -> Tensor:
        return self.norm(maps.flatten(2).mT)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """The maps of the blocks `indices`, or of the last `indices` blocks, as "NCHW" or as "NLC" in raster order."""
        wanted = chosen_layers(len(self.blocks), indices)
        maps, found = self._embed(x), []
        for index, block in enumerate(self.blocks[: max(wanted) + 1] if stop_early else self.blocks):
            maps = self._through(block, maps)
            if index in wanted:
                tokens = self._tokens(maps) if norm else maps.flatten(2).mT
                found.append(tokens if output_fmt == "NLC" else tokens.mT.reshape(maps.shape).contiguous())
        return found if intermediates_only else (self._tokens(maps), found)

    def forward_features(self, x: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, N, C] in raster order."""
        maps = self._embed(x)
        for block in self.blocks:
            maps = self._through(block, maps)
        return self._tokens(maps)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


register(Scan, PRESETS)

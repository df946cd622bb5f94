"""A state-space model that scans an image's patches along curves. Its layer is Mamba-2, from `transformers`."""

import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import DropPath, Mlp, PatchEmbed, trunc_normal_
from timm.models import checkpoint
from torch import Tensor, nn

from localformer import curves
from localformer.config.families.scan import PRESETS, ScanOptions
from localformer.config.options import Arguments, declared
from localformer.curves.names import in_turn
from localformer.errors import UserError
from localformer.models.layers import DirectionConv, PoolingClassifier, chosen_layers, resize_positions
from localformer.models.registry import register


def _mamba(width: int, num_heads: int, state_size: int) -> Any:
    try:
        from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer
    except ImportError as error:
        raise UserError(
            f"A scan needs an extra ({error}). Run pip install -e '.[scan]' in the checkout."
        ) from error
    if width % num_heads:
        raise UserError(f"A scan's width must be a multiple of its {num_heads} heads, not {width}.")
    sizes: Arguments = {"num_heads": num_heads, "head_dim": width // num_heads, "state_size": state_size}
    config = Mamba2Config(
        hidden_size=width, expand=1, n_groups=1, num_hidden_layers=1, chunk_size=16, **sizes
    )
    return Mamba2Mixer(config, layer_idx=0)


def _chunk_size(tokens: int) -> int:
    """The chunk size does not change the output. Without the fused kernels, each chunk is compared with every other, so
    a long sequence needs longer chunks to keep its cost in proportion. An export of free size takes the longest.
    """
    if torch.compiler.is_exporting() and isinstance(tokens, torch.SymInt):
        return 64
    return 16 if tokens <= 1024 else 32 if tokens <= 4096 else 64


class ScanBlock(nn.Module):
    """A scan along one curve, then an MLP, each with a residual: [B, C, H, W] -> [B, C, H, W], for any H and W.

    A cell sees only the cells before it on the curve. So give a later block the curve's `_reversed` variant.

    Args:
        width: C.
        curve: the name of any curve.
        state_size: the numbers that the scan keeps for each channel.
        by_direction: as in `ScanOptions`.
    """

    def __init__(
        self,
        width: int,
        curve: str = "zigzag",
        *,
        num_heads: int = 8,
        state_size: int = 64,
        mlp_ratio: float = 4,
        drop_path: float = 0.0,
        by_direction: bool = False,
    ) -> None:
        super().__init__()
        curves.order(curve, 1, 1)  # refuses an unknown curve now, not at the first batch
        self.curve = curve
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.scan = _mamba(width, num_heads, state_size)
        # `transformers` has now imported these packages if it could, and on CUDA it calls their fused kernels.
        has_scan, has_convolution = "mamba_ssm" in sys.modules, "causal_conv1d" in sys.modules
        self.is_compilable = not (has_scan or has_convolution)  # pytorch#146129, state-spaces/mamba#740
        self.lacks_convolution = has_scan and not has_convolution
        self.mlp = Mlp(width, int(width * mlp_ratio))
        self.drop_path = DropPath(drop_path)
        self.neighbours = DirectionConv(width, curve) if by_direction else None
        if self.neighbours is not None:  # it adds nothing at first
            nn.init.zeros_(self.neighbours.weight)
            nn.init.zeros_(self.neighbours.bias)

    def fit_chunks(self, maps: Tensor) -> None:
        """Call this before a checkpoint of the block, since `torch.compile` allows no assignment inside one."""
        if self.scan.chunk_size != (size := _chunk_size(maps.shape[2] * maps.shape[3])):
            self.scan.chunk_size = size

    def _scanned(self, tokens: Tensor) -> Tensor:
        """[B, N, C] -> [B, N, C]."""
        device, length = tokens.device.type, tokens.shape[1]
        if torch.compiler.is_exporting() and isinstance(length, torch.SymInt):
            # The layer branches on whether its last chunk is full, and an export would freeze that branch.
            # So we fill the chunk ourselves. A token never affects the ones before it.
            chunks = (length + self.scan.chunk_size - 1) // self.scan.chunk_size
            tokens = F.pad(tokens, (0, 0, 0, chunks * self.scan.chunk_size - length))
            return self._layer(tokens).index_select(1, torch.arange(length, device=tokens.device))
        if (
            device != "meta"
            and torch.is_autocast_enabled(device)
            and torch.get_autocast_dtype(device) == torch.half
        ):
            with torch.autocast(device, enabled=False):  # the recurrence's sums overflow the range of fp16
                return self._layer(tokens.to(self.scan.in_proj.weight.dtype))
        return self._layer(tokens)

    def _layer(self, tokens: Tensor) -> Tensor:
        # The layer's wrapper chooses among kernels from the hub, which we do not use. It also assigns a variable.
        if torch.compiler.is_dynamo_compiling():
            return inspect.unwrap(type(self.scan).forward)(self.scan, tokens)
        return self.scan(tokens)

    def forward(self, maps: Tensor) -> Tensor:
        if maps.ndim != 4 or maps.shape[1] != self.scan.hidden_size:
            raise UserError(f"This block takes [B, {self.scan.hidden_size}, H, W], not {list(maps.shape)}.")
        if self.lacks_convolution and self.training and maps.is_cuda:
            raise UserError(
                "mamba-ssm is installed, and its kernel for training needs causal-conv1d, which could not be "
                "imported. Install causal-conv1d, or uninstall mamba-ssm."
            )
        self.fit_chunks(maps)
        cells, grid = maps.permute(0, 2, 3, 1), (maps.shape[2], maps.shape[3])
        tokens = curves.flatten(self.norm1(cells), self.curve, dims=(1, 2))  # [B, N, C]
        if self.neighbours is not None:
            tokens = tokens + self.neighbours(tokens, grid)
        cells = cells + self.drop_path(curves.fold(self._scanned(tokens), grid, self.curve, dim=1))
        cells = cells + self.drop_path(self.mlp(self.norm2(cells)))
        return cells.permute(0, 3, 1, 2)


def block_curves(flatten: str, depth: int) -> list[str]:
    """The blocks take the curves in turn. Each curve is read forwards, and at its next turn backwards."""
    names = in_turn(flatten)
    if len(names) > depth:
        raise UserError(f"{flatten} is {len(names)} curves, and the model has {depth} blocks. Give fewer.")
    both_ways = [*names, *(f"{name}_reversed" for name in names)]
    return [both_ways[index % len(both_ways)] for index in range(depth)]


class Scan(PoolingClassifier):
    """Patches with a position table, a stack of `ScanBlock`, and the mean of the tokens.

    Its methods and its other arguments mean what they do in timm's ViT.

    Args:
        flatten: a curve, or several for the blocks to take in turn, as in "zigzag+column".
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
        self.embed_dim, self.grad_checkpointing = embed_dim, False
        self.patch_embed = PatchEmbed(
            img_size, patch_size, in_chans, embed_dim, output_fmt="NHWC", strict_img_size=not dynamic_img_size
        )
        self.pos_embed = nn.Parameter(
            trunc_normal_(torch.empty(1, self.patch_embed.num_patches, embed_dim), std=0.02)
        )
        rates = torch.linspace(0, drop_path_rate, depth, device="cpu").tolist()
        self.blocks = nn.Sequential(
            *(
                ScanBlock(embed_dim, curve, drop_path=rate, by_direction=options.by_direction, **block)
                for curve, rate in zip(block_curves(flatten, depth), rates, strict=True)
            )
        )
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

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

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
    ) -> Any:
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

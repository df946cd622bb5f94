"""FPN-MLP (Section 3.3 and Table 8), as we interpret it: a 1-D backbone fed by an image pyramid."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from timm.layers import DropPath, Mlp
from timm.models import checkpoint
from torch import Tensor, nn

from localformer import curves
from localformer.config.families.fpn_mlp import PRESETS, FpnMlpOptions
from localformer.curves.flattening import indices as curve_indices
from localformer.curves.orders import check_curve
from localformer.errors import UserError
from localformer.models.layers import Grid, PoolingClassifier, chosen_layers, neighbour_conv, only_pools
from localformer.models.registry import register


class Block(nn.Module):
    """A depthwise convolution along the sequence, then an MLP on each token: [B, N, C] -> [B, N, C]."""

    def __init__(self, width: int, mlp_ratio: float, drop_path: float, depthwise: nn.Module) -> None:
        super().__init__()
        self.depthwise = depthwise
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = Mlp(width, int(width * mlp_ratio))
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        return tokens + self.drop_path(self.mlp(self.norm(self.depthwise(tokens, grid))))


class Stage(nn.Sequential):
    def forward(self, tokens: Tensor, grid: Grid, checkpointed: bool) -> Tensor:  # type: ignore[override]
        for block in self:
            tokens = checkpoint(block, tokens, grid) if checkpointed else block(tokens, grid)
        return tokens


class FpnMlp(PoolingClassifier):
    """Each stage merges every 4 consecutive tokens, and adds the image at half the previous scale.

    By Eq. 14 the two branches describe the same places under Hilbert and Morton, and not under zigzag. The
    paper's strided Conv1d layers are linear layers here, applied to the tokens that a kernel would cover.

    `**switches` are those of `FpnMlpOptions`.
    """

    def __init__(
        self,
        flatten: str = "zigzag",
        img_size: int | tuple[int, int] = 32,  # any multiple of the reduction works
        patch_size: int = 1,
        in_chans: int = 3,
        num_classes: int = 1000,
        widths: Sequence[int] = (64, 128, 256, 512),
        depth: int = 2,
        mlp_ratio: float = 4,
        drop_path_rate: float = 0.0,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        **switches: object,
    ) -> None:
        super().__init__(widths[-1], global_pool, drop_rate)
        options, unknown = FpnMlpOptions.take(switches)
        if unknown:
            raise TypeError(f"FPN-MLP has no argument {', '.join(unknown)}.")
        self.merge = options.merge
        self.curve, self.patch_size = flatten, patch_size
        self.reduction = patch_size * 2 ** (len(widths) - 1)
        check_curve(flatten)  # refuses an unknown curve now, not at the first batch
        rates = torch.linspace(0, drop_path_rate, len(widths) * depth, device="cpu").view(-1, depth).tolist()
        self.pyramid = nn.ModuleList(nn.Linear(in_chans * patch_size**2, width) for width in widths)
        self.merges = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(4 * narrow, eps=1e-6), nn.Linear(4 * narrow, wide))
            for narrow, wide in pairwise(widths)
        )
        self.stages = nn.ModuleList(
            Stage(*(Block(width, mlp_ratio, rate, neighbour_conv(width, flatten, options)) for rate in stage))
            for width, stage in zip(widths, rates, strict=True)
        )
        self.feature_info = [
            {"module": f"stages.{i}", "num_chs": width, "reduction": patch_size * 2**i}
            for i, width in enumerate(widths)
        ]
        self.norm = nn.LayerNorm(widths[-1], eps=1e-6)
        self.reset_classifier(num_classes)

    def _stage_outputs(self, image: Tensor) -> Iterator[Tensor]:
        """[B, 3, H, W] -> each stage's [B, N / 4^stage, C], in curve order."""
        self._check_size(*image.shape[-2:])
        previous = None
        for level, (embed, stage) in enumerate(zip(self.pyramid, self.stages, strict=True)):
            tokens = embed(curves.flatten(F.pixel_unshuffle(image, self.patch_size), self.curve).mT)
            grid = image.shape[-2] // self.patch_size, image.shape[-1] // self.patch_size
            if previous is not None:
                tokens = tokens + self.merges[level - 1](self._in_fours(previous, (2 * grid[0], 2 * grid[1])))
            previous = stage(tokens, grid, self.grad_checkpointing)
            yield previous
            if level + 1 < len(self.stages):
                image = F.avg_pool2d(image, 2)

    def _in_fours(self, tokens: Tensor, grid: Grid) -> Tensor:
        """[B, N, C] -> [B, N / 4, 4 * C]."""
        fours = tokens.unflatten(1, (-1, 4))
        if self.merge == "raster":
            cells = curve_indices(self.curve, *grid, False, tokens.device).view(1, -1, 4, 1)
            fours = fours.gather(2, cells.argsort(2).expand_as(fours))
        return fours.flatten(2)

    def forward_features(self, x: Tensor) -> Tensor:
        """[B, 3, H, W] -> the last stage's [B, N, C], in raster order."""
        return self.forward_intermediates(x, 1)[0]

    def forward(self, x: Tensor) -> Tensor:
        if only_pools(self, FpnMlp):
            return self.forward_head(self.norm(list(self._stage_outputs(x))[-1]))
        return self.forward_head(self.forward_features(x))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        intermediates_only: bool = False,
        **unused: object,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """For timm's `features_only`: each chosen stage, folded back to [B, C, h, w]. A number takes the last few."""
        outputs = list(self._stage_outputs(x))
        grids = [[side // (self.patch_size * 2**i) for side in x.shape[-2:]] for i in range(len(outputs))]
        maps = [
            curves.fold(outputs[i].mT, grids[i], self.curve) for i in chosen_layers(len(outputs), indices)
        ]
        if intermediates_only:
            return maps
        return curves.fold(self.norm(outputs[-1]), grids[-1], self.curve, dim=1).flatten(1, 2), maps

    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        """The layers for `optimizer.layer_decay`, as timm's models name theirs."""
        return {
            "stem": r"^pyramid\.0",
            "blocks": [(r"^(?:stages|pyramid)\.(\d+)", None), (r"^merges\.(\d+)", (1,))],
        }

    def _check_size(self, height: int, width: int) -> None:
        if height % self.reduction or width % self.reduction:
            raise UserError(
                f"This FPN-MLP needs image sides that are multiples of {self.reduction}, not {height}x{width}."
            )


register(FpnMlp, PRESETS)

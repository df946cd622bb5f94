"""timm's MLP-Mixer, reading its tokens along a curve (Table 8)."""

from typing import Any

from timm.models.mlp_mixer import MlpMixer
from torch import Tensor

from localformer.config.families.mixer import PRESETS, MixerOptions
from localformer.curves.flattening import indices
from localformer.models.layers import along_curve, in_raster_order, intermediates_in_raster_order, only_pools
from localformer.models.registry import register


class Mixer(MlpMixer):
    """The token MLP is dense, so on patches another order only permutes its weights. With runs, the order matters."""

    def __init__(self, flatten: str = "zigzag", **arguments: object) -> None:
        options, mixer = MixerOptions.take(arguments)
        super().__init__(**mixer)
        stem = self.stem
        self.curve = flatten
        self.stem = along_curve(options.tokens, flatten)(img_size=stem.img_size, patch_size=stem.patch_size)
        self.stem.proj, self.stem.norm = stem.proj, stem.norm  # as timm initialised them

    def forward(self, x: Tensor) -> Tensor:
        if only_pools(self, Mixer):
            return self.forward_head(super().forward_features(x))
        return super().forward(x)

    def forward_features(self, x: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, N, C] in raster order, as in timm."""
        return in_raster_order(super().forward_features(x), self._inverse_order(x))

    def forward_intermediates(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = super().forward_intermediates(x, *args, **kwargs)
        return intermediates_in_raster_order(output, self._inverse_order(x))

    def _inverse_order(self, images: Tensor) -> Tensor:
        """Each patch's index along the curve."""
        height, width = self.stem.grid_size
        return indices(self.curve, height, width, True, images.device)


register(Mixer, PRESETS)

"""timm's Swin, reading its tokens along a curve (Table 8)."""

from dataclasses import dataclass
from typing import Any

from timm.models.swin_transformer import SwinTransformer

from localformer.config.options import Arguments, Options, Preset
from localformer.models.layers import along_curve
from localformer.models.registry import register


@dataclass(frozen=True, kw_only=True)
class SwinOptions(Options):
    pass


_NO_DROP_PATH: Arguments = {"drop_path_rate": 0.0}  # timm's Swin would default to 0.1
_S3_TINY = {"window_size": (7, 7, 14, 7), "depths": (2, 2, 6, 2), "num_heads": (3, 6, 12, 24)}
_NANO = {"window_size": 4, "depths": (2, 2), "num_heads": (2, 4), "mlp_ratio": 2}
PRESETS = [
    Preset("swin_s3_t", SwinOptions, 224, {"patch_size": 4, "embed_dim": 96, **_S3_TINY, **_NO_DROP_PATH}),
    Preset("swin_nano", SwinOptions, 32, {"embed_dim": 64, **_NANO, **_NO_DROP_PATH}),
]


class Swin(SwinTransformer):
    """Patches are sampled along the curve, then laid row by row into Swin's grid.

    The paper does not say how the curve enters, and this is its literal reading. Under any curve but zigzag
    a window then holds scattered patches, and so does each merged token. Those have no place in the image,
    so the feature maps cannot be laid out like it.
    """

    classifier_name = "head.fc"

    def __init__(self, flatten: str = "zigzag", **arguments: Any) -> None:
        _, swin = SwinOptions.take(arguments)
        super().__init__(embed_layer=along_curve("patches", flatten), **swin)  # type: ignore[arg-type]
        self.curve = flatten


register(Swin, PRESETS)

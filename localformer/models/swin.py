"""timm's Swin, reading its tokens along a curve (Table 8)."""

from typing import Any

from timm.models.swin_transformer import SwinTransformer

from localformer.models.registry import register
from localformer.models.tokens import along_curve


class Swin(SwinTransformer):
    """Patches are sampled along the curve, then laid row by row into Swin's grid.

    The paper does not say how the curve enters, and this is its literal reading. Under any curve but zigzag
    a window then holds scattered patches, and the feature maps are no longer laid out like the image.
    """

    classifier_name = "head.fc"

    def __init__(self, flatten: str = "zigzag", **swin: Any) -> None:
        super().__init__(embed_layer=along_curve("patches", flatten), **swin)  # type: ignore[arg-type]
        self.curve = flatten


S3_TINY: dict[str, Any] = {"window_size": (7, 7, 14, 7), "depths": (2, 2, 6, 2), "num_heads": (3, 6, 12, 24)}
NANO: dict[str, Any] = {"window_size": 4, "depths": (2, 2), "num_heads": (2, 4), "mlp_ratio": 2}
register("swin_s3_t", Swin, 224, patch_size=4, embed_dim=96, drop_path_rate=0.0, **S3_TINY)
register("swin_nano", Swin, 32, embed_dim=64, drop_path_rate=0.0, **NANO)
